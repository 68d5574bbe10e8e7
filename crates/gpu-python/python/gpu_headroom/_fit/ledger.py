"""The record of a dry run. `src/recording.rs` reads it."""

import enum
import itertools
import json
import threading
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn, TextIO

from . import sites
from .sites import Site


class Refused(BaseException):
    """The script did what cannot be modelled. Catching this does not save the answer."""


class Role(enum.Enum):
    WEIGHTS = "weights"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    ACTIVATIONS = "activations"
    TEMPORARIES = "temporaries"


@dataclass(slots=True, eq=False)
class Block:
    number: int
    bytes: int
    stream: int
    site: int
    optional: bool
    role: Role | None = None
    """`None` for a temporary that may yet turn out to be more."""
    dependants: Iterable["Block"] = ()
    """Blocks that are freed with this one."""


class _Thread(threading.local):
    stream = 0


class Ledger:
    def __init__(self) -> None:
        self.thread = _Thread()
        self.blocks: list[Block] = []
        self.live: dict[int, Block] = {}
        self.live_bytes = 0
        self.allocated_bytes = 0
        self.heights = array("q")
        """The live bytes after each allocation."""
        self.settings: dict[str, object] = {}
        self.memory_fraction: float | None = None
        self.passes = 0
        self.is_complete = True
        self.refusal: str | None = None
        self.guesses: dict[tuple[str, str], None] = {}
        self.unseen: dict[tuple[str, str], None] = {}
        # A number allocates that block, and its complement frees it. The rest are rare.
        self._events: list[int | str] = []
        self._sites: dict[Site, int] = {}
        self._awaits_streams = False
        # Re-entrant, as the garbage collector frees tensors wherever it runs.
        self._lock = threading.RLock()

    def allocate(self, size: int, *, optional: bool = False) -> Block:
        site = sites.current()
        with self._lock:
            index = self._sites.setdefault(site, len(self._sites))
            block = Block(len(self.blocks), size, self.thread.stream, index, optional)
            self.blocks.append(block)
            self._events.append(block.number)
            self.live[block.number] = block
            self.live_bytes += size
            self.allocated_bytes += size
            self.heights.append(self.live_bytes)
        return block

    def free(self, block: Block) -> None:
        with self._lock:
            del self.live[block.number]
            self.live_bytes -= block.bytes
            self._events.append(~block.number)
        for dependant in block.dependants:
            self.free(dependant)

    def live_since(self, number: int) -> list[Block]:
        """The live blocks from `number` on, youngest first."""
        blocks = reversed(self.live.copy().values())
        return list(itertools.takewhile(lambda block: block.number >= number, blocks))

    def use(self, block: Block, stream: int) -> None:
        self._awaits_streams = True
        self._events.append(json.dumps({"use": [block.number, stream]}))

    def synchronize(self) -> None:
        if self._awaits_streams:
            self._events.append(json.dumps({"sync": None}))

    def empty_cache(self) -> None:
        self._events.append(json.dumps("empty_cache"))

    def guess(self, what: str, site: Site | None = None) -> None:
        self.guesses[str(site or sites.current()), what] = None

    def guess_once(self, what: str) -> None:
        """For what would be said of every layer."""
        if all(what != said for _, said in self.guesses):
            self.guess(what)

    def miss(self, what: str, site: Site | None = None) -> None:
        self.unseen[str(site or sites.current()), what] = None

    def refuse(self, what: str) -> NoReturn:
        refusal = f"{sites.current()}: cannot model {what}"
        self.refusal = self.refusal or refusal
        raise Refused(refusal)

    def write(self, file: TextIO) -> None:
        """Piece by piece, as a long generation makes millions of events."""
        with self._lock:
            events, blocks = self._events.copy(), self.blocks.copy()
            rest = {
                "sites": [site._asdict() for site in self._sites],
                "settings": self.settings,
                "memory_fraction": self.memory_fraction,
                "passes": self.passes,
                "is_complete": self.is_complete,
                "guesses": [{"at": at, "what": what} for at, what in self.guesses],
                "unseen": [{"at": at, "what": what} for at, what in self.unseen],
            }
        file.write('{"blocks":[')
        file.writelines(_separated(map(_block_json, blocks)))
        file.write('],"events":[')
        file.writelines(_separated(map(_event_json, events)))
        file.write("]," + json.dumps(rest).removeprefix("{"))


def _block_json(block: Block) -> str:
    optional = "true" if block.optional else "false"
    role = block.role or Role.TEMPORARIES
    return f'[{block.bytes},{block.stream},{block.site},"{role.value}",{optional}]'


def _event_json(event: int | str) -> str:
    if isinstance(event, str):
        return event
    return f'{{"alloc":{event}}}' if event >= 0 else f'{{"free":{~event}}}'


def _separated(items: Iterable[str]) -> Iterable[str]:
    return ("," + item if index else item for index, item in enumerate(items))


ledger = Ledger()
