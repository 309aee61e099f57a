"""Reads logs that are still being written."""

import os
from dataclasses import dataclass
from pathlib import Path

LINE_WIDTH = 400
_TAIL_LINES = 20
_TAIL_BYTES = 64 * 1024


@dataclass
class Follower:
    log: Path
    offset: int = 0  # a negative one counts from the end

    def read(self, most: int = -1) -> bytes:
        """What is new. A log that is not there yet, or has gone with its lease, has nothing."""
        try:
            with self.log.open("rb") as file:
                origin = file.seek(0, os.SEEK_END) if self.offset < 0 else 0
                file.seek(max(0, origin + self.offset))
                new, self.offset = file.read(most), file.tell()
        except FileNotFoundError:
            return b""
        return new


def log_tail(log: Path | None) -> str:
    text = Follower(log, -_TAIL_BYTES).read().decode(errors="replace") if log else ""
    lines = [line[:LINE_WIDTH] for line in text.splitlines() if line.strip()]
    return "\n".join(lines[-_TAIL_LINES:])
