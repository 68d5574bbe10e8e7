"""Real torch over our pool and the stand-in driver. `test_pool.py` runs these in a child."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpu_headroom import classify, compile_mode, map_batches
from gpu_headroom.torch import use_pool

MIB = 1 << 20


def control(command):
    function = ctypes.CDLL("libcuda.so.1").headroom_stand_in_control
    function.restype = ctypes.c_char_p
    return function(command.encode()).decode()


def empty(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


@pytest.fixture(autouse=True)
def pool():
    use_pool(budget="256MiB")
    yield
    control("complete")
    torch.cuda.empty_cache()
    assert control("violations") == ""


def test_tensors_live_in_the_pool():
    values = torch.arange(1000.0)
    assert torch.equal(values.cuda().clone().cpu(), values)
    assert torch.cuda.get_allocator_backend() == "gpu_headroom"
    assert empty(0).data_ptr() == 0


def test_statistics_and_empty_cache():
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    kept, dropped = empty(8 * MIB), empty(100 * MIB)
    del dropped
    assert torch.cuda.memory_allocated() == 8 * MIB
    assert torch.cuda.max_memory_allocated() == 108 * MIB
    assert torch.cuda.memory_reserved() == int(control("live-bytes 0")) >= 108 * MIB
    assert torch.accelerator.memory_allocated() == 8 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary()
    del kept
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == int(control("live-bytes 0")) == 0
    assert torch.cuda.max_memory_reserved() >= 108 * MIB
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == torch.cuda.max_memory_reserved() == 0


def test_each_device_has_its_own_pool():
    first, second = empty(200 * MIB, "cuda:0"), empty(150 * MIB, "cuda:1")
    assert [torch.cuda.memory_allocated(n) for n in (0, 1)] == [len(first), len(second)]


def test_running_out_is_torchs_own_error():
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory. Tried") as caught:
        empty(300 * MIB)
    assert classify(caught.value).requested_bytes == 300 * MIB
    assert torch.cuda.memory_stats()["num_ooms"] == 1
    empty(200 * MIB)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_record_stream_keeps_a_block_until_that_stream_is_done(is_recorded):
    side, tensor = torch.cuda.Stream(), empty(4 * MIB)
    address, host = tensor.data_ptr(), torch.zeros(4 * MIB, dtype=torch.uint8)
    if is_recorded:
        control(f"hold {side.cuda_stream}")
        with torch.cuda.stream(side):
            tensor.copy_(host, non_blocking=True)
        tensor.record_stream(side)
    del tensor
    assert (empty(4 * MIB).data_ptr() != address) == is_recorded
    control(f"resume {side.cuda_stream}")


def test_raw_allocations_as_cublas_and_thrust_make_them():
    address = torch.cuda.caching_allocator_alloc(MIB)
    assert torch.cuda.memory_allocated() == MIB
    torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.memory_allocated() == 0


def test_threads_share_the_pool():
    with ThreadPoolExecutor(4) as threads:
        tensors = list(threads.map(lambda n: (empty(n), empty(4096))[1], range(1, 2000)))
    assert len({tensor.data_ptr() for tensor in tensors}) == 1999
    assert torch.cuda.memory_allocated() == 1999 * 4096


def test_map_batches_reads_the_pool(monkeypatch):
    sizes = []
    monkeypatch.setattr("time.perf_counter", lambda: 60.0 * len(sizes))

    def step(batch):
        sizes.append(len(batch))
        empty(len(batch) * 2 * MIB)
        return batch

    assert map_batches(step, range(1500)) == list(range(1500))
    assert 100 <= max(sizes) <= 128


def on_an_external_stream():
    with torch.cuda.stream(torch.cuda.ExternalStream(0x1000)):
        empty(1)


def capturing_a_graph():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.CUDAGraph().capture_begin()


@pytest.mark.parametrize(
    "unsafe",
    [
        on_an_external_stream,
        torch.cuda.MemPool,
        torch.cuda.memory_snapshot,
        torch.cuda.memory._record_memory_history,
        capturing_a_graph,
        lambda: empty(1).untyped_storage()._share_cuda_(),
        lambda: torch.cuda.set_per_process_memory_fraction(0.5),
    ],
)
def test_what_is_unsafe_is_refused(unsafe):
    with pytest.raises(NotImplementedError, match=r"use_pool\(\) does not support"):
        unsafe()


def test_the_gate_keeps_graphs_off():
    assert compile_mode("reduce-overhead") == "default"


def test_other_settings_are_refused():
    with pytest.raises(RuntimeError, match="other settings"):
        use_pool()
