//! Fuzzes the request decoder against the properties that its seeded tests check.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ccl_fuzz::request(bytes));
