"""Real torch over our pool and the stand-in driver. `test_pool.py` runs these in a child."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity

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
    torch.cuda.reset_peak_memory_stats()  # a reading is had only from a new peak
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


@pytest.mark.parametrize(
    "unsafe",
    [
        on_an_external_stream,
        lambda: torch.cuda.MemPool(use_on_oom=True),
        lambda: torch.cuda.memory._dump_snapshot(os.devnull),
        torch.cuda.memory._record_memory_history,
        lambda: empty(1).untyped_storage()._share_cuda_(),
        lambda: torch.cuda.set_per_process_memory_fraction(0.5),
    ],
)
def test_what_is_unsafe_is_refused(unsafe):
    with pytest.raises(NotImplementedError, match=r"use_pool\(\) does not support"):
        unsafe()


def test_torchs_own_streams_may_be_wrapped_as_external():
    for own in (torch.cuda.Stream(), torch.cuda.Stream(priority=-1), torch.cuda.default_stream()):
        with torch.cuda.stream(torch.cuda.ExternalStream(own.cuda_stream)):
            kept = empty(MIB)
        assert torch.cuda.memory_allocated() == len(kept)
        del kept


def test_empty_cache_waits_for_work_that_lacks_a_record_stream():
    side, tensor = torch.cuda.Stream(), empty(4 * MIB)
    other = empty(4 * MIB)
    control(f"hold {side.cuda_stream}")
    with torch.cuda.stream(side):
        other.copy_(tensor)
    del tensor, other
    torch.cuda.empty_cache()
    control(f"resume {side.cuda_stream}")
    assert (control("violations"), torch.cuda.memory_reserved()) == ("", 0)


def test_nccl_attaches_its_hook():
    """The one step of setting up a communicator that calls the allocator. The rest needs a GPU."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cuda.so"))
    attach = getattr(library, "_ZN4c10d5nccl216ProcessGroupNCCL16attachMemoryHookEv", None)
    if attach is None:
        pytest.skip("this torch has only the older NCCL backend")
    kept, group = empty(MIB), ctypes.create_string_buffer(1 << 16)
    attach(group)  # an exception would abort
    assert torch.cuda.memory_allocated() == len(kept)
    detach = library._ZN4c10d5nccl216ProcessGroupNCCL16detachMemoryHookEv
    detach(group)


@pytest.mark.parametrize("target", ["cuda:1", "cuda:2"], ids=["not peers", "peers"])
def test_copies_between_devices(target):
    values, earlier = torch.arange(3.0 * MIB), empty(4096, target)
    for _ in range(2):
        assert torch.equal(values.cuda().to(target).to("cuda:0").cpu(), values)
    later = empty(64 * MIB, target)
    for tensor in (earlier, later):
        is_open = control(f"can-access 0 {tensor.data_ptr()}") == "1"
        assert is_open == (target == "cuda:2")


def test_the_profiler_sees_memory_and_its_lack():
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profile:
        empty(4 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            empty(300 * MIB)
    events = profile.profiler.kineto_results.events()
    assert [it.nbytes() for it in events if it.name() == "[memory]"] == [4 * MIB, -4 * MIB]
    assert "[OutOfMemory]" in [it.name() for it in events]


def test_a_graph_replays_on_memory_of_its_own():
    given, graph = torch.zeros(MIB).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scratch = given.clone()
        result = scratch.clone()
        del scratch
    assert torch.cuda.memory_allocated() >= 8 * MIB
    assert torch.cuda.memory_reserved() == int(control("live-bytes 0"))
    for value in (1.0, 2.0):
        torch.cuda.empty_cache()
        others = [torch.full((MIB,), 9.0).cuda() for _ in range(4)]
        given.copy_(torch.full((MIB,), value))
        graph.replay()
        assert result.cpu().unique().tolist() == [value]
        assert all(other.cpu().unique().tolist() == [9.0] for other in others)


def test_a_graphs_memory_is_within_the_budget_and_returns_when_it_is_needed():
    given = empty(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        empty(150 * MIB)[:1].copy_(given)
        with pytest.raises(torch.OutOfMemoryError, match="budget of 256"):
            empty(200 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        empty(150 * MIB)
    graph.replay()
    del graph
    assert len(empty(200 * MIB)) == 200 * MIB


def test_the_pool_keeps_off_a_stream_that_torch_captures():
    stream, given = torch.cuda.Stream(), torch.ones(4).cuda()
    with torch.cuda.stream(stream):
        freed_before = empty(8 * MIB)
    used_within = empty(8 * MIB)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        used_within.record_stream(stream)
        del freed_before, used_within
        with torch.cuda.stream(torch.cuda.default_stream()):
            empty(32 * MIB)
        result = given.clone()
    graph.replay()
    assert result.tolist() == [1.0] * 4


def test_a_mem_pool_keeps_its_memory():
    with torch.cuda.use_mem_pool(private := torch.cuda.MemPool()):
        address = empty(4 * MIB).data_ptr()
    assert empty(4 * MIB).data_ptr() != address
    assert [segment["address"] for segment in private.snapshot()] == [address]


@torch.library.custom_op("pooled::swap_halves", mutates_args=())
def swap_halves(values: torch.Tensor) -> torch.Tensor:
    """Made of copies, since a stand-in runs no kernels."""
    scratch, swapped, half = values.clone(), torch.empty_like(values), len(values) // 2
    swapped[:half], swapped[half:] = scratch[half:], scratch[:half]
    return swapped


swap_halves.register_fake(torch.empty_like)


def test_reduce_overhead_replays_a_tree_of_graphs(monkeypatch):
    from torch._inductor import cudagraph_trees

    # There is no kernel for Triton to build, and it needs more of a driver than the stand-in has.
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", lambda: "none")
    monkeypatch.setattr("torch._inductor.config.compile_threads", 1)
    # What copies a graph's inputs in is a kernel.
    monkeypatch.setattr(
        "torch._foreach_copy_", lambda *lists: list(map(torch.Tensor.copy_, *lists))
    )
    mode = compile_mode("reduce-overhead")
    once = torch.compile(lambda x: swap_halves(x), mode=mode)
    twice = torch.compile(lambda x: swap_halves(swap_halves(x)), mode=mode)
    launches = int(control("calls 0 Launch"))
    # The second branch is recorded after the trunk has been replayed, which restores a checkpoint.
    for step, branch in enumerate([once] * 3 + [twice] * 3 + [once, twice]):
        torch.compiler.cudagraph_mark_step_begin()
        values = torch.arange(1024.0) + step
        trunk = once(values.cuda())
        assert torch.equal(branch(trunk).cpu(), values if branch is once else values.roll(512))
        assert torch.equal(trunk.cpu(), values.roll(512))
    assert int(control("calls 0 Launch")) >= launches + 10
    assert cudagraph_trees.get_manager(0).debug_checkpointing_counter > 0
    del trunk
    torch.compiler.reset()


def test_other_settings_are_refused():
    with pytest.raises(RuntimeError, match="other settings"):
        use_pool()
