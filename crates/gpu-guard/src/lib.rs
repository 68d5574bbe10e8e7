//! Survives aborts and C++ exceptions in accelerator code.
//!
//! | The failure | Use |
//! |---|---|
//! | A C++ exception under a Rust call | `catch_cpp`, with the feature `cpp` |
//! | An abort, a kill or a hang in a batch job's step | [`Isolated`], or [`worker`] for a child in another language |
//! | Any program that dies for lack of memory | [`run::Supervisor`], which is `gpu-headroom run` |
//!
//! Everything that supervises a process needs Linux.

#[cfg(feature = "cpp")]
mod cpp;
#[cfg(feature = "cpp")]
pub use cpp::{CppException, catch_cpp};

#[cfg(target_os = "linux")]
mod isolated;
#[cfg(target_os = "linux")]
mod process;
#[cfg(target_os = "linux")]
pub mod run;
// For the Python package, which is released with this crate. It is no part of the stable API.
#[cfg(target_os = "linux")]
#[doc(hidden)]
pub mod tap;
#[cfg(target_os = "linux")]
pub mod worker;
#[cfg(target_os = "linux")]
pub use isolated::{BoxError, Isolated};
