//! Streams that cudarc objects may still hold.
//!
//! A cuBLAS handle or a `CudaSlice` keeps a clone of the stream that it was made on, and uses it
//! when it drops. So a stream that was lent is destroyed only after the last such clone.

use std::sync::{Arc, Weak};

use cudarc::driver::CudaStream;
use gpu_core::device::RawStream;

struct Lent {
    raw: RawStream,
    wrapper: Weak<CudaStream>,
    /// Its owner is done with it.
    is_retired: bool,
}

#[derive(Default)]
pub(crate) struct LentStreams(Vec<Lent>);

impl LentStreams {
    /// The one wrapper of a stream, made by `wrap` if there is none now.
    pub(crate) fn lend(
        &mut self,
        raw: RawStream,
        wrap: impl FnOnce() -> Arc<CudaStream>,
    ) -> Arc<CudaStream> {
        let held = self.0.iter().filter(|lent| lent.raw == raw).find_map(|l| l.wrapper.upgrade());
        held.unwrap_or_else(|| {
            self.0.retain(|lent| lent.is_retired || lent.is_held());
            let wrapper = wrap();
            self.0.push(Lent { raw, wrapper: Arc::downgrade(&wrapper), is_retired: false });
            wrapper
        })
    }

    /// Takes over destroying a stream if cudarc still holds it, and says whether it does.
    pub(crate) fn retire_if_held(&mut self, raw: RawStream) -> bool {
        let held = self.0.iter_mut().find(|lent| lent.raw == raw && lent.is_held());
        held.map(|lent| lent.is_retired = true).is_some()
    }

    /// The retired streams that cudarc has let go of, for the caller to destroy.
    pub(crate) fn take_returned(&mut self) -> Vec<RawStream> {
        let returned = self.0.extract_if(.., |lent| lent.is_retired && !lent.is_held());
        returned.map(|lent| lent.raw).collect()
    }
}

impl Lent {
    fn is_held(&self) -> bool {
        self.wrapper.strong_count() > 0
    }
}
