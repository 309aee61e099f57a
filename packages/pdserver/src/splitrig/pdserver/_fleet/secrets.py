"""Masks secrets in what is printed or recorded."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile(
    r"(api|access|private|wandb|auth|licen[sc]e|^--)[-_]?keys?$|(?<!stop-)(?<!eos-)token$"
    r"|(?-i:_KEY(_ID)?$)|token_(read|write)|_pat$|secret|passw|credential|authorization",
    re.IGNORECASE,
)
# Each has the secret's name, if any, and the secret.
_WITHIN = [
    re.compile(r'"(?P<name>[\w.-]+)"\s*:\s*"(?P<value>(?:[^"\\]|\\.)*)"'),
    re.compile(r"\bBearer (?P<value>[^\s\"']+)"),
    re.compile(r"(?i:authorization)[=:] ?Basic (?P<value>[^\s\"',]+)"),
    re.compile(r"(?<![^?&\s,=])(?P<name>[\w.-]+)=(?P<value>[^&\s\"']+)"),
    re.compile(r"://(?P<value>[^/@\s]+)@"),
]
_FLAG = re.compile(r"(--[^=\s]*[=\s]?)(.*)", re.DOTALL)
_SHORTEST = 4  # anything shorter turns up in other text by chance


def masked(value: Any, name: str = "", found: set[str] | None = None) -> Any:
    """A value without its secrets, which are added to ``found``.

    ``name`` is its flag or variable; a list is a command line.
    """
    found = set() if found is None else found
    if isinstance(value, Mapping):
        return {key: masked(item, str(key), found) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(_words(value, name, found))
    if not isinstance(value, str):
        return value
    if value and _SECRET_NAME.search(name):
        found.add(value)
        return MASK
    for pattern in _WITHIN:
        at = 0
        while match := pattern.search(value, at):
            at = match.start("value")  # a harmless value may hold a further name
            if _SECRET_NAME.search(match.groupdict().get("name", "secret")):
                found.add(match["value"])
                value = value[:at] + MASK + value[match.end("value") :]
    return value


def scrubbed(text: str, secrets: Iterable[str]) -> str:
    """For free text, such as an error's, where no name tells of a secret."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK) if len(secret) >= _SHORTEST else text
    return text


def _words(argv: Sequence[Any], flag: str, found: set[str]) -> Iterator[Any]:
    for arg in argv:
        if isinstance(arg, str) and (match := _FLAG.match(arg)):
            yield match[1] + masked(match[2], match[1].rstrip("= "), found)
            flag = "" if match[2] else match[1]
        else:
            yield masked(arg, flag, found)
