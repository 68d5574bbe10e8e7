//! Modules and launches.

use std::ffi::{c_char, c_uint, c_void};

use stand_in_core::exports;

use crate::header::*;
use crate::in_context;
use crate::streams::stream_in;

exports! {
    use in_context as |machine, (_, device)|;

    fn cuModuleLoadData(module: *mut CUmodule, image: *const c_void) {
        let loaded = machine.load_module(image)?;
        machine.write(module, loaded)
    }

    fn cuModuleUnload(module: CUmodule) {
        machine.unload_module(module)
    }

    fn cuModuleGetFunction(function: *mut CUfunction, module: CUmodule, name: *const c_char) {
        let found = machine.kernel(module, name)?;
        machine.write(function, found)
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
        let on = stream_in(machine, device, on)?;
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        machine.launch_kernel(function, grid, block, arguments, on)
    }
}
