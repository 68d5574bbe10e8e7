//! The CPU backend of gpu-headroom.
