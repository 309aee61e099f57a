"""Finds why slime ended, in a log where Ray or torchrun has wrapped the traceback in others."""

import re
from pathlib import Path

_TAIL_BYTES = 2**18
_WIDTH = 300
_OF_A_PEER = "by peer"  # what gloo tells the other ranks when one has failed
_RANK = re.compile(r"^\[rank\d+\]: ", re.MULTILINE)
# Lines from Ray's workers are dropped, since the exception that counts reaches the driver too.
_ASIDE = re.compile(
    r"^(\(\w+ pid=.*|Exception ignored .*\nTraceback.*\n( .*\n)*.*)\n", re.MULTILINE
)
_FRAME = re.compile(r' +File "(?P<file>[^"\n]+)", line (?P<line>\d+).*\n(?: +(?P<source>\S.*))?')
_RAISED = re.compile(
    r"^\S.*\n(?P<frames>(?: .*\n)++)"
    r"(?:\w+\.)*(?P<kind>\w*(?:Error|Exception))\b(?:: ?(?P<said>.*))?$",
    re.MULTILINE,
)


def cause_in(log: Path, slime: Path) -> str | None:
    """Return the last exception in slime's log and the line that raised it, or None."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        text = _ASIDE.sub("", _RANK.sub("", file.read().decode(errors="replace")))
    last_first = reversed([*_RAISED.finditer(text)])
    for raised in sorted(last_first, key=lambda each: _OF_A_PEER in each[0]):
        frames, kind = [*_FRAME.finditer(raised["frames"])], raised["kind"]
        if frames and kind != "ChildFailedError":  # torchrun's, which says only that a rank failed
            where = f"{frames[-1]['file'].removeprefix(f'{slime}/')}:{frames[-1]['line']}"
            said, source = raised["said"] or "", frames[-1]["source"] or ""
            if kind == "AssertionError":
                return f"slime's assertion failed at {where}: {_assertion(source, said)}"
            return f"slime raised {kind} at {where}: {said[:_WIDTH]}".removesuffix(": ")
    return None


def _assertion(source: str, said: str) -> str:
    """Format a failed assertion: its condition, and the values of the metrics that it names.

    slime's own message prints every metric of the step.
    """
    keys = re.findall(r'\["([^"]+)"\]', source)
    named = [it for key in keys for it in re.findall(rf"'{re.escape(key)}': [^,}}]+", said)]
    if named:
        said = ", ".join(filter(None, [*named, said.partition("log_dict=")[0].strip()]))
    condition = source.partition(', f"')[0]
    return f"`{condition}` {said[:_WIDTH]}".strip()
