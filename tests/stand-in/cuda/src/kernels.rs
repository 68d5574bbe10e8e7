//! Modules and launches. No code is ever run, so a launch is refused.
//!
//! The exception lets tests follow arguments and ordering through a launch: every module has the
//! kernel `stand_in_copy(void *to, const void *from, uint64_t bytes)`, which is queued as a copy.

use std::ffi::{CStr, c_char, c_uint, c_void};

use stand_in_core::{Machine, Outcome, Refusal, exports};

use crate::header::*;
use crate::streams::stream_in;
use crate::{Cuda, in_context};

/// Added to a module's handle to make that of a function.
const COPY: CUfunction = 1;
const ANY_OTHER: CUfunction = 2;

fn require_loaded(machine: &mut Machine, cuda: &Cuda, module: CUmodule) -> Outcome {
    if cuda.modules.contains(&module) {
        return Ok(());
    }
    Err(machine.violation(Refusal::BadHandle, "the module is not loaded"))
}

exports! {
    use in_context as |machine, (cuda, device)|;

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) {
        machine.require(!image.is_null(), "the image is null")?;
        let handle = machine.new_handle();
        cuda.modules.push(handle);
        machine.write(module, handle)
    }

    fn cuModuleUnload(module: CUmodule) {
        require_loaded(machine, cuda, module)?;
        cuda.modules.retain(|&loaded| loaded != module);
        Ok(())
    }

    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) {
        require_loaded(machine, cuda, module)?;
        machine.require(!name.is_null(), "the name is null")?;
        let which = if CStr::from_ptr(name) == c"stand_in_copy" { COPY } else { ANY_OTHER };
        machine.write(function, module + which)
    }

    fn cuLaunchKernel(
        function: CUfunction,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        on: CUstream,
        arguments: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) {
        let (module, which) = (function & !0xf, function & 0xf);
        require_loaded(machine, cuda, module)?;
        let on = stream_in(machine, device, on)?;
        let threads = block_x.saturating_mul(block_y).saturating_mul(block_z);
        let fits = (1..=1024).contains(&threads)
            && (1..1 << 31).contains(&grid_x)
            && [grid_y, grid_z].iter().all(|blocks| (1..1 << 16).contains(blocks));
        machine.require(fits, "the grid or the block is empty or too large")?;
        if which != COPY {
            return Err(Refusal::Unsupported);
        }
        let [to, from, bytes] = [0, 1, 2].map(|index| arguments.add(index).read().cast::<u64>().read());
        machine.copy_on_device(to, from, bytes, on)
    }
}
