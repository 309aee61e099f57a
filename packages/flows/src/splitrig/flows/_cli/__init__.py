"""The ``splitrig`` command."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from splitrig.envhelpers import InputError, UnfitError
from splitrig.flows._cli.commands import (
    clean,
    delta,
    devices,
    doctor,
    follow_up,
    matrix,
    probe,
    rdma,
    run,
)
from splitrig.flows._cli.commands.exec import execute
from splitrig.flows._cli.commands.prepare_models import DEFAULT_FLOW, prepare_models
from splitrig.flows._cli.commands.prompts import prompts
from splitrig.flows._cli.commands.report import report
from splitrig.flows._cli.commands.rerun import rerun
from splitrig.flows._cli.flow_flags import Command, flags_for, with_flags
from splitrig.flows._cli.output import BAD_INPUT, UNFIT, stop
from splitrig.flows._cli.streams import forgive_streams
from splitrig.flows._core.flags import COMMON, ENGINE, FLEET
from splitrig.flows._core.interrupts import dying_of_sigint


def build_app(args: Sequence[str] | None = None) -> typer.Typer:
    """Build the command-line app.

    Flows are loaded, and their flags added, only for the command that ``args`` call, so that the
    other commands start quickly. Without ``args``, every command gets them.
    """
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def splitrig(
        version: Annotated[
            bool,
            typer.Option(
                "--version", callback=_print_version, is_eager=True, help="Print the version."
            ),
        ] = False,
    ) -> None:
        """End-to-end tests of split LLM serving.

        Exit status: 0 passed, 1 a check failed, 2 wrong call or input, 3 this host cannot run it.
        """

    of_flows: dict[str, tuple[Command, list[str]]]
    of_flows = {"run": (run.run, []), "prepare-models": (prepare_models, ["--", DEFAULT_FLOW])}
    for name, (command, default) in of_flows.items():
        called = args is None or name in args[:1]
        shown, hidden, about = flags_for([*(args or ())[1:], *default]) if called else ({}, {}, "")
        app.command(name, help=None if default else about or None)(
            with_flags(command, shown, hidden)
        )
    app.command()(with_flags(run.up, COMMON | FLEET))
    of_parts = flags_for([DEFAULT_FLOW])[0] if args is None or "doctor" in args[:1] else {}
    places = {name: found for name, found in (ENGINE | of_parts).items() if name in doctor.PLACES}
    app.command()(with_flags(doctor.doctor, places))
    app.command("exec", context_settings={"allow_interspersed_args": False})(execute)
    for command in (follow_up.bisect, follow_up.repro):
        app.command()(with_flags(command, follow_up.FLAGS))
    for plain in (rerun, report, matrix.matrix, devices.devices, rdma.rdma, prompts, clean.clean):
        app.command()(plain)
    deltas = _group(app, "delta", "Write and apply slime's delta checkpoints.")
    deltas.command()(delta.write)
    deltas.command()(delta.pull)
    _group(app, "probe", "Probe a GPU for CUDA host-memory leaks.").command()(probe.refusal)
    return app


def _print_version(asked: bool) -> None:
    """Print splitrig's version and exit, if ``--version`` was given."""
    if asked:
        from splitrig.flows._record.origin import version

        print(f"splitrig {version() or '(not installed as a package)'}")
        raise typer.Exit


def _group(app: typer.Typer, name: str, about: str) -> typer.Typer:
    """Add a command that has subcommands to the app, and return it."""
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    app.add_typer(group, name=name, help=about)
    return group


def main() -> None:
    """Run the ``splitrig`` command, and turn wrong input and an unfit host into exits 2 and 3."""
    forgive_streams()
    if sys.argv[1:2] in (["run"], ["up"]):
        run.forget_last(sys.argv[2:])
    makes_a_run = sys.argv[1:2] in (["run"], ["up"], ["rerun"], ["bisect"], ["repro"])
    try:
        with dying_of_sigint() if makes_a_run else contextlib.nullcontext():
            build_app(sys.argv[1:])(prog_name="splitrig")
    except (InputError, UnfitError) as error:
        stop(BAD_INPUT if isinstance(error, InputError) else UNFIT, error)
