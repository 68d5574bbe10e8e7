//! A whole backend, written against the public API alone.
