"""What each library's rows need: counting, taking, splitting and concatenating."""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

Selection = slice | Sequence[int]


def library(value: Any) -> str:
    return _traits(value.__class__)[0]


@functools.lru_cache(maxsize=1024)
def _traits(kind: type) -> tuple[str, bool]:
    """Its library, and whether it is a table. Each batch asks many times."""
    name = str(kind.__module__).partition(".")[0]
    is_columnar = name in ("polars", "pyarrow") and hasattr(kind, "slice")
    return name, is_columnar or hasattr(kind, "iloc")


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_list(value: Any) -> bool:
    """A DataLoader collates strings into a tuple, so that counts as a list too."""
    if type(value) is tuple:
        return bool(value) and all(isinstance(member, str) for member in value)
    return isinstance(value, list)


def is_table(value: Any) -> bool:
    """A data frame, an Arrow table, or one column of either."""
    return _traits(value.__class__)[1]


def is_array(value: object) -> bool:
    axes = getattr(value, "ndim", 0)
    return isinstance(axes, int) and axes > 0 and not is_table(value)


def height(value: Any) -> int | None:
    """How many rows it has, if it is a column."""
    if is_list(value) or is_table(value):
        return len(value)
    return int(value.shape[0]) if is_array(value) else None


def select(column: Any, rows: Selection) -> Any:
    """Some of its rows: a view, where they are a slice of an array."""
    if hasattr(column, "iloc"):
        return column.iloc[rows].copy()
    if isinstance(rows, slice):
        return column[rows]
    if is_list(column):
        return type(column)(column[row] for row in rows)
    if library(column) == "pyarrow":
        return column.take(rows)
    if library(column) == "polars":
        return column[rows]
    # JAX refuses a bare list.
    return column[rows, ...]


def one_row(column: Any, row: int) -> Any:
    if hasattr(column, "iloc"):
        return column.iloc[row]
    return unstack(column[row : row + 1])[0] if is_table(column) else column[row]


def unstack(column: Any) -> list[Any]:
    """Its rows, none of which keeps the others alive. A table's are dicts."""
    if is_list(column):
        return list(column)
    if hasattr(column, "iloc"):
        return list(column.to_dict("records") if column.ndim == 2 else column)
    for method in ("to_pylist", "to_dicts", "to_list") if is_table(column) else ():
        if hasattr(column, method):
            return list(getattr(column, method)())
    if is_tensor(column):
        return [row.clone() for row in column.unbind()]
    if library(column) == "numpy" and column.ndim > 1:
        return [row.copy() for row in column]
    return list(column)


def split(column: Any, heights: Sequence[int]) -> list[Any]:
    """Consecutive pieces of these heights, none of which keeps the others alive."""
    ends = itertools.pairwise(itertools.accumulate(heights, initial=0))
    return [owned(select(column, slice(*end))) for end in ends]


def owned(value: Any, *, always: bool = False) -> Any:
    """The value, ready, and holding nothing but itself: no larger array and no autograd graph."""
    if is_tensor(value):
        value = value.detach() if value.requires_grad else value
        is_dense = value.layout == sys.modules["torch"].strided and not value.is_nested
        is_view = is_dense and value.untyped_storage().nbytes() > value.nbytes
        return value.clone() if is_view or always else value
    if library(value) == "numpy" and is_array(value):
        is_view = value.base is not None and getattr(value.base, "nbytes", None) != value.nbytes
        return value.copy() if is_view or always else value
    if hasattr(value, "block_until_ready"):
        # JAX returns before it has computed, and reports running out only to whoever waits.
        value.block_until_ready()
    return value


def concatenate(columns: Sequence[Any], axis: int = 0) -> Any:
    first = columns[0]
    if is_list(first):
        return type(first)(itertools.chain.from_iterable(columns))
    if hasattr(first, "iloc"):
        pandas = sys.modules["pandas"]
        # Parts that each count their rows from 0 stand for a whole that does.
        is_counted = all(part.index.equals(pandas.RangeIndex(len(part))) for part in columns)
        return pandas.concat(columns, ignore_index=is_counted)
    if library(first) == "polars":
        return sys.modules["polars"].concat(columns)
    if library(first) == "pyarrow":
        arrow = sys.modules["pyarrow"]
        if isinstance(first, arrow.Table):
            return arrow.concat_tables(columns, promote_options="permissive")
        if isinstance(first, arrow.ChunkedArray):
            return arrow.chunked_array([chunk for part in columns for chunk in part.chunks])
        is_batch = isinstance(first, arrow.RecordBatch)
        return (arrow.concat_batches if is_batch else arrow.concat_arrays)(columns)
    return _namespace(first).concat(columns, axis=axis)


def pad(array: Any, widths: Sequence[int], value: float) -> Any:
    """The array, filled at the end of each axis but the first up to these widths."""
    from array_api_compat import device

    arrays = _namespace(array)
    for axis, width in enumerate(widths, start=1):
        shape = (*array.shape[:axis], width - array.shape[axis], *array.shape[axis + 1 :])
        filler = arrays.full(shape, value, dtype=array.dtype, device=device(array))
        array = arrays.concat([array, filler], axis=axis)
    return array


def _namespace(array: Any) -> Any:
    if library(array) == "paddle":
        return sys.modules["paddle"]
    from array_api_compat import array_namespace

    return array_namespace(array)
