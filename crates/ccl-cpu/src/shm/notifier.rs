//! A rank's doorbell: how it sleeps without missing news, and how a peer wakes it for one load.

use std::time::Duration;

use super::atomic::{AtomicU32, Ordering, fence};

/// The low bit says that some thread may be asleep; the rest count the times that it was rung.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Notifier {
    word: AtomicU32,
}

/// The state of a bell when it was armed.
pub(crate) struct WaitKey(u32);

const ASLEEP: u32 = 1;

impl Notifier {
    /// Asks to be woken. Look for news once more afterwards, and only then [`wait`](Self::wait).
    pub fn prepare_wait(&self) -> WaitKey {
        let word = self.word.fetch_or(ASLEEP, Ordering::Acquire) | ASLEEP;
        // With the fence in `notify_all`: either we see the news, or the ringer sees this bit.
        fence(Ordering::SeqCst);
        WaitKey(word)
    }

    /// Wakes whoever sleeps on `notifiers`, after the stores that are their news.
    #[inline(always)]
    pub fn notify_all<'a>(notifiers: impl IntoIterator<Item = &'a Self>) {
        fence(Ordering::SeqCst);
        for notifier in notifiers {
            let word = notifier.word.load(Ordering::Relaxed);
            // Adding one clears the bit and counts the ring. If that fails, another has rung.
            let notified = word.wrapping_add(1);
            if word & ASLEEP != 0
                && notifier
                    .word
                    .compare_exchange(word, notified, Ordering::Release, Ordering::Relaxed)
                    .is_ok()
            {
                notifier.wake();
            }
        }
    }

    /// Sleeps unless it has been rung since it was armed. It may return early.
    pub fn wait(&self, wait_key: WaitKey, timeout: Duration) {
        crate::sys::futex_wait(&self.word, wait_key.0, timeout);
    }

    #[cold]
    fn wake(&self) {
        crate::sys::futex_wake_all(&self.word);
    }
}
