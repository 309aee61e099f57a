"""How the score draws and applies its changes, on a small stand-in for SGLang's package."""

import itertools
import sys
import types
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).with_name("score")))

from changes import HITS, PACKAGE, Source
from swap import swap

CODE = """
def wrapped(function):
    return lambda *args: function(*args)

class Queue(list):
    def __init__(self):
        "Nothing is in it."
        super().__init__()

    @wrapped
    def take(self, most):
        logger.info("taking")
        if most > 0 and self:
            return self[:most]
        return None
"""


@pytest.fixture
def source(tmp_path):
    folder = tmp_path.joinpath(*PACKAGE.split(".")[1:])
    (folder / "fake").mkdir(parents=True)
    for name in ("queue.py", "fake/conn.py"):
        (folder / name).write_text(CODE)
    return Source(tmp_path)


def imported_with(modules, hits=None):
    module = types.ModuleType("queue")
    exec(CODE, vars(module))
    vars(module).update({HITS: hits, "logger": types.SimpleNamespace(info=str)})
    swap(module, *modules.values())
    return module


def test_probes_mark_the_statements_that_run(source):
    hits = bytearray(len(source.statements))
    assert imported_with(source.probed(), hits).Queue().take(1) is None
    lines = [s.lineno for (_, _, s), hit in zip(source.statements, hits, strict=True) if hit]
    assert (len(hits), lines) == (6, [8, 12, 13, 15])


def test_a_seed_decides_the_changes_whatever_else_is_executed(source):
    def names(seed, executed):
        return [change.name for change in source.draw(seed, executed)]

    assert names(0, range(6)) == names(0, range(6))
    assert set(names(0, [3])) < set(names(0, range(6)))
    assert {name.split(":")[1] for seed in range(9) for name in names(seed, range(6))} == {
        "8",
        "13",
    }


def test_each_change_takes_effect_in_code_that_is_imported_already(source):
    def answers(change):
        queue = imported_with(source.changed(change)).Queue()
        empty = queue.take(1)
        queue.extend("ab")
        return str([empty, *(queue.take(most) for most in (0, 1))])

    drawn = itertools.chain.from_iterable(source.draw(seed, range(6)) for seed in range(40))
    seen = {change.kind: answers(change) for change in drawn}
    assert seen.pop("dropped") == "[None, None, ['a']]"
    assert (len(seen), "[None, None, ['a']]" in seen.values()) == (4, False)
