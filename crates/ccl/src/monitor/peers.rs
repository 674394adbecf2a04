//! The monitor as a communicator's [`Health`](ccl_core::Health) sees it, and through that the
//! backends.

use std::sync::Arc;
use std::time::Instant;

use ccl_core::{
    Absence, Error, ErrorKind, ExtendedDeadline, History, LaneId, Peers, Ranks, Result,
};

use super::CommMonitor;
use crate::lane::OpLog;

impl Peers for CommMonitor {
    fn absence(&self, rank: usize) -> Option<Absence> {
        // A rank sends notice that it has left before its connection ends.
        let lost = self.control_plane().is_lost(self.members[rank]);
        self.left[rank].get().map(|_| Absence::Left).or(lost.then_some(Absence::Lost))
    }

    fn explain(&self, error: Error) -> Error {
        // The failure is certain, and the vendor may end its kernels before the cause is known.
        self.close_semaphores();
        self.find_cause(error)
    }

    fn wait_until_abortable(self: Arc<Self>) {
        self.hold_failed_calls();
    }

    fn note_abort_request(&self) {
        self.release_for_abort();
    }

    fn release_streams(&self) {
        if let Some(exchange) = self.exchange.get() {
            exchange.words.release();
        }
    }

    fn history(&self) -> Arc<History> {
        self.history.clone()
    }

    fn fail_dependents(&self, error: &Error) {
        self.logs().iter().for_each(|log| log.progress.fail_dependents(error));
    }

    fn has_unfinished_calls(&self) -> bool {
        let is_over = |log: &OpLog| {
            log.poll().is_ok_and(|(over, _)| over == log.issued())
                && log.engine_launches.get().is_none_or(|it| it.is_idle())
        };
        !self.logs().iter().all(|log| is_over(log))
    }

    fn finish_for_exit(&self, waits: bool) -> Option<String> {
        self.report_at_exit(waits)
    }

    fn abandon_held_calls(&self) -> bool {
        self.abandon_at_exit()
    }

    fn close_trace(&self) {
        crate::device::trace::close_all();
    }

    fn end_hold(&self) {
        self.release_all();
    }

    fn all_gather(&self, step: u64, value: Vec<u8>, deadline: Instant) -> Result<Vec<Vec<u8>>> {
        self.control_plane().send_step(&self.members, self.id, step, value);
        let mut extended_deadline = ExtendedDeadline::after(deadline);
        let give_up = |missing: &[usize]| {
            self.check_setup()?;
            if extended_deadline.until().is_some() {
                return Ok(Vec::new());
            }
            let (timeout, late) = (self.health.timeout(), self.ranks_of(missing));
            let message =
                format!("set-up timed out after {timeout:?} waiting for {}", Ranks(&late));
            Err(self.find_cause(Error::new(ErrorKind::Timeout, message).with_ranks(late)))
        };
        let mut values =
            self.rank_monitor.mailbox.collect(self.id, step, &self.members, give_up)?;
        Ok(self.members.iter().filter_map(|member| values.remove(member)).collect())
    }

    fn check_setup(&self) -> Result<()> {
        let absent = self.absent(&self.peers_on(LaneId::Collective), "set-up");
        // Health is checked second, since a rank that fails sends its notice before it goes.
        self.health.check().and(absent.map_or(Ok(()), Err))
    }
}
