"""Finding out whether slices make up the whole, by running a few rows together and apart."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gpu_headroom._rows import join
from gpu_headroom.torch._batch import Batch, Call, detached, is_plain
from gpu_headroom.torch._formulas import Recorder, Term
from gpu_headroom.torch._merging import Results, Rule, Rules, columns_of, total
from gpu_headroom.torch._modes import AcrossRows, NoBatchNorm, NoChance, NoRanking
from gpu_headroom.torch._refusals import Inseparable
from gpu_headroom.torch._state import Snapshot

# The length to which rows are cut when two whole ones do not fit.
_SHORT = 32
# How far results may differ by rounding, with 32 bits or more and with fewer.
_TOLERANCE, _COARSE_TOLERANCE = 1e-4, 2e-2
_COUPLED = (
    "its rows affect each other, as with in-batch negatives or statistics of the batch: {} "
    "differs when they run apart"
)


@dataclass
class Run:
    """What one call on some rows gave. A step that does not train has no `loss`."""

    outputs: Results
    loss: Results | None
    is_coarse: bool


@dataclass
class Proof:
    """The rules that were seen to hold, by the shape of the results that they merge."""

    outputs: dict[Any, Rules] = field(default_factory=dict)
    losses: dict[Any, Rules] = field(default_factory=dict)

    def add(self, other: "Proof") -> None:
        self.outputs |= other.outputs
        self.losses |= other.losses


class _GraphNeeded(Exception):
    pass


@contextlib.contextmanager
def forward_only() -> Iterator[None]:
    """Takes as little memory as `no_grad`, and yet runs the same code as a real pass."""

    def unpack(_: object) -> Tensor:
        raise _GraphNeeded

    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, unpack):
        yield


def record(
    call: Call,
    data: Any,
    rows: int,
    weigh: Callable[[Tensor, Results], Tensor | None] = lambda *_: None,
    measures: bool = False,
) -> Run:
    """Calls the step on some rows, and notes how it made its loss and its outputs."""
    recorder, losses = Recorder(measures), list[Results]()

    def note(loss: Tensor) -> Tensor | None:
        if losses:
            raise Inseparable("the step runs backward more than once")
        losses.append(
            Results.of(loss.reshape(()) if loss.ndim == 0 else loss.sum(), rows, recorder)
        )
        return weigh(loss, losses[0])

    with recorder:
        outputs = detached(call(data, note))
    return Run(Results.of(outputs, rows, recorder), next(iter(losses), None), recorder.is_coarse)


def look(call: Call, batch: Batch, rows: slice, start: Snapshot, measures: bool = False) -> Run:
    """Records the forward pass alone. `start` is the present state."""
    try:
        with forward_only():
            return record(call, batch.fresh(rows), rows.stop - rows.start, measures=measures)
    except _GraphNeeded:  # The forward pass takes derivatives itself.
        start.restore()
    return record(call, batch.fresh(rows), rows.stop - rows.start, measures=measures)


def samples(batch: Batch, size: int) -> list[tuple[Batch, bool]]:
    """What to probe on, best first, where `size` rows fit. With each, whether it was cut."""
    four, two = batch.sample(4 if size >= 4 else 2), batch.sample(2)
    return [(four, False), (two, False), (two.shortened(_SHORT), True)][size < 4 :]


def compare(call: Call, sample: Batch, take_snapshot: Callable[[], Snapshot]) -> Proof:
    """Runs the sample whole and in halves, and finds the rules that make the two agree."""
    if sample.rows < 2:  # This rank must still make as many calls as the others.
        sample = Batch(join([sample.data, sample.data]), 2, sample.length)
    start = take_snapshot()

    def run(rows: slice, generators: bool = True) -> Run:
        start.restore(generators=generators)
        with NoChance(), NoBatchNorm(), NoRanking():
            return look(call, sample, rows, take_snapshot(), measures=True)

    try:
        first, second = sample.slices(2)
        whole, half = run(slice(0, sample.rows)), run(first)
        # Python's and NumPy's generators may be drawn from once a row, or once a call.
        others = [run(second, generators=False), run(second)]
        try:
            return _prove(whole, [half, others[1]])
        except Inseparable:
            return _prove(whole, [half, others[0]])
    finally:
        start.restore()


def inspect(call: Call, batch: Batch, take_snapshot: Callable[[], Snapshot]) -> Proof:
    """Goes by how the step is built, for when no two rows fit at once, however short."""
    start, runs = take_snapshot(), []
    try:
        for row in (0, batch.rows - 1):
            start.restore()
            with AcrossRows(), NoRanking():
                runs.append(look(call, batch, slice(row, row + 1), start))
    finally:
        start.restore()
    proof, losses = Proof(), [run.loss for run in runs if run.loss is not None]
    for known, parts in (proof.outputs, [run.outputs for run in runs]), (proof.losses, losses):
        if parts:
            require_one_shape(parts)
            if parts[0].formula.divides_a_sum_by_a_number():
                raise Inseparable("one row alone does not show what its sum is divided by")
            has_rows = tuple(getattr(array, "ndim", 0) > 0 for array in parts[0].arrays)
            known[parts[0].shape] = Rules(tuple(map(_assume, columns_of(parts))), has_rows)
    return proof


def require_one_shape(parts: Sequence[Results]) -> None:
    if any(part.shape != parts[0].shape for part in parts):
        raise Inseparable("it computes or returns other things for some rows than for others")


def _assume(terms: Sequence[Term]) -> Rule:
    kind, is_constant = terms[0].kind, bool(terms[0].value == terms[-1].value)
    if kind == "opaque" and not is_constant:
        raise Inseparable("one row alone does not show how one of its scalars is reduced")
    # A penalty on the weights is the same for every row.
    return "same" if kind == "opaque" or (is_constant and _is_penalty(terms[0])) else kind


def _is_penalty(term: Term) -> bool:
    return term.requires_grad and term.size > 1


def _prove(whole: Run, halves: Sequence[Run]) -> Proof:
    tolerance, proof = _COARSE_TOLERANCE if whole.is_coarse else _TOLERANCE, Proof()
    if whole.loss is not None:
        losses = [half.loss for half in halves if half.loss is not None]
        proof.losses[whole.loss.shape] = _rules(whole.loss, losses, tolerance, "the loss")
    outputs, what = [half.outputs for half in halves], "a value that it returns or logs"
    proof.outputs[whole.outputs.shape] = _rules(whole.outputs, outputs, tolerance, what)
    return proof


def _rules(whole: Results, parts: Sequence[Results], tolerance: float, what: str) -> Rules:
    require_one_shape([whole, *parts])
    rows, terms, has_rows = [part.rows for part in parts], [], []
    for term, pieces in zip(whole.formula.terms, columns_of(parts), strict=True):
        if (rule := _rule(term, pieces, rows, tolerance)) is None:
            raise Inseparable(_COUPLED.format(what))
        terms.append(rule)
    for array, *column in zip(whole.arrays, *(part.arrays for part in parts), strict=True):
        is_array = getattr(array, "ndim", 0) > 0
        has_rows.append(is_array and len(array) != len(column[0]))
        if is_array:
            merged = [_joined(column)] if has_rows[-1] else column
            is_right = all(_close(array, part, tolerance) for part in merged)
        else:
            is_right = hasattr(array, "get_seq_length") or all(
                part is array or (is_plain(part) and part == array) for part in column
            )
        if not is_right:
            raise Inseparable(_COUPLED.format(what))
    return Rules(tuple(terms), tuple(has_rows))


def _rule(whole: Term, parts: Sequence[Term], rows: list[int], tolerance: float) -> Rule | None:
    candidates: list[Rule] = []
    if whole.kind != "opaque" and whole.size == sum(part.size for part in parts):
        # A loss may barely move while the values that it reduces do.
        energy = sum(part.energy or 0.0 for part in parts)
        # As when no triplet is mined from so few rows. That shows nothing about more of them.
        if whole.requires_grad and whole.size == 0:
            return None
        if whole.energy is None or _close(whole.energy, energy, tolerance):
            candidates.append(whole.kind)
    elif whole.kind == "sum" and not torch.as_tensor(whole.value).is_floating_point():
        # Counts that were first taken by class, as a metric's are, add up exactly.
        is_additive = whole.value == total("sum", parts, rows)
        return "sum" if is_additive else "same" if _are_same(whole, parts) else None
    elif _are_same(whole, parts):
        return "same"
    elif whole.kind == "opaque":
        candidates, tolerance = ["sum", "by_rows"], min(tolerance, _TOLERANCE / 10)
    # A sum of values of both signs is as exact as its values are.
    scale = math.sqrt(whole.energy or 0.0) / (math.sqrt(whole.size) if whole.kind == "mean" else 1)
    for rule in candidates:
        if _close(whole.value, total(rule, parts, rows), tolerance, scale):
            return rule
    return None


def _are_same(whole: Term, parts: Sequence[Term]) -> bool:
    return all(part.value == whole.value and part.size == whole.size for part in parts)


def _joined(column: list[Any]) -> Any:
    is_regular = all(part.shape[1:] == column[0].shape[1:] for part in column)
    return join([_dense(part) for part in column]) if is_regular else column[0]


def _dense(array: Any) -> Any:
    return array.dense() if hasattr(type(array), "dense") else array


def _close(expected: Any, got: Any, tolerance: float, scale: float = 0.0) -> bool:
    expected, got = (torch.as_tensor(_dense(value)).detach() for value in (expected, got))
    if expected.shape != got.shape:
        return False
    if expected.is_floating_point() and expected.numel():
        largest = float(expected.abs().nan_to_num_(0.0, 0.0).max())
        margin = tolerance * max(largest, scale)
        return torch.allclose(expected, got.to(expected), 0.0, margin, equal_nan=True)
    return torch.equal(expected, got.to(expected.device))
