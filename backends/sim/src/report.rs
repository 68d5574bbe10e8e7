//! What a device has done, and what it still holds.

/// A kind of driver call, for counting calls and for making them fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named after its method of Device, Paging or Capture")]
pub enum Call {
    Memory,
    Allocate,
    Free,
    AllocatePinned,
    FreePinned,
    CreateStream,
    DestroyStream,
    Synchronize,
    CreateEvent,
    DestroyEvent,
    Record,
    Poll,
    Wait,
    QueueWait,
    CopyToDevice,
    CopyToHost,
    CopyOnDevice,
    Fill,
    /// [`SimDevice::touch`](crate::SimDevice::touch), which stands for a kernel.
    Touch,
    Reserve,
    Unreserve,
    CreatePage,
    DestroyPage,
    Map,
    Unmap,
    BeginCapture,
    EndCapture,
    Launch,
    DestroyGraph,
}

impl Call {
    pub(crate) const KINDS: usize = Self::DestroyGraph as usize + 1;

    /// Whether a graph capture forbids the call.
    pub(crate) fn disturbs_capture(self) -> bool {
        matches!(self, Self::Poll | Self::Wait | Self::Synchronize | Self::Free | Self::Unmap)
    }
}

/// Totals since the device was made.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    pub(crate) calls: [u64; Call::KINDS],
    /// Calls to `allocate` and `create_page` that did not fit.
    pub refused: u64,
    /// Calls that failed because a fault was injected.
    pub faults: u64,
    /// The most device memory held at once, without the co-tenant's.
    pub peak_bytes: u64,
}

impl Counters {
    /// How many calls of this kind succeeded.
    pub fn calls(&self, call: Call) -> u64 {
        self.calls[call as usize]
    }

    /// How many calls of any kind succeeded.
    pub fn total_calls(&self) -> u64 {
        self.calls.iter().sum()
    }

    /// Calls to `wait` and `synchronize`, whether or not there was anything to wait for.
    pub fn blocking_waits(&self) -> u64 {
        self.calls(Call::Wait) + self.calls(Call::Synchronize)
    }
}

/// What has been made and not given back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Live {
    /// Device memory in allocations and pages, in whole granules.
    pub bytes: u64,
    /// Pinned host memory.
    pub pinned_bytes: u64,
    /// Plain allocations.
    pub allocations: usize,
    /// Pinned allocations.
    pub pinned: usize,
    /// Reserved ranges of addresses.
    pub reservations: usize,
    /// Pages, mapped or not.
    pub pages: usize,
    /// Pages that are mapped.
    pub mappings: usize,
    /// Streams.
    pub streams: usize,
    /// Events.
    pub events: usize,
    /// Graphs.
    pub graphs: usize,
}

impl Live {
    /// Whether everything was given back.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}
