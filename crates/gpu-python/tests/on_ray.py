"""Runs inside a network namespace of its own: the manual's example, then a job on unequal workers.

It works in the current folder, and leaves there a log of each worker's calls.
"""

import fcntl
import json
import os
import signal
import socket
import tempfile
import time
from pathlib import Path

import numpy as np
import ray
from folders import python_blocks
from real_jobs.limits import Rlimit

from gpu_headroom import Batcher

MIB = 1 << 20
ROOMS = {"small": 48 * MIB, "large": 192 * MIB}
ROWS, BLOCKS = 6000, 12


class Worker:
    def __init__(self, folder):
        self.folder, self.blocks = folder, 0
        self.name = next(filter(self.claim, ROOMS))
        self.batcher = Batcher(self.square)

    def claim(self, name):
        """A worker that is started again finds its forerunner's place free."""
        self.lock = (self.folder / f"{name}.lock").open("w")
        try:
            fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def square(self, batch):
        size = len(batch["id"])
        np.ones(size * MIB, np.uint8)
        time.sleep(0.02)
        with (self.folder / f"{self.name}.log").open("a") as log:
            print(json.dumps({"pid": os.getpid(), "size": size}), file=log)
        if self.name == "large" and self.blocks == 2 and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"id": batch["id"], "square": batch["id"] ** 2}

    def __call__(self, batch):
        self.blocks += 1
        # The limit stands for a card's memory, so Ray's own threads and buffers stay outside it.
        with Rlimit().imposed(ROOMS[self.name]):
            return self.batcher(batch)


def main():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray must reach no network"
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        ray.init(
            "local",
            num_cpus=4,
            include_dashboard=False,
            object_store_memory=200 * MIB,
            _temp_dir=temporary,
        )
        try:
            exec(python_blocks("ray.md"), {"__name__": "__main__"})
            rows = ray.data.range(ROWS, override_num_blocks=BLOCKS).map_batches(
                Worker,
                fn_constructor_args=[Path.cwd()],
                batch_size=None,
                compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=3),
            )
            Path("rows.json").write_text(
                json.dumps([[r["id"], r["square"]] for r in rows.take_all()])
            )
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
