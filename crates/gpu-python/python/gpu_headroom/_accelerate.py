"""A replacement for accelerate's `find_executable_batch_size`."""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from gpu_headroom._memory import release_cached_memory
from gpu_headroom._peers import refuse_among_ranks
from gpu_headroom._stderr import Watch

log = logging.getLogger("gpu_headroom")

P = ParamSpec("P")
R = TypeVar("R")

_NONE_FOUND = "No executable batch size found, "
_RESTART = (
    "restarting `%s` from the top with a batch size of %d, since %d failed: %s. "
    "What the failed call changed, such as weights, stays changed."
)


@overload
def find_executable_batch_size(
    function: Callable[Concatenate[int, P], R],
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
    *,
    alone: bool = False,
) -> Callable[P, R]: ...


@overload
def find_executable_batch_size(
    function: None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
    *,
    alone: bool = False,
) -> Callable[[Callable[Concatenate[int, P], R]], Callable[P, R]]: ...


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
    *,
    alone: bool = False,
) -> Callable[..., Any]:
    """Decorates `function`, whose first argument is a batch size, to run until a size fits.

    After each failure the size is what `reduce_batch_size_fn` returns, by default nine tenths of
    the last. Each restart is a warning, and later calls start from the size that worked. Once the
    size is zero or stops falling it raises `RuntimeError`, or the original error if lack of memory
    was only suspected. One rank of several does not retry, unless it works `alone`.

    >>> @find_executable_batch_size(starting_batch_size=64)
    ... def train(batch_size, epochs):
    ...     return batch_size
    >>> train(3)
    64
    """
    if function is None:
        return lambda decorated: find_executable_batch_size(
            decorated, starting_batch_size, reduce_batch_size_fn, alone=alone
        )
    size = starting_batch_size

    def nine_tenths() -> int:
        return int(size * 0.9)

    @functools.wraps(function)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        nonlocal size
        _refuse_a_given_size(function, args)
        release_cached_memory()
        if size <= 0:
            raise RuntimeError(_NONE_FOUND + "reached zero.")
        with Watch() as watch:
            while True:
                watch.begin_call()
                try:
                    return function(size, *args, **kwargs)
                except Exception as error:
                    verdict = watch.judge(error)
                    if not verdict.smaller_batch_can_help:
                        raise
                    if not alone:
                        refuse_among_ranks(error)
                    watch.release(error)
                    failed = size
                    size = min(failed, (reduce_batch_size_fn or nine_tenths)())
                    if not 0 < size < failed:
                        if verdict.class_ == "suspected_oom":
                            raise
                        why = "reached zero." if size <= 0 else f"the size stays at {size}."
                        raise RuntimeError(_NONE_FOUND + why) from error
                log.warning(_RESTART, _name(function), size, failed, verdict.evidence)

    # Tools that read signatures would take the size for an argument that callers give.
    del retrying.__wrapped__
    return retrying


def _name(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _refuse_a_given_size(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        inspect.signature(function).bind_partial(0, *args)
    except TypeError:
        raise TypeError(
            f"Batch size was passed into `{_name(function)}` as the first argument when called. "
            "Leave it out, since the decorator gives it."
        ) from None
