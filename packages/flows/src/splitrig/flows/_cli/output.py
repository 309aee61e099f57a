"""What every command prints the same way."""

import json
import sys
from typing import Annotated, NoReturn

import typer

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]

FAILED = 1
BAD_INPUT = 2
UNFIT = 3


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def stop(status: int, message: object) -> NoReturn:
    """End the command with an error message on stderr."""
    print(f"splitrig: {message}", file=sys.stderr)
    sys.exit(status)
