//! Converts the streams of the `hip-sys` crate to ours.

use ccl_core::RawStream;
use hip_sys::hiprt;

/// Converts a `hip-sys` stream to `ccl`'s handle type. Nothing is owned or checked.
pub fn raw_stream(stream: hiprt::hipStream_t) -> RawStream {
    RawStream(stream.cast())
}
