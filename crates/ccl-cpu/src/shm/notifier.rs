//! How a rank sleeps without missing a change, and how a peer wakes it. With nobody asleep,
//! notifying costs a fence and one load.

use std::time::Duration;

use super::atomic::{AtomicU32, Ordering, fence};

/// An event count on a futex. Its low bit says that some thread may be asleep, and the other bits
/// count the notifications.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Notifier {
    word: AtomicU32,
}

/// The state of a notifier when a thread prepared to wait.
pub(crate) struct WaitKey(u32);

const ASLEEP: u32 = 1;

impl Notifier {
    /// Asks to be woken. Check the awaited condition once more afterwards, and only then
    /// [`wait`](Self::wait).
    pub fn prepare_wait(&self) -> WaitKey {
        let word = self.word.fetch_or(ASLEEP, Ordering::Acquire) | ASLEEP;
        // This pairs with the fence in `notify_all`: either we see the change, or its maker sees
        // this bit.
        fence(Ordering::SeqCst);
        WaitKey(word)
    }

    /// Wakes whoever sleeps on `notifiers`. Call it after the stores that they wait for.
    #[inline(always)]
    pub fn notify_all<'a>(notifiers: impl IntoIterator<Item = &'a Self>) {
        fence(Ordering::SeqCst);
        for notifier in notifiers {
            let word = notifier.word.load(Ordering::Relaxed);
            // Adding one clears the bit and counts the notification. If the exchange fails, another
            // thread has notified.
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

    /// Sleeps unless there has been a notification since `wait_key` was taken. It may return early.
    pub fn wait(&self, wait_key: WaitKey, timeout: Duration) {
        crate::sys::futex_wait(&self.word, wait_key.0, timeout);
    }

    #[cold]
    fn wake(&self) {
        crate::sys::futex_wake_all(&self.word);
    }
}
