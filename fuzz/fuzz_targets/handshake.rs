//! Fuzzes the listener's handshake against the properties that its seeded tests check.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| ccl_fuzz::handshake(bytes));
