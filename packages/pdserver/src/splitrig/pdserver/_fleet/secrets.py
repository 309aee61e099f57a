"""Masks secrets in what is printed or recorded. They are learnt by name, then sought by value."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

MASK = "***"
_SECRET_NAME = re.compile(
    r"(^--|[-_.]|api|access|private|wandb|auth|licen[sc]e|(?-i:[a-z](?=K)))keys?([-_]\w{1,2})?$"
    r"|token$|token_(read|write)|[-_](pat|pwd|pass|auth)$|^(pass|sig|auth)$"
    r"|secret|passw|passphrase|credential|authorization|cookie|signature$",
    re.IGNORECASE,
)
# Keys that name a column or a cache entry, and a model's tokens.
_LOOKALIKE = re.compile(
    r"(^|[-_])((input|label|prompt|metadata|tool|reward|multimodal|routing|cache|extra|graph)[-_]keys?"
    r"|(stop|[be]os|pad|unk|per|first)[-_]token)$",
    re.IGNORECASE,
)
# What leads up to a secret, with its name if it has one; and the secret.
_IN_LOGS = [
    (
        r"""(?<![\w.-])(?P<name>[\w.-]+)\\*["']? ?[:=] *(?P<escape>\\*)(?P<quote>["'])""",
        r"(?:\\(?!(?P=quote))|(?!(?P=escape)(?P=quote))(?:\\.|.)){1,4096}",
    ),
    (r"\bBearer ", r"[^\s\"'\\]+"),
    (r"(?i:authorization)[=:] ?Basic ", r"[^\s\"',]+"),
    (r"(?<![^?&\s,;=\"'(])(?P<name>[\w.-]+)=(?!None\b)", r"[^&\s\"']+"),
    (r"""(?<![\w-])(?P<name>--[\w-]+)(?: +|["'], ?["'])""", r"""[^\s"'-][^\s"']*"""),
    ("://", r"(?:[^/\s\"']+|[^/\s\"':\[]*:(?!\d+/)[^\s\"'@]{1,256})(?=@)"),
]
# A header, or YAML. A log has too much prose of this shape, such as `#token: 4096`.
_IN_SETTINGS = [
    *_IN_LOGS,
    (r"(?<![\w.-])(?P<name>[\w.-]+): +(?:(?:Bearer|Basic|Token) )?", r"[^\s\"'\\,{}\[]+"),
]
_FLAG = re.compile(r"(--[^=\s]*[=\s]?)(.*)", re.DOTALL)
_SWITCHES = {"true", "false", "none", "null"}
_SHORTEST = 4  # anything shorter turns up in other text by chance
_SHORTEST_INHERITED = 8  # a variable that nobody gave us may be a switch, or a placeholder
_LONGEST_USER = 16
_PIECE_BYTES = 2**20


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) and not _LOOKALIKE.search(name))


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
    inner = set(_in_json(value, _is_secret(name)))
    found |= inner
    if value and _is_secret(name):
        found.add(value)
        return MASK
    return Secrets(inner).scrub(_by_name(value, _IN_SETTINGS, found))


def _words(argv: Sequence[Any], flag: str, found: set[str]) -> Iterator[Any]:
    for arg in argv:
        if isinstance(arg, str) and (match := _FLAG.match(arg)):
            yield match[1] + masked(match[2], match[1].rstrip("= "), found)
            flag = "" if match[2] else match[1]
        else:
            yield masked(arg, flag, found)


def _in_json(text: str, secret: bool) -> Iterator[str]:
    """All that stands below a secret's name, be it a list, a number or further JSON."""
    pending: list[tuple[object, bool]] = []
    with contextlib.suppress(ValueError, RecursionError):
        pending += [(json.loads(text), secret)] if text.lstrip()[:1] in "{[" else []
    for value, below in pending:
        if isinstance(value, dict):
            pending += [(item, below or _is_secret(key)) for key, item in value.items()]
        elif isinstance(value, list):
            pending += [(item, below) for item in value]
        elif below and type(value) in (str, int):
            yield str(value)
        elif isinstance(value, str):
            yield from _in_json(value, False)


def _by_name(text: str, shapes: list[tuple[str, str]], found: set[str]) -> str:
    """Only a secret's value is read: a harmless one may be long, and hold further names."""
    for lead, value in shapes:
        whole, done = re.compile(f"{lead}(?P<value>{value})"), 0
        kept: list[str] = []
        for start in re.finditer(lead, text):
            named = start.start() >= done and _is_secret(start.groupdict().get("name", "secret"))
            if named and (match := whole.match(text, start.start())):
                found.update(_of_login(match["value"]) if lead == "://" else [match["value"]])
                kept += [text[done : match.start("value")], MASK]
                done = match.end()
        text = "".join([*kept, text[done:]])
    return text


def _of_login(login: str) -> list[str]:
    """A program may log the password alone. A short login that has none is a user's name."""
    _, colon, password = login.partition(":")
    return [login, password] if colon else [login] * (len(login) > _LONGEST_USER)


def _spellings(secrets: Iterable[str]) -> list[str]:
    """As Python, JSON or a URL would write them, also one within another. Longest first."""
    forms = {part for secret in set(secrets) for part in (secret, *secret.splitlines())}
    forms = {form for form in forms if form.lower() not in _SWITCHES}
    forms |= {url for form in forms for url in (unquote(form), quote(os.fsencode(form), safe=""))}
    for _ in range(2):
        forms |= {quoted[1:-1] for form in forms for quoted in (repr(form), json.dumps(form))}
    return sorted((form for form in forms if len(form.strip()) >= _SHORTEST), key=len, reverse=True)


class Secrets(set[str]):
    """Those that are known. Give it to ``masked`` as ``found``, and it learns more."""

    @classmethod
    def inherited(cls, environ: Mapping[str, str]) -> Self:
        """Those among the variables that every child gets. A file's path is none."""
        found: set[str] = set()
        for name, value in environ.items():
            if not os.path.lexists(value):
                masked(value, name, found)
        return cls(secret for secret in found if len(secret) >= _SHORTEST_INHERITED)

    def scrub(self, value: Any) -> Any:
        """For text in which no name tells of a secret, or for all the text of lists and dicts."""
        forms = _spellings(self)

        def without(item: Any) -> Any:
            if isinstance(item, dict):
                return {key: without(inner) for key, inner in item.items()}
            if isinstance(item, list):
                return [without(inner) for inner in item]
            for form in forms if isinstance(item, str) else ():
                item = item.replace(form, MASK)
            return item

        return without(value) if forms else value

    def scrub_log(self, text: str) -> str:
        """Programs log their settings, so here a name tells of a secret too."""
        return _by_name(self.scrub(text), _IN_LOGS, set())

    def scrub_file(self, path: Path) -> None:
        """Overwrite each with stars, in place: a log may be huge, and its disk full."""
        if not (forms := [os.fsencode(form) for form in _spellings(self)]):
            return
        overlap = max(map(len, forms))
        with path.open("r+b", buffering=0) as file:
            for start in range(0, path.stat().st_size, _PIECE_BYTES):
                piece = os.pread(file.fileno(), _PIECE_BYTES + overlap, start)
                for form in forms:
                    at = -1
                    while (at := piece.find(form, at + 1)) >= 0:
                        os.pwrite(file.fileno(), b"*" * len(form), start + at)
