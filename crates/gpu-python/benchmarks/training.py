"""Measures `attach` under real trainers on the CPU, with a real limit on the address space.

peers     beside `auto_find_batch_size` and Lightning's finder, on a run with a few long rows
overhead  on a run that never runs out
length    the longest row that trains in a fixed room
mixed     beside checkpointing that is left on, on a run with a few rows that need it
"""

import argparse
import itertools
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import lightning
import torch
import transformers
from forking import forked, leave_room
from lightning.pytorch.tuner.tuning import Tuner
from torch import Tensor

from gpu_headroom.torch import attach

Rows = list[Tensor]


@dataclass
class Run:
    samples: int
    seconds: float
    weights: Tensor


def llama(layers: int, vocabulary: int) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=vocabulary, num_hidden_layers=layers, use_cache=False, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def rows_of(lengths: list[int]) -> Rows:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(1, 500, (length,), generator=generator) for length in lengths]


def collate(rows: Rows) -> dict[str, Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def measure(model: Any, room: int | None, train: Callable[[], object]) -> Run:
    sizes: list[int] = []
    model.get_input_embeddings().register_forward_hook(lambda *call: sizes.append(len(call[2])))
    leave_room(room)
    start = time.process_time()
    train()
    seconds = time.process_time() - start
    return Run(sum(sizes), seconds, torch.cat([p.detach().flatten() for p in model.parameters()]))


def hugging_face(model: Any, rows: Rows, size: int, **options: Any) -> Any:
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    training = {"optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1}
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), per_device_train_batch_size=size, **quiet, **training, **options
    )
    trainer = transformers.Trainer(model, arguments, collate, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def in_hugging_face(
    model: Any, rows: Rows, size: int, room: int | None, attached: bool = False, **options: Any
) -> Run:
    trainer = hugging_face(model, rows, size, **options)
    return measure(model, room, (attach(trainer) if attached else trainer).train)


class Module(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self, model: Any, rows: Rows, size: int) -> None:
        super().__init__()
        self.model, self.rows, self.batch_size = model.train(), rows, size

    def training_step(self, batch: dict[str, Tensor]) -> Any:
        return self.model(**batch).loss

    def train_dataloader(self) -> Any:
        rows: Any = self.rows
        return torch.utils.data.DataLoader(rows, self.batch_size, collate_fn=collate)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def in_lightning(model: Any, rows: Rows, size: int, room: int | None, way: str = "plain") -> Run:
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    with tempfile.TemporaryDirectory() as folder:
        options = {"max_epochs": 1, "enable_checkpointing": False, "default_root_dir": folder}
        trainer = lightning.Trainer(accelerator="cpu", **quiet, **options)
        module = Module(model, rows, size)

        def train() -> None:
            if way == "finder":
                Tuner(trainer).scale_batch_size(module, max_val=size)
            (attach(trainer) if way == "attach" else trainer).fit(module)

        return measure(model, room, train)


def table(runs: dict[str, Callable[[], Run]]) -> Iterator[str]:
    """The first run has no limit."""
    results = {name: forked(run) for name, run in runs.items()}
    unlimited = next(iter(results.values()))
    assert isinstance(unlimited, Run), unlimited
    for name, run in results.items():
        if isinstance(run, str):
            yield f"{name:32} failed: {run.strip().splitlines()[-1][:80]}"
        else:
            distance = (run.weights - unlimited.weights).abs().max()
            yield f"{name:32} {run.samples:5} samples {run.seconds:6.1f} s, off by {distance:.0e}"


def peers() -> Iterator[str]:
    rows = rows_of([256 if index % 130 == 129 else 24 + index % 9 for index in range(384)])
    setting = llama(2, 4000), rows, 16
    yield from table(
        {
            "Hugging Face, no limit": partial(in_hugging_face, *setting, None),
            "auto_find_batch_size": partial(
                in_hugging_face, *setting, 128, auto_find_batch_size=True
            ),
            "attach": partial(in_hugging_face, *setting, 128, attached=True),
        }
    )
    yield from table(
        {
            "Lightning, no limit": partial(in_lightning, *setting, None),
            "its batch size finder": partial(in_lightning, *setting, 128, "finder"),
            "attach": partial(in_lightning, *setting, 128, "attach"),
        }
    )


def overhead() -> Iterator[str]:
    """Steps alternate within one run, so that the machine's moods touch both alike."""
    trainer = hugging_face(llama(4, 4000), rows_of([64] * 8 * 600), 8)
    steps = trainer.training_step, attach(trainer).training_step
    starts: list[float] = []

    def alternate(*arguments: Any) -> Any:
        starts.append(time.perf_counter())
        return steps[trainer.state.global_step % 2](*arguments)

    trainer.training_step = alternate
    trainer.train()
    seconds = [end - start for start, end in itertools.pairwise(starts)]
    plain, attached = (1e3 * statistics.median(seconds[first::2]) for first in (0, 1))
    yield f"a step takes {plain:.1f} ms plain, {attached:.1f} attached: {attached / plain - 1:+.1%}"


def length() -> Iterator[str]:
    model = llama(12, 8000)
    for attached in (False, True):
        longest, step = 0, 4096 if attached else 512
        while step >= longest / 16:
            rows = rows_of([longest + step])
            if isinstance(forked(partial(in_hugging_face, model, rows, 1, 128, attached)), Run):
                longest += step
            step //= 2
        yield f"{'attached' if attached else 'plain':8} {longest} tokens in 128 MiB"


def mixed() -> Iterator[str]:
    rows = rows_of([1536 if index % 50 == 10 else 128 + index for index in range(100)])
    setting = llama(12, 500), rows, 1
    yield from table(
        {
            "no limit": partial(in_hugging_face, *setting, None),
            "plain": partial(in_hugging_face, *setting, 96),
            "checkpointing throughout": partial(
                in_hugging_face, *setting, 96, activation_checkpointing=True
            ),
            "attach": partial(in_hugging_face, *setting, 96, attached=True),
        }
    )


def main() -> None:
    benchmarks = {run.__name__: run for run in (peers, overhead, length, mixed)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmarks", nargs="+", choices=benchmarks)
    names = parser.parse_args().benchmarks
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for name in names:
        for line in benchmarks[name]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
