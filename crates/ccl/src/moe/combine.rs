//! Bringing the experts' outputs back, and summing them.

use ccl_core::steps::Kind;
use ccl_core::sync::lock;
use ccl_core::{CallSite, Error, Result};

use super::arguments::{Admitted, Argument, records};
use super::slabs::{Slabs, Way};
use super::{Handle, Moe};
use crate::comm::{Communicator, MoeCallId};
use crate::device::Access::{Read, Write};
use crate::device::{AsBuffer, AsBufferMut, RawBuffer};

impl Moe {
    /// Takes a row of the experts' `outputs` for each of a dispatch's
    /// [rows](super::Dispatched::rows), and fills a row of `sums` for each token that this rank
    /// dispatched.
    ///
    /// A sum starts at +0, and adds the weight times the output for each of the token's ids in turn.
    /// Every product and sum is rounded to f32, and the result once more to the dtype.
    ///
    /// Dispatches may be combined in any order and more than once, but alike on all ranks.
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
        self.combine_raw(comm, [outputs, sums], handle, comm.recorded_site(CallSite::caller()))
    }

    fn combine_raw(
        &self,
        comm: &Communicator,
        [outputs, sums]: [Argument; 2],
        handle: &Handle,
        site: CallSite,
    ) -> Result<()> {
        comm.require_healthy()?;
        let admit = || {
            self.require(comm)?;
            self.refuse_captured_workspace(comm)?;
            handle.refuse_stale_tokens()?;
            let serial = handle.serial.filter(|_| handle.moe == self.identity);
            let serial =
                serial.ok_or_else(|| Error::invalid("the handle is of no dispatch of this Moe"))?;
            outputs.require(handle.rows, self.hidden(), &[self.dtype])?;
            sums.require(handle.tokens, self.hidden(), &[self.dtype])?;
            Ok((Admitted::on(comm, [outputs, sums])?, self.call_id(serial, true, site)))
        };
        let blame = |error| comm.blame("combine", site, error);
        let (admitted, call_id) = admit().map_err(|error| comm.refuse_or_fail(blame(error)))?;
        let queued = self.bring_back(comm, call_id, admitted.bytes(), handle);
        queued.and_then(|()| admitted.finish()).map_err(|error| comm.fail(blame(error)))
    }

    fn bring_back(
        &self,
        comm: &Communicator,
        call_id: MoeCallId,
        [outputs, sums]: [RawBuffer; 2],
        handle: &Handle,
    ) -> Result<()> {
        let _turn = comm.lock_experts();
        let boxes = &mut lock(&self.state).boxes;
        let slabs = Slabs::new(self, comm, (Way::Back, call_id), handle, boxes)?;
        for round in 0..handle.rounds {
            let [traffic, origins] = handle.arrivals(self, round);
            // SAFETY: the outputs were admitted, and the tables have the handle's sizes.
            unsafe { slabs.write(Kind::Return, 0, [outputs, traffic, origins]) }?;
            slabs.deliver(round)?;
            let (first, count, slots) = handle.own(self, round);
            let own = records(sums, first, count, self.hidden() * self.dtype.size());
            // SAFETY: these are the round's parts of the admitted sums and of their plan.
            unsafe {
                slabs.read(Kind::Sum, count, &[(slots, Read), (own, Write), (outputs, Read)])
            }?;
        }
        Ok(())
    }
}
