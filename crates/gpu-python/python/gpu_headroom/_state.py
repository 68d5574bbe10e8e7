"""What a step reads of the program beside its items: random generators, and torch's modes."""

import contextlib
import ctypes
import importlib
import random
import sys
from collections.abc import Iterator
from typing import Any

from gpu_headroom._memory import devices_in_use


class Randomness:
    """The global generators of Python, NumPy and torch, as they are now or as `states` has them."""

    def __init__(self, states: dict[str, Any] | None = None) -> None:
        self.states = states or {"python": random.getstate(), "devices": {}}
        if states is not None:
            return
        if (numpy := sys.modules.get("numpy.random")) is not None:
            self.states["numpy"] = numpy.get_state(legacy=False)
        if (torch := sys.modules.get("torch")) is not None:
            self.states["torch"] = torch.initial_seed(), _raw(torch.get_rng_state())
            for name, index in devices_in_use():
                if hasattr(backend := getattr(torch, name), "get_rng_state"):
                    self.states["devices"][name, index] = _raw(backend.get_rng_state(index))

    def with_devices_of(self, earlier: "Randomness | None") -> "Randomness":
        """Goes on with the devices' generators of a worker, unless the program has reseeded."""
        if earlier is not None and self._seed() == earlier._seed():
            self.states["devices"].update(earlier.states["devices"])
        return self

    def restore(self, *, devices: bool = True) -> None:
        random.setstate(self.states["python"])
        if "numpy" in self.states:
            importlib.import_module("numpy.random").set_state(self.states["numpy"])
        if "torch" in self.states and (devices or "torch" in sys.modules):
            torch, (seed, state) = importlib.import_module("torch"), self.states["torch"]
            # A device that this process has yet to use starts from the seed.
            if torch.initial_seed() != seed:
                torch.manual_seed(seed)
            torch.set_rng_state(_tensor(state))
            for (name, index), state in self.states["devices"].items() if devices else ():
                getattr(torch, name).set_rng_state(_tensor(state), index)

    def _seed(self) -> int | None:
        return self.states["torch"][0] if "torch" in self.states else None


def _raw(state: Any) -> bytes:
    """A tensor could be unpickled only by importing torch, which the program may not want."""
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def _tensor(state: bytes) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


class Modes:
    """The settings under which this thread runs torch, for another thread or process."""

    def __init__(self) -> None:
        self._torch: dict[str, Any] | None = None
        if (torch := sys.modules.get("torch")) is not None:
            kinds = [kind for kind in ("cpu", "cuda", "npu", "xpu") if kind in vars(torch)]
            cast = [kind for kind in kinds if torch.is_autocast_enabled(kind)]
            self._torch = {
                "dtype": torch.get_default_dtype(),
                "device": torch.get_default_device(),
                "threads": torch.get_num_threads(),
                "deterministic": torch.get_deterministic_debug_mode(),
                "backends": [
                    getattr(_backend(torch, it), name, None) for it, name in _BACKEND_FLAGS
                ],
                "grad": torch.is_grad_enabled(),
                "inference": torch.is_inference_mode_enabled(),
                "autocast": {kind: torch.get_autocast_dtype(kind) for kind in cast},
            }

    def set_for_process(self) -> None:
        if (modes := self._torch) is not None:
            torch = importlib.import_module("torch")
            torch.set_default_dtype(modes["dtype"])
            if torch.get_num_threads() != modes["threads"]:
                torch.set_num_threads(modes["threads"])
            if torch.get_deterministic_debug_mode() != modes["deterministic"]:
                torch.set_deterministic_debug_mode(modes["deterministic"])
            for (path, name), value in zip(_BACKEND_FLAGS, modes["backends"], strict=True):
                if getattr(_backend(torch, path), name, None) != value:
                    setattr(_backend(torch, path), name, value)

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if (modes := self._torch) is not None:
                torch = importlib.import_module("torch")
                stack.enter_context(torch.inference_mode(modes["inference"]))
                stack.enter_context(torch.set_grad_enabled(modes["grad"]))
                for kind, dtype in modes["autocast"].items():
                    stack.enter_context(torch.autocast(kind, dtype))
                if modes["device"] != torch.get_default_device():
                    stack.enter_context(modes["device"])
            yield


# The switches under `torch.backends` that change what is computed.
_BACKEND_FLAGS = (
    ("cuda.matmul", "fp32_precision"),
    ("mkldnn.matmul", "fp32_precision"),
    ("cudnn.conv", "fp32_precision"),
    ("cudnn", "benchmark"),
    ("cudnn", "deterministic"),
)


def _backend(torch: Any, path: str) -> Any:
    backend = torch.backends
    for name in path.split("."):
        backend = getattr(backend, name, None)
    return backend
