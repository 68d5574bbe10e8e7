"""Both sides of a step that runs in a supervised worker."""

import itertools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from gpu_headroom import _native
from gpu_headroom._failures import chain, describe, drop_tracebacks
from gpu_headroom._loop import Step, call, log
from gpu_headroom._memory import Meter, Room, release_cached_memory

_WORKER = (
    "import sys; step, *sys.path[:] = sys.argv[1:]; "
    "from gpu_headroom._isolate import serve; serve(step)"
)


class WorkerError(RuntimeError):
    """An isolated step's process died or hung, or raised an exception that cannot be pickled."""


class _Reading(NamedTuple):
    room: Room | None
    on_accelerator: bool


def _dumps(value: object) -> bytes:
    """Unlike pickle, this takes lambdas, and what a script or a notebook defines."""
    import cloudpickle

    return bytes(cloudpickle.dumps(value))


class Isolated:
    """Runs the step in a worker, which is replaced when it dies."""

    def __init__(
        self, step: Step, device: str | None, on_accelerator: Callable[[], None], time_limit: float
    ) -> None:
        try:
            pickled = _dumps((step, device))
        except Exception as error:
            raise TypeError(f"an isolated step must be picklable: {error}") from error
        # Each new worker reads this file. It has no name, so nothing is left behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.write(pickled)
        self._file.flush()
        path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        arguments = ["-c", _WORKER, path, *map(str, sys.path)]
        self._worker = _native.Worker(sys.executable, arguments, time_limit)
        self._on_accelerator: Callable[[], None] | None = on_accelerator
        self._room: Room | None = None
        self.failure: BaseException | None = None

    def close(self) -> None:
        """Ends the process now, since a traceback may keep this object for long."""
        del self._worker
        self._file.close()

    def room(self) -> Room | None:
        return self._room

    def run(self, job: _native.Job, batch: Any, size: int) -> None:
        answer = self._worker.call(_dumps((_compact(batch), size)))
        if isinstance(answer, bytes):
            results, seconds, peak, reading = pickle.loads(answer)
            job.succeeded(list(results), seconds, peak)
            self._take(reading)
            return
        log.info("a batch of %d failed: %s", size, answer.verdict)
        links: list[BaseException] = []
        if answer.detail:
            links, reading = pickle.loads(answer.detail)
            self._take(reading)
        for link, cause in itertools.pairwise(links):
            link.__cause__ = cause
        self.failure = links[0] if links else WorkerError(str(answer))
        if not isinstance(self.failure, Exception):
            raise self.failure
        job.worker_failed(self._worker, answer)

    def _take(self, reading: _Reading) -> None:
        self._room = reading.room
        if reading.on_accelerator and self._on_accelerator is not None:
            self._on_accelerator()
            self._on_accelerator = None


def _compact(value: Any) -> Any:
    """A view of a tensor would be pickled with all of the tensor."""
    torch = sys.modules.get("torch")
    return value.detach().clone() if torch and isinstance(value, torch.Tensor) else value


def serve(step_path: str) -> None:
    """The worker's whole life."""
    parent = _native.Parent()
    accelerators_seen: list[bool] = []
    try:
        step, device = pickle.loads(Path(step_path).read_bytes())
        meter = Meter(device, lambda: accelerators_seen.append(True))
    except Exception as error:
        _complain(parent, error, lambda: _Reading(None, False))
        return

    def read() -> _Reading:
        return _Reading(meter.room(), bool(accelerators_seen))

    def answer(request: bytes) -> bytes:
        batch, size = pickle.loads(request)
        meter.begin_call(size)
        results, seconds = call(step, batch, meter)
        peak = meter.end_call()
        results = [_compact(result) for result in results]
        return _dumps((results, seconds, peak, read()))

    while (request := parent.receive()) is not None:
        try:
            reply = answer(request)
        except BaseException as error:
            meter.expire()
            _complain(parent, error, read)
        else:
            parent.reply(reply)


def _complain(parent: _native.Parent, error: BaseException, read: Callable[[], _Reading]) -> None:
    message = describe(error)
    verdict = _native.classify(message, b"")
    drop_tracebacks(error)
    # Only the parent has seen stderr, and knows whether a retry follows.
    if verdict.class_ != "device_lost":
        release_cached_memory()
    sys.stderr.flush()
    # Pickling an exception loses its causes, so they travel beside it.
    detail = _dumps(([_portable(link) for link in chain(error)], read()))
    parent.fail(message, None if verdict.class_ == "other" else verdict, detail)


def _portable(error: BaseException) -> BaseException:
    try:
        pickle.loads(_dumps(error))
    except Exception:
        substitute = WorkerError(f"{type(error).__name__}: {error}")
        substitute.__notes__ = getattr(error, "__notes__", [])
        return substitute
    return error
