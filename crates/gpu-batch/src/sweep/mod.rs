//! Runs many cases in the memory of the largest, and checks each.
