"""Hooks for plugins that run inside SGLang. One that cannot be applied, or fails, ends the engine.

SGLang itself would only log that, and serve on. Here the process writes a marked line to its log
and exits, and the harness turns that line into an ``UnfitError``::

    @hooks.plugin("my_plugin")  # the name of its entry point in ``sglang.srt.plugins``
    def register():
        hooks.after(count_step, "sglang.srt.managers.scheduler.Scheduler.run_batch")

Give several targets where releases spell one differently: the first that exists is hooked.
This module runs in the engine's interpreter, so it needs only Python 3.10's standard library.
"""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

__all__ = ["after", "around", "before", "exists", "ours", "plugin", "replace", "require", "theirs"]

EXPECTED = "SPLITRIG_PLUGINS"  # the names of those that must say that they are in place
RELEASE = "SPLITRIG_RELEASE"  # a checkout of SGLang does not know its own version
FAILED = "splitrig: a hook failed: "
IN_PLACE = "splitrig: in place: "

_Function = Callable[..., Any]
_LONGEST_CAUSE = 500
_MISSING: Any = object()
_THEIRS = "_raised_by_sglang"

_unapplied: list[tuple[str, str, object]] = []  # each hook, its target, and what stood there
_unannounced: list[str] = []


def plugin(name: str) -> Callable[[Callable[[], None]], Callable[[], None]]:
    """Return a decorator for a plugin's entry point, the function that registers its hooks.

    If that function fails, the engine ends. If it succeeds, the log says that the plugin is in
    place.
    """

    def decorate(register: Callable[[], None]) -> Callable[[], None]:
        """Wrap the entry point."""

        @functools.wraps(register)
        def guarded() -> None:
            """Register the plugin's hooks, and end the engine if that fails."""
            try:
                with ours(f"the plugin {name}"):
                    register()
                    if name in os.environ.get(EXPECTED, "").split(","):
                        _registry()
                        _unannounced.append(name)
            except Exception:  # a module of SGLang's does not import, which is SGLang's own fault
                _exit(traceback.format_exc(), 1)

        return guarded

    return decorate


def before(hook: _Function, *targets: str) -> None:
    """Hook a target so that ``hook(*args, **kwargs)`` is called before it.

    The hook may return ``(args, kwargs)`` for the target to get instead.
    """
    _register("BEFORE", hook, targets)


def after(hook: _Function, *targets: str) -> None:
    """Hook a target so that ``hook(result, *args, **kwargs)`` is called after it.

    Anything but None that the hook returns replaces the result.
    """
    _register("AFTER", hook, targets)


def around(hook: _Function, *targets: str) -> None:
    """Hook a target so that ``hook(original, *args, **kwargs)`` is called in its place.

    What the original raises is passed on.
    """
    _register("AROUND", hook, targets)


def replace(hook: _Function, *targets: str) -> None:
    """Hook a target so that ``hook(*args, **kwargs)`` is called in its place."""
    _register("REPLACE", hook, targets)


def exists(target: str) -> bool:
    """Tell whether there is anything by this dotted name. Its module is imported."""
    return _find(target) is not _MISSING


def require(what: str, *targets: str) -> str:
    """Return the first of the dotted names that exists. If none does, end the engine."""
    if (target := next(filter(exists, targets), None)) is None:
        _fail(what, f"it has no {' and no '.join(targets)}")
    return target


@contextlib.contextmanager
def ours(what: str) -> Iterator[None]:
    """End the engine if the block raises. Hooks run in such a block; use it for callbacks."""
    try:
        yield
    except Exception as error:
        if hasattr(error, _THEIRS):
            raise
        _fail(what, f"{type(error).__name__}: {error}", traceback.format_exc())


@contextlib.contextmanager
def theirs() -> Iterator[None]:
    """Mark a hook's call into SGLang, so that what it raises is passed on as SGLang's own."""
    try:
        yield
    except Exception as error:
        vars(error)[_THEIRS] = True
        raise


def _find(target: str) -> Any:
    """Return the object with this dotted name, importing its module, or ``_MISSING``.

    Unlike ``pkgutil.resolve_name``, this does not take a broken module for a missing one.
    """
    found, path = None, ""
    for name in target.split("."):
        in_package = not path or (inspect.ismodule(found) and hasattr(found, "__path__"))
        path = f"{path}.{name}" if path else name
        if in_package and (path in sys.modules or importlib.util.find_spec(path)):
            with theirs():
                found = importlib.import_module(path)
        elif not hasattr(found, name):
            return _MISSING
        else:  # a method may be a new object each time it is looked up
            found = inspect.getattr_static(found, name, None) or getattr(found, name)
    return found


def _within(block: Callable[[], Any], function: _Function) -> _Function:
    """Return a function, plain or async, wrapped so that each call runs in a context manager."""

    async def awaited(*args: Any, **options: Any) -> Any:
        """Await the function within the context manager."""
        with block():
            return await function(*args, **options)

    def called(*args: Any, **options: Any) -> Any:
        """Call the function within the context manager."""
        with block():
            return function(*args, **options)

    return awaited if inspect.iscoroutinefunction(function) else called


def _register(kind: str, hook: _Function, targets: tuple[str, ...]) -> None:
    """Register a hook with SGLang on the first target that exists, guarded against its errors."""
    named = getattr(hook, "func", hook)  # of a partial
    name = f"{named.__module__}.{named.__qualname__}"
    target = require(f"the hook {name}", *targets)
    what = f"the hook {name} on {target}"
    guarded = _within(functools.partial(ours, what), hook)

    def wrapping(original: _Function, /, *args: Any, **options: Any) -> Any:
        """Call an ``around`` hook, and mark what the original raises as SGLang's own error."""
        return guarded(_within(theirs, original), *args, **options)

    with ours(what):
        registry = _registry()
        called = wrapping if kind == "AROUND" else guarded
        registry.HookRegistry.register(target, called, registry.HookType[kind])
    _unapplied.append((what, target, _find(target)))


@functools.cache
def _registry() -> Any:
    """Return SGLang's hook registry, patched to check our hooks after it has applied them."""
    module = importlib.import_module("sglang.srt.plugins.hook_registry")
    apply = module.HookRegistry.apply_hooks

    def apply_and_check() -> None:
        """Apply the hooks, end the engine if one of ours did not take, and announce the plugins."""
        apply()
        for what, target, original in _unapplied:
            if _find(target) is original:
                _fail(what, "SGLang did not apply it")
        _say("".join(f"\n{IN_PLACE}{name}" for name in _unannounced))
        _unapplied.clear()
        _unannounced.clear()

    # For each hook, SGLang searches all modules for imports of its target. No method has any.
    if search := getattr(module, "_propagate_patch", None):
        vars(module)["_propagate_patch"] = lambda old, new, owner: (
            0 if isinstance(owner, type) else search(old, new, owner)
        )
    module.HookRegistry.apply_hooks = staticmethod(apply_and_check)
    return module


def _fail(what: str, cause: str, details: str = "") -> NoReturn:
    """End the engine with status 3, after logging the marked line that says which hook failed."""
    release = os.environ.get(RELEASE) or getattr(sys.modules.get("sglang"), "__version__", "?")
    cause = " ".join(cause.split())[:_LONGEST_CAUSE]
    _exit(f"{details}\n{FAILED}{what} does not work with SGLang {release}: {cause}", 3)


def _exit(text: str, status: int) -> NoReturn:
    """Log a text and end the process at once, from any thread and past SGLang's handlers."""
    try:
        _say(text)
    finally:
        os._exit(status)


def _say(text: str) -> None:
    """Write a text to stderr in one write, as all the engine's processes share the log."""
    if text:
        os.write(2, f"{text}\n".encode(errors="backslashreplace"))
