"""Tensors with no data: on the card, and large ones on the host.

A small tensor on the card has a shadow on the host, so that masks, counters and labels keep their
values. A large float on the host is hollow if it would hold random numbers or weights: it has its
address space, which is never touched.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from . import private, settings
from .ledger import Block, ledger
from .patches import Function, around

MOST_SHADOWED_FLOATS = 1 << 16
MOST_SHADOWED_BYTES = 16 << 20
LEAST_HOLLOW_BYTES = 1 << 20


class Origin(enum.IntEnum):
    """Where values came from. A result has the worst origin of its inputs."""

    REAL = 0
    CHOSEN = 1
    """From indices that stand in for those of `argmax` and the like."""
    INVENTED = 2
    """From stand-ins for unknown numbers."""
    UNKNOWN = 3
    """There are none."""


class Memory:
    """What a storage on the card has in place of data. It lives exactly as long."""

    __slots__ = ("block", "can_shadow", "origin", "shadow")

    def __init__(self, size: int, can_shadow: bool) -> None:
        self.block: Block | None = None
        self.can_shadow = can_shadow
        self.origin = Origin.UNKNOWN
        self.shadow: torch.UntypedStorage | None = None
        if size:
            if not ledger.blocks:
                settings.read_environment()
            self.block = ledger.allocate(size)

    def __del__(self) -> None:
        if self.block:
            ledger.free(self.block)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    bytes: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size() if tensor.numel() else 0
        return Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype, size)

    def on(self, device: str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


def is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def on_card(layout: Layout) -> torch.Tensor:
    storage = _new_storage(layout.bytes, _can_shadow(layout.bytes, layout.dtype))
    return private.tensor_over(storage, layout.shape, layout.stride, layout.dtype)


def memory_of(tensor: torch.Tensor) -> Memory | None:
    """`None` for a tensor on the host."""
    return getattr(tensor.untyped_storage(), "memory", None)


def origin_of(tensor: torch.Tensor) -> Origin:
    storage = tensor.untyped_storage()
    memory: Memory | None = getattr(storage, "memory", None)
    if memory:
        return memory.origin
    return Origin.UNKNOWN if is_hollow(storage) else Origin.REAL


def is_hollow(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, "is_hollow")


def is_large(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= LEAST_HOLLOW_BYTES


def forget(tensor: torch.Tensor) -> None:
    """Notes that the values in `tensor` are not known."""
    storage: Any = tensor.untyped_storage()
    if memory := memory_of(tensor):
        memory.origin, memory.shadow = Origin.UNKNOWN, None
    elif is_large(tensor):
        storage.is_hollow = True
    elif not is_hollow(storage) and tensor.device.type == "cpu":
        tensor.fill_(stand_in(tensor.dtype))


def stand_in(dtype: torch.dtype) -> int:
    """1 is finite and divides. 0 is a valid index, and says no."""
    return int(is_float(dtype))


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor on the host with the values of `tensor`, or with stand-ins."""
    if origin_of(tensor) is Origin.UNKNOWN:
        return torch.full(tensor.shape, stand_in(tensor.dtype), dtype=tensor.dtype, device="cpu")
    return shadow_of(tensor)


def shadow_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view on the host, through which the values of `tensor` can be written."""
    memory = memory_of(tensor)
    if not memory:
        return tensor
    if memory.shadow is None:
        size = tensor.untyped_storage().nbytes()
        memory.shadow = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(memory.shadow, tensor.storage_offset(), tensor.shape, tensor.stride())


def resize(tensor: torch.Tensor, shape: Sequence[int], stride: Sequence[int]) -> None:
    """`Tensor.resize_`, which only ever grows the storage."""
    wanted = Layout.of(torch.empty_strided(shape, stride, dtype=tensor.dtype, device="meta"))
    size = wanted.bytes + int(tensor.storage_offset()) * tensor.element_size()
    if not tensor.is_cuda:
        tensor.resize_(list(shape))
    elif size > tensor.untyped_storage().nbytes():
        _resize_storage(tensor.untyped_storage(), size, _can_shadow(size, tensor.dtype))
    tensor.as_strided_(shape, stride)


def install() -> None:
    """Storages ask the allocator directly, not through the dispatcher."""
    storage_class: Any = torch.UntypedStorage

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return super(storage_class, cls).__new__(cls, *args, **kwargs)
        size = args[0] if args else 0
        return _new_storage(size, can_shadow=size <= MOST_SHADOWED_FLOATS)

    storage_class.__new__ = staticmethod(new)

    @around(storage_class, "resize_")
    def _(resize_: Function, storage: torch.UntypedStorage, size: int) -> Any:
        if storage.device.type != "cuda":
            return resize_(storage, size)
        _resize_storage(storage, size, can_shadow=False)
        return storage


def _can_shadow(size: int, dtype: torch.dtype) -> bool:
    return size <= (
        MOST_SHADOWED_FLOATS * dtype.itemsize if is_float(dtype) else MOST_SHADOWED_BYTES
    )


def _new_storage(size: int, can_shadow: bool) -> Any:
    storage: Any = private.new_storage(size)
    storage.memory = Memory(size, can_shadow)
    return storage


def _resize_storage(storage: Any, size: int, can_shadow: bool) -> None:
    private.resize_storage(storage, size)
    storage.memory = Memory(size, can_shadow)
