"""Hearing what native code writes to stderr during a call, without hiding it."""

import collections
import contextlib
import mmap
import os
import sys
import threading
import weakref
from pathlib import Path

from gpu_headroom import _native
from gpu_headroom._failures import drop_tracebacks, judge, log
from gpu_headroom._memory import release_cached_memory

# Held back during a call, since judging a failure takes some memory while the call still has all.
_SPARE_BYTES = 1 << 20

# The relay loads the extension alone, which takes a few milliseconds.
_RELAY = "import sys; sys.path.append(sys.argv[1]); import _native; _native.serve_tap()"
_RELAY_ARGUMENTS = ["-I", "-S", "-c", _RELAY, str(Path(_native.__file__).parent)]


class _Relay:
    """The relay process. There is one stderr, so jobs that nest or overlap share it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._tap: _native.Tap | None = None
        self._listeners = 0
        self._count = 0
        self._latest: collections.deque[bytes] = collections.deque(maxlen=16)

    def engage(self) -> None:
        with self._lock:
            self._listeners += 1
            # In a program that began with no stderr, descriptor 2 is one of its own files.
            if sys.__stderr__ is None or sys.__stderr__.closed:
                return
            try:
                if self._listeners == 1 and not (self._tap and self._tap.resume()):
                    self._tap = _native.Tap(sys.executable, _RELAY_ARGUMENTS)
            except OSError as error:
                self._give_up(error)

    def disengage(self) -> None:
        with self._lock:
            self._listeners -= 1
            try:
                if self._listeners == 0 and self._tap and self.is_ours():
                    self._tap.pause()
            except OSError as error:
                self._give_up(error)

    def mark(self) -> int:
        """The present position in what has been written."""
        with self._lock:
            try:
                if self._tap and (written := self._tap.take()):
                    self._latest.append(written)
                    self._count += 1
            except OSError as error:
                self._give_up(error)
            return self._count

    def since(self, mark: int) -> bytes:
        with self._lock:
            count = self.mark() - mark
            return b"".join(list(self._latest)[-count:]) if count else b""

    def is_ours(self) -> bool:
        """False after a fork, where talking to the relay would confuse the parent."""
        return self._owner == os.getpid()

    def _give_up(self, error: OSError) -> None:
        self._tap = None
        log.warning("stderr cannot be read, so failures are judged by their exceptions: %s", error)


_relays: weakref.WeakValueDictionary[int, _Relay] = weakref.WeakValueDictionary()
_relays_lock = threading.Lock()


class Watch:
    """Judges the failures of the calls that are made inside `with`.

    The relay runs from the first `with` until the last `Watch` is dropped.
    """

    def __init__(self) -> None:
        self._relay: _Relay | None = None
        self._outer: BaseException | None = None
        self._mark = 0
        self._spare: mmap.mmap | None = None

    def __reduce__(self) -> tuple[type["Watch"], tuple[()]]:
        return Watch, ()

    def __enter__(self) -> "Watch":
        if self._relay is None or not self._relay.is_ours():
            _native.prepare_classifier()
            with _relays_lock:
                self._relay = _relays.setdefault(os.getpid(), _Relay())
        self._relay.engage()
        self._outer = sys.exc_info()[1]
        return self

    def __exit__(self, *_: object) -> None:
        assert self._relay is not None
        self._outer = None
        self._relay.disengage()

    def begin_call(self) -> None:
        assert self._relay is not None
        self._mark = self._relay.mark()
        if self._spare is None:
            with contextlib.suppress(OSError):
                self._spare = mmap.mmap(-1, _SPARE_BYTES, flags=mmap.MAP_PRIVATE)

    def judge(self, error: Exception) -> _native.Verdict:
        """The verdict on the error and on what was written since the call began."""
        assert self._relay is not None
        self._spare = None
        return judge(error, self._relay.since(self._mark), self._outer)

    def release(self, error: BaseException, *, thoroughly: bool = True) -> None:
        """Frees all that the failed call took, ahead of a retry."""
        drop_tracebacks(error, self._outer)
        release_cached_memory(thoroughly=thoroughly)
