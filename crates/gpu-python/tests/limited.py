"""Runs under real limits on memory, each in a child, beside the same run with none."""

import contextlib
import os
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import trainers
import transformers
from forking import MIB, forked, leave_room
from torch import nn
from trainers import VOCABULARY, language_model, texts

from gpu_headroom.torch import TrainStep, attach


def check(name, run, enter, room, plain_fails_in=None):
    """`run(limit, attached)` calls `limit` once it is set up, and gives weights and logs."""
    expected = forked(lambda: run(lambda: None, False))
    assert not isinstance(expected, str), expected
    plain = forked(lambda: run(lambda: enter(plain_fails_in or room), False))
    assert isinstance(plain, str), f"{name} fits without help"
    assert "allocate" in plain or "ended with -9" in plain or "MemoryError" in plain, plain
    got = forked(lambda: run(lambda: enter(room), True))
    assert not isinstance(got, str), f"{name}: {got}"
    trainers.assert_same_run(got, expected)
    print("passed:", name, flush=True)


def in_hugging_face(make_model, rows, **options):
    def run(limit, attached):
        trainer = trainers.hugging_face(make_model(), rows, **options)
        limit()
        return trainers.train_and_evaluate(attach(trainer) if attached else trainer)

    return run


def wide():
    return language_model(vocab_size=8000)


def mixed_lengths():
    rows = texts(96, longest=16)
    for index, row in enumerate(rows[::30]):
        row.update(with_length(150 + 20 * index))
    return rows


def with_length(length):
    ids = [1 + index * 7 % (VOCABULARY - 1) for index in range(length)]
    return {"input_ids": ids, "labels": ids}


def in_lightning(limit, attached):
    model = wide()
    limit()
    return trainers.fit(model, mixed_lengths(), attached)


def slices(enter):
    run = in_hugging_face(wide, mixed_lengths(), gradient_accumulation_steps=2)
    check("Hugging Face", run, enter, 96)
    check("Lightning", in_lightning, enter, 96)


class Recurrent(nn.Module):
    """A language model that owes nothing to transformers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 8000)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 16))
            for _ in range(12)
        )

    def forward(self, input_ids, attention_mask, labels):
        x = self.embedding(input_ids)
        for layer in self.layers:
            x = x + layer(x.cumsum(1))
        return {
            "loss": F.cross_entropy(self.head(x)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        }


def gpt2():
    torch.manual_seed(0)
    steady = {"resid_pdrop": 0.1, "attn_pdrop": 0.0, "n_positions": 2048, "n_inner": 512}
    config = transformers.GPT2Config(vocab_size=8000, n_embd=16, n_layer=6, n_head=1, **steady)
    return transformers.GPT2LMHeadModel(config)


def family(name, **options):
    sizes = {"vocab_size": 8000, "num_hidden_layers": 6, "intermediate_size": 512, "head_dim": 8}
    return lambda: language_model(name, **{**sizes, **options})


FAMILIES = {
    "a deep narrow Llama": family("llama", vocab_size=VOCABULARY, num_hidden_layers=20),
    "a Llama that is all vocabulary": family("llama", vocab_size=16000, num_hidden_layers=1),
    "Qwen3": family("qwen3", tie_word_embeddings=True),
    "Gemma": family("gemma"),
    "GPT-2": gpt2,
    "a plain module": Recurrent,
}


def one_long_row(name, enter, room=52):
    rows = [*texts(2), with_length(1200), *texts(2, seed=2)]
    run = in_hugging_face(FAMILIES[name], rows, per_device_train_batch_size=1)
    check(name, run, enter, room, plain_fails_in=2 * room)


def says_why_nothing_helps():
    def run():
        model = language_model(num_hidden_layers=4, intermediate_size=4096)
        step = TrainStep(model, lambda m, ids: m(ids, labels=ids).loss, patience=0)
        leave_room(48)
        step(torch.ones(1, 2000, dtype=torch.long))

    said = forked(run)
    assert "one row of length 2000 does not fit" in said and "a length of about" in said, said
    print(said[said.rindex("gpu_headroom: one row") :])


@contextlib.contextmanager
def own_cgroup():
    """A child of this process's memory cgroup. It gives what limits the process that calls it."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = next((line.split(":")[2] for line in lines if ":memory:" in line), None)
    root, limit = "/sys/fs/cgroup/memory", "memory.limit_in_bytes"
    if own is None:
        own, root, limit = lines[-1].split(":")[2], "/sys/fs/cgroup", "memory.max"
    group = Path(f"{root}{own}/training-{os.getpid()}")

    def enter(room):
        (group / limit).write_text(str(room * MIB))
        (group / "cgroup.procs").write_text(str(os.getpid()))

    with contextlib.suppress(OSError):
        group.mkdir()
    try:
        yield enter if (group / limit).exists() else None
    finally:
        while group.exists():  # The relay of stderr outlives its process by a moment.
            with contextlib.suppress(OSError):
                group.rmdir()


def never_killed(enter):
    def run():
        model, sizes = nn.Linear(4, 4), []

        def loss_fn(model, x):
            sizes.append(len(x))
            return model(x).repeat(1, 1 << 18).tanh().mean(1)

        enter(128)
        TrainStep(model, loss_fn)(torch.rand(64, 4))
        return sizes

    sizes = forked(run)
    assert not isinstance(sizes, str) and max(sizes) < 32 and max(sizes[-3:]) > 2, sizes


def identical_where_there_is_room(enter):
    run = in_hugging_face(lambda: language_model(attention_dropout=0.2), texts(32))
    runs = [forked(lambda way=way: run(lambda: enter(512), way)) for way in (True, False)]
    torch.testing.assert_close(*runs, atol=0, rtol=0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    # Once, so that no child has to import anything under its limit.
    in_hugging_face(language_model, texts(8))(lambda: None, False)
    trainers.fit(language_model(), texts(8), False)
    for make_model in FAMILIES.values():
        make_model()
    if "rlimit" in sys.argv:
        for name in FAMILIES:
            one_long_row(name, leave_room)
        slices(leave_room)
        says_why_nothing_helps()
        print("all passed under an rlimit")
    if "cgroup" in sys.argv:
        with own_cgroup() as enter:
            if enter is not None:
                never_killed(enter)
                identical_where_there_is_room(enter)
                slices(enter)
                one_long_row("a deep narrow Llama", enter, room=100)
                print("all passed under a cgroup")
