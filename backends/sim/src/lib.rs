//! A seeded, simulated accelerator with fault injection, for tests.
