"""Running a whole step on each slice in turn, where its rows do not affect each other."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_headroom.torch._batch import Batch, Call
from gpu_headroom.torch._merging import Results, Rules, columns_of
from gpu_headroom.torch._probe import Proof, Run, look, record, require_one_shape
from gpu_headroom.torch._ranks import Again
from gpu_headroom.torch._refusals import Inseparable
from gpu_headroom.torch._state import Snapshot

Slopes = list[float]


class Unproven(Again):
    """The step made results of a shape that no probe has seen."""


class Slicer:
    """Gives each slice's backward pass its exact part of the whole batch's gradient.

    That part depends on counts from slices that have yet to run, such as their tokens. They are
    guessed from the batch, and checked at the end. Once every guess has been wrong, a forward pass
    over all the slices comes first.
    """

    def __init__(self) -> None:
        self.proof = Proof()
        self._wrong: set[str] = set()

    def can_guess(self, batch: Batch) -> bool:
        return bool(batch.tallies().keys() - self._wrong)

    def rule_out(self, batch: Batch, parts: Sequence[slice], losses: Sequence[Results]) -> None:
        """Drops the ways to count that would have misweighed these slices."""
        rules = _rules(self.proof.losses, losses)
        truth = rules.slopes(losses)
        for name, tally in batch.tallies().items():
            guesses = [_guess(rules, *pair, tally) for pair in zip(losses, parts, strict=True)]
            if not all(map(_agree, guesses, truth, losses)):
                self._wrong.add(name)

    def look_ahead(
        self, call: Call, batch: Batch, count: int, take_snapshot: Callable[[], Snapshot]
    ) -> list[Slopes]:
        """The exact slopes, at the price of a forward pass."""
        parts = batch.slices(count)
        runs = [look(call, batch, rows, take_snapshot()) for rows in _padded(parts, count)]
        losses = _losses(runs[: len(parts)])
        return _rules(self.proof.losses, losses).slopes(losses) if losses else []

    def run(
        self,
        call: Call,
        batch: Batch,
        count: int,
        slopes: list[Slopes] | None,
        around: Callable[[int], contextlib.AbstractContextManager[None]],
    ) -> Any:
        """Runs `count` slices, each inside `around(its index)`, and returns the whole's outputs."""
        parts, tallies = batch.slices(count), batch.tallies()
        tally = next((t for name, t in tallies.items() if name not in self._wrong), [])
        used: list[Slopes] = []
        runs: list[Run] = []

        def weigh(loss: Tensor, results: Results) -> Tensor:
            index, rules = len(runs), _rules(self.proof.losses, [results])
            if index >= len(parts):
                used.append([0.0] * len(rules.terms))
            else:
                used.append(
                    slopes[index] if slopes else _guess(rules, results, parts[index], tally)
                )
            pairs = zip(results.formula.terms, used[-1], strict=True)
            live = [(term.value, slope) for term, slope in pairs if term.requires_grad]
            values, factors = [value for value, _ in live], [slope for _, slope in live]
            weighed: Tensor = _Reweigh.apply(loss, factors, *values)
            return weighed

        for index, rows in enumerate(_padded(parts, count)):
            with around(index):
                runs.append(record(call, batch.fresh(rows), rows.stop - rows.start, weigh))
        del runs[len(parts) :]
        if losses := _losses(runs):
            rules = _rules(self.proof.losses, losses)
            _require_constants(rules, losses)
            if not all(map(_agree, used, rules.slopes(losses), losses)):
                if slopes:
                    raise Inseparable("its loss counts other things each time that it runs")
                self.rule_out(batch, parts, losses)
                raise Again
        outputs = [run.outputs for run in runs]
        with torch.no_grad():
            return _rules(self.proof.outputs, outputs).merge(outputs)


class _Reweigh(torch.autograd.Function):
    """Passes the loss on, and sends its gradient straight to the terms, with the given slopes."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, slopes: Slopes, *terms: Tensor) -> Tensor:
        ctx.slopes, ctx.devices = slopes, [term.device for term in terms]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.slopes, ctx.devices, strict=True)
        return None, None, *(gradients[0].to(device) * slope for slope, device in pairs)


def _padded(parts: list[slice], count: int) -> list[slice]:
    """A rank with too few rows runs one again at no weight, to meet the others' collectives."""
    return parts + parts[-1:] * (count - len(parts))


def _losses(runs: Sequence[Run]) -> list[Results]:
    losses = [run.loss for run in runs if run.loss is not None]
    if 0 < len(losses) < len(runs):
        raise Inseparable("it skips some slices")
    return losses


def _rules(known: dict[Any, Rules], parts: Sequence[Results]) -> Rules:
    require_one_shape(parts)
    if parts[0].shape not in known:
        raise Unproven
    return known[parts[0].shape]


def _guess(rules: Rules, loss: Results, rows: slice, tally: list[int]) -> Slopes:
    share = sum(tally[rows]) / (sum(tally) or 1)
    return rules.guess_slopes(loss.formula, share, loss.rows / len(tally))


def _agree(used: Slopes, truth: Slopes, loss: Results) -> bool:
    # A sum over nothing has no gradient to weigh, and an overflow is the same in the whole batch.
    return all(
        math.isclose(slope, true, rel_tol=1e-6) or term.value == 0 == slope or math.isnan(true)
        for slope, true, term in zip(used, truth, loss.formula.terms, strict=True)
    )


def _require_constants(rules: Rules, losses: Sequence[Results]) -> None:
    for rule, terms in zip(rules.terms, columns_of(losses), strict=True):
        values = [float(torch.as_tensor(term.value).detach()) for term in terms]
        if rule == "same" and max(values) > min(values):
            raise Inseparable("its loss has a term that is neither a sum nor a mean over its rows")
