"""Both sides of a step that runs in a supervised worker."""

import itertools
import os
import pickle
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpu_headroom import _native
from gpu_headroom._failures import chain, describe, drop_tracebacks, speaks_for_itself
from gpu_headroom._memory import Meter, Room, release_cached_memory
from gpu_headroom._options import Options
from gpu_headroom._rows import compact
from gpu_headroom._runner import Failure, Step, Success
from gpu_headroom._state import Modes, Randomness

_WORKER = (
    "import sys; step, *sys.path[:] = sys.argv[1:]; "
    "from gpu_headroom._isolate import serve; serve(step)"
)


class WorkerError(RuntimeError):
    """An isolated step's process died or hung, or raised an exception that cannot be pickled."""


def _dumps(value: object) -> bytes:
    """Unlike pickle, this takes lambdas, and what a script or a notebook defines."""
    import cloudpickle

    return bytes(cloudpickle.dumps(value))


class Isolated:
    """Runs the step in a worker, which is replaced when it dies.

    Each call carries the program's modes and random state, and only a success brings new random
    state back. So a worker, old or new, gives what the program itself would have given.
    """

    shares_items = False

    def __init__(self, step: Step, options: Options) -> None:
        try:
            pickled = _dumps((Modes(), step, options.device_name, options.meter))
        except Exception as error:
            message = f"an isolated step must be picklable, or be built by setup=: {error}"
            raise TypeError(message) from error
        # Each new worker reads this file. It has no name, so nothing is left behind.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.write(pickled)
        self._file.flush()
        path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        arguments = ["-c", _WORKER, path, *map(str, sys.path)]
        self._worker = _native.Worker(sys.executable, arguments, options.time_limit)
        self._lock = threading.Lock()
        # Only the worker knows the generators of the devices that it alone uses.
        self._workers_randomness: Randomness | None = None

    def close(self) -> None:
        """Ends the process now, since a traceback may keep this object for long."""
        with self._lock:
            self._worker.close()
            self._file.close()

    def room(self) -> Room | None:
        with self._lock:
            return self._worker.room()

    def release(self) -> None:
        """The worker has done so before it answered."""

    def call(self, make_batch: Callable[[], Any], turn: _native.Turn) -> Success | Failure:
        randomness = Randomness().with_devices_of(self._workers_randomness)
        try:
            # A view would be pickled with all that it is a view of.
            request = _dumps((Modes(), randomness, compact(make_batch()), turn.padded_size == 1))
        except Exception as error:
            return Failure(error, _native.classify(describe(error), b""))
        with self._lock:
            answer = self._worker.call(request, turn.padded_size, turn.longest)
            seconds, peaks = self._worker.measured()
        if isinstance(answer, bytes):
            output, randomness = pickle.loads(answer)
            if not turn.is_witness:
                randomness.restore(devices=False)
                self._workers_randomness = randomness
            return Success(output, seconds, peaks)
        links: list[BaseException] = pickle.loads(answer.detail) if answer.detail else []
        for link, cause in itertools.pairwise(links):
            link.__cause__ = cause
        failure = links[0] if links else WorkerError(str(answer))
        if not isinstance(failure, Exception):
            raise failure
        return Failure(failure, answer.verdict, self._worker)


def serve(step_path: str) -> None:
    """The worker's whole life."""
    parent = _native.Parent()
    try:
        _native.prepare_classifier()
        modes, step, device, free = pickle.loads(Path(step_path).read_bytes())
        modes.set_for_process()
        step.build()
        meter = Meter(device, free)
    except Exception as error:
        _complain(parent, error, lambda: None)
        return

    def answer(request: bytes) -> bytes:
        modes, randomness, batch, is_alone = pickle.loads(request)
        modes.set_for_process()
        randomness.restore()
        meter.begin_call(is_alone=is_alone)
        with modes.on_this_thread():
            return _dumps((step(batch, meter), Randomness()))

    while (request := parent.receive()) is not None:
        try:
            reply = answer(request)
        except BaseException as error:
            meter.end_call(has_failed=True)
            _complain(parent, error, meter.room)
        else:
            parent.reply(reply, meter.end_call(), meter.room())
            del reply


def _complain(
    parent: _native.Parent, error: BaseException, room: Callable[[], Room | None]
) -> None:
    message = describe(error)
    drop_tracebacks(error)
    verdict = _native.classify(message, b"")
    is_final = speaks_for_itself(error, verdict)
    # Only the parent has seen stderr, and knows whether a retry follows.
    if verdict.smaller_batch_can_help or not is_final:
        release_cached_memory()
    sys.stderr.flush()
    # Pickling an exception loses its causes, so they travel beside it.
    detail = _dumps([_portable(link) for link in chain(error)])
    parent.fail(message, verdict if is_final else None, detail, room())


def _portable(error: BaseException) -> BaseException:
    try:
        pickle.loads(_dumps(error))
    except Exception:
        substitute = WorkerError(f"{type(error).__name__}: {error}")
        vars(substitute)["__notes__"] = getattr(error, "__notes__", [])
        return substitute
    return error
