from builtins import ExceptionGroup

import numpy as np
import pytest
import torch
from failures import DISGUISE, OUT_OF_MEMORY, SHAPES

from gpu_headroom import classify


def test_text_gives_a_whole_verdict():
    verdict = classify(OUT_OF_MEMORY)
    assert (verdict.class_, verdict.requested_bytes) == ("device_oom", 2 << 30)
    assert verdict.smaller_batch_can_help and verdict.advice and "out of memory" in verdict.evidence
    assert classify(OUT_OF_MEMORY.encode()) == verdict


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("anything"), "device_oom"),
        (RuntimeError("HIP out of memory. Tried to allocate 20.00 MiB"), "device_oom"),
        (RuntimeError("NPU out of memory. Tried to allocate 20.00 MiB"), "device_oom"),
        (MemoryError(), "host_oom"),
        (RuntimeError(DISGUISE), "suspected_oom"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "device_lost"),
        (RuntimeError(SHAPES), "other"),
        (ValueError("\udc80 is half a character"), "other"),
    ],
)
def test_an_exception_is_read_by_type_and_message(error, expected):
    assert classify(error).class_ == expected


@pytest.mark.parametrize("allocate", [np.ones, torch.ones, bytearray])
def test_a_real_refusal_of_host_memory(allocate):
    with pytest.raises((MemoryError, RuntimeError)) as caught:
        allocate(1 << 56)
    assert classify(caught.value).class_ == "host_oom"


@pytest.mark.parametrize("link", ["__cause__", "__context__"])
def test_a_cause_is_found_in_a_chain_that_loops(link):
    outer, inner = RuntimeError(DISGUISE), RuntimeError(OUT_OF_MEMORY)
    setattr(outer, link, inner)
    setattr(inner, link, outer)
    assert classify(outer).class_ == "device_oom"


def test_a_cause_is_found_in_nested_groups():
    wrapper = ValueError("the task failed")
    wrapper.__cause__ = RuntimeError(OUT_OF_MEMORY)
    others = [KeyError(n) for n in range(100)]
    group = ExceptionGroup("tasks", [*others, ExceptionGroup("more", [wrapper])])
    assert classify(group).class_ == "device_oom"
    assert classify(ExceptionGroup("tasks", others)).class_ == "other"


def test_anything_else_is_refused():
    with pytest.raises(TypeError, match="an exception or text, not int"):
        classify(3)
