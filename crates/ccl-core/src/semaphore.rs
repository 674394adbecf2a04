//! Semaphores: words of host memory that a GPU stream waits on after a call.
//!
//! A vendor's kernel can finish with wrong data, because its peer was aborted or made another call.
//! The wait keeps later work on the stream from reading that data.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The whole pages in which a communicator's semaphores lie.
pub type Semaphores = Arc<dyn AsRef<[AtomicU64]> + Send + Sync>;

/// A wait until one of the [`Semaphores`] is at least `value`.
#[derive(Clone, Copy, Debug)]
pub struct SemaphoreWait {
    /// The index of the semaphore.
    pub index: usize,
    /// The value to wait for. It is below 2⁶³, as the semaphore always is.
    pub value: u64,
}

impl SemaphoreWait {
    /// Returns whether the wait is over. The load orders nothing: the stream orders the data.
    pub fn is_over(self, semaphores: &Semaphores) -> bool {
        (**semaphores).as_ref()[self.index].load(Ordering::Relaxed) >= self.value
    }
}
