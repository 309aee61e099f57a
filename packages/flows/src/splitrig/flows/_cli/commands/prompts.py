"""``splitrig prompts``."""

from pathlib import Path
from typing import Annotated

import typer

from splitrig.flows._cli.output import JsonFlag, print_json


def prompts(
    file: Annotated[Path, typer.Argument(help="A JSONL, JSON, CSV or Parquet file.")],
    as_json: JsonFlag = False,
) -> None:
    """Show how a data file is read: each row's label and question.

    Rows have a question and an answer, as in GSM8K, or messages and a label, as in slime.
    """
    from splitrig.flows._assets.prompts import read_prompts

    rows = read_prompts(file)
    if as_json:
        print_json({"rows": [{"question": row.question, "label": row.label} for row in rows]})
        return
    width = min(20, max(len("label"), *(len(row.label) for row in rows)))
    print(f"{'label':>{width}}  question")
    for row in rows:
        print(f"{_one_line(row.label):>{width}}  {_one_line(row.question)}")
    print(f"{len(rows):,} row{'s' * (len(rows) != 1)}")


def _one_line(text: str) -> str:
    """Text without line breaks, or characters that a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in " ".join(text.split()))
