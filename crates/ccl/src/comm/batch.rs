//! Several operations issued as one.

use std::cell::RefCell;

use ccl_core::{Error, Result};

use super::issue::issue_all;
use super::submit::List;
use super::validate::CheckedOp;
use super::{Communicator, Operation};
use crate::device::Region;

/// The operations of one [`Communicator::batch`]. Their buffers stay borrowed for `'a`.
#[derive(derive_more::Debug)]
#[debug("Batch({} operations)", ops.borrow().len())]
pub struct Batch<'list, 'a> {
    comm: &'a Communicator,
    ops: &'list RefCell<List<CheckedOp<'a>>>,
}

/// The most operations in one batch.
const MAX_OPERATIONS: usize = 1 << 16;

impl Communicator {
    /// Issues the operations that `build` adds as one group, so that they make progress together
    /// and a ring of sends and receives cannot deadlock. No operation may use memory that another
    /// writes. If `build` returns an error, nothing is issued.
    ///
    /// On a GPU the batch's collectives are queued before its point-to-point calls, so all ranks
    /// should batch the same ones. A communicator's collectives all run on the stream of the first,
    /// which waits for their other streams and is waited for by them. So do its sends to one peer,
    /// and its receives from one. Waiting for a call's stream or buffer therefore waits for
    /// everything that the batch has on that stream.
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

    /// Does a [`batch`](Self::batch) whose operations may use memory that others write, as in a
    /// group of NCCL's. The values in that memory are then unspecified.
    ///
    /// # Safety
    ///
    /// The caller owns such memory, as for [`RawBuffer::new`](crate::RawBuffer::new), and any bits
    /// are valid in it.
    pub unsafe fn batch_with_overlaps<'a>(
        &'a self,
        build: impl FnOnce(&Batch<'_, 'a>) -> Result<()>,
    ) -> Result<()> {
        self.issue_batch(build, |_| Ok(()))
    }

    fn issue_batch<'a>(
        &'a self,
        build: impl FnOnce(&Batch<'_, 'a>) -> Result<()>,
        check: fn(&[CheckedOp]) -> Result<()>,
    ) -> Result<()> {
        let ops = RefCell::default();
        build(&Batch { comm: self, ops: &ops })?;
        let ops = ops.borrow();
        check(&ops)?;
        issue_all(&ops)
    }
}

impl<'list, 'a> Batch<'list, 'a> {
    /// Returns the same batch, for operations on another communicator of this backend, or another
    /// stream.
    #[must_use]
    pub fn on(&self, comm: &'a Communicator) -> Self {
        Self { comm, ops: self.ops }
    }

    /// Adds `operation` to the batch, as the method of its kind does.
    pub fn issue(&self, operation: Operation<'a>) -> Result<()> {
        let op = CheckedOp::new(self.comm, operation)?;
        let mut ops = self.ops.borrow_mut();
        let backend = |op: &CheckedOp<'a>| op.comm.device().backend().name();
        let refuse = |message| Err(op.blame(Error::invalid(message)));
        if let Some(first) = ops.first().filter(|first| backend(first) != backend(&op)) {
            return refuse(format!("a batch cannot mix {} and {}", backend(first), backend(&op)));
        } else if ops.len() == MAX_OPERATIONS {
            return refuse(format!("a batch holds at most {MAX_OPERATIONS} operations"));
        }
        ops.push(op);
        Ok(())
    }
}

/// Refuses operations of which one writes what another uses. Only raw pointers can do that.
fn check_independent(ops: &[CheckedOp]) -> Result<()> {
    let mut regions = smallvec::SmallVec::<[_; 32]>::new();
    for (index, op) in ops.iter().enumerate() {
        let (input, output) = (op.input.span.addresses(), op.output.span.addresses());
        // What an in-place call only reads lies before and after its output.
        let before = Region::new(input.start..input.end.min(output.start), false);
        let after = Region::new(input.start.max(output.end)..input.end, false);
        let factor = op.factor_buffer().map(|factor| Region::new(factor.span.addresses(), false));
        let parts = [before, after, Region::new(output, true)].into_iter().chain(factor);
        regions.extend(parts.filter(|it| it.start < it.end).map(|region| (region, index)));
    }
    let Some(index) = Region::find_conflict(&mut regions) else { return Ok(()) };
    let message = "it overlaps another operation of the batch, and one of them writes";
    Err(ops[index].blame(Error::invalid(message)))
}
