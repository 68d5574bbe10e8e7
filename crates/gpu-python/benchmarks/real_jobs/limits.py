"""The kinds of limit. Each is imposed on this process, `room` bytes above what it has now."""

import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from real_jobs.job import FATAL_SHARE, MIB

# For the interpreter's own small objects, so that a batch which takes the whole room still fits.
_SLACK = 2 * MIB
_NEIGHBOUR = "import sys; held = b'1' * int(sys.argv[1]); print(flush=True); sys.stdin.read()"

Block = NDArray[np.uint8]


class Limit:
    """The host's memory, with no limit."""

    share = 1.0
    is_host_memory = True

    def __init__(self) -> None:
        self._neighbour: Block | None = None

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Runs in the parent, around the life of the process that is limited."""
        yield

    def impose(self, room: int) -> None:
        pass

    def allocate(self, size: int, held: int) -> Block:
        """A block whose pages are resident, for a call that has `held` bytes already."""
        block = np.empty(size, np.uint8)
        block[:: resource.getpagesize()] = 1
        return block

    def set_neighbour(self, size: int) -> None:
        self._neighbour = self.allocate(size, 0) if size else None


class Rlimit(Limit):
    """RLIMIT_DATA. Passing it is an error, and a neighbour is another part of the same process."""

    def impose(self, room: int) -> None:
        kibibytes = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, ((int(kibibytes) << 10) + room + _SLACK, hard))

    @contextlib.contextmanager
    def imposed(self, room: int) -> Iterator[None]:
        before = resource.getrlimit(resource.RLIMIT_DATA)
        self.impose(room)
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, before)


class Cgroup(Limit):
    """A child of this process's memory cgroup. Passing its limit is a kill."""

    share = FATAL_SHARE

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Raises `OSError` where no such cgroup can be made."""
        own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
        if "memory" in own:
            parent, self._files = "memory" + own["memory"], ("usage_in_bytes", "limit_in_bytes")
        else:
            parent, self._files = own[""].lstrip("/"), ("current", "max")
        self._path = Path("/sys/fs/cgroup", parent, f"real-jobs-{os.getpid()}")
        self._path.mkdir()
        try:
            (self._path / f"memory.{self._files[1]}").stat()
            yield
        finally:
            while members := (self._path / "cgroup.procs").read_text().split():
                for pid in members:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
                time.sleep(0.02)
            self._path.rmdir()

    def impose(self, room: int) -> None:
        usage, limit = (self._path / f"memory.{name}" for name in self._files)
        (self._path / "cgroup.procs").write_text(str(os.getpid()))
        limit.write_text(str(int(usage.read_text()) + room + _SLACK))

    def set_neighbour(self, size: int) -> None:
        if size:
            command = [sys.executable, "-S", "-c", _NEIGHBOUR, str(size)]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert self._process.stdout
            self._process.stdout.readline()
        else:
            self._process.communicate()
            if self._process.returncode:
                raise ChildProcessError("the neighbour was killed")


class Hidden(Limit):
    """An arena that was taken up front, as JAX takes a GPU's memory. No reading shows its use."""

    is_host_memory = False

    def impose(self, room: int) -> None:
        self._arena = self._free = super().allocate(room, 0)

    def allocate(self, size: int, held: int) -> Block:
        if held + size > len(self._free):
            message = f"RESOURCE_EXHAUSTED: Out of memory while trying to allocate {size} bytes."
            raise RuntimeError(message)
        return self._free[held : held + size]

    def set_neighbour(self, size: int) -> None:
        self._free = self._arena[size:]


class Pool(Limit):
    """The budget of a pool on the host backend. A Rust program imposes it and runs the job."""

    is_host_memory = False


LIMITS: dict[str, type[Limit]] = {
    kind.__name__.lower(): kind for kind in (Rlimit, Cgroup, Hidden, Pool)
}
