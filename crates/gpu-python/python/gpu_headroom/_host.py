"""Making the host's memory behave like a device's, for a step on the CPU under a limit."""

import contextlib
import ctypes
import resource
from collections.abc import Iterator
from pathlib import Path

# Of the room under a limit that kills, what a call may map. The kernel's own tables count too.
_FENCED_SHARE = 0.9

_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its threshold by itself from about the first to at most the second.
_LEAST_THRESHOLD, _MOST_THRESHOLD = 64 << 10, 32 << 20


@contextlib.contextmanager
def fenced(room: int) -> Iterator[None]:
    """Turns a limit that kills into one that refuses, for what no reading foretold."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    pages = int(Path("/proc/self/statm").read_bytes().split()[5])
    fence = pages * resource.getpagesize() + int(room * _FENCED_SHARE)
    if soft != resource.RLIM_INFINITY:
        fence = min(fence, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (fence, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@contextlib.contextmanager
def off_the_heap() -> Iterator[None]:
    """Maps each tensor by itself, which is slower, so that freeing it gives its memory back.

    A pass that runs out would otherwise leave glibc's heap filling all the room, in pieces.
    """
    _set_threshold(_LEAST_THRESHOLD)
    try:
        yield
    finally:
        _set_threshold(_MOST_THRESHOLD)


def _set_threshold(size: int) -> None:
    _mallopt(_M_MMAP_THRESHOLD, size)
    _mallopt(_M_TRIM_THRESHOLD, 2 * size)
