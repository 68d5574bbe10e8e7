"""Watches for forward passes, backward passes and updates, and learns what each block is for."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import private, tensors
from .calls import tensors_in
from .ledger import Role, ledger
from .patches import Function, around

# A loop in a library cannot be cut. After this many allocations with nothing new, the run ends.
_MOST_IDLE_BLOCKS = 300_000


class Repeating(BaseException):
    """Ends a script that goes round and shows nothing new."""


class _Thread(threading.local):
    is_in_pass = False


class Steps:
    def __init__(self) -> None:
        self.thread = _Thread()
        self.backwards = 0
        self.updates = 0
        self.has_optimizer = False
        self.models_seen = 0
        """How many modules with parameters have been called from outside any other."""
        self._models: weakref.WeakValueDictionary[int, torch.nn.Module]
        self._models = weakref.WeakValueDictionary()
        self._parameters: weakref.WeakValueDictionary[int, torch.Tensor]
        self._parameters = weakref.WeakValueDictionary()
        self._first_unjudged = 0
        self._peak = self._live_after_pass = self._idle_blocks = 0

    def forward(self, call: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.thread.is_in_pass or next(module.parameters(), None) is None:
            return call(module, *args, **kwargs)
        if id(module) not in self._models:
            self._models[id(module)] = module
            self.models_seen += 1
            self.note_weights(module)
        result = self._run_pass(call, module, *args, **kwargs)
        self._note_activations()
        return result

    def backward(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self.thread.is_in_pass:
            return call(*args, **kwargs)
        self._note_activations()
        result = self._run_pass(call, *args, **kwargs)
        self.backwards += 1
        self._first_unjudged = len(ledger.blocks)
        mark((p.grad for p in self._parameters.values() if p.is_leaf), Role.GRADIENTS)
        return result

    def updated(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        self.updates += 1
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        mark(tensors_in([list(state.values()) for state in states]), Role.OPTIMIZER_STATE)

    def note_weights(self, module: torch.nn.Module) -> None:
        self.note_parameters(module.parameters())
        mark(module.buffers(), Role.WEIGHTS)

    def note_parameters(self, parameters: Iterable[torch.Tensor]) -> None:
        by_id = {id(parameter): parameter for parameter in parameters}
        self._parameters.update(by_id)
        mark(by_id.values(), Role.WEIGHTS)

    def _run_pass(self, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        first = len(ledger.blocks)
        self.thread.is_in_pass = True
        try:
            result = call(*args, **kwargs)
        finally:
            self.thread.is_in_pass = False
        ledger.passes += 1
        self._stop_if_idle(first)
        return result

    def _stop_if_idle(self, first_of_pass: int) -> None:
        peak = max(ledger.heights[first_of_pass:], default=0)
        if peak > self._peak:
            self._peak, self._idle_blocks = peak, 0
        elif ledger.live_bytes <= self._live_after_pass:
            self._idle_blocks += len(ledger.blocks) - first_of_pass
        self._live_after_pass = ledger.live_bytes
        if self._idle_blocks > _MOST_IDLE_BLOCKS:
            raise Repeating

    def _note_activations(self) -> None:
        for block in ledger.live_since(self._first_unjudged):
            block.role = block.role or Role.ACTIVATIONS
        self._first_unjudged = len(ledger.blocks)


def mark(found: Iterable[torch.Tensor | None], role: Role) -> None:
    with private.without_function_modes():
        for tensor in found:
            if tensor is not None and tensor.is_cuda and tensor.layout == torch.strided:
                memory = tensors.memory_of(private.local_part(tensor))
                if memory and memory.block:
                    memory.block.role = role


steps = Steps()


def install() -> None:
    around(torch.nn.Module, "__call__")(steps.forward)
    around(torch.autograd, "backward")(steps.backward)
    around(torch.autograd, "grad")(steps.backward)
    register_optimizer_step_post_hook(steps.updated)

    def move(method: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        result = method(module, *args, **kwargs)
        steps.note_weights(module)
        return result

    for name in ("to", "cuda"):
        around(torch.nn.Module, name)(move)

    @around(torch.optim.Optimizer, "add_param_group")
    def _(add: Function, optimizer: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        add(optimizer, param_group)
        steps.has_optimizer = True
        steps.note_parameters(optimizer.param_groups[-1]["params"])
