"""Repeats a recorded run, for ``splitrig rerun``.

The record may be another person's, from another host, so what it names is not trusted.
"""

import getpass
import os
import platform
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from splitrig.envhelpers import InputError
from splitrig.flows._cli import perform as commands
from splitrig.flows._cli.flow_flags import Parser
from splitrig.flows._cli.up import up
from splitrig.flows._core.discovery import find_flow, list_flows
from splitrig.flows._core.flags import COMMON, flag
from splitrig.flows._core.flow import Flow
from splitrig.flows._migrations.records import read_run
from splitrig.flows._record.differences import Differences
from splitrig.flows._record.events import Start, of_kind
from splitrig.flows._record.origin import file_of
from splitrig.flows._record.seal import is_sealed
from splitrig.flows._report.lines import say

_MASK = "***"
_LABELS = {"name", "profile", "runs_dir"}  # flags that cannot name a foreign program


def repeat(directory: Path, runs_dir: Path | None, as_json: bool, yes: bool) -> None:
    """Run the flow of the record in ``directory`` again, with the same flags, profile and seed.

    Unless the record is this user's own or ``yes`` is set, ask before anything that it names is
    imported or run.
    """
    events = read_run(directory)
    start = of_kind(events, Start)[0]
    try:
        differences = Differences(events)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the record in {directory} is damaged: {error!r}") from error
    trusted = go_to_project(start, directory, yes)
    call, flow = _flow(start, trusted)
    _tell(f"repeating {start.id} as:")
    named = take_flags(flow, call, options_of(start, runs_dir), trusted)
    if flow is up:
        commands.serve(named, differences)
    else:
        commands.perform(flow, named, as_json, differences)


def go_to_project(start: Start, directory: Path, yes: bool) -> bool:
    """Change to the directory in which a run was made, and tell whether its record is trusted."""
    try:
        home = _home(start, directory)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"the record in {directory} is damaged: {error!r}") from error
    trusted = yes or (home is not None and is_sealed(directory, start))
    _enter_project(home, directory, trusted)
    return trusted


def take_flags(
    flow: Flow, call: Sequence[str], options: Mapping[str, Any], trusted: bool
) -> dict[str, Any]:
    """Show recorded options as the command ``call``, and return them as the flow's flags.

    This asks for the secrets that the record masks, and for consent unless it is ``trusted``.
    """
    parser = Parser(flow.flags())
    words = list(_words(options, flow, parser.command.params))
    say(" ".join(map(_quoted, ["splitrig", *call, *words])), stderr=True)
    if any(_MASK in word for word in words if not word.startswith("--name=")) and not _can_ask():
        raise InputError(
            "the record masks a secret, and there is no terminal to ask for it on; "
            f"run the command above in {Path.cwd()}, with the secret in place of {_MASK}"
        )
    if not trusted:
        kinds = {name: flow.flags()[name].annotation for name in options.keys() - _LABELS}
        open_ended = sorted(flag(name) for name, kind in kinds.items() if not _is_closed(kind))
        if open_ended or _can_ask():
            _confirm("Run it?", f"its {', '.join(open_ended)} may name any program or host")
    try:
        return parser.parse(list(_with_secrets(words)))
    except typer.BadParameter as error:
        which = error.param.opts[0] if error.param else "a flag"  # its value may be a secret
        raise InputError(
            f"{flow.name} no longer takes that value of {which}; run the command above in "
            f"{Path.cwd()}, with another"
        ) from None


def _home(start: Start, directory: Path) -> Path | None:
    """Return the run's working directory if the record claims to lie where it was written."""
    home = Path(start.directory or "")
    runs = os.path.expanduser(start.options.get("runs_dir", COMMON["runs_dir"].default))  # noqa: PTH111 (Path's may raise)
    in_place = os.path.realpath(home / runs / start.id) == os.path.realpath(directory)
    return (
        home
        if home.is_absolute() and home.is_dir() and in_place and start.host == platform.node()
        else None
    )


def _enter_project(home: Path | None, directory: Path, trusted: bool) -> None:
    """Change to the directory in which the run was made, so that its flows and profiles apply.

    That leads to importing the project's flow files, so for an untrusted record it asks first.
    """
    here = Path.cwd()
    if home is None:
        _tell(f"this run was not made here, so relative paths now count from {here}")
    elif home != here:
        _tell(f"going to {home}, where the run was made, to use that project's flows and profiles")
        if not trusted:
            _confirm("Go there?", "a project there may run any program")
        os.chdir(home)
        return
    within = (it for it in (here, *here.parents) if it.is_relative_to(directory.resolve()))
    if not trusted and any(os.path.lexists(folder / "pyproject.toml") for folder in within):
        _confirm(
            "Use the pyproject.toml that came with the record?",
            "the pyproject.toml that came with it may run any program",
        )


def _flow(start: Start, trusted: bool) -> tuple[list[str], Flow]:
    """Return the command's words for the recorded flow, and the flow itself.

    A flow that this project does not list is imported only after telling or asking the user.
    """
    if start.flow == up.name and not start.file:
        return ["up"], up
    file = Path(start.file) if start.file else None
    there = file is not None and os.path.isfile(file)  # noqa: PTH113 (Path's may raise)
    if start.flow in list_flows():
        flow = find_flow(start.flow)
        own = file_of(flow, [flow.drive, *flow.checks.values()])
        if file is None or (own == file.resolve() if there else own is not None):
            return ["run", start.flow], flow
    if file is None or not there:
        missing = f"its file {_quoted(str(file))}" if file else f"its flow {start.flow!r}"
        raise InputError(
            f"the run cannot be repeated without {missing}; go to the project that has it"
        )
    _tell(f"about to import {_quoted(str(file.absolute()))}, which this project does not list")
    if not trusted:
        _confirm("Import it?", "the file that it names may run any program")
    return ["run", name := f"{file}:{start.flow.rpartition(':')[2]}"], find_flow(name)


def options_of(start: Start, runs_dir: Path | None) -> dict[str, Any]:
    """Return the flags for the new run: the recorded ones, plus the profile and the seed.

    Those two are made explicit because their defaults may have changed.
    """
    chosen = {"profile": None if "attach" in start.options else start.profile, "seed": start.seed}
    options = chosen | start.options | {"runs_dir": runs_dir}
    return {name: value for name, value in options.items() if value is not None}


def _is_closed(kind: Any) -> bool:
    """Tell whether a flag of this type takes only numbers and choices, which name no program."""
    origin = get_origin(kind)
    if origin is Annotated:
        return _is_closed(kind.__origin__)
    if origin in (Union, UnionType, list):
        return all(map(_is_closed, get_args(kind)))
    return origin is Literal or kind in (bool, int, float, NoneType)


def _words(options: Mapping[str, Any], flow: Flow, parameters: Sequence[Any]) -> Iterator[str]:
    """Yield the command-line words for the recorded flags, and refuse one that the flow lacks."""
    spelt = {parameter.name: parameter for parameter in parameters}
    for name, value in options.items():
        if name not in flow.flags():
            raise InputError(
                f"{flow.name} does not take the record's {_quoted(flag(name))}; use the version "
                "that made the run, or call `splitrig run` without that flag"
            )
        parameter = spelt[name]
        long = max(parameter.opts, key=len)
        if isinstance(value, bool):
            yield from (parameter.opts if value else parameter.secondary_opts)[:1]
        elif parameter.nargs > 1:
            yield from (long, *map(str, value))
        else:
            yield from (
                f"{long}={item}" for item in (value if isinstance(value, list) else [value])
            )


def _with_secrets(words: Sequence[str]) -> Iterator[str]:
    """Yield the words with each masked secret replaced by what the user types for it."""
    for before, word in zip(["", *words], words, strict=False):
        first, *rest = [word] if word.startswith("--name=") else word.split(_MASK)
        # Arguments that are passed on have the secret's name in the word before.
        shown = f"{_quoted(before)} " if before.startswith(f"{first}--") else ""
        for number, after in enumerate(rest, 1):
            which = f"secret {number}" if len(rest) > 1 else "the secret"
            try:
                secret = getpass.getpass(f"{which} in {shown}{_quoted(word)}: ")
            except EOFError:
                secret = ""
            if not secret:
                raise InputError("no secret was given, so nothing was run")
            first += secret + after
        yield first


def _quoted(word: str) -> str:
    """Quote a word for a shell, with control codes written as escapes so that they hide nothing."""
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + word.encode("unicode_escape").decode().replace("'", r"\'") + "'"


def _tell(text: str) -> None:
    """Print a line about the record to stderr."""
    say(f"splitrig: {text}", stderr=True)


def _can_ask() -> bool:
    """Tell whether stdin is a terminal, on which a person can answer."""
    return sys.stdin is not None and sys.stdin.isatty()


def _confirm(question: str, risk: str) -> None:
    """Ask a question, and raise ``InputError`` unless the answer is yes.

    With no terminal to ask on, the error names the risk and the flag ``--yes``.
    """
    if not _can_ask():
        raise InputError(
            f"nothing was run: this record may not be your own, and {risk}. If you trust what is "
            "shown above, give --yes"
        )
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError("nothing was run")
