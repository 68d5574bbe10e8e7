"""Picks the attention kernel that PyTorch would on the card, as its `sdp_utils.cpp` does.

On Hopper and later it prefers cuDNN's, which like the two fused ones here keeps no scores.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import private
from .ledger import ledger

_HALVES = (torch.float16, torch.bfloat16)
_backends: Any = torch.backends.cuda


def install() -> None:
    for key in ("AutogradCUDA", "CUDA"):
        private.set_kernel(private.operator("aten::scaled_dot_product_attention"), key, _attend)
    torch.backends.mha.get_fastpath_enabled = _without_fast_path


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    def kernel(name: str, *args: Any, **kwargs: Any) -> Any:
        return private.operator(f"aten::_scaled_dot_product_{name}").call(*args, **kwargs)[0]

    inputs = (query, key, value)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if mask is not None and mask.dtype == torch.bool:
        blocked = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device)
        mask = torch.where(mask, 0.0, blocked)
    can_fuse = _can_fuse(*inputs, enable_gqa)
    width = query.size(-1)
    if can_fuse and mask is None and _suits_flash(*inputs, is_causal):
        padded = [F.pad(tensor, (0, -width % 8)) for tensor in inputs] if width % 8 else inputs
        result = kernel("flash_attention", *padded, dropout, is_causal, scale=scale)
        return result[..., :width] if width % 8 else result
    if can_fuse and _suits_efficient(*inputs):
        bias = None if mask is None else _aligned(mask).expand(*query.shape[:3], key.size(2))
        return kernel("efficient_attention", *inputs, bias, trains, dropout, is_causal, scale=scale)
    if not _backends.math_sdp_enabled():
        ledger.refuse("attention with only cuDNN's kernel, or with none that suits these inputs")
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return kernel("attention_math", *inputs, mask, dropout, is_causal, **options)


def _can_fuse(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    return (
        all(t.dim() == 4 and t.numel() and t.stride(-1) == 1 for t in (query, key, value))
        and key.shape[:2] == value.shape[:2]
        and query.size(0) == key.size(0)
        and (enable_gqa or key.size(1) in (1, query.size(1)))
    )


def _suits_flash(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> bool:
    return (
        bool(_backends.flash_sdp_enabled())
        and torch.cuda.get_device_capability()[0] >= 8
        and query.dtype in _HALVES
        and query.size(-1) == key.size(-1) == value.size(-1) <= 256
        and (not is_causal or query.size(2) == key.size(2))
    )


def _suits_efficient(query: Tensor, key: Tensor, value: Tensor) -> bool:
    is_ampere = torch.cuda.get_device_capability()[0] >= 8
    alignment = 8 if query.dtype in _HALVES else 4 if is_ampere else 1
    return (
        bool(_backends.mem_efficient_sdp_enabled())
        and query.dtype in (torch.float32, *_HALVES[: 1 + is_ampere])
        and query.size(-1) % alignment == value.size(-1) % alignment == 0
    )


def _aligned(mask: Tensor) -> Tensor:
    """The kernel wants each row of a bias to start at a multiple of 8, and gets a copy if not."""
    if mask.stride(-1) == 1 and all(stride % 8 == 0 for stride in mask.stride()[:-1]):
        return mask
    return F.pad(mask, (0, 8 - mask.size(-1) % 8))[..., : mask.size(-1)]


def _without_fast_path() -> bool:
    """That path is one kernel, whose allocations cannot be seen."""
    if not torch.is_grad_enabled():
        ledger.guess_once("nn.MultiheadAttention runs as in training, not on its fast path")
    return False
