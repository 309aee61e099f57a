"""Masks secrets in what is printed or recorded."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

MASK = "***"
_SECRET_NAME = re.compile(
    r"(api|access|private|wandb|auth)[-_]?keys?$|(?<!stop-)(?<!eos-)token$|secret|passw|credential",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_JSON_FIELD = re.compile(r'("([\w.-]+)"\s*:\s*)"((?:[^"\\]|\\.)*)"')


def masked(value: Any, name: str = "") -> Any:
    """A value without its secrets. ``name`` is its flag or variable; a list is a command line."""
    if isinstance(value, Mapping):
        return {key: masked(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(_words(value, name))
    if not isinstance(value, str):
        return value
    if value and _SECRET_NAME.search(name):
        return MASK
    value = _JSON_FIELD.sub(lambda m: f'{m[1]}"{masked(m[3], m[2])}"', value)
    return _URL_LOGIN.sub(MASK, value)


def _words(argv: Sequence[Any], flag: str) -> Iterator[Any]:
    for arg in argv:
        if isinstance(arg, str) and arg.startswith("--"):
            name, equals, value = arg.partition("=")
            yield name + equals + masked(value, name)
            flag = "" if equals else name
        else:
            yield masked(arg, flag)
