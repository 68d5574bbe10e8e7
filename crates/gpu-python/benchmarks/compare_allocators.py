"""Trains a small transformer under PyTorch's allocator and under the pool, on an NVIDIA GPU.

It prints loss, step time and peak memory, and exits with 1 if the losses differ.
"""

import argparse
import math
import multiprocessing
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpu_headroom.torch import use_pool

VOCABULARY = 1000
# The kernels are deterministic, but a library may choose among them by an address's alignment.
TOLERANCE = 1e-3


class Training(NamedTuple):
    losses: list[float]
    step_seconds: list[float]


class Run(NamedTuple):
    training: Training
    peak_allocated: int
    peak_reserved: int


def train(device: str, steps: int, longest: int = 512) -> Training:
    """Learns to count. Lengths vary and batches arrive on a second stream, to tax an allocator."""
    torch.manual_seed(0)
    rng, backend = random.Random(0), torch.get_device_module(device)
    layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, 256), *layers, nn.Linear(256, VOCABULARY))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=3e-4)
    uploads = backend.Stream()

    def next_batch() -> Tensor:
        with backend.stream(uploads):
            tokens = torch.randint(VOCABULARY, (32, rng.randint(longest // 16, longest))).to(device)
        backend.current_stream().wait_stream(uploads)
        if tokens.is_cuda:
            tokens.record_stream(backend.current_stream())
        return tokens

    training = Training([], [])
    for _ in range(steps):
        start, tokens = time.perf_counter(), next_batch()
        targets = (tokens.flatten() + 1) % VOCABULARY
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        training.losses.append(loss.item())
        training.step_seconds.append(time.perf_counter() - start)
    return training


def run(is_pooled: bool, steps: int) -> Run:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    if is_pooled:
        use_pool()
    training = train("cuda", steps)
    return Run(training, torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


def report(native: Run, pooled: Run) -> int:
    """Prints the comparison, and returns the exit status."""
    print(f"{'':14}{'last loss':>11}{'step ms':>10}{'peak MiB':>10}{'reserved':>10}")
    for name, (training, allocated, reserved) in [("PyTorch", native), ("gpu_headroom", pooled)]:
        times = f"{training.losses[-1]:11.5f}{median(training.step_seconds) * 1000:10.2f}"
        print(f"{name:14}{times}{allocated >> 20:10}{reserved >> 20:10}")
    pairs = zip(native.training.losses, pooled.training.losses, strict=True)
    for step, (theirs, ours) in enumerate(pairs):
        if not math.isclose(theirs, ours, rel_tol=TOLERANCE):
            print(f"FAILED: the loss of step {step} is {ours}, and {theirs} under PyTorch's")
            return 1
    print("the losses agree at every step")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    if not torch.cuda.is_available() or torch.version.cuda is None:
        parser.error("this needs an NVIDIA GPU and a CUDA build of torch")
    # A process has one allocator for life.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        return report(*fresh.map(run, [False, True], [steps, steps]))


if __name__ == "__main__":
    sys.exit(main())
