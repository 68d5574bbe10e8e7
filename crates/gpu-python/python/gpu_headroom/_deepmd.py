"""A replacement for DeePMD-kit's `AutoBatchSize`.

Its sizes are public attributes that callers read and set, so they are kept here and not in a
policy. What counts as running out, and what is released then, is as for `map_batches`.
"""

import abc
import logging
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from gpu_headroom._failures import classify
from gpu_headroom._memory import has_accelerator
from gpu_headroom._peers import refuse_among_ranks
from gpu_headroom._rows import join
from gpu_headroom._stderr import Watch

log = logging.getLogger("gpu_headroom")

R = TypeVar("R")

_FIXED_SIZE_VARIABLE = "DP_INFER_BATCH_SIZE"
_NO_CEILING = 2**31
# DeePMD-kit's backends, apart from torch.
_HAS_ACCELERATOR: dict[str, Callable[[Any], object]] = {
    "jax": lambda jax: jax.default_backend() != "cpu",
    "tensorflow": lambda tensorflow: tensorflow.config.get_visible_devices("GPU"),
    "paddle": lambda paddle: paddle.device.get_device() != "cpu",
}


class OutOfMemoryError(Exception):
    """`AutoBatchSize` ran out of memory on one frame. Caught as deepmd's class too."""


class RetrySignal(Exception):
    """`AutoBatchSize` has shrunk its batch in retry mode. Caught as deepmd's class too."""


class AutoBatchSize:
    """Finds how many atoms fit in a batch, growing by `factor` and shrinking by it on failure.

    It grows only on an accelerator. `DP_INFER_BATCH_SIZE` sets a size that it never exceeds.
    One rank of several does not retry, unless it works `alone`.

    Attributes:
        current_batch_size: The frames times atoms of the next batch.
        maximum_working_batch_size: The largest size that is known to fit.
        minimal_not_working_batch_size: The size below which it stays.
    """

    def __init__(
        self,
        initial_batch_size: int = 1024,
        factor: float = 2.0,
        *,
        silent: bool = False,
        alone: bool = False,
    ) -> None:
        if factor <= 1:
            raise ValueError(f"factor must be above 1, not {factor}")
        fixed = _fixed_size()
        size = fixed if fixed > 0 else initial_batch_size
        may_grow = fixed <= 0 and self.is_gpu_available()
        self.current_batch_size = self.maximum_working_batch_size = size
        self.minimal_not_working_batch_size = _NO_CEILING if may_grow else size + 1
        self.factor, self.silent, self.oom_retry_mode = factor, silent, False
        self._watch = Watch()
        self._is_alone = alone
        self._presumed_ceiling = size + 1 if fixed <= 0 and not may_grow else None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `DeepEval` wants an instance of its backend's class, which it imports only after this
        # object was made. Its `isinstance` asks here first.
        _register_with_deepmd()
        return type(self)

    def execute(
        self, callable: Callable[[int, int], tuple[int, R]], start_index: int, natoms: int
    ) -> tuple[int, R | None]:
        """Calls `callable(frames, start_index)`, which returns the frames it ran and its result.

        Returns the same, or `(0, None)` after running out of memory. If one frame fails, this
        raises `OutOfMemoryError`, or the original error if lack of memory is only suspected.
        """
        atoms = max(natoms, 1)
        with self._watch as watch:
            watch.begin_call()
            try:
                frames, result = callable(max(self.current_batch_size // atoms, 1), start_index)
            except Exception as error:
                verdict = watch.judge(error)
                if not self._is_lack_of_memory(error, verdict.smaller_batch_can_help):
                    raise
                if not self._is_alone:
                    refuse_among_ranks(error)
                self._lower_ceiling()
                if self.minimal_not_working_batch_size <= atoms:
                    if verdict.class_ == "suspected_oom":
                        raise
                    message = "out of memory even when batch size is 1"
                    raise _also_deepmds(OutOfMemoryError, "errors")(message) from error
                watch.release(error)
                self._scale(1 / self.factor)
                if self.oom_retry_mode:
                    raise _also_deepmds(RetrySignal, "batch_size") from error
                return 0, None
        self._look_again_for_accelerator()
        used, size = frames * natoms, self.current_batch_size
        self.maximum_working_batch_size = max(self.maximum_working_batch_size, used)
        was_full = used + natoms > size
        if was_full and size * self.factor < self.minimal_not_working_batch_size:
            self._scale(self.factor)
        return frames, result

    def execute_all(
        self, callable: Callable[..., Any], total_size: int, natoms: int, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs `callable` over `total_size` frames, and joins its results.

        Arguments that are arrays of two dimensions or more are split along their first.
        A result is an array, or a tuple or dict of arrays.
        """
        if total_size < 1:
            raise ValueError("there are no frames to run")

        def run(frames: int, start: int) -> tuple[int, Any]:
            stop = min(start + frames, total_size)

            def part(value: Any) -> Any:
                return value[start:stop, ...] if getattr(value, "ndim", 0) > 1 else value

            named = {name: part(value) for name, value in kwargs.items()}
            return stop - start, callable(*map(part, args), **named)

        done, parts = 0, []
        while done < total_size:
            frames, result = self.execute(run, done, natoms)
            if frames:
                done += frames
                parts.append(result)
        joined = join(parts)
        return joined[0] if isinstance(joined, tuple) and len(joined) == 1 else joined

    def is_gpu_available(self) -> bool:
        """Whether a framework that is imported has an accelerator, where batches may grow."""
        loaded = ((sys.modules.get(name), ask) for name, ask in _HAS_ACCELERATOR.items())
        return has_accelerator() or any(module and ask(module) for module, ask in loaded)

    def is_oom_error(self, e: Exception) -> bool:
        """Whether a smaller batch can help. Where a subclass overrides this, it alone decides.

        As DeePMD-kit's does, it empties torch's CUDA cache before it says yes.
        """
        can_help = classify(e).smaller_batch_can_help
        if can_help and (torch := sys.modules.get("torch")):
            torch.cuda.empty_cache()
        return can_help

    def set_oom_retry_mode(self, enable: bool) -> None:
        """Has `execute` raise `RetrySignal` after it has shrunk the batch."""
        self.oom_retry_mode = enable

    def _is_lack_of_memory(self, error: Exception, with_stderr: bool) -> bool:
        is_overridden = type(self).is_oom_error is not AutoBatchSize.is_oom_error
        return self.is_oom_error(error) if is_overridden else with_stderr

    def _look_again_for_accelerator(self) -> None:
        """The framework may not have been imported before the first batch."""
        ceiling, self._presumed_ceiling = self._presumed_ceiling, None
        if ceiling != self.minimal_not_working_batch_size:
            return
        if self.is_gpu_available():
            self.minimal_not_working_batch_size = _NO_CEILING
        elif not self.silent:
            size = self.current_batch_size
            log.warning("on a CPU, batches stay at %d atoms; set %s", size, _FIXED_SIZE_VARIABLE)

    def _lower_ceiling(self) -> None:
        ceiling = min(self.minimal_not_working_batch_size, self.current_batch_size)
        self.minimal_not_working_batch_size = ceiling
        if self.maximum_working_batch_size >= ceiling:
            self.maximum_working_batch_size = int(ceiling / self.factor)

    def _scale(self, by: float) -> None:
        self.current_batch_size = int(self.current_batch_size * by)
        if not self.silent:
            log.info("the batch size is now %d atoms", self.current_batch_size)


def _fixed_size() -> int:
    text = os.environ.get(_FIXED_SIZE_VARIABLE, "").strip()
    try:
        return int(text or 0)
    except ValueError:
        raise ValueError(f"{_FIXED_SIZE_VARIABLE} must be a whole number, not {text!r}") from None


def _register_with_deepmd() -> None:
    base: Any = getattr(sys.modules.get("deepmd.utils.batch_size"), "AutoBatchSize", None)
    if isinstance(base, abc.ABCMeta):
        backends: list[Any] = base.__subclasses__()
        for theirs in (base, *backends):
            if theirs.__module__.startswith("deepmd."):
                theirs.register(AutoBatchSize)


def _also_deepmds(ours: type[Exception], module: str) -> type[Exception]:
    """A program that catches deepmd's class has imported it."""
    theirs = getattr(sys.modules.get(f"deepmd.utils.{module}"), ours.__name__, None)
    return ours if theirs is None else type(ours.__name__, (ours, theirs), {})
