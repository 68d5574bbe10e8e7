//! Starting the runtime, describing devices, their default contexts, and error text.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::ptr::null;
use std::sync::OnceLock;

use stand_in_core::{Refusal, exports};

use crate::header::*;
use crate::{UNREAD, after_init, any_time};

/// Above every handle that the core will make.
const FIRST_CONTEXT: aclrtContext = 0xac << 40;

#[unsafe(no_mangle)]
extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    thread_local! {
        static READ: RefCell<CString> = RefCell::default();
    }
    let Some(text) = UNREAD.try_with(RefCell::take).ok().filter(|text| !text.is_empty()) else {
        return null();
    };
    let keep = |read: &RefCell<CString>| {
        read.replace(CString::new(text).unwrap_or_default());
        read.borrow().as_ptr()
    };
    READ.try_with(keep).unwrap_or(null())
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetSocName() -> *const c_char {
    static NAME: OnceLock<Option<CString>> = OnceLock::new();
    any_time("aclrtGetSocName", |machine, _| {
        NAME.get_or_init(|| CString::new(machine.settings().architecture.clone()?).ok());
        Ok(())
    });
    NAME.get().and_then(Option::as_ref).map_or(null(), |name| name.as_ptr())
}

exports! {
    use any_time as |machine, acl|;

    fn aclInit(configuration: *const c_char) {
        let is_repeat = std::mem::replace(&mut acl.is_initialised, true);
        if is_repeat { Err(Refusal::Status(ACL_ERROR_REPEAT_INITIALIZE)) } else { Ok(()) }
    }

    fn aclrtGetVersion(major: *mut i32, minor: *mut i32, patch: *mut i32) {
        let version = machine.settings().version;
        machine.write(major, version / 10_000)?;
        machine.write(minor, version / 100 % 100)?;
        machine.write(patch, version % 100)
    }
}

exports! {
    use after_init as |machine, acl|;

    fn aclrtGetRunMode(mode: *mut u32) {
        machine.write(mode, ACL_HOST)
    }

    fn aclrtGetDeviceCount(count: *mut u32) {
        machine.device(0).or(Err(Refusal::Status(ACL_ERROR_RT_NO_DEVICE)))?;
        machine.write(count, machine.settings().devices as u32)
    }

    fn aclrtGetDeviceInfo(ordinal: u32, which: u32, value: *mut i64) {
        machine.device(ordinal as i32)?;
        if which != ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE {
            return Err(Refusal::Unsupported);
        }
        machine.write(value, machine.settings().capacity as i64)
    }

    fn aclrtSetDevice(ordinal: i32) {
        let device = machine.device(ordinal)?;
        if machine.sim(device).is_lost() {
            return Err(Refusal::Lost);
        }
        *acl.references.entry(device).or_default() += 1;
        machine.set_current(Some(device));
        Ok(())
    }

    fn aclrtResetDevice(ordinal: i32) {
        let device = machine.device(ordinal)?;
        machine.require(acl.is_set(device), "the device is reset more often than it was set")?;
        *acl.references.entry(device).or_default() -= 1;
        let has_streams = acl.streams.values().any(|&(owner, _)| owner == device);
        machine.require(acl.is_set(device) || !has_streams, "the device still has streams")
    }

    fn aclrtGetCurrentContext(context: *mut aclrtContext) {
        let device = machine.current().filter(|&device| acl.is_set(device));
        machine.write(context, FIRST_CONTEXT + device.ok_or(Refusal::NotBound)? as u64)
    }

    fn aclrtSetCurrentContext(context: aclrtContext) {
        let device = context.wrapping_sub(FIRST_CONTEXT) as usize;
        machine.require(acl.is_set(device), "the context is null, or its device was reset")?;
        machine.set_current(Some(device));
        Ok(())
    }
}
