"""Data as users have it, in and out."""

import collections
import dataclasses

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import tqdm
from failures import OUT_OF_MEMORY
from transformers import BatchEncoding
from transformers.modeling_outputs import BaseModelOutput

from gpu_headroom import Batcher, map_batches
from gpu_headroom._rows import count_rows, leaves

Pair = collections.namedtuple("Pair", "left right")
X = torch.arange(120.0).reshape(40, 3)
WORDS = [f"word {n}" for n in range(40)]


@dataclasses.dataclass(frozen=True)
class Scores:
    rows: torch.Tensor
    model: str = "small"


def in_batches_of_three(fn, **options):
    def limited(batch):
        if count_rows(batch) > 3:
            raise RuntimeError(OUT_OF_MEMORY)
        return fn(batch)

    return Batcher(limited, **options)


def assert_same(ours, expected):
    assert type(ours) is type(expected)
    for got, wanted in zip(leaves(ours), leaves(expected), strict=True):
        assert got.equals(wanted) if hasattr(got, "equals") else np.array_equal(got, wanted)


@pytest.mark.parametrize(
    "batch",
    [
        {"x": X, "text": WORDS, "nested": (X.numpy(), {"scale": 2.0, "mask": None})},
        BatchEncoding({"input_ids": X.long(), "attention_mask": X > 5}),
        Pair(X, X[:, 0]),
        [X, X[:, 0].long(), tuple(WORDS)],
        pd.DataFrame({"text": WORDS, "n": range(40)}, index=range(80, 40, -1)),
        pa.table({"text": WORDS, "n": range(40)}),
        BaseModelOutput(last_hidden_state=X, hidden_states=(X, X * 2)),
        Scores(X),
        WORDS,
    ],
    ids=lambda batch: type(batch).__name__,
)
@pytest.mark.parametrize("lengths", [None, [1.5 + n % 7 for n in range(40)]])
def test_a_plain_call_gives_what_the_function_would(batch, lengths):
    assert_same(in_batches_of_three(lambda part: part)(batch, lengths=lengths), batch)


def test_several_arguments_are_sliced_together_and_settings_pass_whole():
    def fn(x, words, *, mask, labels):
        return {"sum": (x * mask).sum(1), "label": [labels[len(word) % 2] for word in words]}

    arguments = {"mask": X > 50, "labels": ["even", "odd"]}
    assert_same(Batcher(fn)(X, WORDS, **arguments), fn(X, WORDS, **arguments))


def test_a_function_that_takes_lengths_gets_its_rows_of_them():
    lengths = torch.arange(40) % 3 + 1
    assert Batcher(lambda x, lengths=0: x[:, 0] * lengths)(X, lengths=lengths).equal(
        X[:, 0] * lengths
    )


def test_rows_along_another_axis_are_joined_there():
    gru = torch.nn.GRU(1, 2, num_layers=2, batch_first=True)
    torch.testing.assert_close(Batcher(gru)(X[..., None]), gru(X[..., None]))


def test_map_takes_columns_and_gives_a_structure_for_each_row():
    def fn(batch):
        return BaseModelOutput(last_hidden_state=batch["x"] * 2), {
            "n": [len(batch["text"][0])] * len(batch["x"])
        }

    rows = in_batches_of_three(fn).map({"x": X, "text": ["ab"] * 40})
    assert [output.last_hidden_state.tolist() for output, _ in rows] == (X * 2).tolist()
    assert rows[7][1] == {"n": 2}
    assert (
        map_batches(lambda pair: pair[0][:, 0] + pair[1], (X, X[:, 1]))
        == (X[:, 0] + X[:, 1]).tolist()
    )


def test_a_tuple_of_columns_is_not_taken_for_results_when_the_counts_agree():
    rows = map_batches(lambda b: (b, b.sum(1)), X, min_size=2, max_size=2)
    assert [(row.tolist(), float(total)) for row, total in rows] == [
        (it, sum(it)) for it in X.tolist()
    ]


def test_a_tuple_of_results_is_not_taken_for_columns_when_the_counts_agree():
    rows = map_batches(lambda batch: tuple(np.full(8, n) for n in batch), range(20))
    assert [row.tolist() for row in rows] == [[n] * 8 for n in range(20)]


@pytest.mark.parametrize("table", [pd.DataFrame, pa.table])
def test_a_table_gives_a_dict_for_each_row(table):
    assert map_batches(lambda batch: table({"n": batch}), range(9)) == [{"n": n} for n in range(9)]


def test_a_function_that_only_writes_may_return_nothing():
    written = []
    assert map_batches(written.extend, range(20)) == [None] * 20
    assert Batcher(written.extend)(list(range(20))) is None and len(written) == 40


def test_padded_widths_are_joined_on_request_and_otherwise_refused():
    def encode(batch):
        width = max(batch)
        return {"ids": torch.tensor([[1] * n + [0] * (width - n) for n in batch])}

    lengths = list(range(1, 21))
    assert_same(Batcher(encode, pad_value=0)(lengths), encode(lengths))
    with pytest.raises(ValueError, match=r"output\['ids'\].*pad_value"):
        Batcher(encode)(lengths)


@pytest.mark.parametrize("call", [Batcher.__call__, Batcher.map])
@pytest.mark.parametrize("summary", [lambda x: x.mean(), lambda x: x.mean(0), lambda x: len(x)])
def test_a_summary_of_the_batch_is_refused(call, summary):
    with pytest.raises(ValueError, match=r"output\['loss'\].*depends on the batch"):
        call(Batcher(lambda x: {"rows": x, "loss": summary(x)}), X)


def test_columns_of_different_heights_are_refused():
    with pytest.raises(ValueError, match=r"\['b'\] has 39 rows"):
        map_batches(pytest.fail, {"a": X, "b": X[1:], "c": X})


def test_ragged_inputs_and_outputs_follow_the_lengths():
    atoms = torch.tensor([1 + n * 5 % 7 for n in range(40)])
    molecules = {"atoms": atoms, "positions": torch.rand(int(atoms.sum()), 3)}

    def model(batch):
        pieces = batch["positions"].split(batch["atoms"].tolist())
        return {"energy": torch.stack([it.sum() for it in pieces]), "forces": -batch["positions"]}

    whole = model(molecules)
    assert_same(Batcher(model, max_size=3)(molecules, lengths=atoms), whole)
    rows = Batcher(model, max_size=3).map(molecules, lengths=atoms)
    assert [len(row["forces"]) for row in rows] == atoms.tolist()
    assert torch.cat([row["forces"] for row in rows]).equal(whole["forces"])


def as_dicts(rows):
    return [{"row": row} for row in rows]


@pytest.mark.parametrize(
    ("wrap", "isolate"), [(lambda rows: rows, False), (as_dicts, False), (as_dicts, True)]
)
def test_a_result_pins_neither_its_batch_nor_its_graph(wrap, isolate):
    weight = torch.ones(128, 4, requires_grad=True)
    results = map_batches(
        lambda b: wrap((weight * torch.ones(len(b), 1, 1))[:, 0]), range(30), isolate=isolate
    )
    for row in leaves(results):
        assert row.untyped_storage().nbytes() == 16 and not row.requires_grad


def test_an_output_buffer_may_be_reused():
    buffer = np.zeros((4, 2))

    def step(batch):
        buffer[: len(batch)] = batch[:, None]
        return buffer[: len(batch)]

    batcher = Batcher(step, max_size=4)
    assert batcher(np.arange(30))[:, 0].tolist() == list(range(30))
    assert [row[0] for row in batcher.map(np.arange(30))] == list(range(30))


def test_an_iterable_whose_length_cannot_be_asked_is_taken():
    assert map_batches(list, tqdm.tqdm(iter(range(50)), disable=True)) == list(range(50))


def test_tensors_in_shared_memory_do_not_each_keep_a_descriptor():
    items = (torch.ones(3).share_memory_() for _ in range(20))
    assert not any(map_batches(lambda batch: [it.is_shared() for it in batch], items))


def test_a_lazy_result_is_waited_for_inside_the_call():
    class Lazy:
        def __init__(self, size):
            self.size = size

        def block_until_ready(self):
            if self.size > 3:
                raise RuntimeError(OUT_OF_MEMORY)

    results = map_batches(lambda batch: [Lazy(len(batch))] * len(batch), range(40))
    assert max(result.size for result in results) <= 3
