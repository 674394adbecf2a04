//! A backend's side of sends and receives that start at once and finish independently.

use std::time::Duration;

use crate::call_site::CallSite;
use crate::error::Result;
use crate::op::Op;

/// The part of a communicator that has [`Capability::Requests`](crate::Capability::Requests).
///
/// A request belongs to no stream and no lane. It matches the peers' requests, and their ordinary
/// sends and receives, by peer and tag, and it makes progress while nobody waits for it.
///
/// # Safety
///
/// A request only reads its input and writes its output, and does neither once it has returned a
/// result or has been dropped.
pub unsafe trait Requests: Send + Sync {
    /// Starts `op`, which is a send or a receive, without waiting for any rank. A receive that is
    /// `from_any` rank ignores its peer. `seq` and `site` are for error messages.
    ///
    /// # Safety
    ///
    /// `op` is valid as [`Op`] describes. Its memory stays alive, and is not used otherwise, until
    /// the request has returned a result or has been dropped.
    unsafe fn start(
        &self,
        op: &Op<'_>,
        from_any: bool,
        seq: u64,
        site: CallSite,
    ) -> Result<Box<dyn RawRequest>>;

    /// Explains why the messages of `peer` are not being read, if that is so.
    fn obstacle(&self, peer: usize) -> Option<String>;

    /// Cancels the unfinished receives. No call or request will follow.
    fn cancel_receives(&self);

    /// Returns the peer of some send that has not finished, or that the communicator's failure has
    /// cancelled.
    fn unfinished_send(&self) -> Option<usize>;

    /// Waits for the sends to `peer`, and cancels them if that rank leaves first. It follows
    /// [`cancel_receives`](Self::cancel_receives).
    fn finish_sends(&self, peer: usize) -> Result<()>;
}

/// One send or receive that has been started. It does not keep its communicator alive.
///
/// Dropping it does not wait: a receive is cancelled, and a send goes on without its input. An
/// error other than a cancellation has failed the communicator.
pub trait RawRequest: Send + Sync {
    /// Returns the peer, if the request has finished. It does not wait.
    fn poll(&self) -> Result<Option<usize>>;

    /// Waits until the request has finished or the communicator has failed, and returns the peer.
    fn wait(&self) -> Result<usize>;

    /// Does what [`wait`](Self::wait) does, but returns `None` after `limit`. The request goes on.
    fn wait_for(&self, limit: Duration) -> Result<Option<usize>>;

    /// Returns the peer if the request has succeeded, and does no work.
    fn finished_with(&self) -> Option<usize>;
}
