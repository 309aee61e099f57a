"""From one row of a data file, whatever its format, to a prompt."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal

from splitrig.flows._assets.prompts.labels import final_answer, plain_number

MAX_CELL = 100_000  # characters

# In order of preference.
QUESTION_KEYS = ("question", "messages", "prompt", "problem")
LABEL_KEYS = ("label", "answer")


@dataclass(frozen=True)
class Prompt:
    """A question, the final answer that earns the reward, and the answer as the file gave it."""

    question: str
    label: str
    solution: str = field(default="", compare=False, repr=False)


class BadData(Exception):
    """What is wrong, and where in the file if that is known ("line 3")."""

    def __init__(self, problem: str, where: str = "") -> None:
        super().__init__(problem)
        self.where = where


def column(name: object) -> str:
    """A column's name without its case, padding or a header's closing colon."""
    return str(name).strip("\ufeff\u200b\xa0 \t\r\n:*").lower()


def names_both(names: Iterable[object]) -> bool:
    columns = set(map(column, names))
    return not columns.isdisjoint(QUESTION_KEYS) and not columns.isdisjoint(LABEL_KEYS)


def to_prompt(row: object) -> Prompt:
    if not isinstance(row, dict):
        raise BadData("a row must be an object with question and answer, or messages and label")
    key, question = _cell(row, QUESTION_KEYS)
    if key in ("messages", "prompt") and isinstance(question, str):
        question = _unpack(question)
    if isinstance(question, list):
        question = _last_user_turn(question)
    if not isinstance(question, str):
        raise BadData(f"{key} must be text or a list of messages")
    question = _tidy(question, key)
    key, answer = _cell(row, LABEL_KEYS)
    solution = _solution(key, answer)
    return Prompt(question, _label(key, solution), solution)


def _cell(row: dict[object, object], keys: tuple[str, ...]) -> tuple[str, object]:
    present = [(key, value) for key in keys for name, value in row.items() if column(name) == key]
    for key, value in present:
        if value is not None and not (isinstance(value, str) and not value.strip()):
            return key, value
    if present:
        raise BadData(f"{present[0][0]} is empty")
    found = ", ".join(map(str, row))[:200] or "nothing"
    raise BadData(f"no {' or '.join(keys[:2])} in this row; it has {found}")


def _unpack(text: str) -> object:
    """Messages that a table holds in one cell: as JSON, or as pandas prints them."""
    if not re.match(r"""\s*\[\s*\{\s*["']""", text):
        return text
    if len(text) > MAX_CELL:
        raise BadData(f"the messages are over the limit of {MAX_CELL:,} characters")
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of backslashes in LaTeX
            # NumPy prints an array with line breaks in place of commas.
            return ast.literal_eval(re.sub(r"\}\s*\n\s*\{", "}, {", text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise BadData("the messages in this cell are cut off, or are not valid JSON") from None


def _last_user_turn(messages: list[object]) -> str:
    for message in reversed(messages):
        if not isinstance(message, dict):
            raise BadData("each message must be an object with role and content")
        fields = {column(name): value for name, value in message.items()}
        if column(fields.get("role")) != "user":
            continue
        content = fields.get("content")
        texts = []
        for part in content if isinstance(content, list) else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            if not isinstance(text, str):
                raise BadData("the user's message must hold text, and only text")
            texts.append(text)
        return "\n".join(texts)
    raise BadData("no message has the role user")


def _tidy(text: str, key: str) -> str:
    if len(text) > MAX_CELL:
        raise BadData(f"{key} is over the limit of {MAX_CELL:,} characters")
    if re.search("[\0\ud800-\udfff]", text):
        raise BadData(f"{key} holds a NUL or half of a Unicode character")
    if not (text := re.sub(r"\r+\n?", "\n", text).strip()):
        raise BadData(f"{key} is empty")
    return text


def _solution(key: str, value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        raise BadData(f"{key} must be text or a number")
    if isinstance(value, float | Decimal):
        if not math.isfinite(value):
            raise BadData(f"{key} is {value}, not a number")
        return format(Decimal(str(value)).normalize(), "f")
    return _tidy(str(value), key)


def _label(key: str, solution: str) -> str:
    label = final_answer(solution)
    if not label:
        raise BadData(f"{key} has an empty final answer")
    if "\n" in label:
        raise BadData(f"{key} has several lines and no final answer; end it with '#### 42'")
    return plain_number(label)
