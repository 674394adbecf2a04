//! Whether the communicator has failed, and how that makes using a peer's own buffer safe.
//!
//! A rank that fails returns from its call without waiting for its peers, and its buffer may then
//! be changed or freed. So it first raises the verdict. A peer holds a lease for each chunk. The
//! failing rank waits out those of its own process. Any other peer cannot fault and looks at the
//! verdict afterwards, and the pages that it may be writing are taken out of its reach.

use super::atomic::{AtomicU32, Ordering, fence};

/// Which rank failed first, plus one; or zero.
#[derive(Default)]
#[repr(C)]
pub(crate) struct AbortFlag(AtomicU32);

/// Whether a rank is using its peers' buffers.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Lease(AtomicU32);

impl AbortFlag {
    /// Records that `rank` has failed, unless another has, after the stores that say why. It may
    /// use its buffers again once it has seen every lease of its process free.
    pub fn raise(&self, rank: usize) {
        let _ = self.0.compare_exchange(0, rank as u32 + 1, Ordering::Release, Ordering::Relaxed);
        // With the fences in `Lease::hold`: a reader sees the verdict, or we see its lease; and
        // one that sees our later writes sees the verdict too.
        fence(Ordering::SeqCst);
    }

    #[inline]
    pub fn failed_rank(&self) -> Option<usize> {
        (self.0.load(Ordering::Acquire) as usize).checked_sub(1)
    }
}

impl Lease {
    /// Runs `read` unless a rank has failed, and returns its result if none had when it ended.
    #[inline]
    pub fn hold<T>(&self, abort_flag: &AbortFlag, read: impl FnOnce() -> T) -> Option<T> {
        self.0.store(1, Ordering::Release);
        fence(Ordering::SeqCst);
        let result = abort_flag.failed_rank().is_none().then(read);
        self.0.store(0, Ordering::Release);
        fence(Ordering::Acquire);
        result.filter(|_| abort_flag.failed_rank().is_none())
    }

    pub fn is_free(&self) -> bool {
        // Acquire: the accesses under the lease are over.
        self.0.load(Ordering::Acquire) == 0
    }
}
