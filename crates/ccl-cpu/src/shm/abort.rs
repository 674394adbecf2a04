//! Whether the communicator has failed, and how that makes using a peer's own buffer safe.
//!
//! A rank that fails returns from its call without waiting for its peers, and its buffer may then
//! be changed or freed. So it first raises the abort flag. A peer holds a lease for each chunk that
//! it uses, and the failing rank waits out the leases of its own process. A peer in another process
//! cannot fault, and checks the flag after the chunk; the pages that it may be writing are revoked.

use super::atomic::{AtomicU32, Ordering, fence};

/// The local rank that failed first, plus one; or zero while none has.
#[derive(Default)]
#[repr(C)]
pub(crate) struct AbortFlag(AtomicU32);

/// A flag that says whether a rank is using its peers' buffers.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Lease(AtomicU32);

impl AbortFlag {
    /// Records that `rank` has failed, unless another has. Call it after storing the abort reason.
    /// The rank may use its buffers again once it has seen every lease of its process free.
    pub fn raise(&self, rank: usize) {
        let _ = self.0.compare_exchange(0, rank as u32 + 1, Ordering::Release, Ordering::Relaxed);
        // This pairs with the fences in `Lease::hold`: a reader sees the flag, or we see its lease;
        // and a reader that sees our later writes sees the flag too.
        fence(Ordering::SeqCst);
    }

    /// Returns the rank that failed first. The acquire makes its abort reason visible.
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
