//! The last calls of each rank, which errors and a communicator's `history` show.

use std::sync::atomic::Ordering;
use std::time::Duration;

use ccl_core::Record;

use super::CommMonitor;
use super::message::{RESPONSE_TIMEOUT, Request, Response};
use crate::sys;

/// How many calls a rank's history shows.
pub(super) const HISTORY_LEN: u64 = 16;

impl CommMonitor {
    /// Returns the last calls of every rank that responds, by rank and oldest first.
    pub fn gather_history(&self) -> Vec<Record> {
        if !self.is_healthy() {
            return self.history.collect();
        }
        let ranks = Vec::from_iter(0..self.members.len());
        let responses = self.query(&ranks, Request::History, RESPONSE_TIMEOUT);
        let records = |it| if let Some(Response::History(them)) = it { them } else { vec![] };
        responses.into_iter().flat_map(records).collect()
    }

    /// Returns this rank's last calls, oldest first. It does not ask the device, whose driver may
    /// block.
    pub(super) fn records(&self) -> Vec<Record> {
        let (now, next) = (sys::coarse_clock(), self.order.load(Ordering::Relaxed));
        let mut records = Vec::new();
        for log in self.logs() {
            let (finished, issued) = (log.finished(), log.issued());
            // The call that is holding things up may be far behind the last that was queued.
            let recent = issued.saturating_sub(HISTORY_LEN);
            for seq in (finished < recent).then_some(finished).into_iter().chain(recent..issued) {
                let (Some(entry), Some(it)) = (log.entry(seq), log.description(seq, self.rank))
                else {
                    continue;
                };
                let mut record = Record::default();
                (record.rank, record.seq, record.finished) = (self.rank, seq, seq < finished);
                (record.call, record.site) = (it.call.chars().take(256).collect(), it.site);
                record.age = Duration::from_millis(now.saturating_sub(entry.millis));
                records.push((next.wrapping_sub(entry.order) as i32, seq == finished, record));
            }
        }
        records.sort_by_key(|(back, _, record)| (std::cmp::Reverse(*back), record.seq));
        let old = records.len().saturating_sub(HISTORY_LEN as usize);
        let kept = records.into_iter().enumerate().filter(|(at, (_, head, _))| *at >= old || *head);
        kept.map(|(_, (.., record))| record).collect()
    }
}
