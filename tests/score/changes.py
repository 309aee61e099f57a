"""Lists the statements of SGLang's disaggregation code, and draws one-line changes to them."""

import ast
import copy
import functools
import random
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from splitrig.conformance._plugin.probes import statements

PACKAGE = "sglang.srt.disaggregation"
LEFT_OUT = ("encoder", "mori", "ascend", "fake")  # other hardware, and other servers
HITS = "_score_hits_"

_TELEMETRY = re.compile(
    r"logger|logging|warnings|metric|time_stats|trace|nvtx|set_time_batch|set_schedule_time"
)
_OFF_BY_ONE = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}


@dataclass(frozen=True)
class Change:
    """One statement's replacement."""

    name: str  # its file and line, and a checksum of what is there now, as in utils.py:120:9f3c
    kind: str
    number: int  # of the statement
    old: str
    new: ast.stmt

    def __str__(self):
        new = "(gone)" if self.kind == "dropped" else _head(self.new)
        return f"{self.name} {self.kind}: {self.old}  ->  {new}"


class Source:
    """The package in one copy of SGLang. Its statements are numbered in a fixed order."""

    def __init__(self, sglang):
        folder = Path(sglang, *PACKAGE.split(".")[1:])
        names = sorted(str(file.relative_to(folder)) for file in folder.rglob("*.py"))
        self.files = {name: folder / name for name in names if not name.startswith(LEFT_OUT)}
        self.statements = [
            (name, place, block[at])
            for name in self.files
            for place, (block, at) in enumerate(statements(self._parse(name)))
        ]

    def _parse(self, name):
        return ast.parse(self.files[name].read_bytes())

    def _compile(self, name, tree):
        module = f"{PACKAGE}.{name.removesuffix('.py').replace('/', '.')}"
        code = compile(ast.fix_missing_locations(tree), self.files[name], "exec")
        return {module.removesuffix(".__init__"): code}

    def probed(self):
        """Return each module's code, in which a statement first sets its own byte in ``HITS``."""
        modules, first = {}, 0
        for name in self.files:
            places = list(statements(tree := self._parse(name)))
            for number, (block, at) in reversed(list(enumerate(places, first))):
                probe = ast.parse(f"{HITS}[{number}] = 1").body[0]
                block.insert(at, ast.increment_lineno(probe, block[at].lineno - 1))
            modules |= self._compile(name, tree) if places else {}
            first += len(places)
        return modules

    def changed(self, change):
        """Return the code of the one module that a change is in."""
        name, place, _ = self.statements[change.number]
        block, at = list(statements(tree := self._parse(name)))[place]
        block[at] = change.new
        return self._compile(name, tree)

    def draw(self, seed, executed):
        """Yield changes to these statements: each statement is as likely, and then each kind.

        A statement's place in the order depends on the seed alone, so a run that executes a few
        others draws nearly the same changes.
        """
        chances = {n: random.Random(f"{seed} {n}") for n in sorted(executed)}
        for number in sorted(chances, key=lambda n: chances[n].random()):
            name, _, statement = self.statements[number]
            edits = {} if _is_telemetry(statement) else _edits(statement)
            if edits:
                kind = chances[number].choice(sorted(edits))
                new = ast.copy_location(chances[number].choice(edits[kind])(), statement)
                mark = zlib.crc32(ast.unparse(new).encode()) % 2**16
                yield Change(
                    f"{name}:{statement.lineno}:{mark:04x}", kind, number, _head(statement), new
                )


def _is_telemetry(statement):
    """Tell whether a statement only logs, traces or keeps metrics."""
    if isinstance(statement, ast.If):
        return all(map(_is_telemetry, (*statement.body, *statement.orelse)))
    subject = re.split(r"\(| [-+]?= ", ast.unparse(statement), maxsplit=1)[0]
    return _can_be_dropped(statement) and bool(_TELEMETRY.search(subject.lower()))


def _can_be_dropped(statement):
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Call | ast.Await)
    return isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign)


def _head(statement):
    return ast.unparse(statement).partition("\n")[0]


def _expressions(node):
    """Yield a statement and its own expressions, without annotations and messages."""
    yield node
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns", "msg", "handlers"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and not isinstance(child, ast.stmt | ast.JoinedStr):
                    yield from _expressions(child)


def _edits(statement):
    """Return, by kind, the functions that each make one changed copy of a statement."""

    def with_field(index, field, value):
        changed = copy.deepcopy(statement)
        setattr(list(_expressions(changed))[index], field, value)
        return changed

    edits = {}
    if _can_be_dropped(statement):  # in this form it keeps its variables, so closures still fit
        edits["dropped"] = [lambda: ast.If(ast.Constant(False), [statement], [])]
    for index, node in enumerate(_expressions(statement)):
        for kind, field, value in _edits_of(node):
            edits.setdefault(kind, []).append(functools.partial(with_field, index, field, value))
    return edits


def _edits_of(node):
    """Yield the kind, the field and the new value of each change to one expression."""
    if isinstance(node, ast.If | ast.While | ast.IfExp):
        yield "negated", "test", ast.UnaryOp(ast.Not(), node.test)
    elif isinstance(node, ast.comprehension) and node.ifs:
        yield "negated", "ifs", [ast.UnaryOp(ast.Not(), node.ifs[0]), *node.ifs[1:]]
    elif isinstance(node, ast.BoolOp):
        yield "and/or swapped", "op", ast.Or() if isinstance(node.op, ast.And) else ast.And()
    elif isinstance(node, ast.Constant) and type(node.value) is int:
        yield from (("number off by one", "value", node.value + off) for off in (-1, 1))
    elif isinstance(node, ast.Compare):
        for at, op in enumerate(node.ops):
            if other := _OFF_BY_ONE.get(type(op)):
                yield "bound off by one", "ops", [*node.ops[:at], other(), *node.ops[at + 1 :]]
