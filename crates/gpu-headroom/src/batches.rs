//! Batched jobs on a [`Gpu`](crate::Gpu).
