//! Batch-size policies, a retry loop and sweeps for work that may not fit.

pub mod sweep;
