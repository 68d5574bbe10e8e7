"""Keeping ranks in step when any of them may fail at any point.

Every collective inside `together` is preceded by a roll call, on a gloo group of its own. A rank
that has failed answers the next roll call by saying so. The others then leave the collective
unsent and give up the pass too. So no collective is ever half issued, and none has to be known in
advance. A roll call waits for the other processes, and never for an accelerator.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_HOOK_ID = 0x6865_6164
_AT_COLLECTIVE, _AT_VOTE, _AT_END = 1, 2, 3
_MOST_VALUES = 8


class RankError(RuntimeError):
    """Another rank gave up on the step, so this one has too."""


class Again(Exception):
    """The pass has learned something, and must be run again."""


class Interrupted(Exception):
    """Another rank has failed."""


class Alone:
    """The ranks of a process that works by itself."""

    count, rank = 1, 0

    def run(self, work: Callable[[], object]) -> Exception | None:
        """Returns what `work` raised, or `Interrupted` if it raised on another rank."""
        try:
            work()
        except Exception as error:
            return error
        return None

    def most(self, *values: float) -> list[float]:
        """The greatest that any rank has, of each value."""
        return list(values)

    def sum(self, value: float) -> float:
        """It is for between runs."""
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value. It is for between runs."""
        return [value]

    def together(self, work: Callable[[], T]) -> T:
        """Returns what `work` does. If it raises on any rank, all raise, with its cause."""
        results: list[T] = []
        if (error := self.run(lambda: results.append(work()))) is None:
            return results[0]
        is_ours = not isinstance(error, Interrupted)
        causes = self.gather(headline(error) if is_ours else None)
        raise error if is_ours else blame(causes)


class Ranks(Alone):
    """The ranks of `group`, all of which must make the same calls."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.count, self.rank = group.size(), group.rank()
        self.group, self.side = group, _side_group(group)
        world = dist.group.WORLD
        self._watched = {group, world} if world and world.size() == self.count else {group}
        # It is made now, since a rank that has run out must still be able to answer.
        self._answers = torch.zeros(3 + _MOST_VALUES, dtype=torch.float64, device="cpu")
        self._is_interrupted = self._is_running = self._is_announced = False

    @property
    def sees_collectives(self) -> bool:
        return hasattr(self.group, "register_pre_hook")

    def run(self, work: Callable[[], object]) -> Exception | None:
        if self._is_running:
            raise RuntimeError("a step cannot run inside another")
        self._is_running = True
        try:
            with _before_collectives(self._watched, self._check_in):
                work()
            self._roll_call(_AT_END)
        except Exception as error:
            if self._is_interrupted:
                return Interrupted()
            with contextlib.suppress(Interrupted):
                self._roll_call(_AT_END, has_failed=True)
            return error
        finally:
            self._is_running = self._is_interrupted = False
        return None

    def most(self, *values: float) -> list[float]:
        return self._roll_call(_AT_VOTE, values)

    def sum(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64, device="cpu")
        dist.all_reduce(total, group=self.side)
        return float(total)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self.side)
        return values

    @contextlib.contextmanager
    def announced(self) -> Iterator[None]:
        """One roll call for all the collectives of the body, which must not fail between them."""
        self._roll_call(_AT_COLLECTIVE)
        self._is_announced = True
        try:
            yield
        finally:
            self._is_announced = False

    def _check_in(self) -> None:
        if not self._is_announced:
            self._roll_call(_AT_COLLECTIVE)

    def _roll_call(
        self, place: int, values: Sequence[float] = (), has_failed: bool = False
    ) -> list[float]:
        if self._is_interrupted:
            raise Interrupted
        padding = [0.0] * (_MOST_VALUES - len(values))
        # A probe's modes, and inference mode, have no business with this.
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            ours = [has_failed, place, -place, *values, *padding]
            self._answers.copy_(torch.tensor(ours, dtype=torch.float64, device="cpu"))
            dist.all_reduce(self._answers, dist.ReduceOp.MAX, group=self.side)
            any_failed, last, first, *most = self._answers.tolist()
        if any_failed or last != -first:
            self._is_interrupted = self._is_running
            raise Interrupted
        return list(most[: len(values)])


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def blame(causes: Sequence[str | None]) -> RankError:
    """The error for a rank that was interrupted, given every rank's own cause."""
    failed = [f"on rank {rank}: {cause}" for rank, cause in enumerate(causes) if cause]
    if not failed:
        return RankError("the ranks do not run the same collectives in this step")
    return RankError(f"the step failed {'; and '.join(failed)}")


@contextlib.contextmanager
def no_collectives(why: str) -> Iterator[None]:
    """Raises at a collective, where this rank's calls are no longer those of the others."""

    def refuse() -> None:
        raise RankError(why)

    world = dist.group.WORLD if dist.is_available() and dist.is_initialized() else None
    with _before_collectives({world} if world and world.size() > 1 else set(), refuse):
        yield


@contextlib.contextmanager
def _before_collectives(groups: set[Any], hook: Callable[[], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for group in groups:
            if hasattr(group, "register_pre_hook"):
                group.register_pre_hook(_HOOK_ID, lambda _: hook())
                stack.callback(group.unregister_pre_hook, _HOOK_ID)
        yield


_side_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]"
_side_groups = weakref.WeakKeyDictionary()


def _side_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    if group not in _side_groups:
        members = dist.get_process_group_ranks(group)
        is_part = len(members) < dist.get_world_size()
        timeout = group._get_backend(group._device_types[0]).options._timeout
        side = dist.new_group(members, timeout, backend="gloo", use_local_synchronization=is_part)
        assert isinstance(side, dist.ProcessGroup)
        _side_groups[group] = side
    return _side_groups[group]
