//! Semaphores: words of host memory that a GPU stream waits on after a call.
//!
//! A vendor's kernel can finish with wrong data, because its peer was aborted or made another call.
//! The wait keeps later work on the stream from reading that data.
//!
//! A peer on another host sends a notice of its failure, and aborts a while later. A process that
//! was suspended meanwhile may get the wrong data before it reads that notice. So across hosts a
//! wait also needs a recent *read time*: the time at which the process last read its peers'
//! notices.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::Instant;

/// The whole pages in which a communicator's semaphores lie.
pub type Semaphores = Arc<dyn AsRef<[AtomicU64]> + Send + Sync>;

/// A wait until one of the [`Semaphores`] is at least `value`.
#[derive(Clone, Copy, Debug)]
pub struct SemaphoreWait {
    /// The index of the semaphore.
    pub index: usize,
    /// The value to wait for. It is below 2⁶³, as the semaphore always is.
    pub value: u64,
    /// The index of the word with the read time, if that must be recent. The next word is the GPU's own.
    pub read_time: Option<usize>,
}

impl SemaphoreWait {
    /// A semaphore with this value ends every wait, whatever the read time.
    pub const RELEASED: u64 = 1 << 62;
    /// The most milliseconds by which the read time may precede the start of a wait. It is less
    /// than the time that a rank waits between its notice and its abort.
    pub const MAX_READ_AGE: u64 = 300;

    /// Returns the current time, in the milliseconds in which a read time is given.
    pub fn now() -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed().as_millis() as u64 + Self::MAX_READ_AGE
    }

    /// Returns whether the wait, which `began` at that time, is over.
    pub fn is_over(self, semaphores: &Semaphores, began: u64) -> bool {
        let words = (**semaphores).as_ref();
        // Acquire makes visible what the notices up to that time have done to the semaphore.
        let is_recent = |at: usize| words[at].load(Ordering::Acquire) + Self::MAX_READ_AGE > began;
        let is_current = self.read_time.is_none_or(is_recent);
        let semaphore = words[self.index].load(Ordering::Relaxed);
        semaphore >= Self::RELEASED || is_current && semaphore >= self.value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_outlasts_an_old_read_time_unless_it_is_released() {
        let wait = SemaphoreWait { index: 0, value: 2, read_time: Some(1) };
        let is_over = |semaphore: u64, read_time: u64| {
            let words: Semaphores = Arc::new([semaphore, read_time].map(AtomicU64::new));
            wait.is_over(&words, 1000)
        };
        assert!(is_over(2, 701) && is_over(2, 5000) && is_over(SemaphoreWait::RELEASED, 0));
        assert!(!is_over(2, 700) && !is_over(1, 1000));
    }
}
