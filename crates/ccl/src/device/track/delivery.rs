//! Whether an error that the current thread gets counts as delivered to the program.
//!
//! A failed communicator holds its streams until the program has its error, so that must be known.

use std::cell::Cell;

thread_local! {
    static PURPOSE: Cell<Purpose> = const { Cell::new(Purpose::Wait) };
}

/// What a thread is doing when it gets an error.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Purpose {
    /// The program makes a call or waits.
    Wait,
    /// The program polls, perhaps from a watchdog while another thread waits to read the output.
    Poll,
    /// `ccl` does work of its own, whose errors never reach the program.
    Internal,
}

impl Purpose {
    pub fn current() -> Self {
        PURPOSE.get()
    }
}

/// Runs `work`, whose errors do not count as delivered.
pub(crate) fn unreported<T>(work: impl FnOnce() -> T) -> T {
    for_purpose(Purpose::Internal, work)
}

/// Runs `work`, whose errors end a hold only on a thread that is known to issue the calls.
pub(crate) fn polling<T>(work: impl FnOnce() -> T) -> T {
    for_purpose(Purpose::Poll, work)
}

fn for_purpose<T>(purpose: Purpose, work: impl FnOnce() -> T) -> T {
    struct Restore(Purpose);
    impl Drop for Restore {
        fn drop(&mut self) {
            PURPOSE.set(self.0);
        }
    }
    let outer = Restore(PURPOSE.get());
    if purpose > outer.0 {
        PURPOSE.set(purpose);
    }
    work()
}
