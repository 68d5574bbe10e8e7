//! Rows and the recorder's notes are refused or explained.
#![no_main]

mod explained;

libfuzzer_sys::fuzz_target!(|rows: &[u8]| explained::check(rows));
