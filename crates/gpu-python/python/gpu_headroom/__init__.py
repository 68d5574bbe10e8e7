"""Batched work that uses the accelerator memory that is there, and survives running out.

Nothing here imports torch. What needs it is in `gpu_headroom.torch`.
"""

from gpu_headroom._accelerate import find_executable_batch_size
from gpu_headroom._batcher import Batcher, map_batches
from gpu_headroom._checkpoint import CheckpointError
from gpu_headroom._deepmd import AutoBatchSize, OutOfMemoryError, RetrySignal
from gpu_headroom._failures import classify
from gpu_headroom._gate import compile_mode
from gpu_headroom._isolate import WorkerError
from gpu_headroom._native import VERSION as __version__
from gpu_headroom._native import Verdict
from gpu_headroom._undo import CannotRetryError

__all__ = [
    "AutoBatchSize",
    "Batcher",
    "CannotRetryError",
    "CheckpointError",
    "OutOfMemoryError",
    "RetrySignal",
    "Verdict",
    "WorkerError",
    "__version__",
    "classify",
    "compile_mode",
    "find_executable_batch_size",
    "map_batches",
]
