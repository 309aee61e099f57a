"""An SGLang plugin that gives imported functions other code, so that one import serves all runs."""

import importlib
import marshal
import mmap
import os
import types
from pathlib import Path

from splitrig.pdserver import hooks

VARIABLE = "SPLITRIG_SCORE"  # a folder with the modules' new code, and the bytes that probes set

_WRAPPERS = (types.FunctionType, classmethod, staticmethod, property)
_WRAPPED = ("__wrapped__", "fget", "fset")


def _functions(thing, module, seen):
    """Yield the functions of a module that can be reached from a thing, also inside wrappers."""
    if id(thing) in seen:
        return
    seen[id(thing)] = thing
    within = [getattr(thing, name, None) for name in _WRAPPED if isinstance(thing, _WRAPPERS)]
    if isinstance(thing, types.FunctionType):
        within += [cell.cell_contents for cell in thing.__closure__ or () if _is_filled(cell)]
        if thing.__globals__ is vars(module):
            yield thing
    elif thing is module or (isinstance(thing, type) and thing.__module__ == module.__name__):
        within += vars(thing).values()
    for inner in within:
        yield from _functions(inner, module, seen)


def _is_filled(cell):
    return cell != types.CellType()


def _codes(code):
    """Yield a module's code, and that of every class and function in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def swap(module, code):
    """Give each function of a module the one of the same name and line in other code."""
    new = {(own.co_qualname, own.co_firstlineno): own for own in _codes(code)}
    for function in list(_functions(module, module, {})):
        old = function.__code__
        function.__code__ = new.get((old.co_qualname, old.co_firstlineno), old)


@hooks.plugin("splitrig_score")
def register():
    folder = Path(os.environ[VARIABLE])
    with (folder / "hits").open("r+b") as file:
        hits = mmap.mmap(file.fileno(), 0)
    for name, code in marshal.loads((folder / "code").read_bytes()).items():
        module = importlib.import_module(name)
        module._score_hits_ = hits
        swap(module, code)
