//! Readings of memory: the room before a call, and what the call took.

mod device;
mod host;
mod intake;
mod process;
mod sampled;
mod sampler;
mod siblings;

use gpu_core::policy::{Headroom, Outcome};

pub use device::DeviceMeter;
pub use host::{HostMeter, Refusal};
pub use intake::Intake;
pub use process::release_heap;
pub use sampled::SampledMeter;

/// What a process's context and its vendor's libraries take of a device outside any allocator.
/// More than this is taken to be someone else's.
pub const OWN_OVERHEAD: u64 = 3 << 29;

/// Measures the memory that a step uses. It leaves the program's own statistics alone.
pub trait Meter: Send {
    /// The room now, if that can be known.
    fn room(&mut self) -> Option<Headroom>;

    /// Starts measuring a call.
    fn begin(&mut self);

    /// Adds to the `outcome` of that call the most that it took.
    fn end(&mut self, outcome: Outcome) -> Outcome;

    /// Gives back what is cached, after a call has run out.
    fn release(&mut self) {}
}
