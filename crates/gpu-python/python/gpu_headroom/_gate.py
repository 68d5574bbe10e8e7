"""The capture gate, for `torch.compile`."""

import importlib
import logging

from gpu_headroom import _native

log = logging.getLogger("gpu_headroom")

_WITHOUT_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def compile_mode(mode: str, device: object = None) -> str:
    """`mode` for `torch.compile`, or its twin without CUDA graphs where those are unsafe.

    They are unsafe below sm_80, unless `HEADROOM_FORCE_GRAPHS=1`. The gate fails open: with no
    torch, no device or a probe that fails, `mode` is returned as it is. `device` is a CUDA device
    as torch takes it, by default the current one.
    """
    if mode not in _WITHOUT_GRAPHS or _allows_graphs(device):
        return mode
    log.info("CUDA graphs are unsafe here, so %r becomes %r", mode, _WITHOUT_GRAPHS[mode])
    return _WITHOUT_GRAPHS[mode]


def _allows_graphs(device: object) -> bool:
    try:
        torch = importlib.import_module("torch")
        # A ROCm build answers for AMD devices too, in their own numbering.
        if torch.version.hip:
            return True
        return _native.allows_graphs(*torch.cuda.get_device_capability(device))
    except Exception as error:
        log.debug("the device could not be probed: %s", error)
        return True
