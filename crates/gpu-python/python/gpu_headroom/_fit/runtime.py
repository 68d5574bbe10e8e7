"""`torch.cuda` and `torch.accelerator`, answering for the card that is not there."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from . import private, settings, tensors
from .ledger import ledger
from .patches import Function, always, nothing
from .plan import Plan

_stream_numbers = itertools.count()
# PyTorch hands out its streams in turn from a pool of this size.
_STREAMS = 32
_HostGenerator = torch.Generator


class Event:
    def __init__(self, *args: object, **kwargs: object) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "Event") -> float:
        return (end.time - self.time) * 1000

    def synchronize(self) -> None:
        ledger.synchronize()

    wait = nothing
    query = always(True)


class Stream:
    """Each stream has a cache of its own in the allocator, so it matters which one is current."""

    device = private.CARD
    device_index = 0
    device_type = 1

    def __init__(self, *args: object, stream_id: int | None = None, **kwargs: object) -> None:
        self.stream_id = next(_stream_numbers) % _STREAMS + 1 if stream_id is None else stream_id
        self.cuda_stream = self.stream_id
        self._outer: list[int] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def __enter__(self) -> "Stream":
        self._outer.append(ledger.thread.stream)
        _set_stream(self)
        return self

    def __exit__(self, *failure: object) -> None:
        ledger.thread.stream = self._outer.pop()

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def synchronize(self) -> None:
        ledger.synchronize()

    wait_event = wait_stream = nothing
    query = always(True)
    is_capturing = always(False)


def _set_stream(stream: Stream) -> None:
    ledger.thread.stream = stream.stream_id


@contextlib.contextmanager
def _on_stream(stream: Stream | None) -> Iterator[None]:
    with stream or contextlib.nullcontext():
        yield


def _record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    memory = tensors.memory_of(private.local_part(tensor))
    if memory and memory.block:
        ledger.use(memory.block, stream.stream_id)


class _AnyGenerator(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator)


class Generator(metaclass=_AnyGenerator):
    """Random integers on the card are drawn on the host."""

    def __new__(cls, device: object = None) -> Any:
        return _HostGenerator()


class _Statistics:
    """The allocator is only replayed afterwards, so reserved memory reads the same as live."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.reset_peak()

    def reset_peak(self, device: object = None) -> None:
        self._first, self._floor = len(ledger.heights), ledger.live_bytes

    def nested(self, device: object = None) -> dict[str, Any]:
        peak = max(self._floor, max(ledger.heights[self._first :], default=0))
        figures = {"all": {"current": ledger.live_bytes, "peak": peak}}
        kinds = ("active", "allocated", "requested", "reserved")
        return {f"{kind}_bytes": figures for kind in kinds}

    def flat(self, device: object = None) -> dict[str, int]:
        nested = self.nested().items()
        flat = {f"{kind}.all.{at}": n for kind, of in nested for at, n in of["all"].items()}
        return defaultdict(int, flat)

    def free_and_total(self, device: object = None) -> tuple[int, int]:
        ledger.guess("free memory is what tensors leave of the card; the script may adapt to it")
        total = self._plan.card.memory_bytes
        return max(total - self._plan.outside_bytes - ledger.live_bytes, 0), total


def _set_memory_fraction(fraction: float, device: object = None) -> None:
    ledger.memory_fraction = fraction


def _refusing(what: str) -> Function:
    return lambda *args, **kwargs: ledger.refuse(what)


def install(plan: Plan) -> None:
    private.open_card()
    private.on_allocator_settings(settings.apply)
    card, statistics = plan.card, _Statistics(plan)
    properties = SimpleNamespace(
        name=f"NVIDIA {card.name or 'GPU'}",
        major=card.capability[0],
        minor=card.capability[1],
        total_memory=card.memory_bytes,
        multi_processor_count=card.multiprocessors,
        is_integrated=0,
        # 1 TB/s for every card. By it, transformers picks the kernel for a few tokens' experts.
        memory_clock_rate=1_000_000,
        memory_bus_width=4096,
        uuid="00000000-0000-0000-0000-000000000000",
        warp_size=32,
    )
    replacements: dict[str, object] = {
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: Stream(stream_id=ledger.thread.stream),
        "default_stream": lambda device=None: Stream(stream_id=0),
        "set_stream": _set_stream,
        "stream": _on_stream,
        "synchronize": lambda device=None: ledger.synchronize(),
        "is_available": always(True),
        "device_count": always(plan.ranks),
        "set_device": nothing,
        "set_device_index": nothing,
        "get_device_properties": always(properties),
        "default_generators": (torch.Generator(),) * plan.ranks,
        "empty_cache": ledger.empty_cache,
        "mem_get_info": statistics.free_and_total,
        "get_memory_info": statistics.free_and_total,
        "memory_stats": statistics.flat,
        "memory_stats_as_nested_dict": statistics.nested,
        "memory_summary": always(""),
        "reset_peak_memory_stats": statistics.reset_peak,
        "reset_accumulated_memory_stats": nothing,
        "set_per_process_memory_fraction": _set_memory_fraction,
        "change_current_allocator": _refusing("another allocator than PyTorch's own"),
        "use_mem_pool": _refusing("a private memory pool"),
        "make_graphed_callables": _refusing("CUDA graphs"),
    }
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator, torch.accelerator.memory):
        for name in replacements.keys() & vars(module).keys():
            setattr(module, name, replacements[name])
    for owner, name, replacement in [
        (torch, "Generator", Generator),
        (torch.Tensor, "record_stream", _record_stream),
        (torch.cuda.CUDAGraph, "__new__", _refusing("CUDA graphs")),
    ]:
        setattr(owner, name, replacement)
    # Backward then runs on the thread that asked for it, where the user's line can be found.
    torch.autograd.set_multithreading_enabled(False)
