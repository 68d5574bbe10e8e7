"""A training step that splits its batch as memory requires."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gpu_headroom._loop import InProcess, default_patience, drive
from gpu_headroom._memory import NoMeter
from gpu_headroom._native import Job, Policy
from gpu_headroom._stderr import Watch
from gpu_headroom.torch._ranks import Ranks
from gpu_headroom.torch._refusals import refuse_batch_norm, refuse_unrepeatable
from gpu_headroom.torch._state import Gradients, Snapshot


class TrainStep:
    """Gives a batch's gradients, in micro-batches if the whole batch does not fit.

    After running out of memory it restores gradients, buffers and random state, and starts the
    step again with smaller micro-batches. Later steps keep that size, and try a larger one ever
    more rarely. Under `DistributedDataParallel` each rank retries alone, and gradients are
    averaged once all have succeeded.

    >>> model = nn.Linear(4, 1)
    >>> def loss_fn(model, x, y):
    ...     return (model(x).squeeze(1) - y) ** 2
    >>> step = TrainStep(model, loss_fn, torch.optim.SGD(model.parameters(), lr=0.1))
    >>> loss = step(torch.randn(64, 4), torch.randn(64))

    Args:
        model: The module, which may be a `DistributedDataParallel`. Every parameter that the loss
            depends on must be its own or the optimizer's.
        loss_fn: Takes the model and a micro-batch's columns, and returns one loss a sample.
        optimizer: Steps once after each batch, and then its gradients are cleared. Without one,
            gradients add up in `grad`, as after `backward()`.
        allow_batch_norm: Accepts that BatchNorm then normalises by micro-batch.
        max_size: The greatest size of a micro-batch.
        patience: The seconds to wait for memory when one sample does not fit. By default a
            minute where there is an accelerator, and otherwise a second.

    Attributes:
        size: The size of the last step's micro-batches, or `None` before the first.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Tensor],
        optimizer: torch.optim.Optimizer | None = None,
        *,
        allow_batch_norm: bool = False,
        max_size: int | None = None,
        patience: float | None = None,
    ) -> None:
        refuse_unrepeatable(model)
        self._model = self._module = model
        self._ranks: Ranks | None = None
        self._input_device: torch.device | None = None
        if isinstance(model, DistributedDataParallel):
            self._module, self._ranks = model.module, Ranks(model)
            self._input_device = model.device if model.device_ids else None
        self._loss_fn, self._optimizer = loss_fn, optimizer
        self._allow_batch_norm, self._max_size = allow_batch_norm, max_size
        self._patience = default_patience() if patience is None else patience
        self._policy, self._watch = Policy.undivided(), Watch()
        self.size: int | None = None

    def __call__(self, *columns: Any, weights: Tensor | Sequence[float] | None = None) -> Tensor:
        """Runs one step, and returns this rank's loss: the mean of its samples' by `weights`.

        A column is a tensor, an array or a list with one row a sample, or a dict of such.
        If this raises before the optimizer has run, the model is as it was.
        """
        refuse_unrepeatable(self._model)
        together = self._ranks.together if self._ranks else contextlib.nullcontext
        if self._ranks:
            self._ranks.begin_step()
        attempts = _Attempts(self._module, self._parameters())
        try:
            with together():
                loss = self._accumulate(attempts, columns, weights)
            if self._ranks:
                self._ranks.average_gradients()
        except BaseException:
            attempts.undo()
            raise
        finally:
            attempts.gradients.put_back()
        if self._optimizer is not None:
            with together():
                self._optimizer.step()
                self._optimizer.zero_grad()
        return loss

    def _parameters(self) -> list[Tensor]:
        groups = self._optimizer.param_groups if self._optimizer else []
        stepped = itertools.chain.from_iterable(group["params"] for group in groups)
        return list(dict.fromkeys([*self._module.parameters(), *stepped]))

    def _accumulate(
        self,
        attempts: "_Attempts",
        columns: tuple[Any, ...],
        weights: Tensor | Sequence[float] | None,
    ) -> Tensor:
        if not self._allow_batch_norm:
            refuse_batch_norm(self._module)
        count = _count_samples(columns)
        shares, losses = _shares(weights, count), []

        # To the job, a batch is the first micro-batch. It stands for the whole pass at its size.
        def run_pass(first: list[None]) -> list[None]:
            try:
                attempts.begin()
                loss = self._pass(columns, shares, len(first))
            except Exception:
                attempts.gradients.discard()
                raise
            losses.append(loss)
            self.size = len(first)
            return first

        samples = itertools.repeat((None, 1), count)
        job = Job(samples, count, self._policy, max_size=self._max_size, patience=self._patience)
        with self._watch:
            drive(job, InProcess(run_pass, self._watch, NoMeter()), list, lambda _: not losses)
        return losses[0]

    def _pass(self, columns: tuple[Any, ...], shares: Tensor, size: int) -> Tensor:
        parts = []
        for start in range(0, len(shares), size):
            rows = slice(start, start + size)
            micro_batch = (_take(column, rows, self._input_device) for column in columns)
            part = _weigh(self._loss_fn(self._module, *micro_batch), shares[rows])
            part.backward()  # type: ignore[no-untyped-call]
            parts.append(part.detach())
        if self._ranks:
            self._ranks.end_pass()
        return torch.stack(parts).sum()


class _Attempts:
    """Gives each pass of one step the same start."""

    def __init__(self, module: nn.Module, parameters: list[Tensor]) -> None:
        self._module, self._parameters = module, parameters
        self._snapshot: Snapshot | None = None
        self.gradients = Gradients(parameters)

    def begin(self) -> None:
        """Part of a pass, since a snapshot takes memory too."""
        if self._snapshot is None:
            self._snapshot = Snapshot(self._module, self._parameters)
        else:
            self._snapshot.restore()

    def undo(self) -> None:
        self.gradients.discard()
        if self._snapshot is not None:
            self._snapshot.restore()


def _leaves(column: Any) -> list[Any]:
    if isinstance(column, Mapping):
        return [leaf for inner in column.values() for leaf in _leaves(inner)]
    return [] if column is None else [column]


def _count_samples(columns: tuple[Any, ...]) -> int:
    leaves = [leaf for column in columns for leaf in _leaves(column)]
    if any(getattr(leaf, "requires_grad", False) for leaf in leaves):
        raise ValueError(
            "a column requires grad, and its gradient could not be restored. Compute it in "
            "loss_fn, or detach it."
        )
    counts = {len(leaf) for leaf in leaves}
    if len(counts) != 1 or 0 in counts:
        raise ValueError(f"the columns must have one number of rows, not {sorted(counts)}")
    return counts.pop()


def _take(column: Any, rows: slice, device: torch.device | None) -> Any:
    if isinstance(column, Mapping):
        return {key: _take(inner, rows, device) for key, inner in column.items()}
    if isinstance(column, Tensor):
        # A copy, so that a model that works in place cannot spoil the batch for a retry.
        return column[rows].to(device or column.device, copy=True)
    return None if column is None else column[rows]


def _shares(weights: Tensor | Sequence[float] | None, count: int) -> Tensor:
    given = [1.0] * count if weights is None else weights
    values = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach()
    if values.shape != (count,):
        raise ValueError(f"weights must have the shape ({count},), not {tuple(values.shape)}")
    if not 0 < (total := float(values.sum())) < float("inf"):
        raise ValueError(f"weights must have a finite sum above 0, not {total}")
    return values / total


def _weigh(losses: Tensor, shares: Tensor) -> Tensor:
    if not isinstance(losses, Tensor) or losses.shape != shares.shape:
        found = tuple(losses.shape) if isinstance(losses, Tensor) else type(losses).__name__
        raise ValueError(
            f"loss_fn must return one loss a sample, of the shape ({len(shares)},), not {found}. "
            "Use reduction='none'."
        )
    precision = torch.promote_types(losses.dtype, torch.float32)
    return (losses * shares.to(losses.device, precision)).sum()
