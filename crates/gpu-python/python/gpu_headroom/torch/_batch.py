"""A batch that can be run many times, whole or in part."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpu_headroom._rows import count_rows, leaves, map_leaves, take

# The label that torch's losses, and transformers after them, leave out.
IGNORED = -100


@dataclass(frozen=True)
class Batch:
    """`length` is the number of values in a row of the widest column, such as its tokens."""

    data: Any
    rows: int
    length: int

    @classmethod
    def of(cls, data: Any, rows: int | None = None) -> "Batch":
        """Data that has no rows counts as one row, which is never split."""
        shapes = [leaf.shape for leaf in leaves(data) if getattr(leaf, "ndim", 0)]
        if rows is None:
            try:
                rows = count_rows(data)
            except (TypeError, ValueError):
                rows = shapes[0][0] if shapes else 1
        lengths = (math.prod(shape[shape[0] == rows :]) for shape in shapes)
        return cls(data, max(rows, 1), max(1, max(lengths, default=1)))

    def fresh(self, rows: slice | None = None) -> Any:
        """A copy of the rows, so that code that works in place cannot spoil them for a retry."""
        if rows is None or rows == slice(0, self.rows):
            return map_leaves(_copy, self.data)
        return map_leaves(_copy, take(self.data, rows, self.rows))

    def slices(self, count: int) -> list[slice]:
        """At most `count` slices, whose sizes differ by one at most."""
        count = min(count, self.rows)
        ends = [-(-self.rows * index // count) for index in range(count + 1)]
        return [slice(*pair) for pair in itertools.pairwise(ends)]

    def sample(self, count: int) -> "Batch":
        """The rows with the fewest and the most tokens, on which wrong weights show best."""
        if count >= self.rows:
            return self
        tokens = torch.tensor(list(self.tallies().values())).sum(0)
        order = tokens.argsort(stable=True).tolist()
        picked = order[: count // 2] + order[self.rows - (count - count // 2) :]
        return Batch(take(self.data, picked, self.rows), count, self.length)

    def shortened(self, length: int) -> "Batch":
        """Cuts the longest dimension to `length`, where the most labels are."""
        columns = self._columns()
        longest = max((max(column.shape[1:]) for column in columns), default=0)
        if longest <= length:
            return self
        labelled = torch.zeros(longest)
        for column in columns:
            if column.shape[1:] == (longest,) and not column.is_floating_point():
                labelled += (column != IGNORED).sum(0).cpu()
        start = int(labelled.unfold(0, length, 1).sum(1).argmax())

        def cut(leaf: Any) -> Any:
            for dim in range(1, leaf.ndim if isinstance(leaf, Tensor) else 0):
                if leaf.shape[dim] == longest:
                    leaf = leaf.narrow(dim, start, length).contiguous()
            return leaf

        return Batch.of(map_leaves(cut, self.data), self.rows)

    def tallies(self) -> dict[str, list[int]]:
        """What a mean might be taken over: for each way to count, every row's count."""
        found = {"rows": [1] * self.rows}
        for index, column in enumerate(self._columns()):
            if not column.is_floating_point():
                for start, padding in itertools.product((1, 0), (IGNORED, 0)):
                    counted = (column[:, start:].long() != padding).flatten(1).sum(1)
                    found[f"column {index} from {start} but {padding}"] = counted.tolist()
        return found

    def _columns(self) -> list[Tensor]:
        tensors = (leaf for leaf in leaves(self.data) if isinstance(leaf, Tensor))
        return [tensor for tensor in tensors if tensor.ndim > 1 and len(tensor) == self.rows]


def is_plain(leaf: Any) -> bool:
    """Whether a value is one that nothing can change."""
    return isinstance(leaf, str | bytes | int | float | torch.dtype | torch.device | None)


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    if is_plain(leaf) or callable(leaf):
        return leaf
    try:
        return copy.deepcopy(leaf)
    except TypeError:  # A handle, such as a file or a lock, is no data.
        return leaf


def refill(tree: Any, values: Sequence[Any]) -> Any:
    """The tree, with `values` for its leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def detached(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, tree)


# Is given a step's loss. It returns the loss to run backward from, or `None` for no backward.
Weigh = Callable[[Tensor], Tensor | None]
# Runs the user's code on some rows, and returns whatever the step returns or logs.
Call = Callable[[Any, Weigh], Any]
