//! Survives aborts and C++ exceptions in accelerator code.
