import gc
import os
import signal
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from failures import DISGUISE, OUT_OF_MEMORY, SHAPES, Doubler

from gpu_headroom import map_batches

DOUBLES = [n * 2 for n in range(300)]


@pytest.mark.parametrize("make", [list, tuple, iter, np.array, torch.tensor, lambda r: r])
@pytest.mark.parametrize("lengths", [None, lambda n: int(n) % 7, [n % 7 for n in range(300)]])
def test_one_result_an_item_in_order(make, lengths):
    step = Doubler(room=3)
    assert map_batches(step, make(range(300)), lengths=lengths) == DOUBLES
    assert max(step.sizes) > 1


@pytest.mark.parametrize("library", [np, torch])
def test_an_array_is_batched_as_an_array(library):
    rows = library.arange(200).reshape(100, 2)
    results = map_batches(lambda batch: batch.sum(1), rows, lengths=rows[:, 0] % 5)
    assert results == rows.sum(1).tolist()


def test_pandas_is_batched_by_position():
    table = pd.DataFrame({"word": ["a" * (n % 7) for n in range(50)]}, index=range(99, 49, -1))
    sizes = [n % 7 for n in range(50)]
    assert map_batches(lambda rows: rows.word.str.len(), table, lengths=sizes) == sizes
    assert map_batches(lambda words: words.str.len(), table.word, lengths=len) == sizes


def test_no_items_make_no_call():
    assert map_batches(pytest.fail, []) == []


def test_items_run_longest_first_unless_told_not_to():
    for sort, expected in [(True, ["ccc", "bb", "a"]), (False, ["a", "ccc", "bb"])]:
        seen = []
        words = ["a", "ccc", "bb"]
        map_batches(lambda b, seen=seen: seen.extend(b) or b, words, lengths=len, sort=sort)
        assert seen == expected


def test_an_iterator_is_read_only_a_little_ahead():
    source, unread = iter(range(100_000)), []
    map_batches(lambda batch: unread.append(source.__length_hint__()) or batch, source)
    assert unread[0] > 99_000


def test_sizes_keep_their_bounds():
    step = Doubler(room=99)
    map_batches(step, range(304), min_size=8, max_size=20, multiple_of=8)
    assert set(step.sizes) <= {8, 16}


def test_the_environment_fixes_the_size(monkeypatch):
    monkeypatch.setenv("HEADROOM_BATCH_SIZE", "50")
    step = Doubler(room=99)
    map_batches(step, range(300))
    assert step.sizes == [50] * 6


@pytest.mark.parametrize(
    ("fn", "items", "options", "message"),
    [
        (list, [1, 2], {"lengths": [1]}, "1 lengths for 2 items"),
        (list, iter([1, 2]), {"lengths": iter([1])}, "shorter"),
        (list, [1], {"lengths": [-1]}, "negative"),
        (list, [1], {"max_size": 0}, "max_size must be at least 1"),
        (list, [1], {"patience": -1}, "not a number of seconds"),
        (list, [1], {"device": "tpu"}, "device must be"),
        (list, "text", {}, "not one string"),
        (lambda batch: [], [1], {}, "0 results for 1 items"),
        (lambda batch: 1.5, [1], {}, "returned a float"),
    ],
)
def test_a_mistake_is_named(fn, items, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        map_batches(fn, items, **options)


def test_an_error_of_the_source_passes_through():
    with pytest.raises(ZeroDivisionError):
        map_batches(list, (1 / n for n in range(50, -1, -1)))


@pytest.fixture
def collections():
    """The collections that are asked for, with the automatic ones off."""
    seen = []
    gc.disable()
    gc.callbacks.append(lambda phase, _: seen.append(phase))
    yield seen
    gc.callbacks.pop()
    gc.enable()


@pytest.mark.parametrize("error", [RuntimeError(SHAPES), KeyboardInterrupt(), StopIteration()])
def test_another_error_passes_through_at_once_and_untouched(error, collections):
    calls = []

    def step(batch):
        calls.append(batch)
        raise error

    before = os.fstat(2)
    with pytest.raises(type(error)) as caught:
        map_batches(step, range(100))
    assert caught.value is error and caught.traceback[-1].name == "step"
    assert len(calls) == 1 and not collections
    assert os.path.samestat(before, os.fstat(2))


def test_a_failure_that_the_caller_is_handling_explains_nothing():
    step = Doubler(room=0, message=SHAPES)
    try:
        raise RuntimeError(OUT_OF_MEMORY)
    except RuntimeError:
        with pytest.raises(RuntimeError, match="shapes"):
            map_batches(step, range(100))
    assert len(step.sizes) == 1


def test_success_collects_no_garbage(collections):
    assert map_batches(Doubler(room=300), range(300)) == DOUBLES
    assert not collections


def test_a_failed_call_keeps_no_tensor(collections):
    made, alive_at_start = [], []

    def step(batch):
        alive_at_start.append(sum(tensor() is not None for tensor in made))
        local, enclosed, cycle = torch.ones(1), torch.ones(1), [torch.ones(1)]
        made.extend(map(weakref.ref, [local, enclosed, cycle[0]]))

        def layer():
            raise torch.OutOfMemoryError(f"{OUT_OF_MEMORY} {enclosed}")

        if len(batch) > 2:
            cycle.append(cycle)
            try:
                layer()
            except RuntimeError as error:
                raise ValueError("the model failed") from error
        return batch

    map_batches(step, range(40))
    assert len(made) > 60 and not any(alive_at_start)


def test_when_nothing_fits_the_original_error_ends_the_job_with_its_cause():
    def step(batch):
        raise ValueError("the model failed") from RuntimeError(OUT_OF_MEMORY)

    with pytest.raises(ValueError, match="the model failed") as caught:
        map_batches(step, range(10), patience=0)
    assert str(caught.value.__cause__) == OUT_OF_MEMORY
    story = "".join(traceback.format_exception(caught.value))
    assert "in step" in story and "not even the smallest batch fits" in story


def test_an_item_that_never_fits_is_named_or_skipped():
    def step(batch):
        if {4, 9} & set(batch):
            raise RuntimeError(OUT_OF_MEMORY)
        return batch

    with pytest.raises(RuntimeError, match="item 4 does not fit even alone"):
        map_batches(step, range(10))
    assert map_batches(step, range(10), max_skipped=2) == [0, 1, 2, 3, None, 5, 6, 7, 8, None]


def test_a_suspicion_is_never_reported_as_proof():
    with pytest.raises(RuntimeError, match=r"(?s)run_func_.*suspected, but not proven"):
        map_batches(Doubler(room=0, message=DISGUISE), range(10))


def test_stderr_is_read_and_not_hidden(capfd):
    def step(batch):
        if len(batch) > 2:
            os.write(2, f"{OUT_OF_MEMORY}\n".encode())
            raise RuntimeError("the call failed")
        return batch

    assert map_batches(step, range(50)) == list(range(50))
    assert OUT_OF_MEMORY in capfd.readouterr().err


def test_an_earlier_calls_stderr_explains_nothing():
    calls = []

    def step(batch):
        calls.append(batch)
        if len(calls) > 1:
            raise RuntimeError("the call failed")
        os.write(2, f"{OUT_OF_MEMORY}\n".encode())
        return batch

    with pytest.raises(RuntimeError):
        map_batches(step, range(50), on_error="raise")
    assert len(calls) == 2


def test_the_last_words_before_an_abort_arrive(python):
    # PyDLL keeps the interpreter's lock, and the text is more than a pipe holds.
    program = """
import ctypes, gpu_headroom
libc, words = ctypes.PyDLL(None), b"x" * 300_000 + b"last words"
gpu_headroom.map_batches(lambda _: [libc.write(2, words, len(words)), libc.abort()], [1])
"""
    done = python("-c", program, check=False)
    assert done.returncode == -signal.SIGABRT
    assert done.stderr == "x" * 300_000 + "last words"


def test_jobs_that_overlap_and_nest_leave_stderr_as_it_was():
    before, both_running = os.fstat(2), threading.Barrier(2)

    def step(batch):
        both_running.wait(60)
        return map_batches(Doubler(room=3), batch)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda n: map_batches(step, [n]), [1, 2])) == [[2], [4]]
    assert os.path.samestat(before, os.fstat(2))


def test_the_bar_is_shown_when_asked_for(python, capfd):
    done = python("-c", "import gpu_headroom as g; g.map_batches(list, range(300), progress=True)")
    assert "300/300" in done.stderr
    map_batches(list, range(300))
    assert capfd.readouterr().err == ""
