"""A caller's data as the items of a job, and items as a batch of the same kind."""

import contextlib
import itertools
import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from gpu_headroom._columns import height, is_array, is_list, is_table, is_tensor
from gpu_headroom._options import Lengths, Options
from gpu_headroom._rows import MOST_COLUMNS, count_rows, leaves, map_leaves, row_of, take
from gpu_headroom._trees import describe, flatten

# How many items are sorted at a time where they cannot all be held.
SORTING_WINDOW = 4096
# The job counts whole units, and a length may be a fraction of a second.
_UNITS_IN_A_LENGTH = 1 << 16
# So many keys are told apart at a time. Forgetting one can only split a batch.
_MOST_KEYS = 1 << 16


class Measure:
    """Gives items their lengths and their keys, as the whole numbers that a job takes."""

    def __init__(self, lengths: Lengths | None, options: Options) -> None:
        self._length = lengths if callable(lengths) else None
        self._listed: Iterator[float] | None = None
        if lengths is not None and not callable(lengths):
            # One transfer, where they are a tensor on a device.
            self._listed = iter(lengths.tolist() if hasattr(lengths, "tolist") else lengths)
        self._key = options.key
        self._keys: dict[Hashable, int] = {}
        self._new_keys = itertools.count(1)
        self.has_lengths = lengths is not None
        self.reads_items = self._length is not None or self._key is not None

    def length(self, item: Any) -> float:
        if self._listed is None:
            length = 1 if self._length is None else self._length(item)
        elif (length := next(self._listed, None)) is None:  # type: ignore[assignment]
            raise ValueError("lengths is shorter than the items")
        length = int(length) if isinstance(length, numbers.Integral) else float(length)
        if not 0 <= length < 1 << 44:
            raise ValueError(f"a length cannot be negative or endless, and one is {length}")
        return length

    def units(self, length: float) -> int:
        return math.ceil(length * _UNITS_IN_A_LENGTH) if self.has_lengths else 1

    def key(self, item: Any) -> int:
        if self._key is None:
            return 0
        if len(self._keys) >= _MOST_KEYS:
            self._keys.clear()
        return self._keys.setdefault(self._key(item), next(self._new_keys))

    def finish(self) -> None:
        if self._listed is not None and next(self._listed, None) is not None:
            raise ValueError("lengths is longer than the items")


class Listed:
    """Items that come one by one. A batch is a list of them."""

    def __init__(self, items: Any) -> None:
        if isinstance(items, str | bytes):
            raise TypeError("items must be a collection or an iterator, not one string")
        self.total: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):
            self.total = len(items)
        self.is_lazy = not isinstance(items, list | tuple | range)
        self.handles: Iterator[Any] = _unshared(iter(items)) if self.is_lazy else iter(items)

    def item(self, handle: Any) -> Any:
        return handle

    def gather(self, handles: list[Any]) -> Any:
        return list(handles)


class Columns:
    """The rows of any nesting of columns. A batch has the same form."""

    is_lazy = False

    def __init__(self, data: Any, lengths: Lengths | None) -> None:
        found, spec = flatten(data, is_list)
        self._data = data = spec.unflatten(found)
        self._offsets: list[int] = []
        heights = [height(leaf) for leaf in found]
        if isinstance(lengths, Sized) and len(lengths) in heights:
            self.total: int = len(lengths)
            listed = lengths.tolist() if hasattr(lengths, "tolist") else lengths
            self._offsets = list(itertools.accumulate(listed, initial=0))
        else:
            self.total = count_rows(data)
        for path, leaf, count in zip(spec.paths(), found, heights, strict=True):
            holds_columns = is_list(leaf) and self.total in map(height, leaves(leaf))
            if count not in (None, 1, self.total, *self._offsets[-1:]) and not holds_columns:
                raise ValueError(
                    f"{describe(path, 'the batch')} has {count} rows, and others have {self.total}."
                    " Give the lengths if it is ragged, or let the function hold it if it is shared"
                )
        self.handles: Iterator[Any] = iter(range(self.total))

    def item(self, handle: int) -> Any:
        if self._offsets:
            return take(self._data, slice(handle, handle + 1), self.total, self._offsets)
        return row_of(self._data, handle, self.total)

    def gather(self, handles: list[int]) -> Any:
        start, stop = handles[0], handles[0] + len(handles)
        is_run = handles[-1] == stop - 1 and handles == list(range(start, stop))
        return take(
            self._data, slice(start, stop) if is_run else handles, self.total, self._offsets
        )


class Arguments(NamedTuple):
    """A batch that is several arguments."""

    positional: tuple[Any, ...]
    named: dict[str, Any]


def apply(fn: Callable[..., Any], batch: Any, *leading: Any) -> Any:
    if isinstance(batch, Arguments):
        return fn(*leading, *batch.positional, **batch.named)
    return fn(*leading, batch)


class ColumnArguments(Columns):
    """The rows of several arguments. Beside positional ones, a named one may be a setting."""

    def __init__(self, arguments: Arguments, lengths: Lengths | None) -> None:
        rows = count_rows(arguments.positional) if arguments.positional else None
        self._settings = {
            name: value
            for name, value in arguments.named.items()
            if rows is not None
            and not ((is_array(value) or name == "lengths") and height(value) == rows)
        }
        columns = {it: arguments.named[it] for it in arguments.named if it not in self._settings}
        super().__init__(arguments._replace(named=columns), lengths)

    def item(self, handle: int) -> Any:
        positional, named = super().item(handle)
        return positional[0] if len(positional) == 1 else positional or named

    def gather(self, handles: list[int]) -> Any:
        positional, named = super().gather(handles)
        return Arguments(positional, named | self._settings)


Source = Listed | Columns


def source_of(items: Any, lengths: Lengths | None) -> Source:
    source = Columns(items, lengths) if _holds_columns(items) else Listed(items)
    if isinstance(lengths, Sized) and source.total not in (None, len(lengths)):
        raise ValueError(f"there are {len(lengths)} lengths for {source.total} items")
    return source


def _holds_columns(items: Any) -> bool:
    if isinstance(items, tuple) and not hasattr(items, "_fields"):
        if not 0 < len(items) <= MOST_COLUMNS:
            return False
        heights = [{height(leaf) for leaf in flatten(member, is_list)[0]} for member in items]
        return any((count or 0) > len(items) for count in set.intersection(*heights))
    is_record = isinstance(items, Mapping | tuple) or hasattr(items, "__dataclass_fields__")
    return is_array(items) or is_table(items) or (is_record and not _is_dataset(items))


def _is_dataset(items: Any) -> bool:
    """A dataclass that can be iterated is a collection."""
    return hasattr(items, "__iter__") and not isinstance(items, Mapping | tuple)


def _unshared(items: Iterator[Any]) -> Iterator[Any]:
    """Each tensor from a DataLoader's worker holds a descriptor, so those that wait are copied."""

    def is_shared(leaf: Any) -> bool:
        return is_tensor(leaf) and leaf.device.type == "cpu" and leaf.is_shared()

    for first in items:
        if isinstance(first, int | str) or not any(map(is_shared, leaves(first))):
            yield first
            yield from items
        else:
            for item in itertools.chain([first], items):
                yield map_leaves(lambda leaf: leaf.clone() if is_shared(leaf) else leaf, item)
