"""A `Batcher` inside datasets, sentence-transformers, transformers and a DataLoader."""

import os

import datasets
import numpy as np
import pytest
import torch
from minilm import MODEL, make_texts
from sentence_transformers import SentenceTransformer
from transformers import pipeline

from gpu_headroom import Batcher


class Card:
    """Refuses a batch of more than `capacity` rows, and counts how often."""

    def __init__(self, capacity):
        self.capacity, self.sizes, self.failures = capacity, [], 0

    def take(self, size):
        if size > self.capacity:
            self.failures += 1
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.sizes.append(size)

    def hold(self, embedding):
        """Makes a transformer fail in its forward pass, where it would on a card."""
        return embedding.register_forward_pre_hook(lambda _, inputs: self.take(len(inputs[0])))


def doubling_on(card):
    def double(batch):
        card.take(len(batch["n"]))
        return {"twice": [2 * n for n in batch["n"]]}

    return double


def numbers(count):
    return datasets.Dataset.from_dict({"n": range(count), "name": [f"#{n}" for n in range(count)]})


def test_thirty_calls_from_datasets_fail_about_as_often_as_one_long_call():
    table, in_thirty, in_one = numbers(30_000), Card(100), Card(100)
    mapped = table.map(Batcher(doubling_on(in_thirty)), batched=True)
    whole = Batcher(doubling_on(in_one))(table[:])
    assert mapped[:] == {**table[:], **whole}
    assert whole["twice"] == list(range(0, 60_000, 2))
    assert 0 < in_thirty.failures <= in_one.failures + 3
    # Each of the thirty may end with a short batch.
    assert len(in_thirty.sizes) <= 1.1 * len(in_one.sizes) + 30


def test_each_process_of_datasets_sizes_for_itself():
    def tag(batch):
        size = len(batch["n"])
        Card(100).take(size)
        return {"twice": [2 * n for n in batch["n"]], "by": [(os.getpid(), size)] * size}

    batcher = Batcher(tag)
    batcher({"n": [1, 2, 3]})
    mapped = numbers(6000).map(batcher, batched=True, num_proc=2)[:]
    assert mapped["twice"] == list(range(0, 12_000, 2))
    assert os.getpid() not in {pid for pid, _ in mapped["by"]}
    for shard in (mapped["by"][:3000], mapped["by"][3000:]):
        assert max(size for _, size in shard) >= 50


def test_what_was_learned_does_not_change_a_datasets_fingerprint():
    table, batcher = numbers(500), Batcher(lambda batch: {"same": batch["n"]})
    first, second = (table.map(batcher, batched=True)._fingerprint for _ in range(2))
    other = table.map(Batcher(lambda batch: {"same": batch["name"]}), batched=True)._fingerprint
    assert first == second != other


@pytest.mark.parametrize("form", [None, "numpy", "torch", "pandas", "arrow"])
def test_every_format_of_datasets_gives_what_the_function_alone_gives(form):
    def add(batch):
        card.take(len(batch["n"]))
        if form == "arrow":
            return batch.append_column("again", batch["n"])
        return batch.assign(again=batch["n"]) if form == "pandas" else {"again": batch["n"]}

    table, card = numbers(300).with_format(form), Card(300)
    expected = table.map(add, batched=True).to_dict()
    card = Card(20)
    assert table.map(Batcher(add), batched=True).to_dict() == expected
    assert card.failures


def test_a_function_may_write_into_the_batch_that_datasets_gave_it():
    def bump(batch):
        batch["n"] = [n + 1 for n in batch["n"]]
        Card(20).take(len(batch["n"]))
        return batch

    assert numbers(300).map(Batcher(bump), batched=True)[:] == numbers(300)[:] | {
        "n": list(range(1, 301))
    }


@pytest.mark.parametrize(
    ("options", "shift"),
    [({"input_columns": ["n", "name"]}, 0), ({"input_columns": "n", "fn_kwargs": {"shift": 5}}, 5)],
)
def test_datasets_may_pass_more_than_the_batch(options, shift):
    def move(ns, names=None, shift=0):
        Card(20).take(len(ns))
        assert names in (None, [f"#{n}" for n in ns])
        return {"moved": [n + shift for n in ns]}

    mapped = numbers(300).map(Batcher(move), batched=True, **options)
    assert mapped["moved"][:] == list(range(shift, 300 + shift))


def test_datasets_filters_and_streams():
    def is_even(batch):
        Card(20).take(len(batch["n"]))
        return [n % 2 == 0 for n in batch["n"]]

    assert numbers(300).filter(Batcher(is_even), batched=True)["n"][:] == list(range(0, 300, 2))
    stream = numbers(300).to_iterable_dataset().map(Batcher(doubling_on(Card(20))), batched=True)
    assert [row["twice"] for row in stream] == list(range(0, 600, 2))


@pytest.fixture(scope="module")
def texts():
    return [text[:60] for text in make_texts(60)]


@pytest.mark.parametrize("options", [{}, {"convert_to_tensor": True}])
def test_sentence_transformers_encodes_what_does_not_fit_at_once(texts, options):
    model, card = SentenceTransformer(MODEL), Card(6)
    expected = model.encode(texts, **options)
    card.hold(model[0].auto_model.get_input_embeddings())
    encode = Batcher(
        lambda batch: model.encode(batch, batch_size=len(batch), **options), lengths=len
    )
    torch.testing.assert_close(encode(texts), expected)
    np.testing.assert_allclose(np.stack(encode.map(texts)), expected, atol=1e-5)
    assert card.failures and max(card.sizes) > 1


def test_a_pipeline_classifies_what_does_not_fit_at_once(texts):
    classify, card = pipeline("text-classification", MODEL, top_k=None), Card(6)
    expected = classify(texts, batch_size=16)
    card.hold(classify.model.get_input_embeddings())
    found = Batcher(lambda batch: classify(batch, batch_size=len(batch)), lengths=len).map(texts)
    for ours, theirs in zip(found, expected, strict=True):
        scores = {each["label"]: each["score"] for each in theirs}
        assert {each["label"]: each["score"] for each in ours} == pytest.approx(scores, abs=1e-5)
    assert card.failures and max(card.sizes) > 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_batches_are_cut_to_fit(workers):
    model, card = torch.nn.Linear(4, 3), Card(50)
    rows = [{"x": x, "meta": (n, f"#{n}")} for n, x in enumerate(torch.rand(2000, 4))]

    @torch.inference_mode()
    def predict(batch):
        card.take(len(batch["x"]))
        return model(batch["x"]), batch["meta"]

    batcher = Batcher(predict)
    for batch in torch.utils.data.DataLoader(rows, batch_size=200, num_workers=workers):
        logits, (ids, names) = batcher(batch)
        torch.testing.assert_close(logits, model(batch["x"]))
        assert ids.equal(batch["meta"][0]) and names == batch["meta"][1]
    assert 0 < card.failures < 10


def test_a_loader_with_no_batches_feeds_a_stream():
    card, rows = Card(50), torch.rand(500, 4)

    def total(batch):
        card.take(len(batch))
        return torch.stack(batch).sum(1)

    loader = torch.utils.data.DataLoader(rows, batch_size=None, num_workers=1)
    torch.testing.assert_close(torch.stack(list(Batcher(total).stream(loader))), rows.sum(1))


def test_a_loaders_list_of_features_and_labels_is_two_columns():
    card, features, labels = Card(50), torch.rand(400, 4), torch.randint(4, (400,))

    def is_right(batch):
        card.take(len(batch[0]))
        return batch[0].argmax(1) == batch[1]

    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(features, labels), 200)
    found = torch.cat(list(map(Batcher(is_right), loader)))
    assert found.equal(features.argmax(1) == labels) and card.failures
