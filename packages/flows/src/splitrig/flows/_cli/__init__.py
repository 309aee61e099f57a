"""The ``splitrig`` command."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence

import typer

from splitrig.flows._cli import commands
from splitrig.flows._cli.output import BAD_INPUT, UNFIT, stop


def build_app(args: Sequence[str] | None = None) -> typer.Typer:
    """Flows are looked for, and their flags added, only for the command that ``args`` call."""
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def splitrig() -> None:
        """End-to-end tests of split LLM serving.

        Exit status: 0 passed, 1 a check failed, 2 wrong call or input, 3 this host cannot run it.
        """

    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}")
        if hasattr(command, "register"):
            command.register(app)
        for name, make in getattr(command, "OF_FLOWS", {}).items():
            app.command(name)(make([] if args is None else args[1:] if name in args[:1] else None))
    return app


def main() -> None:
    try:
        build_app(sys.argv[1:])(prog_name="splitrig")
    except Exception as error:
        from splitrig.envhelpers import InputError, UnfitError

        if isinstance(error, InputError):
            stop(BAD_INPUT, error)
        if isinstance(error, UnfitError):
            stop(UNFIT, error)
        raise
