//! Combine: brings the experts' outputs back, and sums them.

use ccl_core::steps::Kind;
use ccl_core::sync::lock;
use ccl_core::{CallSite, Error, Result};

use super::arguments::{Argument, CheckedArguments, records};
use super::slabs::{Direction, Slabs};
use super::{Handle, Moe};
use crate::comm::{Communicator, MoeCallId};
use crate::device::Access::{Read, Write};
use crate::device::{AsBuffer, AsBufferMut, RawBuffer};

impl Moe {
    /// Returns the experts' outputs to the tokens' ranks, and sums them by the tokens' weights.
    /// `outputs` has a row for each of the dispatch's [rows](super::Dispatched::rows), and `sums`
    /// gets a row for each token that this rank dispatched.
    ///
    /// A sum starts at +0, and adds the weight times the output for each of the token's ids in turn.
    /// Every product and sum is rounded to f32, and the result once more to the dtype.
    ///
    /// Dispatches may be combined in any order and more than once, but in the same way on all
    /// ranks.
    #[track_caller]
    pub fn combine(
        &self,
        comm: &Communicator,
        outputs: &(impl AsBuffer + ?Sized),
        handle: &Handle,
        sums: &mut (impl AsBufferMut + ?Sized),
    ) -> Result<()> {
        let outputs = Argument::input("experts' output", outputs.as_raw());
        let sums = Argument::output("buffer of sums", sums.as_raw_mut());
        let site = comm.recorded_site(CallSite::caller());
        comm.require_healthy()?;
        let check_arguments = || {
            self.require(comm)?;
            self.refuse_captured_workspace(comm)?;
            handle.refuse_stale_tokens()?;
            let serial = handle.serial.filter(|_| handle.moe == self.id);
            let serial =
                serial.ok_or_else(|| Error::invalid("the handle is of no dispatch of this Moe"))?;
            outputs.require(handle.rows, self.hidden(), &[self.dtype])?;
            sums.require(handle.tokens, self.hidden(), &[self.dtype])?;
            Ok((CheckedArguments::on(comm, [outputs, sums])?, self.call_id(serial, true, site)))
        };
        let blame = |error| comm.blame("combine", site, error);
        let (checked, call_id) =
            check_arguments().map_err(|error| comm.refuse_or_fail(blame(error)))?;
        let queued = self.queue_combine(comm, call_id, checked.bytes(), handle);
        queued.and_then(|()| checked.finish()).map_err(|error| comm.fail(blame(error)))
    }

    fn queue_combine(
        &self,
        comm: &Communicator,
        call_id: MoeCallId,
        [outputs, sums]: [RawBuffer; 2],
        handle: &Handle,
    ) -> Result<()> {
        let _guard = comm.lock_experts();
        let slab_buffers = &mut lock(&self.state).slab_buffers;
        let slabs =
            Slabs::new(self, comm, (Direction::FromExperts, call_id), handle, slab_buffers)?;
        for round in 0..handle.rounds {
            let [traffic, origins] = handle.received_traffic(self, round);
            // SAFETY: the outputs were checked, and the tables have the handle's sizes.
            unsafe { slabs.write(Kind::Return, 0, [outputs, traffic, origins]) }?;
            slabs.deliver(round)?;
            let (first, count, slots) = handle.round_tokens(self, round);
            let own = records(sums, first, count, self.hidden() * self.dtype.size());
            // SAFETY: these are the round's parts of the checked sums and of their plan.
            unsafe {
                slabs.read(Kind::Sum, count, &[(slots, Read), (own, Write), (outputs, Read)])
            }?;
        }
        Ok(())
    }
}
