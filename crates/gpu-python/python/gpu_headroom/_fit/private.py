"""Every use of torch's private parts. `run.TESTED_TORCH` says where they are known to work.

Tensors on the card are plain `torch.Tensor`s whose storage has an address and no memory, and the
dispatcher's CUDA kernels are replaced. So torch and the libraries above it take the very branches
that they take on a GPU, which they do not for a tensor subclass or under a dispatch mode.
"""

import ctypes
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

# Optimizers import it in any case, and it indexes torch's functions: the real ones.
import torch._dynamo

from .patches import Function, always, around, nothing

CARD = torch.device("cuda", 0)

_C: Any = torch._C
_registry: Any = torch.library
_library = _registry.Library("aten", "IMPL")
_addresses = itertools.count(1 << 40, 1 << 12)
_kept_for_c: list[object] = []


# The runtime


def open_card() -> None:
    """Lets torch's C++ and Python use cuda:0 with no driver."""
    # CUDA reads this once, so a real GPU stays out of reach whatever the script sets later.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.putenv("CUDA_VISIBLE_DEVICES", "")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _C._cuda_getDeviceCount()
        _C._ensureCUDADeviceGuardSet()
    if visible is None:
        os.unsetenv("CUDA_VISIBLE_DEVICES")
    else:
        os.putenv("CUDA_VISIBLE_DEVICES", visible)
    _claim_a_context()

    cuda: Any = torch.cuda
    cuda._initialized = True
    cuda._exchange_device = cuda._maybe_exchange_device = always(0)
    _C._cuda_getDeviceCount = always(1)
    _C._get_accelerator = always(torch.device("cuda"))
    _C._cuda_getDevice = _C._accelerator_getDeviceIndex = always(0)
    _C._accelerator_exchangeDevice = _C._accelerator_maybeExchangeDevice = always(0)
    _C._cuda_isCurrentStreamCapturing = cuda.graphs._cuda_isCurrentStreamCapturing = always(False)
    _C._accelerator_isAllocatorInitialized = _C._cuda_hasPrimaryContext = always(True)
    _C._cuda_clearCublasWorkspaces = _C._cuda_ipc_collect = _C._cuda_sleep = nothing
    # TorchScript would compile kernels for the card.
    _C._jit_set_texpr_fuser_enabled(False)
    cuda.memory._record_memory_history = cuda.memory._dump_snapshot = nothing


def _claim_a_context() -> None:
    """Autograd asks `CUDAHooks::hasPrimaryContext`, which fails with no device, and has no switch.

    The hooks get a copy of their table of virtual functions, in which that one says yes. Its place
    follows from `ATen/detail/AcceleratorHooksInterface.h`.
    """
    header, has_primary_context, length = 2, 4, 96
    library = ctypes.CDLL(os.path.join(os.path.dirname(torch.__file__), "lib", "libtorch_cpu.so"))
    get_hooks = library["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, word = get_hooks(), ctypes.sizeof(ctypes.c_void_p)
    table = (ctypes.c_void_p * length)()
    ctypes.memmove(table, hooks[0] - header * word, ctypes.sizeof(table))
    yes = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)
    table[header + has_primary_context] = ctypes.cast(yes, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + header * word
    _kept_for_c.extend((table, yes))


def on_allocator_settings(apply: Callable[[str], None]) -> None:
    _C._accelerator_setAllocatorSettings = apply


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def without_function_modes() -> Any:
    """`with torch.device(...)` and the like are for the script, not for kernels."""
    return _C.DisableTorchFunction()


def suggested_format(tensor: torch.Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a `DTensor`."""
    return getattr(tensor, "_local_tensor", tensor)


# Storage with no memory


def new_storage(size: int) -> torch.UntypedStorage:
    address = next(_addresses) if size else 0
    storage: torch.UntypedStorage = _C._construct_storage_from_data_pointer(address, CARD, size)
    return storage


def resize_storage(storage: Any, size: int) -> None:
    # A swap needs one side to be empty.
    storage._swap_data_ptr_(new_storage(0))
    storage._swap_data_ptr_(new_storage(size))


def tensor_over(
    storage: torch.UntypedStorage, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    layout = {"size": shape, "stride": stride, "dtype": dtype, "storage_offset": 0, "device": CARD}
    tensor: torch.Tensor = _C._construct_CUDA_Tensor_From_Storage_And_Metadata(layout, storage)
    return tensor


def leave_holes_in_archives(is_hollow: Callable[[torch.UntypedStorage], bool]) -> None:
    """Has `torch.save` skip over the bytes of a storage that has none."""

    class Archive:
        def __init__(self, writer: Any) -> None:
            self.writer = writer
            self.write_record_metadata = writer.write_record_metadata

        def write_record(self, name: str, data: object, size: int) -> None:
            if isinstance(data, torch.UntypedStorage) and is_hollow(data):
                self.writer.write_record_metadata(name, size)
            else:
                self.writer.write_record(name, data, size)

    @around(torch.serialization, "_save")
    def _(save: Function, value: object, writer: object, *args: Any, **kwargs: Any) -> None:
        save(value, Archive(writer), *args, **kwargs)


# The dispatcher


@dataclass(frozen=True, eq=False)
class Operator:
    """One overload, such as `aten::add.Tensor`."""

    full_name: str
    name: str
    """Without namespace and overload."""
    call: Function
    writes: tuple[int | str, ...]
    """The positions or keywords of the arguments that it changes."""
    takes_tensor: tuple[bool, ...]
    """For each position."""
    returns: int
    returns_new: bool
    is_view: bool
    is_random: bool


@functools.cache
def operator(full_name: str) -> Operator:
    namespace, _, rest = full_name.partition("::")
    name, _, overload = rest.partition(".")
    call = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    arguments, aliases = call._schema.arguments, [r.alias_info for r in call._schema.returns]
    return Operator(
        full_name=full_name,
        name=name,
        call=call,
        writes=tuple(
            argument.name if argument.kwarg_only else position
            for position, argument in enumerate(arguments)
            if argument.alias_info and argument.alias_info.is_write
        ),
        takes_tensor=tuple(isinstance(argument.type, _C.TensorType) for argument in arguments),
        returns=len(aliases),
        returns_new=not all(aliases),
        is_view=any(alias and not alias.is_write for alias in aliases),
        is_random=torch.Tag.nondeterministic_seeded in call.tags,
    )


def operators_with_kernel(key: str, namespace: str) -> Iterator[Operator]:
    names = _C._dispatch_get_registrations_for_dispatch_key(key)
    return (operator(name) for name in names if name.startswith(f"{namespace}::"))


def kernel_of(operator: Operator, key: str) -> Function:
    """The present kernel, which can still be called once it has been replaced."""
    kernel = _registry.get_kernel(operator.call, key)
    return functools.partial(kernel.call_boxed, _C.DispatchKeySet(getattr(_C.DispatchKey, key)))


def set_kernel(operator: Operator, key: str, kernel: Function) -> None:
    library = _library
    if not operator.full_name.startswith("aten::"):
        library = _registry.Library(operator.full_name.partition("::")[0], "IMPL")
        _kept_for_c.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.m.impl(operator.full_name, key, kernel, False)
