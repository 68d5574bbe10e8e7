"""`use_pool`."""

import ctypes
from typing import NoReturn

import torch

from gpu_headroom import _native
from gpu_headroom.torch import _shim

_TOO_LATE = (
    "use_pool() must come before the first use of CUDA, since PyTorch's own allocator may hold "
    "memory by now"
)

_NO_BUDGET = 2**64 - 1  # HEADROOM_DEFAULT

_settings: tuple[int, int, bool] | None = None


def use_pool(
    *, budget: int | str | None = None, reserve: int | str = 0, segments: bool = False
) -> None:
    """Makes gpu-headroom's pool PyTorch's CUDA allocator. Call it before any use of CUDA.

    The first call compiles a shim against the installed torch. External streams, snapshots and
    sharing tensors between processes then raise `NotImplementedError`.

    Args:
        budget: The most that the pool may hold on each device, in bytes or as in "20GiB".
        reserve: What it leaves free on each, for libraries that allocate for themselves.
        segments: Takes memory in plain segments, not pages.
    """
    global _settings
    wanted = (_NO_BUDGET if budget is None else _bytes(budget), _bytes(reserve), segments)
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
    install = ctypes.PyDLL(str(_shim.build(_native.prepare_pool()))).gpu_headroom_install
    install.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_bool]
    install.restype = ctypes.c_bool
    if not install(*wanted):
        raise RuntimeError(_TOO_LATE)
    _settings = wanted
    # The shim cannot refuse this for us, since NCCL makes the same call of it.
    torch.cuda.memory._snapshot = _refuse_a_snapshot


def _refuse_a_snapshot(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "gpu_headroom.torch.use_pool() does not support snapshots; set HEADROOM_TRACE"
    )


def _bytes(size: int | str) -> int:
    return _native.parse_size(str(size))
