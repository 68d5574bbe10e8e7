"""Ways to run a probe, so that whatever differs between its runs is down to their rows."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_headroom.torch._refusals import Inseparable

_PRODUCTS = frozenset({"matmul", "__matmul__", "mm", "cdist"})
_RANKINGS = frozenset({"topk", "sort", "argsort", "kthvalue", "median", "quantile"})
_STATISTICS = frozenset({"mean", "std", "var", "var_mean", "std_mean", "softmax", "log_softmax"})


class NoChance(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Drops nothing out, and gives every row the same noise."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, just when memory is short.
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if "dropout" in name or "attention" in name:
            for index, argument in enumerate(func._schema.arguments):
                if argument.name in ("p", "dropout_p") and index < len(args):
                    args[index] = 0.0
                elif argument.name in ("p", "dropout_p") and argument.name in kwargs:
                    kwargs[argument.name] = 0.0
            return func(*args, **kwargs)
        torch.default_generator.manual_seed(0)
        drawn = func(*args, **kwargs)
        if not isinstance(drawn, Tensor) or not drawn.numel() or name == "multinomial":
            return drawn
        if name == "randperm":  # It may mix rows, which must then show.
            return drawn.sort().values.roll(1)
        if name.startswith("bernoulli"):
            return drawn.fill_(1)
        if not drawn.is_floating_point():
            return drawn.fill_(drawn.flatten()[0].item())
        steps = drawn.shape[-1] if drawn.ndim > 1 else 1
        return drawn.copy_(((torch.arange(steps) * 0.618 + 0.3) % 1).squeeze())


class NoBatchNorm(TorchFunctionMode):
    """Skips BatchNorm by the batch. A model that is probed with one has been allowed it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return args[0].clone()
        return func(*args, **(kwargs or {}))


class NoRanking(TorchFunctionMode):
    """Raises where rows are ranked. Of the few in a probe, the best few would be all of them."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _RANKINGS and args and _is_activation(args[0]) and args[0].ndim == 1:
            raise Inseparable(f"it ranks its rows, or their tokens, by {name}")
        return func(*args, **(kwargs or {}))


class AcrossRows(TorchFunctionMode):
    """Raises at what would mix rows, in a call that has just one."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name in _PRODUCTS and len(args) > 1:
            mixes = all(map(_is_activation, args[:2])) and result.shape[:1] == (1,)
            mixes = mixes and args[0].ndim == args[1].ndim == 2
        elif name in _STATISTICS and args and _is_activation(args[0]):
            dim = kwargs.get("dim", args[1] if len(args) > 1 else None)
            mixes = type(dim) is int and args[0].ndim > 0 and args[0].shape[dim] == 1 and dim == 0
        else:
            mixes = func is F.cross_entropy and args[0].shape == (1, 1)
        if mixes:
            raise Inseparable(
                f"its rows seem to affect each other (through {name.strip('_')}), as with "
                "in-batch negatives, and no two of them fit at once"
            )
        return result


def _is_activation(value: Any) -> bool:
    if not isinstance(value, Tensor) or not value.requires_grad:
        return False
    return not isinstance(value if value._base is None else value._base, nn.Parameter)
