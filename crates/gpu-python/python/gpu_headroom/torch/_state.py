"""What a failed pass must leave as it found it."""

import random
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn


class Gradients:
    """Sets earlier gradients aside, so that a pass starts from none and can be thrown away."""

    def __init__(self, parameters: list[Tensor]) -> None:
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
    """A model's buffers, and the global generators of Python, NumPy and torch."""

    def __init__(self, model: nn.Module, parameters: list[Tensor]) -> None:
        self._restorers: list[Callable[[], object]] = [
            partial(random.setstate, random.getstate()),
            partial(torch.set_rng_state, torch.get_rng_state()),
        ]
        if numpy := sys.modules.get("numpy"):
            self._restorers.append(partial(numpy.random.set_state, numpy.random.get_state()))
        for device in {parameter.device for parameter in parameters if not parameter.is_cpu}:
            backend = torch.get_device_module(device)
            state = backend.get_rng_state(device)
            self._restorers.append(partial(backend.set_rng_state, state, device))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                value = buffer.detach().clone()
                self._restorers.append(partial(_restore_buffer, module, name, buffer, value))

    def restore(self) -> None:
        for restorer in self._restorers:
            restorer()


def _restore_buffer(module: nn.Module, name: str, buffer: Tensor, value: Tensor) -> None:
    now = getattr(module, name, None)
    # A cache that has grown, such as a rotary table, goes with plain attributes that stay.
    if name in module._non_persistent_buffers_set and getattr(now, "shape", None) != value.shape:
        return
    module._buffers[name] = buffer
    if buffer.shape != value.shape:
        buffer.resize_(value.shape)
    # A constant may be an expanded view, which cannot be written.
    if not torch.equal(buffer, value):
        buffer.detach().copy_(value)
