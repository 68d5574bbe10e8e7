"""Keeps the values of small tensors through an operator, or stands in for them."""

from typing import Any

import torch

from . import tensors, workspaces
from .calls import Call, tensors_in
from .ledger import ledger
from .tensors import MOST_SHADOWED_FLOATS, Origin, is_float, memory_of, origin_of

_UNINITIALISED = {"empty", "empty_strided"}
# No gradient overflows, so that `GradScaler` lets the optimizer step.
_WITHOUT_EFFECT = {"_amp_foreach_non_finite_check_and_unscale_"}
_CHOICES = {"argmax", "argmin", "max", "min", "multinomial", "sort", "topk"}


def follow(call: Call, result: Any, new: list[torch.Tensor]) -> None:
    """Gives their values to the tensors that `call` made or changed."""
    name = call.operator.name
    outputs = new + call.written
    if name in _UNINITIALISED:
        if (memory := memory_of(new[0])) and memory.can_shadow:
            memory.origin = Origin.REAL
        return
    if name in _WITHOUT_EFFECT or not outputs:
        return

    read = call.read()
    origin = max(map(origin_of, read), default=Origin.REAL)
    _note_what_reaches_the_host(call, origin, outputs[0])
    if name in _CHOICES and origin is Origin.UNKNOWN and outputs[-1].dtype == torch.int64:
        _choose(call, outputs)
    elif _is_worth_computing(call, origin, read, outputs) and _compute(call, result, new):
        for memory in filter(None, map(memory_of, outputs)):
            memory.origin = min(origin, Origin.INVENTED)
    else:
        for tensor in outputs:
            tensors.forget(tensor)
        if name == "all":
            # As in `isfinite(x).all()`.
            fill(outputs[0], torch.ones((), device="cpu"), Origin.INVENTED)


def _note_what_reaches_the_host(call: Call, origin: Origin, output: torch.Tensor) -> None:
    """There NumPy and `tolist` read it unseen. Floats from hollow ones are only on their way."""
    if output.is_cuda:
        return
    if call.operator.name == "copy_" and call.args[1].is_cuda:
        ledger.synchronize()
        note_read(origin_of(call.args[1]))
    elif not is_float(output.dtype) or output.numel() == 1:
        note_read(origin)


def note_read(origin: Origin) -> None:
    if origin is Origin.CHOSEN:
        ledger.guess("indices from argmax, topk or sampling are invented")
    elif origin is not Origin.REAL:
        ledger.guess("a value that the script reads is invented")


def _is_worth_computing(
    call: Call, origin: Origin, read: list[torch.Tensor], outputs: list[torch.Tensor]
) -> bool:
    operator = call.operator
    is_futile = (
        origin >= Origin.INVENTED or operator.is_random or operator.name in workspaces.ARITHMETIC
    )
    if is_futile and any(is_float(tensor.dtype) for tensor in outputs):
        return False
    return all(map(_can_hold_values, outputs)) and all(
        tensor.numel() <= MOST_SHADOWED_FLOATS or origin_of(tensor) < Origin.UNKNOWN
        for tensor in read
    )


def _can_hold_values(tensor: torch.Tensor) -> bool:
    memory = memory_of(tensor)
    return memory.can_shadow if memory else not tensors.is_hollow(tensor.untyped_storage())


def _compute(call: Call, result: Any, new: list[torch.Tensor]) -> bool:
    written, made = set(map(id, call.written)), set(map(id, new))

    def on_host(tensor: torch.Tensor) -> torch.Tensor:
        return (tensors.shadow_of if id(tensor) in written else tensors.values_of)(tensor)

    try:
        computed = tensors_in(call.on("cpu", on_host))
        for tensor, values in zip(tensors_in(result), computed, strict=True):
            if id(tensor) in made:
                tensors.shadow_of(tensor).copy_(values)
    except (RuntimeError, IndexError, ValueError):
        # The host has no such kernel, or a stand-in does not suit it.
        return False
    return True


def _choose(call: Call, outputs: list[torch.Tensor]) -> None:
    """Picks indices far from both ends, where tokenizers keep the token that ends a text.

    Those of `topk` go round, which loads a mixture's experts evenly.
    """
    for tensor in outputs:
        tensors.forget(tensor)
    name, scores, indices = call.operator.name, call.args[0], outputs[-1]
    memory = memory_of(indices)
    if not indices.numel() or not (memory.can_shadow if memory else not tensors.is_large(indices)):
        return
    if name in ("sort", "topk", "multinomial"):
        at = 2 if name == "topk" else 1
        dim = call.kwargs.get("dim", call.args[at] if len(call.args) > at else -1)
        dim = -1 if name == "multinomial" else dim
        count = scores.size(dim) if scores.dim() else 1
        rows = indices.movedim(dim, -1).shape
        turns = torch.arange(indices.numel(), device="cpu").view(rows).movedim(-1, dim)
        if name == "multinomial":
            turns = turns % rows[-1]
    else:
        count, turns = scores.numel() // indices.numel(), torch.zeros((), device="cpu")
    fill(indices, (count * 382 // 1000 + turns.long()) % count, Origin.CHOSEN)


def fill(tensor: torch.Tensor, values: torch.Tensor, origin: Origin) -> None:
    if _can_hold_values(tensor):
        tensors.shadow_of(tensor).copy_(values)
        if memory := memory_of(tensor):
            memory.origin = origin
