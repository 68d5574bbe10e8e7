//! Starting the runtime, describing devices, and errors.

use std::ffi::{CStr, c_char, c_int, c_uint};

use stand_in_core::exports;

use crate::header::*;
use crate::{LAST_ERROR, any_time, on_device};

fn put(text: &str, field: &mut [c_char; 256]) {
    field[..255].iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from as c_char);
}

fn words_or_unknown(status: hipError_t) -> (&'static CStr, &'static CStr) {
    words(status).or(words(hipErrorUnknown)).unwrap_or_default()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(status: hipError_t) -> *const c_char {
    words_or_unknown(status).0.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorString(status: hipError_t) -> *const c_char {
    words_or_unknown(status).1.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn hipGetLastError() -> hipError_t {
    LAST_ERROR.replace(hipSuccess)
}

exports! {
    use any_time as |machine, _|;

    fn hipRuntimeGetVersion(version: *mut c_int) {
        machine.write(version, machine.settings().version)
    }
}

exports! {
    use on_device as |machine, (_, device)|;

    fn hipInit(flags: c_uint) {
        machine.require(flags == 0, "the flags are not zero")
    }

    fn hipGetDeviceCount(count: *mut c_int) {
        machine.write(count, machine.settings().devices as c_int)
    }

    fn hipGetDevicePropertiesR0600(properties: *mut hipDeviceProp_tR0600, ordinal: c_int) {
        machine.device(ordinal)?;
        let (settings, mut found) = (machine.settings(), std::mem::zeroed::<hipDeviceProp_tR0600>());
        put(&settings.name, &mut found.name);
        put(settings.architecture.as_deref().unwrap_or_default(), &mut found.gcnArchName);
        found.totalGlobalMem = settings.capacity as usize;
        machine.write(properties, found)
    }

    fn hipGetDevice(ordinal: *mut c_int) {
        machine.write(ordinal, device as c_int)
    }

    fn hipSetDevice(ordinal: c_int) {
        machine.device(ordinal).map(|device| machine.set_current(Some(device)))
    }
}
