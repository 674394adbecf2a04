//! Fuzzes the decoder of ids, which takes only bytes that it would write itself.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(id) = ccl::UniqueId::from_bytes(bytes) {
        assert_eq!(id.to_bytes(), bytes);
    }
});
