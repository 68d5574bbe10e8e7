"""A replacement for accelerate's `find_executable_batch_size`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, overload

from gpu_headroom._loop import log
from gpu_headroom._memory import release_cached_memory
from gpu_headroom._stderr import Watch

P = ParamSpec("P")
R = TypeVar("R")


@overload
def find_executable_batch_size(
    function: Callable[Concatenate[int, P], R],
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[P, R]: ...


@overload
def find_executable_batch_size(
    function: None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[[Callable[Concatenate[int, P], R]], Callable[P, R]]: ...


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Decorates `function`, whose first argument is a batch size, to run until a size fits.

    After each failure the size is what `reduce_batch_size_fn` returns, by default nine tenths of
    the last. Later calls start from the size that worked. At zero it raises `RuntimeError`, or
    the original error if lack of memory was only suspected.

    >>> @find_executable_batch_size(starting_batch_size=64)
    ... def train(batch_size, epochs):
    ...     return batch_size
    >>> train(3)
    64
    """
    if function is None:
        return lambda decorated: find_executable_batch_size(
            decorated, starting_batch_size, reduce_batch_size_fn
        )
    size = starting_batch_size

    @functools.wraps(function)
    def retrying(*args: Any, **kwargs: Any) -> Any:
        nonlocal size
        _refuse_a_given_size(function, args)
        release_cached_memory()
        failure, is_proven = None, True
        with Watch() as watch:
            while size > 0:
                watch.begin_call()
                try:
                    return function(size, *args, **kwargs)
                except Exception as error:
                    verdict = watch.judge(error)
                    if not verdict.smaller_batch_can_help:
                        raise
                    log.info("a batch of %d failed: %s", size, verdict)
                    failure, is_proven = error, verdict.class_ != "suspected_oom"
                    watch.release(error)
                size = reduce_batch_size_fn() if reduce_batch_size_fn else int(size * 0.9)
        if failure is None or is_proven:
            raise RuntimeError("No executable batch size found, reached zero.") from failure
        raise failure

    # Tools that read signatures would take the size for an argument that callers give.
    del retrying.__wrapped__
    return retrying


def _refuse_a_given_size(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    try:
        inspect.signature(function).bind_partial(0, *args)
    except TypeError:
        name = getattr(function, "__name__", function)
        raise TypeError(
            f"Batch size was passed into `{name}` as the first argument when called. "
            "Leave it out, since the decorator gives it."
        ) from None
