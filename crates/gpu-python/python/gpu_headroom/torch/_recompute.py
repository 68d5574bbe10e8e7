"""Keeping a module's inputs in place of its activations, and computing those again in backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gpu_headroom.torch._patches import patched
from gpu_headroom.torch._state import Snapshot

T = TypeVar("T")


def recomputed(module: nn.Module, forward: Callable[..., T], *args: Any) -> T:
    """Calls `forward`. Its second run sees the buffers as the first did, and changes none."""
    if not torch.is_grad_enabled():
        return forward(*args)

    def contexts() -> tuple[Any, Any]:
        return contextlib.nullcontext(), _Reusable(Snapshot([module]).revisited)

    result: T = checkpoint(
        forward, *args, use_reentrant=False, preserve_rng_state=False, context_fn=contexts
    )
    return result


class _Reusable(contextlib.ExitStack):
    """A graph that is retained is recomputed for each backward pass."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        super().__init__()
        self._context = context

    def __enter__(self) -> "_Reusable":
        self.enter_context(self._context())
        return self


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The outermost layers that are repeated: siblings of one class, each made of other layers."""
    children = list(module.children())
    kinds = [type(child) for child in children if _is_compound(child)]
    is_stack = isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict)
    blocks = []
    for child in children:
        inner = find_blocks(child)
        is_repeated = _is_compound(child) and (is_stack or kinds.count(type(child)) > 1)
        # A stage or a tower is no block, if it is mostly made of them.
        is_stage = len(inner) > 1 and _holds_a_stack(child)
        blocks += [child] if is_repeated and not is_stage else inner
    return list(dict.fromkeys(blocks))


def _is_compound(module: nn.Module) -> bool:
    is_callable = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_callable and any(_has_parameters(child) for child in module.children())


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _holds_a_stack(module: nn.Module) -> bool:
    def size(part: nn.Module) -> int:
        return sum(1 for _ in part.modules())

    for stack in module.modules():
        if isinstance(stack, nn.ModuleList | nn.Sequential):
            members = [member for member in stack if _is_compound(member)]
            is_uniform = len(members) > 1 and len(set(map(type, members))) == 1
            if is_uniform and "expert" not in type(members[0]).__name__.lower():
                return sum(map(size, members)) > 0.75 * size(module)
    return False


@contextlib.contextmanager
def recomputing(blocks: Sequence[nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(patched(block, "forward", partial(_forward, block, block.forward)))
        yield


def _forward(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    kwargs = {name: _without_cache(value) for name, value in kwargs.items()}
    observers: dict[int, bool] = {}

    def run(*args: Any) -> Any:
        with _observed_once(block, observers):
            return forward(*args, **kwargs)

    return recomputed(block, run, *map(_without_cache, args))


def _without_cache(argument: Any) -> Any:
    """A second run would add its keys and values to a cache of transformers' a second time."""
    is_empty_cache = hasattr(argument, "get_seq_length") and argument.get_seq_length() == 0
    return None if is_empty_cache else argument


@contextlib.contextmanager
def _observed_once(block: nn.Module, observers: dict[int, bool]) -> Iterator[None]:
    """A hook inside the block that only looks at an output is left out of the second run."""
    known = dict(observers)

    def call(key: int, hook: Callable[..., Any], *args: Any) -> Any:
        if known.get(key):
            return None
        result = hook(*args)
        observers[key] = observers.get(key, True) and result is None
        return result

    hooks = [
        (module._forward_hooks, key, hook)
        for module in block.modules()
        for key, hook in module._forward_hooks.items()
    ]
    try:
        for table, key, hook in hooks:
            table[key] = partial(call, key, hook)
        yield
    finally:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook
