//! A failed rank's error, encoded in the few bytes that it can leave for its peers.

use ccl_core::{Error, ErrorKind, codec};

pub(crate) const MAX_BYTES: usize = 3968;

/// Encodes the failure of `rank` as its peers will report it, shortened if need be.
pub(crate) fn encode(error: &Error, rank: usize) -> Vec<u8> {
    let error = error.seen_by_peers(rank);
    let shortened =
        || codec::encode(&error.clone().with_ranks(error.rank()).truncated(MAX_BYTES / 5)).ok();
    let whole = codec::encode(&error).ok().filter(|bytes| bytes.len() <= MAX_BYTES);
    whole.or_else(shortened).unwrap_or_default()
}

/// Decodes the error that `rank` left. Bytes that do not decode still give an error that names the
/// rank.
pub(crate) fn decode(bytes: &[u8], rank: usize) -> Error {
    codec::decode(bytes).unwrap_or_else(|_| {
        Error::new(ErrorKind::PeerFailed, format!("rank {rank} failed")).with_ranks([rank])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_error_keeps_its_start_and_its_rank() {
        let bytes = encode(&Error::other("𝄞".repeat(5000)), 3);
        let error = decode(&bytes, 0);
        assert!(bytes.len() <= MAX_BYTES);
        assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerFailed, Some(3)));
        assert!(error.to_string().starts_with("rank 3 failed: 𝄞𝄞"));
    }
}
