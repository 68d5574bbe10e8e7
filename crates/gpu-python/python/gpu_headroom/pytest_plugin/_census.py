"""Finds the live tensors, arrays and buffers."""

import gc
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import compress, filterfalse
from typing import Any, NamedTuple


class Block(NamedTuple):
    """A piece of memory. Views of it give equal blocks."""

    address: int
    size: int
    # A graph holds activations that no Python object shows.
    has_graph: bool = False


def take_census() -> dict[Block, list[object]]:
    """Each block, with the objects that keep it alive."""
    readers = _readers()
    objects = _all_objects()
    kinds = {
        kind: read
        for kind in set(map(type, objects))
        for base, read in readers
        if issubclass(kind, base)
    }
    census: dict[Block, list[object]] = {}
    for found in _distinct(objects, kinds):
        try:
            for block in kinds[type(found)](found):
                census.setdefault(block, []).append(found)
        except (RuntimeError, TypeError, AttributeError):
            continue  # Sparse, fake, traced or deleted, and so with no memory to show.
    return census


def _all_objects() -> list[object]:
    """With repeats. The collector lists neither arrays nor containers of nothing else."""
    objects = gc.get_objects()
    level = gc.get_referents(*objects)
    while level:
        objects += level
        level = gc.get_referents(*filterfalse(gc.is_tracked, _distinct(level, {dict, tuple})))
    return objects


def _distinct(objects: list[object], kinds: Container[type]) -> Iterable[object]:
    """Those of these exact types. There are millions, so the loops are left to C."""
    chosen = list(compress(objects, map(kinds.__contains__, map(type, objects))))
    return dict(zip(map(id, chosen), chosen, strict=True)).values()


def _readers() -> list[tuple[type, Callable[[Any], Iterator[Block]]]]:
    optional = [("torch", "Tensor", _tensor), ("numpy", "ndarray", _array), ("jax", "Array", _jax)]
    found = [(getattr(sys.modules.get(name), kind, None), read) for name, kind, read in optional]
    return [(bytes, _buffer), (bytearray, _buffer), *((a, b) for a, b in found if a is not None)]


def _tensor(tensor: Any) -> Iterator[Block]:
    # Fake tensors warn when asked for an address, so go by the storage's own identity.
    storage = tensor.untyped_storage()
    if storage.device.type != "meta":
        yield Block(storage._cdata, storage.nbytes(), tensor.grad_fn is not None)
        if tensor.is_leaf and tensor.grad is not None:
            yield from _tensor(tensor.grad)


def _array(array: Any) -> Iterator[Block]:
    while hasattr(array.base, "__array_interface__"):
        array = array.base
    if isinstance(array.base, bytes | bytearray):
        yield from _buffer(array.base)
    elif type(array.base).__name__ != "mmap":
        yield Block(id(array), array.nbytes)


def _jax(array: Any) -> Iterator[Block]:
    if not array.is_deleted():
        yield Block(id(array), array.nbytes)


def _buffer(buffer: Any) -> Iterator[Block]:
    # A program has thousands of small ones, for its code.
    if len(buffer) >= 64 << 10:
        yield Block(id(buffer), len(buffer))
