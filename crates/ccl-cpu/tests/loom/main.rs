//! The protocols of `src/shm`, compiled on loom's atomics and on a futex made of them.

#[path = "../../src/shm/abort.rs"]
mod abort;
#[path = "../../src/shm/byte_ring.rs"]
mod byte_ring;
mod models;
#[path = "../../src/shm/notifier.rs"]
mod notifier;
#[path = "../../src/shm/slot_ring.rs"]
mod slot_ring;

mod atomic {
    pub use loom::sync::atomic::{AtomicU8, AtomicU64, Ordering, fence};
    use loom::sync::{Condvar, Mutex, atomic};

    /// A word, and the kernel's queue of those who sleep on it.
    #[derive(Default)]
    pub struct AtomicU32 {
        word: atomic::AtomicU32,
        pub queue: (Mutex<()>, Condvar),
    }

    impl std::ops::Deref for AtomicU32 {
        type Target = atomic::AtomicU32;

        fn deref(&self) -> &Self::Target {
            &self.word
        }
    }
}

mod sys {
    use crate::atomic::{AtomicU32, Ordering};

    /// It has no timeout, so that a lost wake-up shows as a deadlock.
    pub fn futex_wait(word: &AtomicU32, expected: u32, _: std::time::Duration) {
        let guard = word.queue.0.lock().unwrap();
        if word.load(Ordering::Relaxed) == expected {
            drop(word.queue.1.wait(guard));
        }
    }

    pub fn futex_wake_all(word: &AtomicU32) {
        let _guard = word.queue.0.lock().unwrap();
        word.queue.1.notify_all();
    }
}
