"""The parts of gpu_headroom that need PyTorch: training, and the pool as its allocator."""

from gpu_headroom._gate import compile_mode
from gpu_headroom.torch._attach import attach
from gpu_headroom.torch._pool import use_pool
from gpu_headroom.torch._ranks import RankError
from gpu_headroom.torch._train import TrainStep

__all__ = ["RankError", "TrainStep", "attach", "compile_mode", "use_pool"]
