//! Drops values once the queued work that needs them is done, without anybody waiting for that.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ccl_core::sync::lock;

use super::Mark;

/// Something that is only kept alive.
pub(crate) type Keepsake = Box<dyn Send>;

/// One device's. It has a thread for as long as it holds anything.
#[derive(Default)]
pub(crate) struct Reaper(Mutex<State>);

#[derive(Default)]
struct State {
    held: Vec<(Mark, Keepsake)>,
    running: bool,
}

const TICK: Duration = Duration::from_millis(10);

impl Reaper {
    /// Drops `value` after `mark`: now if that is complete, and never if the device cannot say.
    pub fn drop_after(self: &Arc<Self>, mark: Option<&Mark>, value: impl Send + 'static) {
        let Some(mark) = mark.filter(|mark| !mark.is_done()) else { return };
        let mut state = lock(&self.0);
        state.held.push((mark.clone(), Box::new(value)));
        if !state.running {
            let (reaper, thread) = (self.clone(), std::thread::Builder::new());
            // Without a thread, the next call tries again.
            state.running =
                thread.name("ccl reaper".to_owned()).spawn(move || reaper.run()).is_ok();
        }
    }

    fn run(&self) {
        let mut held = Vec::new();
        loop {
            std::thread::sleep(TICK);
            let mut state = lock(&self.0);
            held.append(&mut state.held);
            if held.is_empty() {
                state.running = false;
                return;
            }
            drop(state);
            for (mark, value) in std::mem::take(&mut held) {
                match mark.wait(Duration::ZERO) {
                    // The panic hook has reported it, and the others must still be kept.
                    Ok(true) => drop(catch_unwind(AssertUnwindSafe(|| drop(value)))),
                    Ok(false) => held.push((mark, value)),
                    Err(_) => std::mem::forget(value),
                }
            }
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.held.drain(..).for_each(std::mem::forget);
    }
}
