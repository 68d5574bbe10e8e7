"""DistributedDataParallel's collectives, moved out of the part of a step that is retried."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


class RankError(RuntimeError):
    """Another rank gave up on the step, so this one has too."""


class Ranks:
    """Does for the wrapped module what its wrapper would, at times that all ranks share."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper, self._group = wrapper, wrapper.process_group
        self._parameters: list[Tensor] = [p for p in wrapper._module_parameters if p.requires_grad]
        # One flag for each rank that gave up, then one for each parameter that has a gradient.
        # It is made now, since a rank that has run out must still be able to say so.
        count = self._group.size() + len(self._parameters)
        self._flags = torch.zeros(count, dtype=torch.int32, device=wrapper.device)
        self._has_gradient = [False] * len(self._parameters)

    def begin_step(self) -> None:
        # A forward that had no backward leaves the reducer waiting to reduce the next gradients.
        self._wrapper.reducer._reset_state()
        if self._wrapper.broadcast_buffers and self._wrapper.modules_buffers:
            self._wrapper._sync_buffers()  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Runs the body on this rank alone, and raises on every rank if it raises on any."""
        guard = self._wrapper.register_forward_pre_hook(_refuse_the_wrapper)
        collectives = self._count_collectives()
        try:
            yield
            if self._count_collectives() != collectives:
                raise ValueError(
                    "a collective ran inside TrainStep, where a retry would hang the other ranks"
                )
        except Exception:
            self._vote(gave_up=True)
            raise
        finally:
            guard.remove()
        if ranks := self._vote(gave_up=False):
            raise RankError(f"the step failed on rank {', '.join(map(str, ranks))}")

    def end_pass(self) -> None:
        """Makes room for the other ranks' gradients, while running out is still a retry."""
        self._has_gradient = [parameter.grad is not None for parameter in self._parameters]
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    def average_gradients(self) -> None:
        """Works in place, so it cannot run out. A parameter that no rank used gets none."""
        pending = []
        for parameter, is_used in zip(self._parameters, self._has_gradient, strict=True):
            if is_used and parameter.grad is not None:
                share = parameter.grad.div_(self._group.size())
                pending.append(dist.all_reduce(share, group=self._group, async_op=True))
            else:
                parameter.grad = None
        for work in pending:
            work.wait()

    def _count_collectives(self) -> int:
        return int(self._group._get_sequence_number_for_group())  # type: ignore[attr-defined]

    def _vote(self, gave_up: bool) -> list[int]:
        """Returns the ranks that gave up, and learns which parameters any rank has used."""
        size = self._group.size()
        ours = [gave_up and rank == self._group.rank() for rank in range(size)]
        self._flags.copy_(torch.tensor(ours + self._has_gradient, dtype=torch.int32, device="cpu"))
        dist.all_reduce(self._flags, dist.ReduceOp.MAX, group=self._group)
        flags = [bool(flag) for flag in self._flags.tolist()]
        self._has_gradient = flags[size:]
        return [dist.get_global_rank(self._group, rank) for rank in range(size) if flags[rank]]


def _refuse_the_wrapper(*_: object) -> None:
    raise ValueError(
        "loss_fn must call the model that it is given, not the DistributedDataParallel around "
        "it, whose collectives would hang the other ranks on a retry"
    )
