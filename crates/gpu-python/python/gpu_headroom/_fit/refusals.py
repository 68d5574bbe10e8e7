"""What would give a plausible and wrong figure is refused by name."""

from typing import Any

import torch

from . import private, sites
from .ledger import ledger
from .patches import Function, around, on_import

OWN_KERNELS = {
    "apex",
    "bitsandbytes",
    "cupy",
    "deepspeed",
    "flash_attn",
    "jax",
    "tensorflow",
    "transformer_engine",
    "triton",
    "vllm",
    "xformers",
}
"""Packages that reach the card, or allocate on it, where the dispatcher does not see."""


def install() -> None:
    @around(torch, "compile")
    def _compile(compile_: Function, model: Any = None, **options: Any) -> Any:
        """Libraries compile functions on import that they may never call."""
        if model is None:
            return lambda model: torch.compile(model, **options)
        if options.get("disable"):
            return model
        if isinstance(model, torch.nn.Module):
            _refuse_compiling()
        return _refuse_compiling

    @around(torch.Tensor, "data_ptr")
    def _data_ptr(data_ptr: Function, tensor: torch.Tensor) -> Any:
        callers = (name.partition(".")[0] for name in sites.calling_modules())
        if tensor.is_cuda and (package := next(filter(OWN_KERNELS.__contains__, callers), None)):
            ledger.refuse(f"the kernels of {package}")
        return data_ptr(tensor)

    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for overload in ("input", "data"):
            for key in ("AutogradCUDA", "CUDA"):
                private.set_kernel(private.operator(f"aten::{name}.{overload}"), key, _refuse_rnn)
    private.set_kernel(private.operator("aten::_cudnn_rnn_flatten_weight"), "CUDA", _refuse_rnn)

    @on_import("multiprocessing.process")
    def _processes(module: Any) -> None:
        @around(module.BaseProcess, "start")
        def _(start: Function, process: Any) -> None:
            ledger.miss("whatever a child process does on the card")
            start(process)


def _refuse_compiling(*args: object, **kwargs: object) -> None:
    ledger.refuse("torch.compile, whose kernels keep other tensors. Ask again without it")


def _refuse_rnn(*args: object, **kwargs: object) -> None:
    ledger.refuse("LSTM, GRU and RNN layers, whose memory only cuDNN knows")
