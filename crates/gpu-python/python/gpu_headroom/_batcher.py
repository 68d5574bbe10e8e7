"""`Batcher`, and `map_batches`."""

import contextlib
import dataclasses
import functools
import inspect
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpu_headroom._isolate import Isolated
from gpu_headroom._native import Sizer
from gpu_headroom._options import Lengths, Options
from gpu_headroom._results import Splitter
from gpu_headroom._run import Run
from gpu_headroom._runner import InProcess, Runner, Step
from gpu_headroom._source import Arguments, ColumnArguments, apply, source_of
from gpu_headroom._stderr import Watch

if TYPE_CHECKING:
    from gpu_headroom._server import Server

Cuts = list[tuple[int, int]]
Place = str | os.PathLike[str]

# What a forked child has inherited. Dropping it there would end the parent's worker.
_inherited: list[object] = []


class Batcher:
    """Calls `fn` on batches that fit in memory, and keeps what it learns between calls.

    A batch that runs out of memory is run again smaller, so `fn` may see an item more than once.

    >>> upper = Batcher(lambda batch: [word.upper() for word in batch], lengths=len)
    >>> upper.map(["a", "bc"])
    ['A', 'BC']

    Args:
        fn: Takes a batch, and returns a row for each of its items in any nesting, or `None`.
        lengths: Each item's tokens, atoms or seconds, or a function that gives an item's.
        key: A function of an item. Only items with equal keys share a batch.
        sort: Whether items that have lengths run longest first, which saves padding.
        min_size, max_size, multiple_of: Bounds on the size of a batch.
        sizes: The only sizes to run. With `pad`, a short batch repeats its last item up to one.
        pad_value: What fills outputs of differing width, when a plain call joins them.
        on_error: Whether to "find" the item that raises, to "skip" it, or to "raise" at once.
        max_skipped: How many items may get `None`. Without "skip", only those that never fit.
        on_skip: Is given the index and the exception of each, in place of a warning.
        restore: Whether to copy each batch, so as to undo what a failed call did to it.
        patience: The seconds to wait for memory when nothing fits.
        device: Whose memory to read. By default, the accelerator that the step comes to use.
        meter: A function that gives the bytes that are free, in place of the device's figure.
        setup: Builds something once in each process. `fn` gets it as its first argument.
        prepare: Turns a batch into what `fn` takes, in a thread, while the batch before it runs.
        progress: Whether to show a bar. By default, on a terminal or in a notebook.
        isolate: Whether `fn` runs in a supervised process, where a crash costs one batch.
        time_limit: The seconds that an isolated call may take.
        queue_limit: How many submitted items may wait.
    """

    _worker: Isolated | None
    _server: "Server | None"

    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        self._fn, self._given = fn, options
        self._options = Options(**options)
        self._step = Step(fn, self._options.setup)
        # Items with lengths and items without are counted in different units.
        self._sizers = {has_lengths: Sizer(whole_first=False) for has_lengths in (False, True)}
        self._splitter = Splitter()
        self._forget_processes()
        #: The indices of the items that the latest `map` or `stream` has skipped.
        self.skipped: list[int] = []

    def map(
        self,
        items: Any,
        *,
        lengths: Lengths | None = None,
        checkpoint: Place | None = None,
        record: Cuts | None = None,
        replay: Sequence[Sequence[int]] = (),
    ) -> list[Any]:
        """One result for each item, in their order.

        An exception from here has `finished`, which maps indices to the results so far, and
        `failed_item`, which is the index of the item to blame or `None`.

        Args:
            items: Any iterable, or any nesting of columns.
            lengths: Replaces the batcher's for this call.
            checkpoint: A file that keeps finished results. The same job goes on from it.
            record: A list that is filled with the batches that ran.
            replay: Such a list, whose batches are to run again exactly.
        """
        run = self._begin(items, lengths, True, checkpoint=checkpoint, record=record, replay=replay)
        results: list[Any] = []
        try:
            while (ready := run.take()) is not None:
                results += ready
        except BaseException as error:
            finished = dict(enumerate(results)) | dict(run.close())
            for index in run.skipped:
                finished.pop(index, None)
            vars(error).update(finished=finished, failed_item=run.failed_item)
            raise
        run.close()
        return results

    def stream(
        self,
        items: Any,
        *,
        lengths: Lengths | None = None,
        checkpoint: Place | None = None,
        record: Cuts | None = None,
        replay: Sequence[Sequence[int]] = (),
    ) -> Iterator[Any]:
        """As `map`, in bounded memory. All that comes before an error is delivered before it."""
        run = self._begin(
            items, lengths, False, checkpoint=checkpoint, record=record, replay=replay
        )
        with contextlib.closing(run):
            while (ready := run.take()) is not None:
                ready.reverse()
                while ready:
                    yield ready.pop()

    def __call__(self, /, *batch: Any, lengths: Lengths | None = None, **named: Any) -> Any:
        """What `fn(*batch, **named)` would give if it fitted, without its autograd graph."""
        if lengths is not None and _has_parameter(self._fn, "lengths"):
            named["lengths"] = lengths
        options = self._with_lengths(lengths)
        # Joined rows can have no gap.
        options = dataclasses.replace(options, max_skipped=0, progress=bool(options.progress))
        if options.on_error == "skip":
            options = dataclasses.replace(options, on_error="find")
        arguments = Arguments(batch, named)
        source = ColumnArguments(arguments, options.lengths)
        if source.total == 0:
            prepared = arguments if options.prepare is None else apply(options.prepare, arguments)
            return self._step.call_plainly(prepared)
        sizer, runner = self._sizer(options), self._runner(self._kept_watch)
        with contextlib.closing(Run(source, options, sizer, runner, None, holds_all=True)) as run:
            while run.take() is not None:
                pass
            return run.joined()

    async def submit(self, item: Any) -> Any:
        """The item's result, from a batch with whatever else is waiting.

        Raises `asyncio.QueueFull` if `queue_limit` items already wait.
        """
        from gpu_headroom._server import Server

        with self._own_lock():
            if self._server is None:
                make_runner = functools.partial(self._runner, None, undoes_draws=False)
                self._server = Server(self._options, self._sizer(self._options), make_runner)
            server = self._server
        return await server.submit(item)

    def close(self) -> None:
        """Ends the worker and the serving thread. A later call starts them again."""
        with self._own_lock():
            server, self._server = self._server, None
        if server is not None:
            server.close()
        if self._worker is not None:
            self._worker.close()
        self._forget_processes()

    def __enter__(self) -> "Batcher":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the function and the options: another process has its own device to learn about."""
        return functools.partial(type(self), **self._given), (self._fn,)

    def _begin(self, items: Any, lengths: Lengths | None, holds_all: bool, **more: Any) -> Run:
        options = self._with_lengths(lengths)
        source, sizer = source_of(items, options.lengths), self._sizer(options)
        runner = self._runner(None)
        run = Run(source, options, sizer, runner, self._splitter, holds_all=holds_all, **more)
        self.skipped = run.skipped
        return run

    def _with_lengths(self, lengths: Lengths | None) -> Options:
        return (
            self._options
            if lengths is None
            else dataclasses.replace(self._options, lengths=lengths)
        )

    def _sizer(self, options: Options) -> Sizer:
        return self._sizers[options.lengths is not None]

    def _runner(self, watch: Watch | None, *, undoes_draws: bool = True) -> Runner:
        if not self._options.isolate:
            return InProcess(self._step, self._options, watch or Watch(), undoes_draws=undoes_draws)
        with self._own_lock():
            self._worker = self._worker or Isolated(self._step, self._options)
            return self._worker

    def _own_lock(self) -> threading.Lock:
        if self._process != os.getpid():
            _inherited.append((self._worker, self._server))
            self._forget_processes()
        return self._lock

    def _forget_processes(self) -> None:
        self._process, self._lock = os.getpid(), threading.Lock()
        self._worker = self._server = None
        # Plain calls come many times, and each would otherwise start a relay for stderr.
        self._kept_watch = Watch()


def _has_parameter(fn: Callable[..., Any], name: str) -> bool:
    try:
        return name in inspect.signature(getattr(fn, "forward", fn)).parameters
    except ValueError:  # Native code need not say.
        return False


def map_batches(fn: Callable[..., Any], items: Any, **options: Any) -> list[Any]:
    """`Batcher(fn, **options).map(items)`. It also takes `checkpoint`, `record` and `replay`.

    >>> map_batches(lambda batch: [word.upper() for word in batch], ["a", "bc"], lengths=len)
    ['A', 'BC']
    """
    of_call = {it: options.pop(it) for it in ("checkpoint", "record", "replay") if it in options}
    with Batcher(fn, **options) as batcher:
        return batcher.map(items, **of_call)
