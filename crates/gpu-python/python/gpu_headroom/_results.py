"""One result for each item, out of whatever a step returns."""

from collections.abc import Sequence
from typing import Any

from gpu_headroom import _columns
from gpu_headroom._columns import height, is_array, is_list
from gpu_headroom._rows import PLAIN, are_equal, no_rows, whole_numbers
from gpu_headroom._trees import describe, flatten

_SHAREABLE = (bool, bytes, float, int, list, str, type(None))


class Splitter:
    """Splits the outputs of one step. An earlier output settles what a later one leaves open."""

    def __init__(self) -> None:
        self._holds_results: bool | None = None
        self._ragged: set[str] = set()
        self._shared: dict[str, Any] = {}

    def split(self, output: Any, size: int, lengths: Sequence[float] = ()) -> list[Any]:
        """`lengths` are those of the batch's items, if they have any."""
        if output is None:
            return [None] * size
        if isinstance(output, str | bytes):
            raise TypeError(_wrong_kind(output))
        if type(output) in (list, tuple) and self._is_results(output, size):
            return list(output)
        counts = whole_numbers(lengths)
        if is_array(output) and height(output) == size and not counts:
            return _columns.unstack(output)
        if (
            is_list(output)
            and len(output) != sum(counts or [-1])
            and not _are_columns(output, size)
        ):
            raise ValueError(f"the step returned {len(output)} results for {size} items")
        is_container = is_list(output) and _are_columns(output, size)
        found, spec = flatten(
            output, lambda it: is_list(it) and not (is_container and it is output)
        )
        places = [describe(path, "the output") for path in spec.paths()]
        columns = [self._rows(*pair, size, counts) for pair in zip(found, places, strict=True)]
        if all(column is None for column in columns) and found:
            if spec.is_leaf() and height(output) is None:
                raise TypeError(_wrong_kind(output))
            count = next((count for count in map(height, found) if count is not None), len(found))
            raise ValueError(f"the step returned {count} results for {size} items")
        filled = [
            [self._share(leaf, place)] * size if column is None else column
            for leaf, place, column in zip(found, places, columns, strict=True)
        ]
        if spec.is_leaf():
            return filled[0]
        return [spec.unflatten([column[row] for column in filled]) for row in range(size)]

    def _is_results(self, output: Sequence[Any], size: int) -> bool:
        """Whether a list or a tuple holds a result for each item, as opposed to columns."""
        may_be_results, may_be_columns = len(output) == size, _are_columns(output, size)
        if may_be_results and may_be_columns:
            return is_list(output) if self._holds_results is None else self._holds_results
        if may_be_results or may_be_columns:
            self._holds_results = may_be_results
        return may_be_results and (is_list(output) or self._holds_results is not False)

    def _rows(self, leaf: Any, place: str, size: int, lengths: Sequence[int]) -> list[Any] | None:
        count = height(leaf)
        if lengths and count == sum(lengths) and (count != size or place in self._ragged):
            self._ragged.add(place)
            return _columns.split(leaf, lengths)
        return _columns.unstack(leaf) if count == size else None

    def _share(self, leaf: Any, place: str) -> Any:
        """What has no rows goes to every item, as long as it is the same in every batch."""
        is_plain = isinstance(leaf, _SHAREABLE) or hasattr(leaf, "shape")
        if not (is_plain and are_equal(self._shared.setdefault(place, leaf), leaf)):
            raise no_rows(place, leaf)
        return leaf


def _are_columns(members: Sequence[Any], size: int) -> bool:
    """Whether each member is a column of `size` rows, holds such columns, or is absent."""
    # No function returns so many things.
    if len(members) > 64 or PLAIN.issuperset(map(type, members)):
        return False
    heights = [
        {height(leaf) for leaf in flatten(member, is_list)[0]}
        for member in members
        if member is not None
    ]
    if len(members) == size:
        return bool(heights) and all(size in found for found in heights)
    return any(size in found for found in heights)


def _wrong_kind(output: object) -> str:
    return f"the step must return one result for each item, and returned a {type(output).__name__}"
