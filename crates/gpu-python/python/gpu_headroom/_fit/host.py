"""The host's kernels stay real, but do not fill a model's worth of memory.

Large floats that would hold random numbers or a constant are left hollow, and so is whatever is
computed from them. Small tensors are always real, since programs compute their shapes with them.
"""

from typing import Any

import torch

from . import kernels, private, tensors
from .calls import tensors_in, with_tensors_for_numbers
from .patches import Function, always, around, nothing
from .private import Operator
from .tensors import Layout

_FILLS = {"fill_", "zero_"}
_MAKERS = {"empty", "empty_strided"}


def install() -> None:
    # A kernel in Python cannot be called from OpenMP's threads while their caller holds the GIL.
    torch.set_num_threads(1)
    torch.set_num_threads = nothing
    for operator in [
        *private.operators_with_kernel("CPU", "aten"),
        private.operator("aten::copy_"),
    ]:
        if operator.name in _MAKERS:
            private.set_kernel(operator, "CPU", _unpinned(private.kernel_of(operator, "CPU")))
        elif not operator.is_view and operator.name not in {*kernels.KEPT, "resize_"}:
            private.set_kernel(operator, "CPU", _sparing(operator))
    private.set_kernel(
        private.operator("aten::_pin_memory"), "CPU", lambda tensor, *_: tensor.clone()
    )
    private.set_kernel(private.operator("aten::is_pinned"), "CPU", always(False))

    @around(torch, "tensor")
    def _(tensor: Function, *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return tensor(*args, **kwargs)


def _unpinned(real: Function) -> Function:
    return lambda *args, pin_memory=None, **kwargs: real(*args, **kwargs)


def _sparing(operator: Operator) -> Function:
    real = private.kernel_of(operator, "CPU")
    fills = operator.name in _FILLS or (operator.is_random and operator.writes == (0,))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with private.without_function_modes():
            if fills and tensors.is_float(args[0].dtype) and tensors.is_large(args[0]):
                tensors.forget(args[0])
                return args[0]
            given = tensors_in((*args, *kwargs.values()))
            if any(tensors.is_hollow(tensor.untyped_storage()) for tensor in given):
                return kernels.run(operator, args, kwargs, _allocate)
            return real(*with_tensors_for_numbers(operator, args), **kwargs)

    return kernel


def _allocate(layout: Layout) -> torch.Tensor:
    return layout.on("cpu")
