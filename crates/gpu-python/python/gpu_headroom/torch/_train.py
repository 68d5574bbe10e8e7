"""A training step that splits its batch as memory requires."""

import gc
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gpu_headroom._rows import count_rows, leaves, map_leaves, take
from gpu_headroom.torch._batch import Batch, Weigh, detached
from gpu_headroom.torch._optimizing import step_optimizer
from gpu_headroom.torch._parallel import Parallel, Replicated, Sharded, sharded_roots
from gpu_headroom.torch._refusals import refuse_unrepeatable
from gpu_headroom.torch._report import Record
from gpu_headroom.torch._state import Gradients
from gpu_headroom.torch._stepper import Stepper
from gpu_headroom.torch._subject import Options, Subject
from gpu_headroom.torch._weights import Weights


class TrainStep:
    """Gives a batch's gradients, in slices if the whole batch does not fit.

    >>> model = nn.Linear(4, 1)
    >>> def loss_fn(model, x, y):
    ...     return (model(x).squeeze(1) - y) ** 2
    >>> step = TrainStep(model, loss_fn, torch.optim.SGD(model.parameters(), lr=0.1))
    >>> loss = step(torch.randn(64, 4), torch.randn(64))

    Args:
        model: The module, which may be under `DistributedDataParallel` or `fully_shard`. Every
            parameter that the loss depends on must be its own or the optimizer's.
        loss_fn: Takes the model and some rows of the columns. It returns their loss, as a scalar
            or one a row: by itself, first in a tuple, or under the key `loss`.
        optimizer: Steps once after each batch, and then its gradients are cleared. Without one,
            gradients add up in `grad`, as after `backward()`.
        allow_batch_norm: Accepts that BatchNorm normalises by slice.
        max_size: The greatest size of a slice.
        patience: The seconds to wait for memory when one row does not fit. By default a minute on
            an accelerator, and otherwise a second.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any],
        optimizer: torch.optim.Optimizer | None = None,
        *,
        allow_batch_norm: bool = False,
        max_size: int | None = None,
        patience: float | None = None,
    ) -> None:
        refuse_unrepeatable(model)
        self._model, self._loss_fn, self._optimizer = model, loss_fn, optimizer
        self._options = Options(allow_batch_norm, max_size, patience)
        self._size: int | None = None
        self._is_size_given = False

    @property
    def size(self) -> int | None:
        """The size of the last step's slices. Setting it bounds those of the next step."""
        return self._size

    @size.setter
    def size(self, size: int | None) -> None:
        if size is not None and size < 1:
            raise ValueError(f"size must be at least 1, not {size}")
        self._size, self._is_size_given = size, True

    def __call__(self, *columns: Any, weights: Tensor | Sequence[float] | None = None) -> Any:
        """Runs one step, and returns this rank's loss: the mean of its rows' by `weights`.

        A column is a tensor, an array or a list with one item a row, or any nesting of those.
        What `loss_fn` returns beside the loss is returned with it, for the whole batch.
        If this raises before the optimizer has run, the model is as it was.
        """
        subject, stepper = self._subject, self._stepper
        ranks = subject.parallel.ranks
        weighting = ranks.together(lambda: self._check(columns, weights))
        weighting.share_among(ranks)

        def call(data: Any, weigh: Weigh) -> Any:
            return self._forward_and_backward(data, weigh, weighting)

        subject.parallel.settle()
        gradients = Gradients(subject.parameters())
        batch = Batch.of((columns, weighting.shares), len(weighting.shares))
        try:
            outputs = stepper.run(batch, call, largest=self._size if self._is_size_given else None)
        except BaseException:
            gradients.discard()
            raise
        finally:
            gradients.put_back()
        self._size, self._is_size_given = stepper.size, False
        if self._optimizer is not None:
            step_optimizer(self._optimizer, subject.model, subject.parallel)
        return outputs

    def report(self) -> None:
        """Logs what was learned, if any batch did not simply run. Else that happens at the end."""
        self._subject.record.tell()

    def __getstate__(self) -> dict[str, Any]:
        """A copy learns for itself."""
        return {
            key: value for key, value in vars(self).items() if key not in ("_subject", "_stepper")
        }

    @cached_property
    def _subject(self) -> Subject:
        model, optimizer, parallel = self._model, self._optimizer, Parallel()
        if roots := sharded_roots(model):
            parallel = Sharded(roots)
        elif (wrapper := _wrapper_of(model)) is not None:
            refuse_unrepeatable(wrapper)
            parallel = Replicated(wrapper, always_averages=True)
            model = wrapper.module if model is wrapper else model
        record = Record("TrainStep", "pass max_size={size}")
        weakref.finalize(self, record.tell)
        return Subject(model, parallel, record, optimizer=lambda: optimizer, is_native=False)

    @cached_property
    def _stepper(self) -> Stepper:
        return Stepper(self._subject, self._options)

    def _check(self, columns: tuple[Any, ...], weights: Any) -> Weights:
        refuse_unrepeatable(self._model)
        if any(getattr(leaf, "requires_grad", False) for leaf in leaves(columns)):
            raise ValueError(
                "a column requires grad, and its gradient could not be restored. Compute it in "
                "loss_fn, or detach it."
            )
        if (rows := count_rows(columns)) == 0:
            raise ValueError("the batch has no rows")
        return Weights(weights, rows, lambda row: take(columns, [row], rows))

    def _forward_and_backward(self, data: Any, weigh: Weigh, weights: Weights) -> Any:
        columns, shares = data
        returned: Any = None

        def losses_of(columns: Any) -> Any:
            nonlocal returned
            if isinstance(self._model, DistributedDataParallel) and self._model.device_ids:
                columns = map_leaves(partial(_moved, self._model.device), columns)
            returned = self._loss_fn(self._subject.model, *columns)
            return _loss_in(returned)

        loss = weights.mean(losses_of, columns, shares, self._subject.snapshot)
        outputs = detached(_with_loss(returned, loss))
        del returned
        if (weighed := weigh(loss)) is not None:
            (weighed * weights.scale).backward()  # type: ignore[no-untyped-call]
        return outputs


def _moved(device: torch.device, leaf: Any) -> Any:
    return leaf.to(device) if isinstance(leaf, Tensor) else leaf


def _loss_in(returned: Any) -> Any:
    if isinstance(returned, Mapping):
        return returned.get("loss")
    return returned[0] if isinstance(returned, tuple) and returned else returned


def _with_loss(returned: Any, loss: Tensor) -> Any:
    # A model's own output has its logits, which a whole batch may have no room for.
    if type(returned) is dict:
        return {**returned, "loss": loss}
    return (loss, *returned[1:]) if isinstance(returned, tuple) else loss


def _wrapper_of(model: nn.Module) -> DistributedDataParallel | None:
    """A module does not know that it is wrapped, and under Lightning its user may not either."""
    if isinstance(model, DistributedDataParallel):
        return model
    if not (dist.is_available() and dist.is_initialized()):
        return None
    gc.collect()
    ours = set(model.parameters())
    wrappers = (x for x in gc.get_objects() if issubclass(type(x), DistributedDataParallel))
    return next((w for w in wrappers if not ours.isdisjoint(w.parameters())), None)
