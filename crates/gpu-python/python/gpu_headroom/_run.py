"""One call of `map`, `stream` or the batcher itself: feeding a job, and taking its results."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from gpu_headroom._calls import Calls
from gpu_headroom._checkpoint import Checkpoint, CheckpointError
from gpu_headroom._failures import log
from gpu_headroom._native import Job, Sizer, Turn
from gpu_headroom._options import Options
from gpu_headroom._progress import progress_bar
from gpu_headroom._results import Splitter
from gpu_headroom._rows import compact, join, whole_numbers
from gpu_headroom._runner import Runner
from gpu_headroom._source import SORTING_WINDOW, Measure, Source

# The most that is read at once from a source that is already in memory.
_CHUNK = 65_536


class Run:
    def __init__(
        self,
        source: Source,
        options: Options,
        sizer: Sizer,
        runner: Runner,
        splitter: Splitter | None,
        *,
        holds_all: bool,
        checkpoint: str | os.PathLike[str] | None = None,
        record: list[tuple[int, int]] | None = None,
        replay: Sequence[Sequence[int]] = (),
    ) -> None:
        """With no `splitter`, outputs stay whole until they are `joined`."""
        self._source, self._options, self._splitter = source, options, splitter
        self._measure = Measure(options.lengths, options)
        window = None
        if (options.sort and options.lengths is not None) or options.key is not None:
            window = 0 if holds_all and source.total is not None else SORTING_WINDOW
        self._job = Job(
            sizer,
            options,
            total=source.total,
            window=window,
            is_lazy=source.is_lazy,
            record=record is not None,
            replay=[(first, size) for first, size in replay],
        )
        self._calls = Calls(self._job, runner, options, source.gather, self._finish)
        self._record = record
        self._read = 0
        self._lengths: dict[int, float] = {}
        self._parts: list[tuple[list[int], Any]] = []
        self._source_error: Exception | None = None
        self._is_done = False
        self.skipped: list[int] = []
        self._checkpoint = None if checkpoint is None else Checkpoint(checkpoint)
        self._bar = progress_bar(source.total, options.progress)

    def close(self) -> list[tuple[int, Any]]:
        """Returns the results that were finished and not yet taken, with their items' indices."""
        if self._record is not None:
            self._record[:] = self._job.cuts
        finished = self._job.abandon()
        for resource in (self._checkpoint, self._bar, self._calls):
            if resource is not None:
                resource.close()
        return finished

    @property
    def failed_item(self) -> int | None:
        """The index of the item that has ended the run, if one has."""
        is_unreadable = self._is_done and self._source_error is not None
        return self._read if is_unreadable else self._calls.failed_item

    def take(self) -> list[Any] | None:
        """The next results in order, or `None` at the end."""
        while True:
            _, results, skipped = self._job.pop()
            for index, error in skipped:
                self._skip(index, error)
            if self._bar is not None:
                self._bar.update(self._job.settled - self._bar.n)
            if results:
                return results
            if self._is_done:
                if self._source_error is not None:
                    raise self._source_error
                return None
            self._fill()
            self._is_done = self._calls.take_turn() is True

    def joined(self) -> Any:
        rows, outputs = zip(*sorted(self._parts, key=lambda part: part[0][0]), strict=True)
        lengths = whole_numbers([self._lengths[row] for row in range(len(self._lengths))])
        return join(outputs, rows, lengths=lengths, pad_value=self._options.pad_value)

    def _fill(self) -> None:
        """What came before a failure of the source still runs."""
        start = self._read
        while count := min(self._job.wants(self._read - start), _CHUNK):
            handles: list[Any] = []
            try:
                try:
                    handles.extend(itertools.islice(self._source.handles, count))
                finally:
                    self._push(handles)
                if len(handles) < count:
                    self._measure.finish()
                    if self._checkpoint is not None:
                        self._checkpoint.check_total(self._read)
                    self._job.close()
            except Exception as error:
                if isinstance(error, CheckpointError):
                    raise
                vars(error)["failed_item"] = self._read
                self._source_error = error
                self._job.close()

    def _push(self, handles: list[Any]) -> None:
        measure, checkpoint = self._measure, self._checkpoint
        reads_items = measure.reads_items or checkpoint is not None
        if not (reads_items or measure.has_lengths):
            self._job.push(handles, [], [])
            self._read += len(handles)
            return
        for handle in handles:
            item = self._source.item(handle) if reads_items else None
            length, key = measure.length(item), measure.key(item)
            if checkpoint is not None and (stored := checkpoint.look_up(self._read, item)):
                self._job.push_done(stored[0])
            else:
                self._job.push([handle], [measure.units(length)], [key])
                if measure.has_lengths:
                    self._lengths[self._read] = length
            self._read += 1

    def _finish(self, turn: Turn, output: Any) -> list[Any]:
        size = len(turn.indices)
        rows = turn.indices + turn.indices[-1:] * (turn.padded_size - size)
        if self._splitter is None:
            # The step may write its next output over this one.
            is_all = size == self._source.total
            self._parts.append((rows, output if is_all else compact(output, always=True)))
            return [None] * size
        lengths = [self._lengths[row] for row in rows] if self._measure.has_lengths else []
        results = self._splitter.split(output, len(rows), lengths)[:size]
        for index in turn.indices if lengths else ():
            del self._lengths[index]
        if self._checkpoint is not None:
            self._checkpoint.save(turn.indices, results)
        return results

    def _skip(self, index: int, error: BaseException) -> None:
        self.skipped.append(index)
        self._lengths.pop(index, None)
        if self._options.on_skip is None:
            log.warning("item %d fails even alone, and has None as its result: %r", index, error)
        else:
            self._options.on_skip(index, error)
