//! The NVIDIA CUDA backend of gpu-headroom.
