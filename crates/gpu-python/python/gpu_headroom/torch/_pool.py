"""`use_pool`."""

import ctypes

import torch

from gpu_headroom import _native
from gpu_headroom.torch import _shim

_TOO_LATE = (
    "use_pool() must come before the first use of CUDA, since PyTorch's own allocator may hold "
    "memory by now"
)

_settings: tuple[int | None, int, bool] | None = None


def use_pool(
    *, budget: int | str | None = None, reserve: int | str = 0, segments: bool = False
) -> None:
    """Makes gpu-headroom's pool PyTorch's CUDA allocator. Call it before any use of CUDA.

    This is unverified: it has run against a stand-in driver, and never on a GPU. The first call
    compiles a shim against the installed torch. CUDA graphs, `MemPool`, external streams, memory
    snapshots and sharing tensors between processes then raise `NotImplementedError`.

    Args:
        budget: The most that the pool may hold on each device, in bytes or as in "20GiB".
        reserve: What it leaves free on each, for libraries that allocate for themselves.
        segments: Takes memory in plain segments, not pages. Direct access between devices needs it.
    """
    global _settings
    wanted = (None if budget is None else _bytes(budget), _bytes(reserve), segments)
    if _settings is not None:
        if wanted != _settings:
            raise RuntimeError("use_pool() has been called already, with other settings")
        return
    if torch.version.cuda is None:
        raise RuntimeError(f"use_pool() needs a CUDA build of torch, not {torch.__version__}")
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        raise RuntimeError(_TOO_LATE)
    if (backend := torch.cuda.get_allocator_backend()) != "native":
        raise RuntimeError(f"use_pool() cannot replace the {backend} allocator that is configured")
    pool = _native.configure_pool(*wanted)
    install = ctypes.PyDLL(str(_shim.build())).gpu_headroom_install
    install.argtypes, install.restype = [ctypes.c_void_p], ctypes.c_bool
    if not install(pool):
        raise RuntimeError(_TOO_LATE)
    _settings = wanted


def is_in_use() -> bool:
    return _settings is not None


def _bytes(size: int | str) -> int:
    return _native.parse_size(str(size))
