"""The kernels of the card: they allocate what the real ones would, and compute nothing."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch

from . import private, reads, tensors, values, workspaces
from .calls import Call, map_tensors, tensors_in
from .ledger import ledger
from .patches import always
from .private import Operator
from .tensors import Layout

_MOST_RECIPES = 50_000
# These work on sizes and strides alone, so torch's own kernels serve.
KEPT = {"set_", "is_set_to"}
# These serve every device with one kernel, which would go on to call the driver.
_SHARED = ("aten::copy_", "aten::convolution", "aten::convolution_backward")


@dataclass(frozen=True, slots=True)
class _Recipe:
    """What every call with the same shapes does."""

    result: Any
    """With a `Layout` in the place of each new tensor, and an `_Argument` for each old one."""
    resized: list[tuple[int, Layout]]
    """Positions in `Call.tensors`."""
    scratch: workspaces.Scratch


_recipes: dict[Hashable, _Recipe] = {}


def install() -> None:
    replace_kernels("aten")
    for name in _SHARED:
        _replace(private.operator(name))
    private.set_kernel(private.operator("aten::resize_"), "CUDA", _resize)
    private.set_kernel(private.operator("aten::is_pinned"), "CUDA", always(False))


def replace_kernels(namespace: str) -> None:
    for operator in private.operators_with_kernel("CUDA", namespace):
        if not operator.is_view and operator.name not in KEPT:
            _replace(operator)


def _replace(operator: Operator) -> None:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with private.without_function_modes():
            if getattr(kwargs.get("device"), "index", None):
                ledger.refuse(f"a second card, {kwargs['device']}. For one rank, give --ranks")
            return run(operator, args, kwargs, tensors.on_card)

    private.set_kernel(operator, "CUDA", kernel)


def run(
    operator: Operator,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    allocate: Callable[[Layout], torch.Tensor],
) -> Any:
    special = reads.KERNELS.get(operator.full_name)
    if special and (result := special(*args, **kwargs)) is not NotImplemented:
        return result
    call = Call(operator, args, kwargs)
    # Or a model that was left on the host would get a figure.
    if operator.name in workspaces.ARITHMETIC and len({t.is_cuda for t in call.tensors}) > 1:
        raise RuntimeError(f"Expected all tensors of {operator.name} to be on the same device")
    recipe = _recipes.get(call.key)
    if recipe is None:
        try:
            recipe = _learn(call)
        except NotImplementedError:
            return reads.compute(call, allocate)
        if len(_recipes) >= _MOST_RECIPES:
            _recipes.clear()
        _recipes[call.key] = recipe

    on_card = allocate is tensors.on_card
    held = recipe.scratch.take_first() if on_card else []
    for position, layout in recipe.resized:
        tensors.resize(call.tensors[position], layout.shape, layout.stride)
    new: list[torch.Tensor] = []
    result = _build(recipe.result, call, allocate, new)
    if on_card:
        recipe.scratch.finish(held)
    values.follow(call, result, new)
    return result


@dataclass(frozen=True, slots=True)
class _Argument:
    position: int


def _learn(call: Call) -> _Recipe:
    """Asks torch's meta kernel for the shapes."""
    operator, resized = call.operator, []
    if operator.name in reads.SHAPED_BY_VALUES:
        raise NotImplementedError
    positions = {id(tensor): position for position, tensor in enumerate(call.tensors)}
    if operator.returns_new or any(isinstance(at, str) for at in operator.writes):
        metas = {id(tensor): Layout.of(tensor).on("meta") for tensor in call.tensors}
        result = call.on("meta", lambda tensor: metas[id(tensor)])
        if operator.name == "convolution":
            result = result.contiguous(memory_format=workspaces.convolution_format(call))
        for tensor in call.written:
            if metas[id(tensor)].shape != tensor.shape:
                resized.append((positions[id(tensor)], Layout.of(metas[id(tensor)])))
        positions = {id(metas[id(tensor)]): positions[id(tensor)] for tensor in call.written}
    else:
        changed = call.changed_arguments()[: operator.returns]
        result = changed[0] if len(changed) == 1 else tuple(changed) or None

    def describe(tensor: torch.Tensor) -> _Argument | Layout:
        return _Argument(positions[id(tensor)]) if id(tensor) in positions else Layout.of(tensor)

    return _Recipe(map_tensors(describe, result), resized, workspaces.of(call, tensors_in(result)))


def _build(
    part: Any, call: Call, allocate: Callable[[Layout], torch.Tensor], new: list[torch.Tensor]
) -> Any:
    kind = type(part)
    if kind is Layout:
        new.append(allocate(part))
        return new[-1]
    if kind is _Argument:
        return call.tensors[part.position]
    if kind is tuple or kind is list:
        return kind([_build(item, call, allocate, new) for item in part])
    return part


def _resize(tensor: torch.Tensor, shape: list[int], **options: Any) -> torch.Tensor:
    if list(tensor.shape) != shape or any(options.values()):
        tensors.resize(tensor, shape, torch.empty(shape, device="meta", **options).stride())
    return tensor
