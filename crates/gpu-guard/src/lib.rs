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
#[cfg(target_os = "linux")]
pub mod tap;
#[cfg(target_os = "linux")]
pub mod worker;
#[cfg(target_os = "linux")]
pub use isolated::{BoxError, Isolated};

use gpu_classify::Classifier;

/// The neutral rules, joined with those of every backend in the program.
fn classifier() -> &'static Classifier {
    static JOINED: std::sync::LazyLock<Classifier> = std::sync::LazyLock::new(|| {
        let backends = gpu_core::registry::backends().unwrap_or_default();
        let theirs = backends.iter().filter_map(|backend| backend.classifier());
        theirs.fold(Classifier::new(), Classifier::with_classifier)
    });
    &JOINED
}
