"""Adds the flags of flows to a command. They are known only once the flows have been loaded."""

import inspect
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from splitrig.envhelpers import InputError
from splitrig.flows._core.flags import Flags, flag

Command = Callable[..., None]


def with_flags(command: Command, shown: Flags, hidden: Flags | None = None) -> Command:
    """Return the command with these flags added. Its first parameter gets those that were given.

    The ``hidden`` flags belong to other flows. They are parsed so that the error can say that this
    flow does not take them.
    """
    _, *own = inspect.signature(command).parameters.values()
    flags = shown | {name: _hide(p) for name, p in (hidden or {}).items() if name not in shown}

    def call(_context: typer.Context, **values: Any) -> None:
        """Collect the flags that were typed on the command line, and call the command."""
        named = {}
        for name in flags:
            value, source = values.pop(name), _context.get_parameter_source(name)
            given = source is not None and source.name == "COMMANDLINE"
            given &= (name, value) != ("model", "")  # a workflow's empty input means no model
            if given and value == Path() and _given_empty(flag(name)):
                raise InputError(f"{flag(name)} is empty; give a path, or leave the flag out")
            if given:
                named[name] = value
        command(named, **values)

    first = inspect.Parameter(
        "_context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context
    )
    call.__name__, call.__doc__ = command.__name__, command.__doc__
    call.__signature__ = inspect.Signature([first, *own, *flags.values()])  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in (first, *own, *flags.values())}
    return call


class Parser:
    """Reads a flow's flags from words that are not this process's own command line."""

    def __init__(self, flags: Flags) -> None:
        app = typer.Typer(add_completion=False, rich_markup_mode=None)
        self._named: dict[str, Any] = {}
        app.command(add_help_option=False)(
            with_flags(lambda given: self._named.update(given), flags)
        )
        self.command = typer.main.get_command(app)

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """Return the flags that these words give."""
        self.command.main(list(words), standalone_mode=False)
        return self._named


def _given_empty(option: str) -> bool:
    """Tell whether an option was given an empty value, as from an unset shell variable.

    As a path, that value would silently mean the working directory.
    """
    return f"{option}=" in sys.argv or (option, "") in itertools.pairwise(sys.argv)


def _hide(parameter: inspect.Parameter) -> inspect.Parameter:
    """Return a flag's parameter as one that ``--help`` does not list."""
    kind = parameter.annotation
    bare = kind.__origin__ if get_origin(kind) is Annotated else kind
    return parameter.replace(
        annotation=Annotated[bare, typer.Option(flag(parameter.name), hidden=True)]
    )


def flags_for(args: Sequence[str]) -> tuple[Flags, Flags, str]:
    """Return the flags of the flow that ``args`` name, the built-in flows' flags, and its help."""
    from splitrig.flows._core.discovery import built_in_flows, find_flow, list_flows
    from splitrig.flows._core.flags import COMMON, FLEET, HANDLING

    others = {name: found for flow in built_in_flows() for name, found in flow.flags().items()}
    valued = {flag(name) for name, parameter in others.items() if parameter.default is not False}
    words = [word for before, word in zip(["", *args], args, strict=False) if before not in valued]
    words = [word.removeprefix("--flow=") for word in words]
    for word in words:
        if not word.startswith("-") and (".py:" in word or word in list_flows()):
            flow = find_flow(word)
            _refuse_odd_types(flow.name, flow.flags())
            return flow.flags(), others, inspect.getdoc(flow.drive) or ""
    if words and not words[0].startswith("-"):
        find_flow(words[0])  # raises "there is no flow", which helps more than "no such option"
    return COMMON | FLEET | HANDLING, others, ""


def _refuse_odd_types(flow: str, flags: Mapping[str, inspect.Parameter]) -> None:
    """Raise ``InputError`` for a flow's parameter whose type cannot be a command-line flag."""
    for name, parameter in flags.items():
        try:
            Parser({name: parameter})
        except Exception:
            raise InputError(
                f"the parameter {name!r} of {flow} cannot be a flag; annotate it as str, int, "
                "float, bool, Path, a Literal, or a list of those"
            ) from None
