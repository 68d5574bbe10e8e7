"""Ends a loop once its peak repeats, so that the script goes on to what comes after it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import length_hint
from typing import Any, Generic, TypeVar

from . import sites
from .ledger import ledger
from .sites import Site
from .steps import steps

_Item = TypeVar("_Item")

# Effort is counted in allocations, of which a second makes about 15,000.
_TRIFLE = 5_000
_PATIENCE = 500_000
_LEAST_ROUNDS = 4
_QUIET_ROUNDS_IF_VARIED = 12
_PASSES_IN_A_LONG_ROUND = 32
_MOST_ACCUMULATED = 256
_LONGEST_LIST_OF_CASES = 16


@dataclass(frozen=True)
class _Round:
    """The turns from one update to the next, or one turn where nothing is trained."""

    turns: int
    is_long: bool
    blocks: int
    allocated: int
    peak: int
    live: int


@dataclass(frozen=True)
class _Counts:
    blocks: int
    allocated: int
    passes: int
    backwards: int
    updates: int
    models: int
    cuts: int

    @staticmethod
    def now() -> "_Counts":
        seen = (ledger.passes, steps.backwards, steps.updates, steps.models_seen, Watch.cuts)
        return _Counts(len(ledger.blocks), ledger.allocated_bytes, *seen)


class Watch:
    """Judges, between the turns of one loop, whether more of them would show anything new."""

    cuts = 0
    """Of all loops."""

    def __init__(self, length: int | None, *, turns: int = 0, sees_sizes: bool = False) -> None:
        """It starts after `turns`. With `sees_sizes`, the caller finds the largest turn itself."""
        self.site, self.length = sites.current(), length
        self.turns = self._turns_in_rounds = turns
        self.start = self._round_start = _Counts.now()
        self._sees_sizes = sees_sizes
        self._passes = ledger.passes
        self._rounds: list[_Round] = []
        self._high = self._quiet = 0

    def has_seen_enough(self) -> bool:
        """Call it after each turn."""
        self.turns += 1
        if not self._close_round():
            return False
        rounds, last = self._rounds, self._rounds[-1]
        if len(rounds) < (2 if last.is_long else _LEAST_ROUNDS):
            return False
        effort = self._rounds_left() * last.blocks
        if self.length is not None and effort <= _TRIFLE:
            return False
        if self._growth():
            return self._can_extrapolate(effort)
        if last.allocated == rounds[-2].allocated:
            return self._quiet >= (1 if last.is_long else 2)
        if self._sees_sizes:
            return len(rounds) > 2
        if self._quiet < (2 if last.is_long else _QUIET_ROUNDS_IF_VARIED):
            return False
        ledger.guess(
            "the turns of this loop vary, and the largest so far stands for all", self.site
        )
        return True

    def cut(self, turns: int) -> None:
        """Notes that the loop ends after `turns`, and adds what the rest would have kept."""
        Watch.cuts += 1
        of = "" if self.length is None else f" of {self.length}"
        ledger.miss(f"the turns of this loop after {turns}{of}", self.site)
        growth = self._growth()
        if not growth:
            return
        if self.length is None:
            ledger.guess(f"memory grows by {growth:,} bytes a step, for an unknown time", self.site)
            return
        ledger.guess(f"memory grows by {growth:,} bytes a step, up to the last one", self.site)
        total = growth * (self.length - turns) // self._rounds[-1].turns
        pieces = min(64, -(-total // growth))
        kept = ledger.live_since(
            self._round_start.blocks - sum(r.blocks for r in self._rounds[-3:])
        )
        rest = [ledger.allocate(total // pieces) for _ in range(pieces)]
        # The last turn has its own peak on top of all that.
        if (above := self._rounds[-1].peak - self._rounds[-1].live) > 0:
            ledger.free(ledger.allocate(above))
        if kept:
            kept[-1].dependants = [*kept[-1].dependants, *rest]
        else:
            for block in rest:
                ledger.free(block)

    def _close_round(self) -> bool:
        if ledger.passes == self._passes or steps.thread.is_in_pass:
            return False
        self._passes = ledger.passes
        start, now = self._round_start, _Counts.now()
        turns = max(self.turns - self._turns_in_rounds, 1)
        accumulates = now.backwards > start.backwards and now.updates == start.updates
        if accumulates and steps.has_optimizer and turns < _MOST_ACCUMULATED:
            return False
        peak = max(ledger.heights[start.blocks :], default=0)
        allocated, blocks = now.allocated - start.allocated, now.blocks - start.blocks
        is_long = now.passes - start.passes > _PASSES_IN_A_LONG_ROUND or now.cuts > start.cuts
        self._rounds.append(_Round(turns, is_long, blocks, allocated, peak, ledger.live_bytes))
        is_new = peak > self._high + self._growth() or now.models > start.models
        self._quiet = 0 if is_new else self._quiet + 1
        self._high = max(self._high, peak)
        self._round_start, self._turns_in_rounds = now, self._turns_in_rounds + turns
        return True

    def _rounds_left(self) -> int:
        return max((self.length or 0) - self.turns, 0) // self._rounds[-1].turns

    def _growth(self) -> int:
        """The bytes that each of the last rounds added, to what it left behind or to its peak."""
        pairs = list(itertools.pairwise(self._rounds[-4:]))
        if len(pairs) < 3:
            return 0
        kept = min(after.live - before.live for before, after in pairs)
        return max(kept, min(after.peak - before.peak for before, after in pairs), 0)

    def _can_extrapolate(self, effort: int) -> bool:
        """Running to the end is better, since the script may go on to join what it has kept."""
        if self.length is None:
            is_slight = self._growth() < self._high // 100_000
            spent = len(ledger.blocks) - self.start.blocks
            return spent > (_TRIFLE if is_slight else _PATIENCE)
        is_slight = self._growth() * self._rounds_left() < self._high // 100
        has_settled = len(self._rounds) >= (_LEAST_ROUNDS if is_slight else _QUIET_ROUNDS_IF_VARIED)
        return has_settled and effort > (10 * _TRIFLE if is_slight else _PATIENCE)


class Periodic:
    """Conditions such as `step % 1000 == 0`, which are made true once before a loop is cut."""

    def __init__(self) -> None:
        self._asked_at: dict[Site, tuple[int, int]] = {}
        """The last two counts of passes at which each was evaluated."""
        self._due: set[Site] = set()
        self._done: set[Site] = set()

    def test(self, is_true: object) -> object:
        if steps.thread.is_in_pass:
            return is_true
        site = sites.current()
        if site in self._due:
            self._due.remove(site)
            self._done.add(site)
            if not is_true:
                ledger.guess("this periodic branch was taken early, to see its memory", site)
            return True
        _, last = self._asked_at.get(site, (-1, -1))
        if last != ledger.passes:
            self._asked_at[site] = (last, ledger.passes)
        return is_true

    def bring_forward(self, watch: Watch) -> bool:
        """Makes due the conditions that came round in that loop, and says if there are any."""
        asked = {site for site, (at, _) in self._asked_at.items() if at >= watch.start.passes}
        self._due |= asked - self._done
        return bool(asked - self._done)


periodic = Periodic()


class Loop(Generic[_Item]):
    """Stands between a loop of the user's and its iterable, and holds on to no item."""

    delegations = 0
    """How many items came from an iterator that ends by itself, such as a data loader's."""

    def __init__(self, iterable: Iterable[_Item]) -> None:
        self._items = iter(iterable)
        self._length = _length_of(iterable)
        self._first_pass = ledger.passes
        self._turns = 0
        self._watch: Watch | None = None
        self._last_turn: int | None = None
        self._is_delegated = False

    def __iter__(self) -> Iterator[_Item]:
        return self

    def __next__(self) -> _Item:
        # Most loops never run a model, and must stay cheap.
        if ledger.passes != self._first_pass and not self._is_delegated:
            self._judge()
        self._turns += 1
        before = Loop.delegations
        item = next(self._items)
        self._is_delegated = Loop.delegations != before
        return item

    def _judge(self) -> None:
        if self._watch is None:
            self._watch = Watch(self._length, turns=self._turns)
        elif self._last_turn is None and self._watch.has_seen_enough():
            self._last_turn = self._turns + (2 if periodic.bring_forward(self._watch) else 0)
        if self._turns == self._last_turn != self._length:
            self._watch.cut(self._turns)
            raise StopIteration


def over(iterable: Iterable[_Item]) -> Iterable[_Item]:
    """What the user's `for` runs over. A short list may hold cases, of which any can be largest."""
    is_listed = isinstance(iterable, (list, tuple, dict, set))
    if steps.thread.is_in_pass or (is_listed and length_hint(iterable) <= _LONGEST_LIST_OF_CASES):
        return iterable
    return Loop(iterable)


def forever() -> Iterable[None]:
    """What the user's `while` runs over."""
    return over(itertools.repeat(None))


def _length_of(iterable: Any) -> int | None:
    if isinstance(iterable, enumerate):
        iterable = iterable.__reduce__()[1][0]
    try:
        return length_hint(iterable) or None
    except (NotImplementedError, OverflowError):
        return None
