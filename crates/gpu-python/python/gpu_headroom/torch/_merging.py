"""Making the whole batch's results from those of its slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gpu_headroom._rows import join, leaves
from gpu_headroom.torch._batch import refill
from gpu_headroom.torch._formulas import Formula, Recorder, Scalar, Term, is_scalar
from gpu_headroom.torch._logits import Logits

# `mean` goes by each term's own count, `by_rows` by the slice's rows. `same` has no rows in it.
Rule = Literal["sum", "mean", "by_rows", "same", "max", "min"]


@dataclass
class Results:
    """What some rows gave. `arrays` are the leaves that `formula` does not make."""

    rows: int
    tree: Any
    formula: Formula
    arrays: list[Any]

    @classmethod
    def of(cls, tree: Any, rows: int, recorder: Recorder) -> "Results":
        found = list(leaves(tree))
        formula = recorder.formula([leaf for leaf in found if is_scalar(leaf)])
        return cls(rows, tree, formula, [leaf for leaf in found if not is_scalar(leaf)])

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.formula.shape, tuple(type(array) is Logits for array in self.arrays)


@dataclass(frozen=True)
class Rules:
    """How results of one shape merge: a rule for each term, and whether each array has rows."""

    terms: tuple[Rule, ...]
    has_rows: tuple[bool, ...]

    def merge(self, parts: Sequence[Results]) -> Any:
        """The whole batch's tree. Its gradient flows to the slices, if they have a graph."""
        scalars = iter(parts[0].formula.evaluate(self.totals(parts)))
        columns = zip(*(part.arrays for part in parts), strict=True)
        arrays = map(_merge_arrays, self.has_rows, columns)
        merged = [next(scalars if is_scalar(leaf) else arrays) for leaf in leaves(parts[0].tree)]
        return refill(parts[0].tree, merged)

    def totals(self, parts: Sequence[Results]) -> list[Scalar]:
        rows = [part.rows for part in parts]
        columns = zip(self.terms, columns_of(parts), strict=True)
        return [total(rule, column, rows) for rule, column in columns]

    def slopes(self, parts: Sequence[Results]) -> list[list[float]]:
        """For each slice, the derivative of the whole batch's loss by each of its terms."""
        rows = [part.rows for part in parts]
        slopes = parts[0].formula.slopes(self.totals(parts))
        by_term = [
            [slope * share if share else 0.0 for share in _shares(rule, column, rows)]
            for slope, rule, column in zip(slopes, self.terms, columns_of(parts), strict=True)
        ]
        return [list(of_slice) for of_slice in zip(*by_term, strict=True)]

    def guess_slopes(self, formula: Formula, share: float, share_of_rows: float) -> list[float]:
        """One slice's `slopes` before the others have run, if it has `share` of every sum."""
        if share == 0:
            return [0.0] * len(self.terms)
        totals = [
            term.value / share if rule == "sum" else term.value
            for rule, term in zip(self.terms, formula.terms, strict=True)
        ]
        shares = {"sum": 1.0, "mean": share}
        slopes = zip(self.terms, formula.slopes(totals), strict=True)
        return [slope * shares.get(rule, share_of_rows) for rule, slope in slopes]


def columns_of(parts: Sequence[Results]) -> list[tuple[Term, ...]]:
    """Each term, as every slice had it."""
    return list(zip(*(part.formula.terms for part in parts), strict=True))


def total(rule: Rule, terms: Sequence[Term], rows: Sequence[int]) -> Scalar:
    first = terms[0].value
    if rule == "same" and not terms[0].requires_grad and all(t.value == first for t in terms):
        return first
    # A slice with nothing to count has a mean of NaN.
    shares = zip(terms, _shares(rule, terms, rows), strict=True)
    parts = [term.value if share == 1 else term.value * share for term, share in shares if share]
    if isinstance(first, Tensor) and parts:
        return torch.stack([torch.as_tensor(part) for part in parts]).sum()
    return sum(parts) if parts else first


def _shares(rule: Rule, terms: Sequence[Term], rows: Sequence[int]) -> list[float]:
    if rule == "sum":
        return [1] * len(terms)
    if rule in ("max", "min"):
        extreme = (max if rule == "max" else min)(terms, key=lambda term: term.value)
        return [int(term is extreme) for term in terms]
    counts = [float(term.count) for term in terms] if rule == "mean" else rows
    return [count / (sum(counts) or 1) for count in counts]


def _merge_arrays(has_rows: bool, column: Sequence[Any]) -> Any:
    if isinstance(column[0], Logits):
        return Logits.join(column)
    if has_rows:
        return join(list(column))
    # Such as a cache of keys and values, which holds one slice only.
    return None if hasattr(column[0], "get_seq_length") else column[0]
