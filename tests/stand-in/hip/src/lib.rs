//! A stand-in for libamdhip64.
