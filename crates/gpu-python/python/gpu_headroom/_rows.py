"""Rows of nested data: counting them, taking some, and joining what came of the parts.

A *column* is an array, a tensor, a table or a list that has one entry for each row. A *ragged*
column has `lengths[row]` entries for each. Anything else is shared by all the rows.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from gpu_headroom import _columns
from gpu_headroom._columns import Selection, height, is_array, is_list
from gpu_headroom._trees import describe, flatten, leaves, map_leaves

__all__ = ["compact", "count_rows", "join", "leaves", "map_leaves", "take"]

# A tuple or a list of more members than this holds items, whatever they are.
MOST_COLUMNS = 8
PLAIN = frozenset({bool, bytes, float, int, str, type(None)})


def count_rows(batch: Any) -> int:
    """The height that most columns have. One of a single row is taken to be broadcast."""
    found = flatten(batch, lambda node: is_list(node) and not _is_collated(node))[0]
    # A list beside arrays may hold columns and not be one.
    heights = [height(leaf) for leaf in found if not is_list(leaf)]
    counts = [count for count in heights if count is not None]
    counts = counts or [len(leaf) for leaf in found if is_list(leaf)]
    if not counts:
        raise TypeError(f"a batch needs an array, a table or a list, and has none: {batch!r:.80}")
    return max([count for count in counts if count != 1] or [1], key=counts.count)


def _is_collated(members: Sequence[Any]) -> bool:
    """Whether a list is like a DataLoader's `[features, labels]`: a few columns of unlike kinds."""
    if len(members) > MOST_COLUMNS or not any(map(is_array, members)):
        return False
    kinds = {(type(it), getattr(it, "ndim", 0), getattr(it, "dtype", 0)) for it in members}
    return len(kinds) > 1 and len(set(map(height, members))) == 1 and height(members[0]) is not None


def take(batch: Any, rows: Selection, total: int, offsets: Sequence[int] = ()) -> Any:
    """Those `rows` of a batch that has `total`. `offsets` bound the rows of ragged columns."""

    def part(leaf: Any) -> Any:
        count = None if isinstance(leaf, list) and _is_collated(leaf) else height(leaf)
        if count == total:
            return _columns.select(leaf, rows)
        if offsets and count == offsets[-1]:
            return _columns.select(leaf, _spread(rows, offsets))
        return [take(it, rows, total, offsets) for it in leaf] if isinstance(leaf, list) else leaf

    if is_array(batch):
        return part(batch)
    found, spec = flatten(batch, is_list)
    return spec.unflatten(map(part, found))


def row_of(batch: Any, row: int, total: int) -> Any:
    found, spec = flatten(batch, lambda node: is_list(node) and not _is_collated(node))
    return spec.unflatten(_columns.one_row(it, row) if height(it) == total else it for it in found)


def compact(tree: Any, *, always: bool = False) -> Any:
    """The tree with every array ready, and owning its memory. `always` copies each one."""
    if is_list(tree) and PLAIN.issuperset(map(type, tree)):
        return tree
    if _columns.is_table(tree) or is_array(tree):
        return _columns.owned(tree, always=always)
    try:
        found, spec = flatten(tree)
    except RecursionError:  # Objects that refer to each other.
        return tree
    owned = [it if type(it) in PLAIN else _columns.owned(it, always=always) for it in found]
    is_changed = any(new is not old for new, old in zip(owned, found, strict=True))
    return spec.unflatten(owned) if is_changed else tree


def join(
    parts: Sequence[Any],
    rows: Sequence[Sequence[int]] | None = None,
    *,
    lengths: Sequence[int] = (),
    pad_value: float | None = None,
) -> Any:
    """What one call would have given, from what the calls on its `rows` gave.

    With no `rows`, the parts are in order and each column is simply concatenated.
    """
    return _Joiner(rows, lengths, pad_value).join(parts, "the output")


class _Joiner:
    def __init__(
        self, rows: Sequence[Sequence[int]] | None, lengths: Sequence[int], pad_value: float | None
    ) -> None:
        self._lengths, self._pad_value = lengths, pad_value
        self._sizes = None if rows is None else [len(part) for part in rows]
        self._ran = list(itertools.chain.from_iterable(rows or ()))
        self._totals = [sum(lengths[row] for row in part) for part in rows or () if lengths]
        self._order: list[int] | None = None
        if self._ran != list(range(len(self._ran))):
            # A row that was repeated as padding counts once.
            places = {row: place for place, row in enumerate(self._ran)}
            self._order = [places[row] for row in sorted(places)]

    def join(self, parts: Sequence[Any], whole: str) -> Any:
        flat = [flatten(part, is_list) for part in parts]
        spec = flat[0][1]
        for _, other in flat:
            if other.paths() != spec.paths():
                raise ValueError(f"{whole} differs in form between batches: {spec} and {other}")
        by_leaf = zip(*(found for found, _ in flat), strict=True)
        places = (describe(path, whole) for path in spec.paths())
        return spec.unflatten(map(self._join_leaf, by_leaf, places))

    def _join_leaf(self, values: Sequence[Any], place: str) -> Any:
        first, heights = values[0], [height(value) for value in values]
        if None not in heights and self._sizes in (None, heights):
            return self._ordered(self._concatenated(values, place), self._order)
        if self._totals and heights == self._totals:
            offsets = list(
                itertools.accumulate(map(self._lengths.__getitem__, self._ran), initial=0)
            )
            order = None if self._order is None else _spread(self._order, offsets)
            return self._ordered(self._concatenated(values, place), order)
        if len(values) == 1 and self._order is None:
            return first
        if all(map(is_array, values)) and (axis := self._axis_of_rows(values)):
            joined = _columns.concatenate(values, axis)
            return joined if self._order is None else joined[(slice(None),) * axis + (self._order,)]
        if all(are_equal(first, value) for value in values[1:]):
            return first
        if is_list(first) and len(set(heights)) == 1 and any(map(is_array, first)):
            members = enumerate(zip(*values, strict=True))
            return [self.join(member, f"{place}[{at}]") for at, member in members]
        # As many entries for every batch, whatever its size, are a summary of it.
        is_summary = len(set(heights)) == 1 and len(set(self._sizes or ())) > 1
        if None in heights or is_summary or self._order is not None:
            raise no_rows(place, first)
        return self._concatenated(values, place)

    def _axis_of_rows(self, arrays: Sequence[Any]) -> int | None:
        """The rows of a recurrent state, for one, lie along its second axis."""
        axes = range(1, min(array.ndim for array in arrays))
        fitting = [at for at in axes if [array.shape[at] for array in arrays] == self._sizes]
        is_steady = len({array.shape[0] for array in arrays}) == 1
        return fitting[0] if len(fitting) == 1 and is_steady else None

    def _concatenated(self, columns: Sequence[Any], place: str) -> Any:
        if len(columns) == 1:
            return columns[0]
        shapes = {tuple(column.shape[1:]) for column in columns if is_array(column)}
        if len(shapes) > 1:
            if self._pad_value is None or len(set(map(len, shapes))) > 1:
                raise ValueError(
                    f"the rows of {place} have the shapes {sorted(shapes)[:4]} in different"
                    " batches. Give pad_value to fill them on the right, or use map"
                )
            widths = [max(sizes) for sizes in zip(*shapes, strict=True)]
            columns = [_columns.pad(column, widths, self._pad_value) for column in columns]
        return _columns.concatenate(columns)

    @staticmethod
    def _ordered(column: Any, order: Selection | None) -> Any:
        if order is None:
            return column
        ordered = _columns.select(column, order)
        is_counted = hasattr(column, "iloc") and list(column.index) == list(range(len(column)))
        return ordered.reset_index(drop=True) if is_counted else ordered


def whole_numbers(lengths: Sequence[float]) -> list[int]:
    """Only whole lengths can count the entries of a ragged column."""
    return [int(it) for it in lengths] if all(it == int(it) for it in lengths) else []


def no_rows(place: str, value: object) -> ValueError:
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    return ValueError(
        f"{place} is a {type(value).__name__}{shape} that depends on the batch, but has no row for"
        " each item. Leave it out, give it a row an item, or give the lengths that it follows"
    )


def are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if hasattr(first, "shape") and hasattr(second, "shape") and not _columns.is_table(first):
        return bool(first.shape == second.shape and (first == second).all())
    if is_list(first) and is_list(second):
        return len(first) == len(second) and all(map(are_equal, first, second))
    return type(first) is type(second) and (first == second) is True


def _spread(rows: Selection, offsets: Sequence[int]) -> Selection:
    """The entries of a ragged column that belong to `rows`."""
    if isinstance(rows, slice):
        start, stop, _ = rows.indices(len(offsets) - 1)
        return slice(offsets[start], offsets[stop])
    return [entry for row in rows for entry in range(offsets[row], offsets[row + 1])]
