//! The behaviour tests that every gpu-headroom backend must pass.
