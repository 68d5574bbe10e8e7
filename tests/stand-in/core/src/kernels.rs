//! Modules and launches. No code is ever run, so a launch is refused.
//!
//! The exception lets tests follow arguments and ordering through a launch: every module has the
//! kernel `stand_in_copy(void *to, const void *from, uint64_t bytes)`, which is queued as a copy.

use std::ffi::{CStr, c_char, c_void};

use crate::{Machine, Outcome, Refusal};

/// The most threads in a block of `stand_in_copy`, as if by `__launch_bounds__`.
const COPY_LAUNCH_BOUNDS: u32 = 256;

/// Added to a module's handle to make that of a kernel.
const COPY: u64 = 1;
const ANY_OTHER: u64 = 2;

/// Modules and their kernels.
impl Machine {
    /// Loads a module, without reading it.
    pub fn load_module(&mut self, image: *const c_void) -> Outcome<u64> {
        self.require(!image.is_null(), "the image is null")?;
        Ok(self.new_token("modules"))
    }

    fn module(&mut self, module: u64) -> Outcome {
        self.live(self.tokens.get(&module).map(drop), "module", module)
    }

    /// Unloads a module.
    pub fn unload_module(&mut self, module: u64) -> Outcome {
        self.drop_token(module)
    }

    /// The handle of a kernel. Every name is found.
    ///
    /// # Safety
    ///
    /// `name` is null or a C string.
    pub unsafe fn kernel(&mut self, module: u64, name: *const c_char) -> Outcome<u64> {
        self.module(module)?;
        self.require(!name.is_null(), "the name is null")?;
        // SAFETY: the caller's promise.
        let is_copy = unsafe { CStr::from_ptr(name) } == c"stand_in_copy";
        Ok(module + if is_copy { COPY } else { ANY_OTHER })
    }

    /// Whether a block has more threads than the kernel was compiled for.
    pub fn exceeds_launch_bounds(&self, kernel: u64, block: [u32; 3]) -> bool {
        kernel & 0xf == COPY && block.into_iter().fold(1, u32::saturating_mul) > COPY_LAUNCH_BOUNDS
    }

    /// Checks a launch, and queues it if it is of `stand_in_copy`.
    ///
    /// # Safety
    ///
    /// `arguments` has a pointer to each of the kernel's arguments.
    pub unsafe fn launch_kernel(
        &mut self,
        kernel: u64,
        [grid_x, grid_y, grid_z]: [u32; 3],
        block: [u32; 3],
        arguments: *mut *mut c_void,
        stream: u64,
    ) -> Outcome {
        self.module(kernel & !0xf)?;
        let fits = (1..=1024).contains(&block.into_iter().fold(1, u32::saturating_mul))
            && (1..1 << 31).contains(&grid_x)
            && [grid_y, grid_z].iter().all(|blocks| (1..1 << 16).contains(blocks));
        self.require(fits, "the grid or the block is empty or too large")?;
        if kernel & 0xf != COPY {
            return Err(Refusal::Unsupported);
        }
        // SAFETY: the caller's promise.
        let argument = |index| unsafe { arguments.add(index).read().cast::<u64>().read() };
        let [to, from, bytes] = [0, 1, 2].map(argument);
        self.copy_on_device(to, from, bytes, stream)
    }
}
