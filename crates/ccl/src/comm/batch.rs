//! Several operations issued as one.

use std::cell::RefCell;
use std::fmt;

use ccl_core::{Error, Result};

use super::Communicator;
use super::request::{Arguments, Request};
use super::submit::{List, submit};

/// The operations of one [`Communicator::batch`]. Their buffers stay borrowed for `'a`.
pub struct Batch<'list, 'a> {
    comm: &'a Communicator,
    requests: &'list RefCell<List<Request<'a>>>,
}

/// The most operations in one batch.
const MAX_OPERATIONS: usize = 1 << 16;

impl Communicator {
    /// Issues the operations that `build` asks for as one, so that they make progress together and
    /// a ring of sends and receives cannot deadlock. On a GPU its collectives are queued before its
    /// messages, so all ranks should batch the same ones. None may use what another writes. If
    /// `build` returns an error, nothing is issued.
    ///
    /// ```
    /// # ccl::launch().workers(3).threads(|comm| {
    /// let (rank, world) = (comm.rank(), comm.world_size());
    /// let (mine, mut theirs) = ([rank as u32], [0u32]);
    /// comm.batch(|batch| {
    ///     batch.send(&mine, (rank + 1) % world)?;
    ///     batch.recv(&mut theirs, (rank + world - 1) % world)
    /// })?;
    /// assert_eq!(theirs[0] as usize, (rank + world - 1) % world);
    /// # Ok(()) })?; Ok::<(), ccl::Error>(())
    /// ```
    pub fn batch<'a>(&'a self, build: impl FnOnce(&Batch<'_, 'a>) -> Result<()>) -> Result<()> {
        self.issue_batch(build, check_independent)
    }

    /// As [`batch`](Self::batch), where operations may use what others write, as in a group of
    /// NCCL's. The values there are then unspecified.
    ///
    /// # Safety
    ///
    /// Such memory is foreign, and any bits are valid in it.
    #[doc(hidden)]
    pub unsafe fn batch_with_overlaps<'a>(
        &'a self,
        build: impl FnOnce(&Batch<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.issue_batch(build, |_| Ok(()))
    }

    fn issue_batch<'a>(
        &'a self,
        build: impl FnOnce(&Batch<'_, 'a>) -> Result<()>,
        check: fn(&[Request]) -> Result<()>,
    ) -> Result<()> {
        let requests = RefCell::default();
        build(&Batch { comm: self, requests: &requests })?;
        let requests = requests.borrow();
        check(&requests)?;
        submit(&requests)
    }
}

impl<'list, 'a> Batch<'list, 'a> {
    /// The same batch, for operations on another communicator of this backend, or another stream.
    #[must_use]
    pub fn on(&self, comm: &'a Communicator) -> Self {
        Self { comm, requests: self.requests }
    }

    #[track_caller]
    pub(super) fn issue(&self, arguments: Arguments<'a>) -> Result<()> {
        let request = Request::new(self.comm, arguments)?;
        let mut requests = self.requests.borrow_mut();
        let backend = |request: &Request<'a>| request.comm.device().backend().name();
        if let Some(first) = requests.first().filter(|first| backend(first) != backend(&request)) {
            let message =
                format!("a batch cannot mix {} and {}", backend(first), backend(&request));
            return Err(request.blame(Error::invalid(message)));
        } else if requests.len() == MAX_OPERATIONS {
            let message = format!("a batch holds at most {MAX_OPERATIONS} operations");
            return Err(request.blame(Error::invalid(message)));
        }
        requests.push(request);
        Ok(())
    }
}

impl fmt::Debug for Batch<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} operations)", self.requests.borrow().len())
    }
}

/// Refuses operations of which one writes what another uses. Only foreign pointers can do that.
fn check_independent(requests: &[Request]) -> Result<()> {
    let mut spans = smallvec::SmallVec::<[_; 32]>::new();
    for (index, request) in requests.iter().enumerate() {
        let (input, output) = (request.input.span.addresses(), request.output.span.addresses());
        // What an in-place call only reads lies before and after its output.
        let before = input.start..input.end.min(output.start);
        let after = input.start.max(output.end)..input.end;
        let parts = [(before, false), (after, false), (output, true)];
        let parts = parts.into_iter().filter(|(range, _)| !range.is_empty());
        spans.extend(parts.map(|(range, writes)| (range.start, range.end, writes, index)));
    }
    spans.sort_unstable();
    let (mut used_to, mut written_to) = (0, 0);
    for (start, end, writes, index) in spans {
        if start < if writes { used_to } else { written_to } {
            let message = "it overlaps another operation of the batch, and one of them writes";
            return Err(requests[index].blame(Error::invalid(message)));
        }
        used_to = used_to.max(end);
        written_to = written_to.max(if writes { end } else { 0 });
    }
    Ok(())
}
