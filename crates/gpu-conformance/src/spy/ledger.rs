//! Everything that a device has handed out and not got back.

use std::collections::BTreeMap;

/// A kind of thing that a device hands out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    Allocation,
    Pinned,
    Stream,
    Event,
    Reservation,
    Page,
    Mapping,
    Graph,
}

impl Resource {
    pub(super) fn is_device_memory(self) -> bool {
        matches!(self, Self::Allocation | Self::Page)
    }
}

/// One such thing. Its handle is its address, where it has one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Item {
    pub(super) resource: Resource,
    pub(super) handle: u64,
    pub(super) bytes: u64,
}

#[derive(Default)]
pub(super) struct Ledger {
    sizes: BTreeMap<(Resource, u64), u64>,
    device_bytes: u64,
}

impl Ledger {
    pub(super) fn add(&mut self, Item { resource, handle, bytes }: Item) -> Result<(), String> {
        if self.sizes.insert((resource, handle), bytes).is_some() {
            return Err(format!("{resource:?} {handle:#x} was handed out twice"));
        }
        self.device_bytes += if resource.is_device_memory() { bytes } else { 0 };
        Ok(())
    }

    pub(super) fn remove(&mut self, Item { resource, handle, bytes }: Item) -> Result<(), String> {
        if self.sizes.remove(&(resource, handle)) != Some(bytes) {
            return Err(format!("there is no {resource:?} {handle:#x} of {bytes} bytes to free"));
        }
        self.device_bytes -= if resource.is_device_memory() { bytes } else { 0 };
        Ok(())
    }

    pub(super) fn device_bytes(&self) -> u64 {
        self.device_bytes
    }

    pub(super) fn handles(&self, of: Resource) -> impl Iterator<Item = u64> {
        self.sizes.range((of, 0)..=(of, u64::MAX)).map(|(&(_, handle), _)| handle)
    }

    pub(super) fn leaks(&self) -> Option<String> {
        let mut counts = BTreeMap::<_, usize>::new();
        for (resource, _) in self.sizes.keys() {
            *counts.entry(resource).or_default() += 1;
        }
        (!counts.is_empty()).then(|| format!("leaked {counts:?}"))
    }
}
