"""Masks secrets in what is printed or recorded."""

import re
from collections.abc import Mapping, Sequence

MASK = "***"
_SECRET_NAME = re.compile(
    r"(api|access|private|wandb|auth)[-_]?keys?$|(?<!stop-)(?<!eos-)token$|secret|passw|credential",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_JSON_FIELD = re.compile(r'("([\w.-]+)"\s*:\s*)"((?:[^"\\]|\\.)*)"')


def _masked(name: str, value: str) -> str:
    if value and _SECRET_NAME.search(name):
        return MASK
    value = _JSON_FIELD.sub(lambda m: f'{m[1]}"{_masked(m[2], m[3])}"', value)
    return _URL_LOGIN.sub(MASK, value)


def mask_env(env: Mapping[str, str | None]) -> dict[str, str]:
    return {name: _masked(name, value) for name, value in env.items() if value is not None}


def mask_argv(argv: Sequence[str]) -> list[str]:
    masked, flag = [], ""
    for arg in argv:
        if arg.startswith("--"):
            name, equals, value = arg.partition("=")
            masked.append(name + equals + _masked(name, value))
            flag = "" if equals else name
        else:
            masked.append(_masked(flag, arg))
    return masked
