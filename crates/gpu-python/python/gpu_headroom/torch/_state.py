"""What a pass that is thrown away, or run a second time, must leave as it found it."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gpu_headroom._state import Randomness


class Gradients:
    """Sets earlier gradients aside, so that a pass starts from none and can be thrown away."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._earlier = [(parameter, parameter.grad) for parameter in parameters]
        self.discard()

    def discard(self) -> None:
        for parameter, _ in self._earlier:
            parameter.grad = None

    def put_back(self) -> None:
        """Returns the earlier gradients, with the new ones added."""
        for parameter, earlier in self._earlier:
            if earlier is not None:
                parameter.grad = earlier if parameter.grad is None else earlier.add_(parameter.grad)


class Snapshot:
    """The generators, and the buffers and metrics of some modules.

    `counters` are further attributes, by owner and name, that each pass adds to.
    """

    def __init__(
        self, roots: Iterable[nn.Module], counters: Iterable[tuple[object, str]] = ()
    ) -> None:
        self._buffers: list[tuple[nn.Module, str, Tensor, Tensor]] = []
        counters = list(counters)
        for root in roots:
            for module in root.modules():
                for name, buffer in module._buffers.items():
                    if buffer is not None and not nn.parameter.is_lazy(buffer):
                        self._buffers.append((module, name, buffer, buffer.detach().clone()))
                if "_update_count" in vars(module):  # A torchmetrics.Metric.
                    states = [*vars(module)["_defaults"], "_update_count", "_computed"]
                    counters += [(module, name) for name in states]
        self._counters = [(owner, name, _copy(getattr(owner, name))) for owner, name in counters]
        self._generators = Randomness()

    def restore(self, *, generators: bool = True) -> None:
        if generators:
            self._generators.restore()
        for owner, name, value in self._counters:
            setattr(owner, name, _copy(value))
        for module, name, buffer, value in self._buffers:
            if not _has_grown(module, name, value):
                module._buffers[name] = buffer
                if buffer.shape != value.shape:
                    buffer.resize_(value.shape)
                # A constant may be an expanded view, which cannot be written.
                if not torch.equal(buffer, value):
                    buffer.detach().copy_(value)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        """Runs the body on a copy of the state as it was, and then returns to the present."""
        generators = Randomness()
        buffers = [(module, name, module._buffers[name]) for module, name, *_ in self._buffers]
        counters = [(owner, name, getattr(owner, name)) for owner, name, _ in self._counters]
        try:
            self._generators.restore()
            for module, name, _, value in self._buffers:
                if not _has_grown(module, name, value):
                    module._buffers[name] = value.clone()
            for owner, name, value in self._counters:
                setattr(owner, name, _copy(value))
            yield
        finally:
            generators.restore()
            for module, name, buffer in buffers:
                module._buffers[name] = buffer
            for owner, name, value in counters:
                setattr(owner, name, value)


def device_of(module: nn.Module) -> torch.device:
    """The first accelerator that holds a parameter, or else the CPU."""
    return next((p.device for p in module.parameters() if not p.is_cpu), torch.device("cpu"))


def _has_grown(module: nn.Module, name: str, value: Tensor) -> bool:
    """A cache that has grown, such as a rotary table, goes with plain attributes that stay."""
    shape = getattr(module._buffers.get(name), "shape", None)
    return name in module._non_persistent_buffers_set and shape != value.shape


def _copy(value: Any) -> Any:
    # A metric's list holds each batch's tensors, which are appended to it and never changed.
    if isinstance(value, list):
        return list(value)
    if isinstance(value, dict):
        return copy.deepcopy(value)
    return value.clone() if isinstance(value, Tensor) else value
