"""The one loop under `TrainStep` and `attach`: plan a pass, try it, and learn from its failure."""

import collections
import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from gpu_headroom._failures import add_note, log
from gpu_headroom._stderr import Watch
from gpu_headroom.torch import _probe
from gpu_headroom.torch._attempts import Failure, Kind, attempt
from gpu_headroom.torch._batch import Batch, Call, detached
from gpu_headroom.torch._cures import Cure, Cures
from gpu_headroom.torch._encoders import Encoders
from gpu_headroom.torch._logits import made_dense
from gpu_headroom.torch._refusals import batch_norm_in
from gpu_headroom.torch._report import explain
from gpu_headroom.torch._sizing import Patience, Sizing
from gpu_headroom.torch._slices import Slicer
from gpu_headroom.torch._state import Snapshot, device_of
from gpu_headroom.torch._study import Study
from gpu_headroom.torch._subject import Options, Subject

# How much higher the peak is in backward than in forward, as far as a guess can say.
_BACKWARD_GROWTH = 1.3


@dataclass(eq=False)
class _Step:
    batch: Batch
    call: Call
    largest: int
    start: Snapshot | None = None
    outputs: Any = None
    is_probed: bool = False
    patience: Patience | None = None


@dataclass
class _Plan:
    count: int
    cure: Cure = field(default_factory=Cure)
    coupling: str | None = None
    looks_ahead: bool = False


class Stepper:
    """Runs steps so that each gives what it would with no limit on memory, or raises.

    A failed backward pass spoils the gradients of the batches before it. Keeping a copy would
    take as much memory again, so those batches are kept instead, and run again.
    """

    def __init__(self, subject: Subject, options: Options) -> None:
        self._subject, self._options = subject, options
        self._parallel, self._ranks = subject.parallel, subject.parallel.ranks
        device = device_of(subject.model)
        self._sizing = Sizing(device, options.max_size, options.patience)
        self._watch, self._slicer = Watch(), Slicer()
        self._encoders = Encoders([subject.model, *subject.helpers], options.allow_batch_norm)
        self._pending: collections.deque[_Step] = collections.deque()
        self._accumulated: list[_Step] = []
        self._has_backward = self._has_cures = False
        self._sliced_steps = self._tried = 0
        self._bytes_a_value: float | None = None
        self._fitted: Batch | None = None
        self.size: int | None = None

    def run(
        self, batch: Batch, call: Call, *, accumulates: bool = False, largest: int | None = None
    ) -> Any:
        """Returns `call`'s outputs. With `accumulates`, the next step adds to its gradients."""
        self._parallel.begin_step()
        step = _Step(batch, self._noting_backward(call), largest or batch.rows)
        self._pending = collections.deque([step])
        try:
            with self._watch:
                while self._pending:
                    self._advance(self._pending[0])
        except BaseException:
            accumulates = False
            if step.start is not None:
                step.start.restore()
            raise
        finally:
            if not accumulates:
                self.begin_accumulating()
        outputs, step.outputs = step.outputs, None
        return outputs

    def begin_accumulating(self) -> None:
        self._accumulated.clear()

    @cached_property
    def _cures(self) -> Cures:
        return Cures(self._subject.model)

    def _advance(self, step: _Step) -> None:
        plan = self._plan(step)
        if plan is None or self._pending[0] is not step:
            return
        batch, start = step.batch, time.perf_counter()
        size = math.ceil(batch.rows / plan.count)
        if failure := self._attempt(step, partial(self._pass, step, plan), size):
            self._learn(step, plan, size, failure)
            return
        seconds = time.perf_counter() - start
        self._accumulated.append(self._pending.popleft())
        if plan.cure:
            self._cures.succeeded()
        else:
            self._sizing.succeeded(batch, size, seconds / min(plan.count, batch.rows))
            self._fitted = self._fitted or Batch.of(batch.fresh(slice(0, 1)), 1)
        if self._pending:
            step.outputs = None
            self._subject.record.seconds_lost += seconds
        else:
            self.size = size
            self._sliced_steps += plan.count > 1
            self._subject.record.add(size, plan.count, plan.cure)

    def _plan(self, step: _Step) -> _Plan | None:
        """The same on every rank. With `None`, something was learned that calls for a new one."""
        batch, sizing = step.batch, self._sizing
        sizing.read()
        cure = self._cures.choose(batch.length, self._spare()) if self._has_cures else Cure()
        size = 1 if cure else min(self._size(batch), step.largest)
        trial = self._trial_size(batch)
        count, blocks, head, host, is_trial = self._ranks.most(
            math.ceil(batch.rows / size), *cure, trial is not None
        )
        if is_trial:
            self._try_out(step, trial)
            return None
        plan = _Plan(int(count), Cure(int(blocks), bool(head), bool(host)))
        if plan.count == 1:
            return plan
        sizing.is_engaged = True
        if not self._options.allow_batch_norm:
            plan.coupling = batch_norm_in(self._subject.model)
        plan.coupling = plan.coupling or self._subject.coupling
        if plan.coupling is None:
            # Again ever more rarely, since a new model may give much the same for any row.
            if self._sliced_steps in (0, 4, 32, 256) and not step.is_probed:
                self._probe(step, plan)
                return None
            cannot_guess = self._subject.trains and not self._slicer.can_guess(batch)
            plan.looks_ahead = bool(self._ranks.most(cannot_guess)[0])
        return plan

    def _pass(self, step: _Step, plan: _Plan) -> None:
        batch, call, parallel = step.batch, step.call, self._parallel
        is_current = len(self._pending) == 1

        def around(index: int) -> contextlib.AbstractContextManager[None]:
            is_last = is_current and index == plan.count - 1
            return parallel.last_backward() if is_last else contextlib.nullcontext()

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._sizing.measuring())
            is_plain = plan.count == 1 and not plan.cure
            is_native = is_plain and is_current and self._subject.is_native
            stack.enter_context(parallel.as_wrapped() if is_native else parallel.by_hand())
            if not is_plain:
                stack.enter_context(_uncompiled())
            if plan.cure:
                stack.enter_context(self._cures.applied(plan.cure))
            if plan.count > 1 and plan.coupling is None:
                slopes = None
                if plan.looks_ahead:
                    slopes = self._slicer.look_ahead(
                        call, batch, plan.count, self._subject.snapshot
                    )
                    parallel.after_forward_only()
                    self._begin(step)
                step.outputs = self._slicer.run(call, batch, plan.count, slopes, around)
                return
            if plan.count > 1:
                self._subject.record.coupling = plan.coupling
                stack.enter_context(self._encoders.sliced(plan.count))
            if not is_native:
                stack.enter_context(around(plan.count - 1))
            step.outputs = call(batch.fresh(), lambda loss: loss)

    def _learn(self, step: _Step, plan: _Plan, size: int, failure: Failure) -> None:
        if failure.kind is Kind.ERROR:
            raise failure.error
        if failure.kind is Kind.UNPROVEN and not step.is_probed:
            self._probe(step, plan)
        elif failure.kind is Kind.UNPROVEN:
            self._subject.coupling = "it computes other things for some rows than for others"
        elif failure.kind is Kind.INSEPARABLE:
            self._subject.coupling = failure.cause
        elif failure.kind is Kind.MEMORY:
            if failure.verdict is not None:
                log.info("a slice of %d rows failed: %s", size, failure.verdict)
                step.largest = max(size - 1, 1)
                self._sizing.failed(size, step.batch.length, failure.seconds, failure.verdict)
            is_stuck = failure.verdict is not None and size == 1
            if self._ranks.most(is_stuck)[0]:
                self._climb(step, plan, failure, is_stuck)

    def _climb(self, step: _Step, plan: _Plan, failure: Failure, is_stuck: bool) -> None:
        """Goes on to a stronger cure, or waits for memory, or gives up."""
        cures, self._has_cures = self._cures, True
        if cures.fullest is None and step.patience is None:
            self._drop_gradients()
            study = Study(cures, self._subject.model, step.call, partial(self._rehearse, step))
            study.prove(step.batch, self._fitted)
        if is_stuck:
            cures.failed(plan.cure, step.batch.length)
        if plan.cure != (cures.fullest or Cure()):
            return
        wait: float | None = 0.0
        has_waited, step.patience = step.patience, step.patience or self._sizing.last_resort()
        if is_stuck and failure.verdict is not None:
            wait = step.patience.wait_after(failure.seconds, failure.verdict)
        (wait,) = self._ranks.most(math.inf if wait is None else wait)
        if wait == math.inf:
            error = self._give_up(step, plan, failure)
            # A check that failed may have failed for want of memory.
            cures.fullest = None
            raise error
        if not has_waited:
            log.warning("not even one row fits; waiting for memory")
        time.sleep(wait)

    def _give_up(self, step: _Step, plan: _Plan, failure: Failure) -> Exception:
        subject, error = self._subject, failure.error
        self._drop_gradients()
        self._cures.forget()
        self._sizing.read()
        if failure.verdict is None:
            return error
        if plan.coupling is not None:
            error = ValueError(
                f"the batch of {step.batch.rows} rows does not fit, and cannot be split, since "
                f"{plan.coupling}. It does not fit either with only the model's calls in slices."
            )
            error.__cause__ = failure.error
            return error
        length, room = step.batch.length, self._sizing.room
        numbers = explain(
            subject.model, subject.optimizer(), self._cures, length, room, subject.trains
        )
        add_note(error, numbers)
        return error

    def _probe(self, step: _Step, plan: _Plan) -> None:
        """Adds to the slicer's proof, or else finds why the step cannot run on slices."""
        batch, call, snapshot = step.batch, step.call, self._subject.snapshot
        size = -self._ranks.most(-math.ceil(batch.rows / plan.count))[0]
        probes = [
            (partial(_probe.compare, call, sample, snapshot), is_cut)
            for sample, is_cut in _probe.samples(batch, int(size))
        ]

        def run(probe: Callable[[], _probe.Proof]) -> None:
            with self._cures.applied(plan.cure) if plan.cure else contextlib.nullcontext():
                self._slicer.proof.add(probe())

        for probe, is_cut in [*probes, (partial(_probe.inspect, call, batch, snapshot), False)]:
            failure = self._look(step, partial(run, probe))
            if failure is None:
                step.is_probed = True
                return
            if failure.kind is Kind.INSEPARABLE:
                self._subject.coupling = failure.cause
                return
            if failure.kind is Kind.ERROR and not is_cut:
                self._subject.coupling = f"it fails on a part of its rows ({failure.cause})"
                return
        # Not even one row's forward pass fits.
        assert failure is not None
        self._climb(step, plan, failure, failure.verdict is not None)

    def _size(self, batch: Batch) -> int:
        size = self._sizing.size(batch)
        if self._sliced_steps == 0 and self._tried:
            # The sizer has yet to measure anything, and would start from one row.
            size = max(size, int(self._fitting(batch) / 2))
        return min(size, self._options.max_size or size)

    def _fitting(self, batch: Batch) -> float:
        """How many of its rows fit, as far as the forward passes that were tried out can say."""
        return (self._spare() or 0) / ((self._bytes_a_value or math.inf) * batch.length)

    def _trial_size(self, batch: Batch) -> int | None:
        """Under a limit that kills, the rows to measure before the whole batch may be tried."""
        if self._sizing.is_engaged or self._sizing.fatal_room is None or batch.rows == 1:
            return None
        if self._bytes_a_value is None:
            return min(2, batch.rows - 1)
        fitting = self._fitting(batch)
        if fitting >= batch.rows:
            return None
        # A first measurement includes what libraries set up once.
        return int(min(fitting, 4 * self._tried)) if fitting >= 2 * self._tried else 0

    def _try_out(self, step: _Step, rows: int | None) -> None:
        def measure() -> None:
            with self._sizing.measuring(always=True):
                step.call(step.batch.fresh(slice(0, rows or 1)), lambda _: None)

        if self._ranks.most(rows == 0)[0]:
            self._sizing.is_engaged = True
        elif failure := self._look(step, measure):
            # A step that takes only whole batches is left to the fence.
            self._sizing.is_engaged, self._bytes_a_value = failure.kind is Kind.MEMORY, 1e-9
        elif rows:
            growth, self._tried = _BACKWARD_GROWTH if self._subject.trains else 1.0, rows
            self._bytes_a_value = growth * (self._sizing.peak or 1) / (rows * step.batch.length)

    def _spare(self) -> int | None:
        """The room for activations."""
        if (room := self._sizing.room) is None or not self._subject.trains:
            return room
        to_come = (p for p in self._subject.parameters() if p.requires_grad and p.grad is None)
        return room - sum(p.nbytes for p in to_come) // self._parallel.shards

    def _look(self, step: _Step, work: Callable[[], None]) -> Failure | None:
        """Attempts work whose only use is what it shows."""

        def run() -> None:
            with self._parallel.by_hand(), _uncompiled():
                work()

        start = time.perf_counter()
        if (failure := self._attempt(step, run)) is None:
            self._parallel.after_forward_only()
            self._subject.record.seconds_lost += time.perf_counter() - start
        return failure

    def _rehearse(self, step: _Step, work: Callable[[], None]) -> str | None:
        failure = self._look(step, work)
        self._drop_gradients()
        return None if failure is None else failure.cause

    def _attempt(
        self, step: _Step, work: Callable[[], None], size: float = math.inf
    ) -> Failure | None:
        def run() -> None:
            self._begin(step)
            with self._sizing.guarded(size * step.batch.length):
                work()

        def clean_up() -> None:
            if self._has_backward or self._ranks.count > 1:
                self._drop_gradients()

        self._has_backward, start = False, time.perf_counter()
        if failure := attempt(run, self._parallel, self._watch, clean_up):
            self._subject.record.failures += failure.kind is Kind.MEMORY
            self._subject.record.seconds_lost += time.perf_counter() - start
        return failure

    def _begin(self, step: _Step) -> None:
        """Part of an attempt, since a snapshot takes memory too."""
        if step.start is None:
            step.start = self._subject.snapshot()
        else:
            step.start.restore()

    def _drop_gradients(self) -> None:
        if self._subject.trains:
            for parameter in self._subject.parameters():
                parameter.grad = None
            self._pending.extendleft(reversed(self._accumulated))
            self._accumulated.clear()

    def _noting_backward(self, call: Call) -> Call:
        def noted(data: Any, weigh: Callable[[Tensor], Tensor | None]) -> Any:
            def note(loss: Tensor) -> Tensor | None:
                weighed = weigh(loss)
                self._has_backward |= weighed is not None
                return weighed

            outputs = call(data, note)
            return detached(made_dense(outputs)) if self._has_cures else outputs

        return noted


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code would hide its terms from a recorder, and compile again for every slice."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield
