"""What DistributedDataParallel and FSDP2 need from a step that may be split or thrown away."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gpu_headroom.torch._patches import patched
from gpu_headroom.torch._ranks import Again, Alone, Ranks, no_collectives
from gpu_headroom.torch._refusals import is_fully_sharded, refuse


class Parallel:
    """A model in one process, which needs nothing."""

    ranks = Alone()
    shards = 1

    def settle(self) -> None:
        """Before the model's parameters are listed."""

    def begin_step(self) -> None:
        """Once for each batch, on every rank."""

    def as_wrapped(self) -> contextlib.AbstractContextManager[None]:
        """Around a pass that is just as it would be without us."""
        return contextlib.nullcontext()

    def by_hand(self) -> contextlib.AbstractContextManager[None]:
        """Around any other pass."""
        return contextlib.nullcontext()

    def last_backward(self) -> contextlib.AbstractContextManager[None]:
        """Around the call that completes the gradients, in a pass `by_hand`."""
        return contextlib.nullcontext()

    def after_forward_only(self) -> None:
        """After a pass that was not meant to run backward."""

    def reset(self) -> None:
        """After a pass that did not reach its end, on every rank. Gradients may be lost."""


class InStep(Parallel):
    """Ranks with no wrapper, whose step may still gather from each other."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks = require_hooks(Ranks(group), "evaluation on many ranks")


class Unaccompanied(Parallel):
    """A rank that retries by itself, and so must not then talk to the others."""

    def __init__(self) -> None:
        self._has_failed = False

    def begin_step(self) -> None:
        self._has_failed = False

    def as_wrapped(self) -> contextlib.AbstractContextManager[None]:
        return self.by_hand() if self._has_failed else contextlib.nullcontext()

    def by_hand(self) -> contextlib.AbstractContextManager[None]:
        return no_collectives("this step talks to other ranks, so one rank cannot run it again")

    def reset(self) -> None:
        self._has_failed = True


class Sharded(Parallel):
    """FSDP2 reduces every slice's gradients itself, so it needs only the same slices all round."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots
        self.settle()
        mesh = next(p.device_mesh for p in roots[0].parameters() if hasattr(p, "device_mesh"))
        self.ranks = require_hooks(Ranks(mesh.get_group()), "FSDP2")
        self.shards = self.ranks.count

    def settle(self) -> None:
        # After a forward with no backward, a root lists its gathered parameters as its own.
        for root in self._roots:
            root.reshard()

    def after_forward_only(self) -> None:
        self.reset()

    def reset(self) -> None:
        for root in self._roots:
            root._get_fsdp_state()._lazy_init()
            root.reset_iter_state()


class Replicated(Parallel):
    """Stands in for the wrapper in passes `by_hand`, whose reducer expects one backward pass."""

    ranks: Ranks

    def __init__(
        self, wrapper: DistributedDataParallel, trains: bool = True, always_averages: bool = False
    ) -> None:
        self._wrapper, self._trains = wrapper, trains
        self.ranks = Ranks(wrapper.process_group)
        self._unused: set[Tensor] = set()
        self._overlaps = self._syncs_buffers = True
        self._always_averages = always_averages

    def begin_step(self) -> None:
        wrapper = self._wrapper
        if self._always_averages:
            wrapper.require_forward_param_sync = True
            # A forward that had no backward leaves the reducer waiting for the next gradients.
            wrapper.reducer._reset_state()
        # Now, so that every pass starts from the same buffers.
        if self._trains and wrapper.will_sync_module_buffers():  # type: ignore[no-untyped-call]
            wrapper._sync_buffers()  # type: ignore[no-untyped-call]
        self._syncs_buffers = wrapper.require_forward_param_sync and not self._trains

    @contextlib.contextmanager
    def as_wrapped(self) -> Iterator[None]:
        self._wrapper.require_forward_param_sync = self._syncs_buffers
        yield

    @contextlib.contextmanager
    def by_hand(self) -> Iterator[None]:
        wrapper = self._wrapper
        with patched(wrapper, "forward", wrapper.module):
            yield
        if self._trains:
            wrapper.require_forward_param_sync = wrapper.require_backward_grad_sync

    @contextlib.contextmanager
    def last_backward(self) -> Iterator[None]:
        if not self._trains or not (
            self._always_averages or self._wrapper.require_backward_grad_sync
        ):
            yield
            return
        # Gradients come in about the reverse order. One that never came must hold up no others.
        parameters = [p for p in reversed(self._wrapper._module_parameters) if p.requires_grad]
        order = sorted(parameters, key=self._unused.__contains__)
        average = _Average(self.ranks, order, self._wrapper.bucket_bytes_cap)
        with contextlib.ExitStack() as stack:
            stack.callback(average.wait)
            for parameter in parameters if self._overlaps else ():
                hook = parameter.register_post_accumulate_grad_hook(average.add)
                stack.callback(hook.remove)
            yield
            if average.is_stale:
                self._overlaps = False
                raise Again
            used = average.finish()
        self._unused = {p for p, is_used in zip(order, used, strict=True) if not is_used}
        for parameter in self._unused:
            parameter.grad = None

    def reset(self) -> None:
        if not self._always_averages:
            # The buckets that were sent are still being written.
            dist.barrier(self.ranks.group)
        self._wrapper.reducer._reset_state()


class _Average:
    """Averages gradients in place, a bucket at a time, while the backward pass goes on."""

    def __init__(self, ranks: Ranks, parameters: list[Tensor], bucket_bytes: int) -> None:
        self._ranks, self._parameters = ranks, parameters
        self._buckets: list[list[Tensor]] = []
        self._ready: set[Tensor] = set()
        self._absent: set[Tensor] = set()
        self._pending: list[Any] = []
        # Whether a gradient came twice, as it can under reentrant checkpoints.
        self.is_stale = False
        filled = bucket_bytes
        for parameter in parameters:
            if filled >= bucket_bytes:
                self._buckets.append([])
                filled = 0
            self._buckets[-1].append(parameter)
            filled += parameter.nbytes

    def add(self, parameter: Tensor) -> None:
        self.is_stale |= parameter in self._ready
        self._ready.add(parameter)
        while self._buckets and self._ready.issuperset(self._buckets[0]):
            self._send(self._buckets.pop(0))

    def finish(self) -> list[bool]:
        """Sends the rest, and returns whether any rank has used each parameter."""
        while self._buckets:
            self._send(self._buckets.pop(0))
        used = torch.tensor([p not in self._absent for p in self._parameters], device="cpu").int()
        with self._ranks.announced():
            dist.all_reduce(used, dist.ReduceOp.MAX, group=self._ranks.side)
        return [bool(flag) for flag in used.tolist()]

    def wait(self) -> None:
        for work in self._pending:
            work.wait()

    @torch.no_grad()
    def _send(self, bucket: list[Tensor]) -> None:
        shares = []
        for parameter in bucket:
            if parameter.grad is None:
                self._absent.add(parameter)
                parameter.grad = torch.zeros_like(parameter)
            # NCCL takes only contiguous tensors. A gradient is dense, in its parameter's order.
            flat = parameter.grad.as_strided((parameter.numel(),), (1,))
            shares.append(flat.div_(self._ranks.count))
        with self._ranks.announced():
            for share in shares:
                self._pending.append(dist.all_reduce(share, group=self._ranks.group, async_op=True))


def is_by_hand(wrapper: object) -> bool:
    return isinstance(wrapper, DistributedDataParallel) and "forward" in vars(wrapper)


def sharded_roots(module: nn.Module) -> list[nn.Module]:
    if is_fully_sharded(module):
        return [module]
    return [root for child in module.children() for root in sharded_roots(child)]


def of_trainer(model: nn.Module, trains: bool = True, is_in_step: bool = False) -> Parallel:
    """For the model that a trainer calls."""
    if sharded_roots(model):
        raise refuse("FSDP under a trainer", "it is tested only in TrainStep")
    if not isinstance(model, DistributedDataParallel):
        return InStep(dist.distributed_c10d._get_default_group()) if is_in_step else Parallel()
    if model.static_graph:
        raise refuse("DistributedDataParallel with static_graph under a trainer")
    replicated = Replicated(model, trains)
    require_hooks(replicated.ranks, "DistributedDataParallel under a trainer")
    return replicated


def require_hooks(ranks: Ranks, what: str) -> Ranks:
    if not ranks.sees_collectives:
        raise refuse(what, "this torch has no hooks on process groups, which 2.16 has")
    return ranks
