//! The AMD ROCm backend of gpu-headroom.
