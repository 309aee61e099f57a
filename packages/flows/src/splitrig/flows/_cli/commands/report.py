"""``splitrig report``: make a run's page and other files again from its record."""

from pathlib import Path
from typing import Annotated

import typer

from splitrig.flows._cli.output import JsonFlag, print_json


def report(
    run_dir: Annotated[Path, typer.Argument(help="The run's directory.")] = Path("runs/latest"),
    as_json: JsonFlag = False,
) -> None:
    """Rebuild a run's report.html and junit.xml, and the result.json that a killed run lacks.

    An existing result.json is kept as it is. Exits 0 whatever the run's verdict.
    """
    from splitrig.flows._cli.released import judge_released
    from splitrig.flows._record.rebuild import rebuild

    result, written = rebuild(run_dir.expanduser().absolute(), judge_released)
    if as_json:
        files = [str(path) for path in written]
        print_json({"verdict": result.verdict, "simulated": result.simulated, "wrote": files})
        return
    print(result.verdict.upper() + (" (simulated)" if result.simulated else ""))
    for path in written:
        print("wrote", path)
