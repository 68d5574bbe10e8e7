"""Lists, arrays, tensors and iterators as a job's source."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

Lengths = Iterable[int] | Callable[[Any], int]


class Items:
    """The (item, length) `pairs` of a job. For an array the items are row numbers."""

    def __init__(self, items: Iterable[Any], lengths: Lengths | None) -> None:
        if isinstance(items, str | bytes):
            raise TypeError("items must be a collection or an iterator, not one string")
        self._is_pandas = hasattr(items, "iloc")
        self._rows: Any = getattr(items, "iloc", items) if hasattr(items, "ndim") else None
        self.total = len(items) if isinstance(items, Sized) else None
        keys = items if self._rows is None or self.total is None else range(self.total)

        self.pairs: Iterator[tuple[Any, int]]
        if lengths is None:
            self.pairs = zip(keys, itertools.repeat(1))
        elif callable(lengths):
            rows = self._rows
            self.pairs = ((k, _length(lengths(k if rows is None else rows[k]))) for k in keys)
        else:
            if isinstance(lengths, Sized) and self.total not in (None, len(lengths)):
                raise ValueError(f"there are {len(lengths)} lengths for {self.total} items")
            # One transfer, where they are a tensor on a device.
            listed = lengths.tolist() if hasattr(lengths, "tolist") else lengths
            self.pairs = zip(keys, map(_length, listed), strict=True)

    def gather(self, keys: list[Any]) -> Any:
        """A batch of the same kind as the items: a view, where the rows are consecutive."""
        if self._rows is None:
            return keys
        start, stop = keys[0], keys[0] + len(keys)
        is_run = keys[-1] == stop - 1 and keys == list(range(start, stop))
        if is_run:
            return self._rows[start:stop]
        # JAX refuses a bare list, and a pandas series anything more.
        return self._rows[keys] if self._is_pandas else self._rows[keys, ...]


def _length(value: int) -> int:
    if (length := operator.index(value)) < 0:
        raise ValueError(f"a length cannot be negative, and one is {length}")
    return length
