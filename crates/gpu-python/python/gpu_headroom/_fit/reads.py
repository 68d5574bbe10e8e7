"""The operators whose result, or its shape, depends on values."""

from collections.abc import Callable
from typing import Any

import torch

from . import tensors, values
from .calls import Call, map_tensors
from .ledger import ledger
from .patches import Function, always
from .tensors import Layout, Origin, origin_of

_MOST_COMPUTED = 1 << 24
_UNIQUES = {"_unique", "_unique2", "unique_consecutive", "unique_dim", "unique_dim_consecutive"}

SHAPED_BY_VALUES = {
    *_UNIQUES,
    *("_local_scalar_dense", "equal", "nonzero", "masked_select"),
    *("bincount", "repeat_interleave", "_ctc_loss"),
}
"""Those that `KERNELS` leaves are run on the host."""


def compute(call: Call, allocate: Callable[[Layout], torch.Tensor]) -> Any:
    """Runs an operator on the host, as nothing else tells its shapes."""
    name = call.operator.full_name
    origin = max(map(origin_of, call.tensors), default=Origin.REAL)
    if call.written or any(tensor.numel() > _MOST_COMPUTED for tensor in call.tensors):
        ledger.refuse(f"{name}, whose shapes only a real run can tell")

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if call.operator.name in _UNIQUES and origin >= Origin.INVENTED:
            return torch.arange(tensor.numel(), device="cpu").view(tensor.shape).to(tensor.dtype)
        return tensors.values_of(tensor)

    def place(computed: torch.Tensor) -> torch.Tensor:
        tensor = allocate(Layout.of(computed))
        values.fill(tensor, computed, min(origin, Origin.INVENTED))
        return tensor

    try:
        result = call.on("cpu", stand_in)
    except NotImplementedError:
        ledger.refuse(f"{name}, which has no meta kernel")
    if not isinstance(result, (torch.Tensor, tuple, list)):
        values.note_read(origin)
    elif origin is not Origin.REAL:
        ledger.guess(f"the size of the result of {call.operator.name} follows invented values")
    ledger.synchronize()
    return map_tensors(place, result)


def _equal(first: torch.Tensor, second: torch.Tensor) -> Any:
    """Stand-ins are all equal, and that would have libraries tie weights that differ."""
    if max(origin_of(first), origin_of(second)) is not Origin.UNKNOWN:
        return NotImplemented
    values.note_read(Origin.UNKNOWN)
    return first.data_ptr() == second.data_ptr() and first.shape == second.shape


def _nonzero(mask: torch.Tensor) -> Any:
    if origin_of(mask) < Origin.INVENTED:
        return NotImplemented
    ledger.guess("a mask of unknown values is taken to select everything")
    positions = torch.empty((mask.dim(), mask.numel()), dtype=torch.int64, device=mask.device)
    tensors.forget(positions)
    return positions.t()


def _index(tensor: torch.Tensor, indices: list[torch.Tensor | None]) -> Any:
    def is_mask(index: torch.Tensor | None) -> bool:
        return index is not None and index.dtype in (torch.bool, torch.uint8)

    if not any(map(is_mask, indices)):
        return NotImplemented
    positions: list[torch.Tensor | None] = []
    for index in indices:
        positions += index.nonzero().unbind(1) if index is not None and is_mask(index) else [index]
    return torch.ops.aten.index(tensor, positions)


def _masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> Any:
    tensor, mask = torch.broadcast_tensors(torch.atleast_1d(tensor), mask)  # type: ignore[no-untyped-call]
    return _index(tensor, [mask])


def _repeat_interleave(repeats: torch.Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None or origin_of(repeats) < Origin.INVENTED:
        return NotImplemented
    positions = repeats.new_empty(output_size)
    tensors.forget(positions)
    return positions


def _nms(boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> Any:
    ledger.guess("nms is taken to keep every box")
    return torch.arange(len(boxes), device=boxes.device)


KERNELS: dict[str, Function] = {
    "aten::_use_cudnn_ctc_loss": always(False),
    "aten::_use_cudnn_ctc_loss.Tensor": always(False),
    "aten::equal": _equal,
    "aten::index.Tensor": _index,
    "aten::masked_select": _masked_select,
    "aten::nonzero": _nonzero,
    "aten::repeat_interleave.Tensor": _repeat_interleave,
    "torchvision::nms": _nms,
}
"""Each returns `NotImplemented` for a call that needs nothing special."""
