//! The macros by which a stand-in exports its functions.

/// Exports C functions that return a status.
///
/// Each body is unsafe code that gives an [`Outcome`](crate::Outcome). It runs inside `enter`, a
/// function shaped like [`Driver::enter`](crate::Driver::enter), where the rules that hold for a
/// whole group of calls belong.
#[macro_export]
macro_rules! exports {
    (
        use $enter:path as |$machine:pat_param, $vendor:pat_param|;
        $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*
    ) => {$(
        #[unsafe(no_mangle)]
        #[allow(non_snake_case, unused_unsafe, unused_variables, clippy::macro_metavars_in_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            // SAFETY: the caller keeps the contract of the vendor's function of this name.
            $enter(stringify!($name), |$machine, $vendor| unsafe { $body })
        }
    )*};
}

/// Exports `headroom_stand_in_control` for a `static` [`Driver`](crate::Driver).
#[macro_export]
macro_rules! export_controls {
    ($driver:expr) => {
        /// Runs one of the commands that `stand-in-core` lists.
        ///
        /// # Safety
        ///
        /// `command` is a C string.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn headroom_stand_in_control(
            command: *const ::std::ffi::c_char,
        ) -> *const ::std::ffi::c_char {
            // SAFETY: the caller's promise.
            $driver.control(unsafe { ::std::ffi::CStr::from_ptr(command) })
        }
    };
}

/// Declares a vendor's statuses as constants, and `words`, which gives the name and text of each.
#[macro_export]
macro_rules! statuses {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(#[allow(dead_code)] pub(crate) const $name: i32 = $code;)*

        pub(crate) fn words(
            status: i32,
        ) -> Option<(&'static ::std::ffi::CStr, &'static ::std::ffi::CStr)> {
            let (name, text) = match status {
                $($code => (concat!(stringify!($name), "\0"), $text),)*
                _ => return None,
            };
            Some((::std::ffi::CStr::from_bytes_with_nul(name.as_bytes()).ok()?, text))
        }
    };
}
