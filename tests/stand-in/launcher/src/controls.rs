//! Steering a stand-in from inside the process that has loaded it.

use std::ffi::{CStr, CString, c_char};
use std::io;

use libloading::Library;

type Control = unsafe extern "C" fn(*const c_char) -> *const c_char;

/// The controls of the stand-in that this process was started with.
///
/// A `call` is the name of one of sim's `Call`s, such as `"Allocate"`, and a `kind` that of an
/// `ErrorKind`, such as `"OutOfMemory"`. A wrong name, device or handle is a bug in the test, and
/// panics.
#[derive(Clone, Copy, Debug)]
pub struct Controls(Control);

impl Controls {
    /// Finds the stand-in that was last [applied](crate::StandIn::apply) to this process.
    pub fn attach() -> io::Result<Self> {
        let path = std::env::var_os(crate::LIBRARY_VARIABLE)
            .ok_or_else(|| io::Error::other("this process was not started with a stand-in"))?;
        // SAFETY: a stand-in runs no code when it loads.
        let library = unsafe { Library::new(path) }.map_err(io::Error::other)?;
        // SAFETY: `stand-in-core` exports the function with this type.
        let control = unsafe { library.get::<Control>("headroom_stand_in_control") };
        let control = *control.map_err(io::Error::other)?;
        std::mem::forget(library);
        Ok(Self(control))
    }

    /// Sends one of the commands that `stand-in-core` lists, and returns the reply.
    pub fn command(&self, command: &str) -> String {
        let text = CString::new(command).expect("a command is plain text");
        // SAFETY: the library stays loaded, and its reply lasts until this thread's next command.
        let reply = unsafe { CStr::from_ptr(self.0(text.as_ptr())) }.to_string_lossy();
        assert!(!reply.starts_with("error: "), "the stand-in refused {command:?}: {reply}");
        reply.into_owned()
    }

    fn number(&self, command: &str) -> u64 {
        self.command(command).parse().expect("the reply is a number")
    }

    fn lines(&self, command: &str) -> Vec<String> {
        self.command(command).lines().map(String::from).collect()
    }

    /// Makes the next such call on `device` fail.
    pub fn fail_next(&self, device: usize, call: &str, kind: &str) {
        self.command(&format!("fail {device} {call} {kind} 1"));
    }

    /// Makes each such call on `device` fail with probability `rate`, as the seed decides.
    pub fn fail_randomly(&self, device: usize, call: &str, kind: &str, rate: f64) {
        self.command(&format!("fail-randomly {device} {call} {kind} {rate}"));
    }

    /// Makes the next call of one of the vendor's functions return `status`.
    pub fn fail_function(&self, function: &str, status: i32) {
        self.command(&format!("fail-function {function} {status}"));
    }

    /// Cancels all planned faults.
    pub fn clear_faults(&self) {
        self.command("clear-faults");
    }

    /// Loses `device` for good.
    pub fn lose(&self, device: usize) {
        self.command(&format!("lose {device}"));
    }

    /// Has another process take `bytes` of `device`, or what is free. Returns what it took.
    pub fn co_tenant_take(&self, device: usize, bytes: u64) -> u64 {
        self.number(&format!("take {device} {bytes}"))
    }

    /// Has that process give back `bytes`, or what it holds. Returns what it gave back.
    pub fn co_tenant_return(&self, device: usize, bytes: u64) -> u64 {
        self.number(&format!("return {device} {bytes}"))
    }

    /// Keeps the stream with this handle from advancing, unless something blocks on it.
    pub fn hold(&self, stream: u64) {
        self.command(&format!("hold {stream}"));
    }

    /// Undoes [`hold`](Self::hold).
    pub fn resume(&self, stream: u64) {
        self.command(&format!("resume {stream}"));
    }

    /// How many such calls have succeeded on `device`.
    pub fn calls(&self, device: usize, call: &str) -> u64 {
        self.number(&format!("calls {device} {call}"))
    }

    /// How many calls have failed because a fault was injected.
    pub fn faults(&self) -> u64 {
        self.number("faults")
    }

    /// The memory that this process holds on `device`.
    pub fn live_bytes(&self, device: usize) -> u64 {
        self.number(&format!("live-bytes {device}"))
    }

    /// The driver's rules that were broken since the last time of asking.
    pub fn take_violations(&self) -> Vec<String> {
        self.lines("violations")
    }

    /// What was made and not given back, one line for each kind of thing.
    pub fn leaks(&self) -> Vec<String> {
        self.lines("leaks")
    }
}
