"""What this process uses of the host's memory and, through torch, of the accelerators'."""

import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


class Usage(NamedTuple):
    host: int
    device: int

    def above(self, base: "Usage") -> "Usage":
        return Usage(self.host - base.host, self.device - base.device)


def in_use() -> Usage:
    status = _status()
    device = sum(backend.memory_allocated(index) for backend, index in _devices())
    return Usage(status.get(b"RssAnon", 0) + status.get(b"RssShmem", 0), device)


def reset_peaks() -> bool:
    """Tells whether the host's could be reset, which some sandboxes do not allow."""
    for backend, index in _devices():
        backend.reset_peak_memory_stats(index)
    with contextlib.suppress(OSError):
        return Path("/proc/self/clear_refs").write_bytes(b"5") > 0
    return False


def peaks() -> Usage:
    status = _status()
    device = sum(backend.max_memory_allocated(index) for backend, index in _devices())
    return Usage(status.get(b"VmHWM", 0) - status.get(b"RssFile", 0), device)


def _devices() -> Iterator[tuple[Any, int]]:
    """Those with a peak to read or reset, though they may hold nothing now."""
    for name in ("cuda", "npu", "xpu"):
        backend = getattr(sys.modules.get("torch"), name, None)
        if backend is not None and backend.is_initialized():
            indices = range(backend.device_count())
            yield from ((backend, index) for index in indices if backend.max_memory_reserved(index))


def _status() -> dict[bytes, int]:
    with contextlib.suppress(OSError):
        fields = re.findall(rb"(\w+):\s*(\d+) kB", Path("/proc/self/status").read_bytes())
        return {name: int(kibibytes) << 10 for name, kibibytes in fields}
    return {}
