"""Putting back what a failed call has changed in its items."""

import collections
import contextlib
import dataclasses
import enum
import functools
import io
import os
import pickle
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, MappingView
from typing import Any, NamedTuple, NoReturn

from gpu_headroom._columns import is_array, is_table, is_tensor, library

_IMMUTABLE = frozenset({bool, bytes, complex, float, int, range, str, type(None)})
# These belong to the program, even where an item refers to one.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum, os.PathLike)
# Native, and with no state that a step could change.
_FROZEN = (re.Match, types.MappingProxyType, types.CodeType, weakref.ref, MappingView)
# Beyond so many objects of other libraries than the item's own lies the rest of the program.
_MOST_FOREIGN = 2


class CannotRetryError(RuntimeError):
    """A failed call may have changed an item in a way that cannot be undone."""


class _Place(NamedTuple):
    """Where a value lies in a batch."""

    #: The library of the outermost object that holds it. Items themselves are in none.
    owner: str | None = None
    foreign: int = 0

    def within(self, holder: object) -> "_Place":
        owner = self.owner or library(holder)
        is_record = dataclasses.is_dataclass(holder) or isinstance(holder, types.SimpleNamespace)
        return _Place(owner, self.foreign + (library(holder) != owner and not is_record))


class Snapshot:
    """Remembers a batch at every depth. The step gets the very objects, not copies of them."""

    def __init__(self, batch: Any) -> None:
        self._seen: dict[int, Any] = {}
        self._undo: list[Callable[[], object]] = []
        waiting = [(batch, _Place())]
        while waiting:
            value, place = waiting.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                members, is_object = self._remember(value, place)
                place = place.within(value) if is_object else place
                waiting += [(it, place) for it in members if type(it) not in _IMMUTABLE]

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _remember(self, value: Any, place: _Place) -> tuple[Iterable[Any], bool]:
        """Notes how to restore the value. Returns its members, and whether they are attributes."""
        if isinstance(value, list | collections.deque | set | dict):
            saved = dict(value) if isinstance(value, dict) else list(value)
            self._undo.append(lambda: _refill(value, saved))
            return (saved.values() if isinstance(saved, dict) else saved), False
        if isinstance(value, tuple | frozenset):
            return value, False
        if is_tensor(value):
            self._undo.append(_remember_tensor(value))
        elif library(value) == "numpy":
            if is_array(value) and value.flags.writeable:
                self._undo.append(_remember_array(value))
                return (value.flat if value.dtype == object else ()), False
        elif hasattr(value, "iloc"):
            self._undo.append(_remember_frame(value))
            table = value.to_frame() if value.ndim == 1 else value
            return table.loc[:, table.dtypes == "object"].to_numpy().flat, False
        elif isinstance(value, io.IOBase) and not value.closed and value.seekable():
            position = value.tell()
            self._undo.append(lambda: _refuse(value) if value.closed else value.seek(position))
        elif isinstance(value, Iterator):
            self._undo += [] if place.owner else [lambda: _refuse(value)]
        elif isinstance(value, bytearray):
            self._undo.append(functools.partial(value.__setitem__, slice(None), bytes(value)))
        elif isinstance(value, memoryview):
            return (() if value.readonly else [value.obj]), False
        elif library(value) == "PIL" and hasattr(value, "getpixel"):
            self._undo.append(_remember_image(value))
        elif not (_is_beyond_reach(value) or place.foreign >= _MOST_FOREIGN):
            return self._remember_object(value, is_item=place.owner is None), True
        return (), False

    def _remember_object(self, value: Any, *, is_item: bool) -> list[Any]:
        slots = [it for kind in type(value).__mro__ for it in vars(kind).get("__slots__", ())]
        saved = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        saved = {name: member for name, member in saved.items() if not name.startswith("__")}
        self._undo += [functools.partial(object.__setattr__, value, *it) for it in saved.items()]
        if hasattr(value, "__dict__"):
            return [vars(value), *saved.values()]
        if slots:
            return list(saved.values())
        if (before := _pickled(value)) is not None:
            self._undo.append(lambda: _pickled(value) == before or _refuse(value))
        elif is_item:
            self._undo.append(lambda: _refuse(value))
        return []


def _is_beyond_reach(value: object) -> bool:
    is_immutable = is_table(value) or library(value) in ("jax", "jaxlib", "datetime", "PIL")
    return is_immutable or isinstance(value, _FROZEN + _NOT_DATA) or callable(value)


def _refill(container: Any, saved: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, member in saved.items():
            container[key] = member
    else:
        (container.update if isinstance(container, set) else container.extend)(saved)


def _remember_array(array: Any) -> Callable[[], None]:
    saved = array.copy()

    def undo() -> None:
        if array.shape != saved.shape:
            array.shape = saved.shape
        array[...] = saved

    return undo


def _remember_tensor(tensor: Any) -> Callable[[], None]:
    torch = sys.modules["torch"]
    alias, needs_grad = tensor.detach(), tensor.requires_grad
    saved = alias.clone()
    gradient = tensor.grad.clone() if tensor.is_leaf and tensor.grad is not None else None

    def undo() -> None:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            if alias.layout != torch.strided or not torch.equal(alias, saved):
                alias.copy_(saved)
            if tensor.is_leaf:
                tensor.data = alias
                tensor.requires_grad_(needs_grad).grad = gradient

    return undo


def _remember_image(image: Any) -> Callable[[], None]:
    attributes = dict(vars(image))
    name = "_im" if "_im" in attributes else "im"
    if attributes.get(name) is not None:
        attributes[name] = attributes[name].copy()
        return lambda: _refill(vars(image), attributes)
    # It has yet to be decoded, which is the step's to do.
    file = attributes.get("filename") or attributes.get("fp")
    return lambda: _refill(vars(image), vars(sys.modules["PIL.Image"].open(file)))


def _remember_frame(frame: Any) -> Callable[[], object]:
    saved = frame.copy()
    return lambda: frame.equals(saved) or frame.__init__(saved.copy())


def _pickled(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(value)
    return None


def _refuse(value: object) -> NoReturn:
    raise CannotRetryError(
        f"the failed call may have changed or used up a {type(value).__name__} among its items, so"
        " a retry could give a wrong result. Give items that can be read twice, or restore=False"
    )
