//! The limits of size that the stores share.

use ccl_core::{Result, ensure};

/// A limit on a length or a count.
#[derive(Clone, Copy)]
pub(crate) struct Limit(pub usize, &'static str);

// These three are PyTorch's limits, so that our server and PyTorch's accept the same requests.
pub(crate) const KEY: Limit = Limit(8 << 10, "bytes in a key");
pub(crate) const VALUE: Limit = Limit(8 << 20, "bytes in a value");
pub(crate) const KEYS: Limit = Limit(128 << 10, "keys in a request");

pub(crate) const MESSAGE: Limit = Limit(64 << 20, "bytes in a request or reply");
pub(crate) const STORED: Limit = Limit(1 << 30, "bytes in a store");
pub(crate) const BUFFERED: Limit = Limit(1 << 30, "bytes of unfinished requests and replies");

/// What a key or value counts for beyond its length, so that empty ones are not free.
pub(crate) const OVERHEAD: usize = 64;

impl Limit {
    pub(crate) fn check(self, amount: impl TryInto<usize>) -> Result<usize> {
        let (Self(limit, what), amount) = (self, amount.try_into().unwrap_or(usize::MAX));
        ensure!(amount <= limit, "{amount} {what} is over the limit of {limit}");
        Ok(amount)
    }
}
