//! The devices, the handles, and the record of broken rules.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use gpu_core::ErrorKind;
use gpu_core::device::{RawEvent, RawGraph, RawPage, RawStream};
use gpu_headroom_sim::{SimDevice, ViolationKind};

use crate::capture::OpenCapture;
use crate::{Outcome, Refusal, Settings, Vendor};

/// One bug tends to repeat, and the first reports are those that explain it.
const MOST_VIOLATIONS: usize = 100;

thread_local! {
    static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Handles to things of one kind, each with its device.
pub(crate) type Table<T> = HashMap<u64, (usize, T)>;

/// Simulated devices behind handles that are unique in the process and never used twice.
///
/// Devices are named by their index, and everything else by its handle or address.
pub struct Machine {
    settings: Settings,
    pub(crate) devices: Vec<Arc<SimDevice>>,
    /// The exported function that is running.
    function: &'static str,
    next_handle: u64,
    pub(crate) planned: Vec<(String, i32)>,
    pub(crate) function_faults: u64,
    /// What a lost device returns, if not the vendor's usual status.
    pub(crate) sticky_status: Option<i32>,
    pub(crate) violations: Vec<String>,

    pub(crate) streams: Table<RawStream>,
    pub(crate) default_streams: HashMap<usize, u64>,
    pub(crate) events: Table<RawEvent>,
    pub(crate) graphs: Table<Arc<RawGraph>>,
    pub(crate) captures: Vec<OpenCapture>,
    pub(crate) relaxed_may_wait: bool,
    /// Handles to things that only a vendor's own rules know, each with the name of its kind.
    pub(crate) tokens: HashMap<u64, &'static str>,

    pub(crate) pages: Table<(RawPage, u64)>,
    // These four go by address, and hold sizes.
    pub(crate) allocations: Table<u64>,
    pub(crate) reservations: Table<u64>,
    pub(crate) pinned: BTreeMap<u64, (usize, u64)>,
    pub(crate) mappings: BTreeMap<u64, (usize, u64)>,
    /// The devices that may touch each mapping.
    pub(crate) access: HashMap<u64, Vec<usize>>,
}

impl Machine {
    pub(crate) fn new<V: Vendor>() -> Self {
        let settings = Settings::from_environment::<V>();
        let device = |index: usize| {
            let device = SimDevice::builder()
                .capacity(settings.capacity)
                .paging(settings.paging)
                .progress(settings.progress)
                .seed(settings.seed.wrapping_add(index as u64))
                .info(|info| info.index = index);
            let device = V::tune(device).build();
            device.co_tenant_take(settings.context);
            device
        };
        Self {
            devices: (0..settings.devices).map(device).collect(),
            settings,
            function: "",
            next_handle: 0x1000,
            planned: Vec::new(),
            function_faults: 0,
            sticky_status: None,
            violations: Vec::new(),
            streams: Table::new(),
            default_streams: HashMap::new(),
            events: Table::new(),
            graphs: Table::new(),
            captures: Vec::new(),
            relaxed_may_wait: V::RELAXED_MAY_WAIT,
            tokens: HashMap::new(),
            pages: Table::new(),
            allocations: Table::new(),
            reservations: Table::new(),
            pinned: BTreeMap::new(),
            mappings: BTreeMap::new(),
            access: HashMap::new(),
        }
    }

    /// What the stand-in poses as.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The index of the device that a vendor's API numbers `ordinal`.
    pub fn device(&self, ordinal: i32) -> Outcome<usize> {
        let index = usize::try_from(ordinal).ok();
        index.filter(|&index| index < self.devices.len()).ok_or(Refusal::BadDevice)
    }

    /// The simulator behind a device, for what this type does not offer.
    pub fn sim(&self, device: usize) -> &SimDevice {
        &self.devices[device]
    }

    /// This thread's device, if it has one.
    pub fn current(&self) -> Option<usize> {
        CURRENT.get()
    }

    /// Binds this thread to a device, or to none.
    pub fn set_current(&mut self, device: Option<usize>) {
        CURRENT.set(device);
    }

    /// This thread's device. Having none is a violation.
    pub fn bound(&mut self) -> Outcome<usize> {
        self.current().ok_or_else(|| self.violation(Refusal::NotBound, "the thread is not bound"))
    }

    /// A number that no other handle has, and that is fit to be used as a pointer.
    pub fn new_handle(&mut self) -> u64 {
        self.next_handle += 16;
        self.next_handle
    }

    /// A handle that counts as a leak of `kind`, a plural, until it is dropped.
    pub fn new_token(&mut self, kind: &'static str) -> u64 {
        let handle = self.new_handle();
        self.tokens.insert(handle, kind);
        handle
    }

    /// Gives back a handle from [`new_token`](Self::new_token).
    pub fn drop_token(&mut self, handle: u64) -> Outcome {
        let entry = self.tokens.remove(&handle);
        self.live(entry, "handle", handle).map(drop)
    }

    /// Records that the caller broke a rule, and returns `refusal`.
    pub fn violation(&mut self, refusal: Refusal, what: impl std::fmt::Display) -> Refusal {
        if self.violations.len() < MOST_VIOLATIONS {
            let violation = format!("{}: {what}", self.function);
            eprintln!("stand-in: violation: {violation}");
            self.violations.push(violation);
        }
        refusal
    }

    /// A [`Refusal::BadValue`] and a violation, unless `holds`.
    pub fn require(&mut self, holds: bool, otherwise: &str) -> Outcome {
        if holds { Ok(()) } else { Err(self.violation(Refusal::BadValue, otherwise)) }
    }

    /// Writes a result through an out-parameter. A null one is a violation.
    ///
    /// # Safety
    ///
    /// `out` is null or valid for writing.
    pub unsafe fn write<T>(&mut self, out: *mut T, value: T) -> Outcome {
        self.require(!out.is_null(), "an out-parameter is null")?;
        // SAFETY: the caller's promise.
        unsafe { out.write(value) };
        Ok(())
    }

    pub(crate) fn begin_call(&mut self, function: &'static str) -> Outcome {
        self.function = function;
        let is_ours = |(name, _): &(String, i32)| name == function;
        let once = self.planned.iter().position(is_ours).map(|at| self.planned.remove(at).1);
        let always = || self.settings.failing.iter().find(|&entry| is_ours(entry)).map(|e| e.1);
        let Some(status) = once.or_else(always) else { return Ok(()) };
        self.function_faults += 1;
        Err(Refusal::Status(status))
    }

    /// Takes over what the simulators have found, and returns the kind of the newest.
    pub(crate) fn collect_violations(&mut self) -> Option<ViolationKind> {
        let found: Vec<_> = self.devices.iter().flat_map(|sim| sim.take_violations()).collect();
        for violation in &found {
            self.violation(Refusal::BadValue, violation);
        }
        found.last().map(|violation| violation.kind)
    }

    /// Calls a simulator, which checks every handle and range that it is given.
    pub(crate) fn on<T>(
        &mut self,
        device: usize,
        call: impl FnOnce(&SimDevice) -> gpu_core::Result<T>,
    ) -> Outcome<T> {
        call(&self.devices[device]).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory | ErrorKind::HostOutOfMemory => Refusal::OutOfMemory,
            ErrorKind::DeviceLost => Refusal::Lost,
            ErrorKind::Unsupported => Refusal::Unsupported,
            ErrorKind::InvalidInput => match self.collect_violations() {
                Some(ViolationKind::DeadHandle) => Refusal::BadHandle,
                Some(ViolationKind::DuringCapture) => Refusal::Capturing,
                _ => Refusal::BadValue,
            },
            _ => Refusal::Unknown,
        })
    }

    /// As [`on`](Self::on) for giving something back, with `forget` to take it off the books. A
    /// lost device takes things back too, although it returns its error.
    pub(crate) fn release(
        &mut self,
        device: usize,
        call: impl FnOnce(&SimDevice) -> gpu_core::Result<()>,
        forget: impl FnOnce(&mut Self),
    ) -> Outcome {
        let outcome = self.on(device, call);
        if matches!(outcome, Ok(()) | Err(Refusal::Lost)) {
            forget(self);
        }
        outcome
    }

    /// What a table had for `handle`. Nothing is a violation.
    pub(crate) fn live<T>(&mut self, entry: Option<T>, what: &str, handle: u64) -> Outcome<T> {
        let message = format_args!("there is no {what} {handle:#x}");
        entry.ok_or_else(|| self.violation(Refusal::BadHandle, message))
    }

    pub(crate) fn leaks(&self) -> Vec<String> {
        let mut counts = BTreeMap::from([
            ("allocations", self.allocations.len()),
            ("pinned allocations", self.pinned.len()),
            ("reservations", self.reservations.len()),
            ("pages", self.pages.len()),
            ("mappings", self.mappings.len()),
            ("streams", self.streams.len() - self.default_streams.len()),
            ("events", self.events.len()),
            ("graphs", self.graphs.len()),
        ]);
        self.tokens.values().for_each(|kind| *counts.entry(kind).or_default() += 1);
        let leaked = counts.into_iter().filter(|&(_, count)| count > 0);
        leaked.map(|(what, count)| format!("{what}: {count}")).collect()
    }
}
