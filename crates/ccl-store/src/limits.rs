//! The limits of size and time that the stores share.

use std::time::{Duration, Instant};

use ccl_core::{Error, Result};

/// A limit on a length or a count.
#[derive(Clone, Copy)]
pub(crate) struct Limit(pub usize, &'static str);

// These three are PyTorch's, so what one server takes, the other does too.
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
        if amount > limit {
            return Err(Error::invalid(format!("{amount} {what} is over the limit of {limit}")));
        }
        Ok(amount)
    }
}

/// The deadline for a step that needs nothing of other ranks. It leaves the store time to answer,
/// so that a call whose deadline has passed still sees the keys that exist.
pub(crate) fn with_grace(deadline: Instant) -> Instant {
    deadline.max(Instant::now() + Duration::from_secs(2))
}

/// The time until `deadline`, unless it has come.
pub(crate) fn time_left(deadline: Instant) -> Option<Duration> {
    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())
}

/// Sleeps between attempts: briefly at first, then for longer.
pub struct Backoff {
    pause: Duration,
    longest: Duration,
}

impl Backoff {
    /// One that sleeps at most `longest` at a time.
    pub fn up_to(longest: Duration) -> Self {
        Self { pause: Duration::from_micros(250), longest }
    }

    /// Sleeps, or returns false if `deadline` has come.
    pub fn sleep(&mut self, deadline: Instant) -> bool {
        let Some(left) = time_left(deadline) else { return false };
        std::thread::sleep(self.pause.min(left));
        self.pause = (self.pause * 5 / 4).min(self.longest);
        true
    }
}
