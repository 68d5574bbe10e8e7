"""Importing torch takes seconds, so each dry run makes many checks, and prints how each went."""

import contextlib
import gc
import json
import sys
import traceback
import types

import torch

MIB = 1 << 20


@contextlib.contextmanager
def measured():
    """Gives the bytes that the block adds: `peak` at most, and `kept` at its end."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    start, use = torch.cuda.memory_allocated(), types.SimpleNamespace()
    yield use
    use.peak = torch.cuda.max_memory_allocated() - start
    use.kept = torch.cuda.memory_allocated() - start


def near(measure, expected, share=0.02):
    assert abs(measure - expected) <= share * expected, f"{measure:,} is not {expected:,}"


def run(namespace):
    gc.freeze()
    # cuBLAS takes its workspaces once.
    weight = torch.ones(2, 2, device="cuda", requires_grad=True)
    (weight @ weight).sum().backward()
    for name, check in [item for item in namespace.items() if item[0].startswith("check_")]:
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        try:
            check()
            failure = None
        except BaseException:
            failure = traceback.format_exc()
        print("\nchecked", json.dumps([name.removeprefix("check_"), failure]), flush=True)
