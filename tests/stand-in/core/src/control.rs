//! The commands by which a test steers a stand-in.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::fmt::Debug;
use std::str::FromStr;

use gpu_core::ErrorKind;
use gpu_core::device::RawStream;
use gpu_headroom_sim::{Call, SimDevice};

use crate::{Driver, Machine, Vendor};

#[rustfmt::skip]
const CALLS: &[Call] = {
    use Call::*;
    &[
        Memory, Allocate, Free, AllocatePinned, FreePinned, CreateStream, DestroyStream,
        Synchronize, CreateEvent, DestroyEvent, Record, Poll, Wait, QueueWait, CopyToDevice,
        CopyToHost, CopyOnDevice, Fill, Reserve, Unreserve, CreatePage, DestroyPage, Map, Unmap,
        BeginCapture, EndCapture, Launch, DestroyGraph,
    ]
};

const KINDS: &[ErrorKind] = {
    use ErrorKind::*;
    &[OutOfMemory, HostOutOfMemory, DeviceLost, Unsupported, InvalidInput, Other]
};

thread_local! {
    static REPLY: RefCell<CString> = RefCell::default();
}

impl<V: Vendor> Driver<V> {
    /// Runs a command. The reply lasts until this thread's next one.
    pub fn control(&self, command: &CStr) -> *const c_char {
        let command = command.to_string_lossy();
        let words: Vec<_> = command.split_whitespace().collect();
        let reply =
            self.state().lock().0.obey(&words).unwrap_or_else(|why| format!("error: {why}"));
        REPLY.set(CString::new(reply).unwrap_or_default());
        REPLY.with_borrow(|reply| reply.as_ptr())
    }
}

impl Machine {
    fn obey(&mut self, words: &[&str]) -> Result<String, String> {
        let count = match *words {
            ["take", device, bytes] => self.named(device)?.co_tenant_take(number(bytes)?),
            ["return", device, bytes] => self.named(device)?.co_tenant_return(number(bytes)?),
            ["calls", device, call] => self.named(device)?.counters().calls(by_name(CALLS, call)?),
            ["live-bytes", device] => self.named(device)?.live().bytes,
            ["can-access", device, address] => {
                self.can_access(number(device)?, number(address)?, 1).into()
            }
            ["faults"] => {
                let on_devices = self.devices.iter().map(|sim| sim.counters().faults);
                self.function_faults + on_devices.sum::<u64>()
            }
            ["violations"] => return Ok(std::mem::take(&mut self.violations).join("\n")),
            ["leaks"] => return Ok(self.leaks().join("\n")),
            _ => return self.steer(words).map(|()| String::new()),
        };
        Ok(count.to_string())
    }

    fn steer(&mut self, words: &[&str]) -> Result<(), String> {
        match *words {
            ["fail", device, call, kind, nth] => {
                let (call, kind) = (by_name(CALLS, call)?, by_name(KINDS, kind)?);
                self.named(device)?.fail_nth(call, number(nth)?, kind);
            }
            ["fail-randomly", device, call, kind, rate] => {
                let (call, kind) = (by_name(CALLS, call)?, by_name(KINDS, kind)?);
                self.named(device)?.fail_randomly(call, number(rate)?, kind);
            }
            ["fail-function", function, status] => {
                self.planned.push((function.to_owned(), number(status)?));
            }
            ["clear-faults"] => {
                self.planned.clear();
                self.devices.iter().for_each(|sim| sim.clear_faults());
            }
            ["lose", device] => self.named(device)?.lose(),
            ["lose", device, status] => {
                self.sticky_status = Some(number(status)?);
                self.named(device)?.lose();
            }
            ["hold", stream] => self.named_stream(stream).map(|(sim, raw)| sim.hold(raw))?,
            ["resume", stream] => self.named_stream(stream).map(|(sim, raw)| sim.resume(raw))?,
            ["complete"] => self.devices.iter().for_each(|sim| sim.complete_all()),
            _ => return Err("there is no such command".into()),
        }
        Ok(())
    }

    fn named(&self, device: &str) -> Result<&SimDevice, String> {
        let index = self.device(number(device)?).map_err(|_| format!("no device {device}"))?;
        Ok(self.sim(index))
    }

    fn named_stream(&self, stream: &str) -> Result<(&SimDevice, RawStream), String> {
        let entry = self.streams.get(&number(stream)?);
        let &(device, raw) = entry.ok_or_else(|| format!("no stream {stream}"))?;
        Ok((self.sim(device), raw))
    }
}

fn number<T: FromStr>(word: &str) -> Result<T, String> {
    word.parse().map_err(|_| format!("{word} is not a number that fits"))
}

pub(crate) fn by_name<T: Copy + Debug>(all: &[T], name: &str) -> Result<T, String> {
    let found = all.iter().find(|value| format!("{value:?}").eq_ignore_ascii_case(name));
    found.copied().ok_or_else(|| format!("{name} is not one of {all:?}"))
}
