"""Runs work in a child with a real limit on its memory, without importing everything again."""

import gc
import os
import pickle
import resource
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

MIB = 1 << 20


def leave_room(mebibytes: float | None) -> None:
    """From now on, this process is refused more memory than so much beyond what it has."""
    if mebibytes is not None:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = mapped + int(mebibytes * MIB)
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))


def forked(work: Callable[[], T]) -> T | str:
    """What `work` returns, or as text how it failed."""
    gc.freeze()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            try:
                result: T | str = work()
            except Exception:
                result = traceback.format_exc()
            resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
            with open(writer, "wb") as pipe:
                pickle.dump(result, pipe)
            sys.stdout.flush()
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answers:
        answer = answers.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    returned: T | str = pickle.loads(answer) if answer else f"it ended with {status}"
    return returned
