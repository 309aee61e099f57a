"""Finds the statements in which one tree of SGLang differs from another."""

import ast
import difflib
import filecmp
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from splitrig.conformance._plugin.probes import FUNCTIONS, statements

_GENERATED = ("__pycache__", "_version.py")
_CONTEXT = 2000  # characters


@dataclass(frozen=True)
class Statement:
    """A statement in a function, which is new or has changed."""

    file: str  # within the package
    line: int
    column: int
    context: str  # its file, the names and conditions around it, and its own first line


@dataclass
class Change:
    """All that differs between two trees."""

    statements: list[Statement] = field(default_factory=list)
    # The files that have other changes: statements that are gone, code outside functions, kernels.
    unmeasured: list[str] = field(default_factory=list)


def change_between(old: Path, new: Path) -> Change:
    """Compare two folders of the package ``sglang``. Comments and layout are no change."""
    change = Change()
    for name in sorted({*_files(old), *_files(new)}):
        before, after = old / name, new / name
        if before.is_file() and after.is_file() and filecmp.cmp(before, after, shallow=False):
            continue
        try:
            changed, more = _compare(before, after, name) if name.endswith(".py") else ([], True)
        except (SyntaxError, ValueError, RecursionError):  # an engine that imports it will say so
            changed, more = [], True
        change.statements += changed
        change.unmeasured += [name] if more else []
    return change


def _files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Yield the names of the files below a folder, without those that Python or a build has made.

    Links are followed, unless they lead back to a folder ``above``.
    """
    for path in (path for path in folder.iterdir() if path.name not in _GENERATED):
        if path.is_file():
            yield path.name
        elif path.is_dir() and path.resolve() not in (within := (*above, folder.resolve())):
            yield from (f"{path.name}/{name}" for name in _files(path, within))


def _compare(before: Path, after: Path, name: str) -> tuple[list[Statement], bool]:
    """Return the changed statements of one file, and whether anything else in it has changed."""
    sources = [path.read_bytes() if path.is_file() else b"" for path in (before, after)]
    old, new = trees = [ast.parse(source) for source in sources]
    functions = [list(_functions(t, s.splitlines())) for t, s in zip(trees, sources, strict=True)]
    same = {text for text, _ in functions[0]} & {text for text, _ in functions[1]}
    for function in (function for own in functions for text, function in own if text in same):
        function.body = []  # most are, and comparing them would take most of the time
    was, now = ([block[at] for block, at in statements(tree)] for tree in trees)
    places = {**dict(_places(old)), **dict(_places(new))}
    keys = [[(places[own], _head(own)) for own in side] for side in (was, now)]
    edits = difflib.SequenceMatcher(None, keys[0], keys[1], autojunk=False).get_opcodes()
    changed = {own for how, _, _, start, end in edits if how != "equal" for own in now[start:end]}
    removed = any(how == "delete" for how, *_ in edits)
    found = [
        Statement(name, own.lineno, own.col_offset, context[:_CONTEXT].lower())
        for own, context in _contexts(new, name, sources[1].splitlines())
        if own in changed
    ]
    return found, removed or _outside(old, was) != _outside(new, now)


def _functions(
    node: ast.AST, lines: list[bytes], within: tuple[str, ...] = ()
) -> Iterator[tuple[object, ast.FunctionDef | ast.AsyncFunctionDef]]:
    """Yield each function of a module and of its classes, after its class and its text."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, FUNCTIONS):
            yield (within, *lines[child.lineno - 1 : child.end_lineno]), child
        elif isinstance(child, ast.ClassDef):
            yield from _functions(child, lines, (*within, child.name))


def _places(node: ast.AST, above: tuple[str, ...] = ()) -> Iterator[tuple[ast.AST, object]]:
    """Yield each statement with the kinds of block that it is in, such as a body and an else."""
    for block, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else ():
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield child, (*above, block)
                yield from _places(child, (*above, block))


def _head(node: object) -> object:
    """Return a value that is equal for statements that are the same, apart from their blocks."""
    if isinstance(node, list):
        return tuple(_head(item) for item in node if not isinstance(item, ast.stmt))
    if isinstance(node, ast.AST):
        return type(node), *(_head(value) for _, value in ast.iter_fields(node))
    return repr(node)


def _outside(tree: ast.Module, measured: list[ast.stmt]) -> list[object]:
    """Return the heads of a module's other statements, without its docstrings."""
    inner = set(measured)
    return [
        _head(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.stmt) and node not in inner
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
    ]


def _contexts(node: ast.AST, around: str, lines: list[bytes]) -> Iterator[tuple[ast.stmt, str]]:
    """Yield each statement below a node, with the first lines of itself and of those around it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            if child in getattr(node, "orelse", [])[:1]:  # from here, its condition does not hold
                around = around.rpartition("\n")[0]
            context = f"{around}\n{lines[child.lineno - 1].decode(errors='replace')}"
            yield child, context
            yield from _contexts(child, context, lines)
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from _contexts(child, around, lines)
