"""The weighted mean of rows' losses, over all ranks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpu_headroom._rows import join, take
from gpu_headroom.torch._batch import Batch
from gpu_headroom.torch._ranks import Alone
from gpu_headroom.torch._state import Snapshot


class Weights:
    """`shares` add up to 1 on this rank, and `scale` is the rank's weight among the others."""

    def __init__(self, given: Any, rows: int, take_row: Callable[[int], Any]) -> None:
        values = torch.ones(rows) if given is None else given
        values = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
        if values.shape != (rows,):
            raise ValueError(f"weights must have the shape ({rows},), not {tuple(values.shape)}")
        # Without weights each rank counts equally, as under its wrapper.
        self._total = 1.0 if given is None else float(values.sum())
        self.shares = values / (float(values.sum()) or 1.0)
        self.scale = 1.0
        self._take_row, self._ranks = take_row, Alone()
        self._has_zeros = not values.all()

    def share_among(self, ranks: Alone) -> None:
        total = ranks.sum(self._total)
        if not 0 < total < math.inf:
            raise ValueError(f"weights must have a finite sum above 0, not {total}")
        self.scale, self._ranks = self._total * ranks.count / total, ranks
        self._has_zeros = bool(ranks.most(self._has_zeros)[0])

    def mean(
        self,
        losses_of: Callable[[Any], Any],
        columns: Any,
        shares: Tensor,
        take_snapshot: Callable[[], Snapshot],
    ) -> Tensor:
        """These rows' part of the mean. A scalar loss is their own, which slicing then weighs."""
        if not self._has_zeros:
            return _mean(_checked(losses_of(columns), len(shares)), shares)
        batch, start = Batch.of(columns, len(shares)), take_snapshot()
        losses = _checked(losses_of(batch.fresh()), batch.rows)
        is_undefined = (shares == 0) & ~losses.isfinite().cpu()
        if losses.ndim == 0 or not self._ranks.most(bool(is_undefined.any()))[0]:
            return _mean(losses, shares)

        # Nothing times NaN is NaN in backward too, so a row that counts stands in for such a row.
        first, losses = losses.detach(), losses.new_empty(0)
        start.restore()
        stand_in = self._take_row(int(self.shares.argmax()))
        own = (take(columns, [row], batch.rows) for row in range(batch.rows))
        rows = [stand_in if is_bad else row for is_bad, row in zip(is_undefined, own, strict=True)]
        losses = _checked(losses_of(Batch.of(join(rows), batch.rows).fresh()), batch.rows)
        counted = (shares != 0).to(losses.device)
        if not torch.allclose(losses[counted], first[counted], rtol=1e-4):
            raise ValueError("a row of weight 0 has no finite loss, and affects the other rows")
        if self._total == 0:
            return losses.new_zeros((), requires_grad=True)
        return _mean(losses, shares)


def _checked(losses: Any, rows: int) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape not in ((), (rows,)):
        found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(
            f"loss_fn must return a scalar loss, or one loss a sample, of the shape ({rows},), "
            f"not {found}"
        )
    return losses


def _mean(losses: Tensor, shares: Tensor) -> Tensor:
    if losses.ndim == 0:
        return losses
    precision = torch.promote_types(losses.dtype, torch.float32)
    return (losses * shares.to(losses.device, precision)).sum()
