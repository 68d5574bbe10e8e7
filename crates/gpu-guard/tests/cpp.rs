//! The guard against real C++, which each test compiles.

use std::cell::Cell;
use std::error::Error as _;
use std::panic;
use std::process::Command;
use std::sync::LazyLock;

use gpu_core::ErrorKind;
use gpu_core::classify::Class;
use gpu_guard::{CppException, catch_cpp};
use libloading::Library;

static THROWERS: LazyLock<Library> = LazyLock::new(|| compile("throwers"));

fn compile(name: &str) -> Library {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let library = folder.path().join("library.so");
    let mut compiler = Command::new("c++");
    compiler.args(["-shared", "-fPIC", &format!("tests/cpp/{name}.cpp"), "-o"]).arg(&library);
    assert!(compiler.status().unwrap().success());
    // SAFETY: the library has no initialisers of its own.
    unsafe { Library::new(&library) }.unwrap()
}

struct Counted<'a>(&'a Cell<i32>);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() + 1);
    }
}

/// The outcome, and how many C++ destructors ran. Checks that Rust's ran.
fn call(library: &Library, name: &str) -> (Result<u8, CppException>, i32) {
    // SAFETY: every function of the libraries has this type.
    let function = unsafe { library.get::<unsafe extern "C-unwind" fn(&mut i32)>(name) }.unwrap();
    let (mut in_cpp, in_rust) = (0, Cell::new(0));
    let outcome = catch_cpp(|| {
        let _local = Counted(&in_rust);
        // SAFETY: it only counts in its argument.
        unsafe { function(&mut in_cpp) };
        7
    });
    assert_eq!(in_rust.get(), 1);
    (outcome, in_cpp)
}

#[track_caller]
fn check(library: &Library, name: &str, class: Class, destructors: i32) -> CppException {
    let (outcome, destroyed) = call(library, name);
    let exception = outcome.unwrap_err();
    assert_eq!((exception.verdict().class, destroyed), (class, destructors), "{exception}");
    exception
}

#[test]
fn a_value_passes_through() {
    assert!(matches!(call(&THROWERS, "returns"), (Ok(7), 1)));
}

#[test]
fn bad_alloc_is_lack_of_memory() {
    let exception = check(&THROWERS, "allocates_too_much", Class::HostOom, 1);
    assert_eq!(exception.to_string(), "C++ exception std::bad_alloc");
    assert_eq!(gpu_core::Error::from(exception).kind(), ErrorKind::HostOutOfMemory);
    assert_eq!(check(&THROWERS, "throws_derived", Class::HostOom, 0).type_name(), "ArenaFull");
}

#[test]
fn a_bug_is_not() {
    let exception = check(&THROWERS, "throws_a_bug", Class::Other, 1);
    assert_eq!(exception.type_name(), "std::invalid_argument");
    assert_eq!(exception.what(), "shapes 3x4 and 5x6 differ");
}

#[test]
fn a_nested_exception_is_the_source() {
    let exception = check(&THROWERS, "throws_nested", Class::HostOom, 1);
    assert_eq!(exception.what(), "layer 3 failed");
    assert_eq!(exception.source().unwrap().to_string(), "C++ exception std::bad_alloc");
}

#[test]
fn any_type_can_be_thrown() {
    assert_eq!(check(&THROWERS, "throws_int", Class::Other, 0).type_name(), "int");
    assert_eq!(check(&THROWERS, "throws_literal", Class::Other, 0).what(), "not \u{fffd} UTF-8");
    assert_eq!(check(&THROWERS, "throws_string", Class::Other, 0).what(), "a string");
}

#[test]
fn a_panic_passes_through_with_its_payload() {
    let caught = panic::catch_unwind(|| catch_cpp(|| catch_cpp(|| panic::panic_any(42u8))));
    assert_eq!(caught.unwrap_err().downcast_ref(), Some(&42u8));
    check(&THROWERS, "throws_a_bug", Class::Other, 1);
}

#[test]
#[ignore = "needs Thrust's headers on CPLUS_INCLUDE_PATH"]
fn thrust() {
    let thrust = compile("thrust");
    check(&thrust, "allocates_too_much", Class::HostOom, 1);
    let (outcome, destroyed) = call(&thrust, "needs_too_much_scratch");
    let exception = outcome.unwrap_err();
    // The words are the same on the host and on a device.
    assert!(exception.verdict().class.smaller_batch_can_help() && destroyed == 1, "{exception:?}");
    assert_eq!(exception.type_name(), "thrust::system::detail::bad_alloc");
    let exception = check(&thrust, "throws_system_error", Class::HostOom, 1);
    assert_eq!(exception.type_name(), "thrust::system::system_error");
}
