//! Finding a vendor's library and its functions.

use std::error::Error as _;
use std::ffi::c_void;
use std::mem::ManuallyDrop;

use gpu_core::Result;
use gpu_core::device::DriverKind;

use crate::unavailable;

/// Only a test library in a driver's place exports this.
const STAND_IN_MARK: &str = "headroom_stand_in_control";

type Resolver = dyn Fn(&str) -> Option<*const c_void>;

/// A vendor's library. It is never unloaded, since drivers leave threads and exit handlers behind.
pub struct Library {
    what: &'static str,
    file: Option<String>,
    resolve: Box<Resolver>,
}

impl Library {
    /// Loads the first of `names` that the system's loader can, or says what it said about each.
    /// `what` stands for the library in messages, as in "the HIP runtime".
    ///
    /// # Safety
    ///
    /// A library of one of these names may be loaded at any time, from any thread.
    pub unsafe fn open(what: &'static str, names: &[&str]) -> Result<Self> {
        let mut reasons = Vec::new();
        for &name in names {
            // SAFETY: the caller's promise.
            match unsafe { libloading::Library::new(name) } {
                Ok(library) => {
                    let library = ManuallyDrop::new(library);
                    // SAFETY: any symbol has an address.
                    let resolve = move |name: &str| unsafe { library.get(name) }.ok().map(|at| *at);
                    return Ok(Self { file: Some(name.to_owned()), ..Self::linked(what, resolve) });
                }
                Err(error) => {
                    let said = error.source().unwrap_or(&error).to_string();
                    let why = said.strip_prefix(name).and_then(|rest| rest.strip_prefix(": "));
                    reasons.push((name, why.unwrap_or(&said).to_owned()));
                }
            }
        }
        let alike = reasons.chunk_by(|a, b| a.1 == b.1).map(|group| {
            let names: Vec<_> = group.iter().map(|reason| reason.0).collect();
            format!("{}: {}", names.join(", "), group[0].1)
        });
        let reasons: Vec<_> = alike.collect();
        Err(unavailable(format!("{what} cannot be loaded: {}", reasons.join("; "))))
    }

    /// Whether something in this process has loaded the library called `name`.
    pub fn is_loaded(name: &str) -> bool {
        cfg_select! {
            unix => {
                let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
                // SAFETY: with that flag nothing is loaded, so no code runs.
                unsafe { libloading::os::unix::Library::open(Some(name), flags) }.is_ok()
            }
            _ => false,
        }
    }

    /// A library that is in the program already. `resolve` gives the address of a symbol.
    pub fn linked(
        what: &'static str,
        resolve: impl Fn(&str) -> Option<*const c_void> + 'static,
    ) -> Self {
        Self { what, file: None, resolve: Box::new(resolve) }
    }

    /// The name by which it was loaded, unless it is [`linked`](Self::linked).
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// The function called `name`, or the reason that the library will not do.
    ///
    /// # Safety
    ///
    /// `F` is the type of a pointer to that function.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        const { assert!(size_of::<F>() == size_of::<*const c_void>()) };
        let address = (self.resolve)(name).filter(|address| !address.is_null());
        let lacks = || unavailable(format!("{} lacks the symbol {name}", self.what));
        // SAFETY: the caller's promise.
        Ok(unsafe { std::mem::transmute_copy(&address.ok_or_else(lacks)?) })
    }

    /// Whether this is the vendor's own library or a stand-in.
    pub fn kind(&self) -> DriverKind {
        (self.resolve)(STAND_IN_MARK).map_or(DriverKind::Hardware, |_| DriverKind::StandIn)
    }
}

/// Declares a table of C functions that return a 32-bit status.
///
/// The table gets `look_up(&Library)`, and for each function an `unsafe` method that hands the
/// function's name and its status to `check`. Each function is also a field, for the bare status.
/// Those that return anything else follow in an `unchecked` block, and are only fields.
#[macro_export]
macro_rules! entry_points {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $table:ident checked by $check:path => $checked:ty;
        $(fn $name:ident($($argument:ident: $type:ty),* $(,)?);)*
        $(unchecked {
            $(fn $other:ident($($_name:ident: $other_type:ty),* $(,)?) $(-> $result:ty)?;)*
        })?
    ) => {
        $(#[$attribute])*
        #[allow(non_snake_case)]
        $visibility struct $table {
            $($visibility $name: unsafe extern "system" fn($($type),*) -> i32,)*
            $($($visibility $other: unsafe extern "system" fn($($other_type),*) $(-> $result)?,)*)?
        }

        #[allow(non_snake_case, clippy::too_many_arguments)]
        impl $table {
            /// Looks up every function, or names the first that is missing.
            ///
            /// # Safety
            ///
            /// The library's functions have the types that were declared.
            $visibility unsafe fn look_up(library: &$crate::Library) -> ::gpu_core::Result<Self> {
                // SAFETY: the caller's promise.
                Ok(unsafe {
                    Self {
                        $($name: library.function(stringify!($name))?,)*
                        $($($other: library.function(stringify!($other))?,)*)?
                    }
                })
            }

            $(
                #[inline]
                $visibility unsafe fn $name(&self, $($argument: $type),*) -> $checked {
                    // SAFETY: the caller keeps the contract of the C function.
                    $check(self, stringify!($name), unsafe { (self.$name)($($argument),*) })
                }
            )*
        }
    };
}
