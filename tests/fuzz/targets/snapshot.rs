//! A pickle is refused or explained. `tests/explain/snapshots.py FOLDER` writes seeds.
#![no_main]

mod explained;

libfuzzer_sys::fuzz_target!(|pickle: &[u8]| {
    if pickle.starts_with(b"\x80") {
        explained::check(pickle);
    }
});
