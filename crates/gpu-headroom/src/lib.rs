//! Batched work that uses the accelerator memory that is there, and survives running out.
