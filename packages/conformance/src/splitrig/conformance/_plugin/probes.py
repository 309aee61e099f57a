"""Marks which of some statements of SGLang an engine executes.

The engines import this file as ``sitecustomize``, before any of SGLang. Each statement that
``PLACES`` lists then sets its own byte in a file. Modules with none of them load as usual.
"""

import ast
import builtins
import importlib.machinery
import importlib.util
import json
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Names a JSON file: the path, line and column of each statement. It lacks our usual prefix, since
# the process that imports SGLang for all engines gets no such variable.
PLACES = "PROBES_OF_SPLITRIG"
HITS = "SPLITRIG_HITS"  # names the file of one fleet's bytes
AT_IMPORT = "import"  # that file for a process of no one fleet; it lies beside the other

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_PROBE = "__splitrig_hit__"

_hits: Any = bytearray()


def statements(node: ast.AST, in_function: bool = False) -> Iterator[tuple[list[ast.stmt], int]]:
    """Yield the block and index of each statement in a function's body that does something.

    Kernels are left out, as their source is compiled and never executed.
    """
    if isinstance(node, FUNCTIONS):
        if any(ast.unparse(getattr(d, "func", d)).endswith("jit") for d in node.decorator_list):
            return
        in_function = True
    for _, value in ast.iter_fields(node):
        for at, child in enumerate(value if isinstance(value, list) else ()):
            if in_function and isinstance(child, ast.stmt) and not _is_inert(child):
                yield value, at
            if isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                yield from statements(child, in_function)


def _is_inert(statement: ast.stmt) -> bool:
    """Tell whether a statement is a docstring or a mere declaration."""
    if isinstance(statement, ast.Expr):
        return isinstance(statement.value, ast.Constant)
    if isinstance(statement, ast.AnnAssign):
        return statement.value is None
    return isinstance(statement, ast.Global | ast.Nonlocal)


def probed(path: str, numbers: dict[tuple[int, int], int]) -> Any:
    """Compile a file, with a probe before the statement at each line and column in ``numbers``."""
    tree = ast.parse(Path(path).read_bytes(), path)
    for block, at in reversed(list(statements(tree))):
        if (number := numbers.get((block[at].lineno, block[at].col_offset))) is not None:
            probe = ast.parse(f"{_PROBE}({number})").body[0]
            block.insert(at, ast.increment_lineno(probe, block[at].lineno - 1))
    return compile(tree, path, "exec", dont_inherit=True)


def _hit(number: int) -> None:
    _hits[number] = 1


def register() -> None:
    """Mark from now on in the file of this process's fleet. This is SGLang's entry point."""
    global _hits
    path = os.environ.get(HITS) or Path(os.environ[PLACES]).with_name(AT_IMPORT)
    with Path(path).open("a+b") as file:
        file.truncate(len(_hits))
        _hits = mmap.mmap(file.fileno(), 0)


def _install() -> None:
    """Have the import system compile the listed files with their probes."""
    global _hits
    places = json.loads(Path(os.environ[PLACES]).read_bytes())
    files: dict[str, dict[tuple[int, int], int]] = {}
    for number, (path, line, column) in enumerate(places):
        files.setdefault(path, {})[line, column] = number
    _hits = bytearray(len(places) + 1)  # an empty file cannot be mapped
    register()
    vars(_hit)["_dynamo_marked_constant"] = True  # torch.compile then calls it, and traces on
    vars(builtins)[_PROBE] = _hit
    loader: Any = importlib.machinery.SourceFileLoader
    usual: Callable[..., Any] = loader.get_code
    loader.get_code = lambda self, name: (
        probed(self.path, files[self.path]) if self.path in files else usual(self, name)
    )


if __name__ == "sitecustomize":
    _install()
    _others = [folder for folder in sys.path if folder != str(Path(__file__).parent)]
    if (_hidden := importlib.machinery.PathFinder.find_spec(__name__, _others)) and _hidden.loader:
        _hidden.loader.exec_module(importlib.util.module_from_spec(_hidden))
