//! A rank's doorbell: how it sleeps without missing news, and how a peer wakes it for one load.

use std::time::Duration;

use super::atomic::{AtomicU32, Ordering, fence};

/// The low bit says that some thread may be asleep; the rest count the times that it was rung.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Bell {
    word: AtomicU32,
}

/// The state of a bell when it was armed.
pub(crate) struct Armed(u32);

const ASLEEP: u32 = 1;

impl Bell {
    /// Asks to be woken. Look for news once more afterwards, and only then [`sleep`](Self::sleep).
    pub fn arm(&self) -> Armed {
        let word = self.word.fetch_or(ASLEEP, Ordering::Acquire) | ASLEEP;
        // With the fence in `ring_all`: either we see the news, or the ringer sees this bit.
        fence(Ordering::SeqCst);
        Armed(word)
    }

    /// Wakes whoever sleeps on `bells`, after the stores that are their news.
    #[inline(always)]
    pub fn ring_all<'a>(bells: impl IntoIterator<Item = &'a Self>) {
        fence(Ordering::SeqCst);
        for bell in bells {
            let word = bell.word.load(Ordering::Relaxed);
            // Adding one clears the bit and counts the ring. If that fails, another has rung.
            let rung = word.wrapping_add(1);
            if word & ASLEEP != 0
                && bell
                    .word
                    .compare_exchange(word, rung, Ordering::Release, Ordering::Relaxed)
                    .is_ok()
            {
                bell.wake();
            }
        }
    }

    /// Sleeps unless it has been rung since it was armed. It may return early.
    pub fn sleep(&self, armed: Armed, timeout: Duration) {
        crate::sys::futex_wait(&self.word, armed.0, timeout);
    }

    #[cold]
    fn wake(&self) {
        crate::sys::futex_wake_all(&self.word);
    }
}
