"""Changes to other modules, made without importing them."""

import functools
import importlib.machinery
import sys
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

Function = Callable[..., Any]
_Patch = TypeVar("_Patch", bound=Callable[[Any], None])

_waiting: defaultdict[str, list[Callable[[ModuleType], None]]] = defaultdict(list)


def around(owner: object, name: str) -> Callable[[Function], None]:
    """Replaces `owner.name` with the decorated function, which is given the original first."""

    def replace(replacement: Function) -> None:
        original = getattr(owner, name)

        @functools.wraps(original, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, call)

    return replace


def on_import(*names: str) -> Callable[[_Patch], _Patch]:
    """Calls the decorated function with each of these modules, as soon as it has been run."""

    def register(patch: _Patch) -> _Patch:
        for name in names:
            if name in sys.modules:
                patch(sys.modules[name])
            else:
                _waiting[name].append(patch)
        return patch

    return register


def watch_imports() -> None:
    @around(importlib.machinery.SourceFileLoader, "exec_module")
    def _(original: Function, loader: object, module: ModuleType) -> None:
        original(loader, module)
        for patch in _waiting.pop(module.__name__, ()):
            patch(module)


def nothing(*args: object, **kwargs: object) -> None:
    pass


def always(value: object) -> Function:
    return lambda *args, **kwargs: value
