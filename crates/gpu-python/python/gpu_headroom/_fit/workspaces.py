"""What kernels allocate besides their results, as ATen's CUDA sources and the libraries do."""

import os
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import private
from .calls import Call
from .ledger import Block, Role, ledger

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "_addmm_activation"}
ARITHMETIC = {*_PRODUCTS, "convolution", "convolution_backward"}

_FLOAT = 4
_INDEX = 8
# Positions of the arguments that a kernel copies unless they are contiguous.
_CONTIGUOUS = {
    "_fused_rms_norm": (0,),
    "_fused_rms_norm_backward": (0, 1),
    "_log_softmax": (0,),
    "_log_softmax_backward_data": (0, 1),
    "_softmax": (0,),
    "convolution": (0, 1),
    "convolution_backward": (0, 1, 2),
    "embedding_dense_backward": (0,),
    "native_layer_norm": (0,),
    "native_layer_norm_backward": (0, 1),
    "nll_loss_forward": (0,),
    "nll_loss2d_forward": (0,),
}

_threads_with_cublas: set[tuple[int, int]] = set()


@dataclass(frozen=True, slots=True)
class Scratch:
    copies: tuple[int, ...]
    """Of inputs, made before the results."""
    buffers: tuple[int, ...]
    cudnn: int
    uses_cublas: bool

    def take_first(self) -> list[Block]:
        return [ledger.allocate(size) for size in self.copies]

    def finish(self, held: list[Block]) -> None:
        held += map(ledger.allocate, self.buffers)
        if self.cudnn:
            held.append(ledger.allocate(self.cudnn, optional=True))
        if self.uses_cublas:
            _start_cublas()
        for block in reversed(held):
            ledger.free(block)


def of(call: Call, results: list[Tensor]) -> Scratch:
    name, args = call.operator.name, call.args
    is_convolution = name in ("convolution", "convolution_backward")
    layout = convolution_format(call) if is_convolution else torch.contiguous_format
    inputs = [args[at] for at in _CONTIGUOUS.get(name, ())]
    copied = [tensor for tensor in inputs if not tensor.is_contiguous(memory_format=layout)]
    if name in _PRODUCTS:
        operands = [arg for arg in args if isinstance(arg, Tensor)][-2:]
        copied = [m for m in operands if m.dim() > 1 and not _suits_blas(m)]
    buffers = _BUFFERS[name](call, results) if name in _BUFFERS else ()
    return Scratch(
        copies=tuple(filter(None, map(_bytes, copied))),
        buffers=tuple(filter(None, buffers)),
        cudnn=_cudnn_bytes(call, results) if is_convolution else 0,
        uses_cublas=name in _PRODUCTS,
    )


def convolution_format(call: Call) -> torch.memory_format:
    """Channels last, if the input or the weight is. The meta kernel leaves this out."""
    operands = call.args[:2] if call.operator.name == "convolution" else call.args[1:3]
    formats = set(map(private.suggested_format, operands)) - {torch.contiguous_format}
    return formats.pop() if formats else torch.contiguous_format


def _start_cublas() -> None:
    """cuBLAS keeps a workspace for each thread and stream. Backward has a thread of its own."""
    user = (0 if private.is_in_backward() else threading.get_ident(), ledger.thread.stream)
    if user not in _threads_with_cublas:
        _threads_with_cublas.add(user)
        default = ":4096:8" if torch.cuda.get_device_capability()[0] >= 9 else ":4096:2:16:8"
        parts = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG") or default)
        if size := sum(int(kib) * int(count) << 10 for kib, count in parts):
            ledger.allocate(size).role = Role.TEMPORARIES


def _cudnn_bytes(call: Call, results: list[Tensor]) -> int:
    """Tensor cores want channels last, so cuDNN transposes all three tensors into a workspace."""
    if call.operator.name == "convolution":
        output, (image, weight), groups = results[0], call.args[:2], call.args[8]
    else:
        (output, image, weight), groups = call.args[:3], call.args[9]
    is_depthwise = groups > 1 and groups == image.size(1)
    is_pointwise = weight.shape[2:].numel() == 1
    is_channels_last = convolution_format(call) != torch.contiguous_format
    if not image.is_cuda or is_depthwise or is_pointwise or is_channels_last:
        return 0
    ledger.guess_once("cuDNN's workspace is taken for a convolution's input, output and weights")
    return _bytes(image) + _bytes(output) + _bytes(weight)


def _softmax_backward(call: Call, results: list[Tensor]) -> Iterable[int]:
    """The product of the gradient and the output."""
    return [_bytes(call.args[0])]


def _sum(call: Call, results: list[Tensor]) -> Iterable[int]:
    """The input is cast to the result's type first, unless from a half to a float."""
    given, wanted = call.args[0].dtype, results[0].dtype
    is_fused = given in (torch.float16, torch.bfloat16) and wanted == torch.float32
    return [] if given == wanted or is_fused else [call.args[0].numel() * wanted.itemsize]


def _sort(call: Call, results: list[Tensor]) -> Iterable[int]:
    """Rows too long for one block of threads go through a radix sort with two buffers."""
    return map(_bytes, results) if max(call.args[0].shape, default=0) > 4096 else []


def _embedding_backward(call: Call, results: list[Tensor]) -> Iterable[int]:
    """Many indices are sorted, and their gradients summed in runs of ten."""
    count, (rows, width) = call.args[1].numel(), results[0].shape
    runs = count // 10 + min(count, rows)
    return [count * _INDEX] * 3 + [runs * width * _FLOAT] if count > 3072 else []


def _attention_backward(call: Call, results: list[Tensor]) -> Iterable[int]:
    """Row sums and the query's gradient in floats, and the keys' for every head of a group."""
    query, key, value = call.args[1:4]
    batch, heads, length, width = query.shape
    rows = batch * heads * _round_up(length, 128)
    group = heads // key.size(1)
    grouped = [_bytes(key) * group, _bytes(value) * group] if group > 1 else []
    return [rows * _FLOAT, rows * _round_up(width, 32) * _FLOAT, *grouped]


_BUFFERS: dict[str, Callable[[Call, list[Tensor]], Iterable[int]]] = {
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_softmax_backward_data": _softmax_backward,
    "embedding_dense_backward": _embedding_backward,
    "sort": _sort,
    "sum": _sum,
}


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows = (across == 1 or columns == 1) and (down >= columns or rows == 1)
    return by_rows or ((down == 1 or rows == 1) and (across >= rows or columns == 1))
