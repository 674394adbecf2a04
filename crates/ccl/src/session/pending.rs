//! A result that is on its way, for a thread to wait for or a task to await.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ccl_core::{Error, Result};

use super::controller::Controller;
use super::rpc::Dependency;
use super::schedule::Schedule;

/// Turns each rank's payload into the result.
pub(super) type Decoder<T> = fn(&[Vec<u8>]) -> Result<T>;

/// A result that has been asked for: [`wait`](Self::wait) for it, or await it on any executor.
/// Dropping this discards the result, and does not cancel the calls.
#[must_use = "it holds the result, and any error"]
#[derive(derive_more::Debug)]
#[debug("Pending {{ .. }}")]
pub struct Pending<T> {
    controller: Arc<Controller>,
    /// The RPCs to wait for. The payloads of the last are the result.
    deps: Result<Arc<[Dependency]>>,
    decode: Decoder<T>,
    timeout: Option<Duration>,
    /// The wait, which begins when the future is first polled.
    wait: Option<Wait>,
}

/// What a waiter waits for, and for how long.
#[derive(Clone)]
pub(super) struct Wait {
    pub deps: Arc<[Dependency]>,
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
        self.controller.block(|schedule| wait.poll_result(schedule))?;
        self.finish(&wait)
    }

    pub(super) fn new(
        controller: &Arc<Controller>,
        deps: Result<Vec<Dependency>>,
        decode: Decoder<T>,
    ) -> Self {
        let (controller, deps) = (controller.clone(), deps.map(Arc::from));
        Self { controller, deps, decode, timeout: None, wait: None }
    }

    fn begin(&mut self) -> Result<Wait> {
        let (deps, timeout) = (self.deps.clone()?, self.timeout);
        let since = self.wait.as_ref().map_or_else(Instant::now, |wait| wait.since);
        Ok(Wait { deps, since, timeout })
    }

    fn finish(&self, wait: &Wait) -> Result<T> {
        let last = wait.deps.last().and_then(|dep| dep.rpc().result.get()?.as_ref().ok());
        (self.decode)(last.map_or(&[], Vec::as_slice))
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let wait = self.begin()?;
        self.wait = Some(wait.clone());
        match self.controller.with(|schedule| wait.poll_result(schedule)) {
            Ok(result) => Poll::Ready(result.and_then(|()| self.finish(&wait))),
            Err(_) => {
                self.controller.wake_when_over(wait, context.waker());
                Poll::Pending
            }
        }
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some(wait) = &self.wait {
            self.controller.forget(wait);
        }
    }
}

impl Wait {
    /// Returns how much longer the wait may last, unless it is over.
    pub fn time_left(&self, schedule: &Schedule) -> Option<Duration> {
        let awaited = self.first_unmet()?.rpc();
        let left = || match self.timeout {
            Some(timeout) => timeout.saturating_sub(self.since.elapsed()),
            None => schedule.time_left(self.since, awaited.id),
        };
        awaited.result.get().is_none().then(left).filter(|left| !left.is_zero())
    }

    /// Returns how the wait has ended, or else how much longer it may last.
    fn poll_result(&self, schedule: &Schedule) -> Result<Result<(), Error>, Duration> {
        if let Some(left) = self.time_left(schedule) {
            return Err(left);
        }
        let Some(rpc) = self.first_unmet().map(Dependency::rpc) else { return Ok(Ok(())) };
        Ok(Err(match rpc.failure() {
            Some(failure) => failure.report(rpc, schedule.next_id),
            None => schedule.timeout_error(rpc.id),
        }))
    }

    /// Returns the first dependency that has not succeeded.
    fn first_unmet(&self) -> Option<&Dependency> {
        self.deps.iter().find(|dep| !matches!(dep.rpc().result.get(), Some(Ok(_))))
    }
}
