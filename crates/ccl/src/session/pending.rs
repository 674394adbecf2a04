//! A result that is on its way, for a thread to wait for or a task to await.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ccl_core::{Error, Result};

use super::controller::Controller;
use super::outcome::Need;
use super::schedule::Schedule;

/// Turns each rank's payload into the result.
pub(super) type Decoder<T> = fn(&[Vec<u8>]) -> Result<T>;

/// A result that has been asked for: [`wait`](Self::wait) for it, or await it on any executor.
/// Dropping this discards the result, and does not cancel the calls.
#[must_use = "it holds the result, and any error"]
pub struct Pending<T> {
    controller: Arc<Controller>,
    /// The RPCs to wait for. The payloads of the last are the result.
    needs: Result<Arc<[Need]>>,
    decode: Decoder<T>,
    timeout: Option<Duration>,
    /// The wait, which begins when the future is first polled.
    wait: Option<Wait>,
}

/// What a waiter waits for, and for how long.
#[derive(Clone)]
pub(super) struct Wait {
    pub needs: Arc<[Need]>,
    since: Instant,
    timeout: Option<Duration>,
}

impl<T> Pending<T> {
    /// Limits the wait to `timeout` in all. By default the wait lasts until no awaited worker has
    /// finished anything for the session's timeout. Either way the calls go on, and can be waited
    /// for again.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Blocks until the result is here.
    pub fn wait(mut self) -> Result<T> {
        let wait = self.begin()?;
        self.controller.block(|schedule| wait.verdict(schedule))?;
        self.finish(&wait)
    }

    pub(super) fn new(
        controller: &Arc<Controller>,
        needs: Result<Vec<Need>>,
        decode: Decoder<T>,
    ) -> Self {
        let (controller, needs) = (controller.clone(), needs.map(Arc::from));
        Self { controller, needs, decode, timeout: None, wait: None }
    }

    fn begin(&mut self) -> Result<Wait> {
        let (needs, timeout) = (self.needs.clone()?, self.timeout);
        let since = self.wait.as_ref().map_or_else(Instant::now, |wait| wait.since);
        Ok(Wait { needs, since, timeout })
    }

    fn finish(&self, wait: &Wait) -> Result<T> {
        let last = wait.needs.last().and_then(|need| need.outcome().result.get()?.as_ref().ok());
        (self.decode)(last.map_or(&[], Vec::as_slice))
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let wait = self.begin()?;
        self.wait = Some(wait.clone());
        match self.controller.with(|schedule| wait.verdict(schedule)) {
            Ok(verdict) => Poll::Ready(verdict.and_then(|()| self.finish(&wait))),
            Err(_) => {
                self.controller.wake_when_over(wait, context.waker());
                Poll::Pending
            }
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.wait.iter().for_each(|wait| self.controller.forget(wait));
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}

impl Wait {
    /// Returns how much longer the wait may last, unless it is over.
    pub fn time_left(&self, schedule: &Schedule) -> Option<Duration> {
        let awaited = self.deciding()?.outcome();
        let left = || match self.timeout {
            Some(timeout) => timeout.saturating_sub(self.since.elapsed()),
            None => schedule.patience(self.since, awaited.id),
        };
        awaited.result.get().is_none().then(left).filter(|left| !left.is_zero())
    }

    /// Returns how the wait has ended, or else how much longer it may last.
    fn verdict(&self, schedule: &Schedule) -> Result<Result<(), Error>, Duration> {
        if let Some(left) = self.time_left(schedule) {
            return Err(left);
        }
        let Some(outcome) = self.deciding().map(Need::outcome) else { return Ok(Ok(())) };
        Ok(Err(match outcome.failure() {
            Some(failure) => failure.tell(outcome, schedule.next_id()),
            None => schedule.overdue(outcome.id),
        }))
    }

    /// Returns the first dependency that has not succeeded.
    fn deciding(&self) -> Option<&Need> {
        self.needs.iter().find(|need| !matches!(need.outcome().result.get(), Some(Ok(_))))
    }
}
