//! The ledger of one line: its last calls, which are the flight recorder, and how far they have got.
//!
//! One thread at a time writes it, under its lane's lock. Others read it without that lock, which a
//! call holds for as long as it blocks.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex, OnceLock};

use ccl_core::sync::lock;
use ccl_core::{Op, OpKind, Result};

use super::entry::{Slot, common_counts, mix, pair_counts};
use super::message::Description;
use super::watchdog::Stall;
use super::{Entry, Line};
use crate::device::stream::{Mark, Progress, Replays};

/// How many uneven calls keep their lists of counts.
const MAX_LISTS: usize = 256;
/// A caller with a multiple of this many open marks asks the device about the oldest of them.
const TRIM: usize = 64;

pub(crate) struct Ledger {
    pub line: Line,
    pub progress: Arc<Progress>,
    /// Set once the program has captured one of its calls in a graph of its own.
    pub replays: OnceLock<Replays>,
    /// Call `seq` is at `seq` modulo the length, a power of two.
    slots: Box<[Slot]>,
    /// How many calls were entered. Release and acquire publish their slots.
    issued: AtomicU64,
    /// How many of them the backend has done or queued. Release puts their marks before it.
    returned: AtomicU64,
    /// One more than the last call that was queued. It orders nothing.
    queued: AtomicU64,
    /// How many calls were over at the last look. It orders nothing.
    finished: AtomicU64,
    /// One more than the last call that was queued with nothing to hold its stream. It orders nothing.
    unheld: AtomicU64,
    /// The marks that are not known to be complete, each with its call, which may have lost its slot.
    marks: Mutex<VecDeque<(u64, Mark, Entry)>>,
    lists: Mutex<Lists>,
    /// For each rank at the other end, how many calls are known to match its own. It orders nothing.
    pub(super) agreed: Box<[(usize, AtomicU64)]>,
    pub(super) stall: Mutex<Stall>,
}

/// The counts of the last uneven calls.
#[derive(Default)]
struct Lists {
    calls: VecDeque<List>,
    /// How many there have been.
    entered: usize,
}

#[derive(Default)]
struct List {
    seq: u64,
    sends: Vec<usize>,
    recvs: Vec<usize>,
    /// For each peer, a digest of what it must agree with, in this call and those before it.
    digests: Vec<u64>,
}

impl Ledger {
    #[inline]
    pub(super) fn note_unheld_call(&self, seq: u64) {
        self.unheld.store(seq + 1, Ordering::Relaxed);
    }

    /// Whether a call may still finish with a failed peer's data, because it was queued before the
    /// program took its first pointer.
    pub(super) fn has_unheld_calls(&self) -> bool {
        self.unheld.load(Ordering::Relaxed) > self.finished().max(self.progress.good())
    }

    pub(super) fn new(line: Line, progress: Arc<Progress>, length: usize, peers: &[usize]) -> Self {
        let (issued, returned, queued, finished, marks, lists, stall) = Default::default();
        let slots = (0..length).map(|_| Slot::default()).collect();
        let agreed = peers.iter().map(|&peer| (peer, AtomicU64::new(0))).collect();
        Self {
            line,
            progress,
            replays: OnceLock::new(),
            unheld: AtomicU64::new(0),
            slots,
            issued,
            returned,
            queued,
            finished,
            marks,
            lists,
            agreed,
            stall,
        }
    }

    /// How many calls there have been, and so the number of the next.
    #[inline]
    pub fn issued(&self) -> u64 {
        self.issued.load(Ordering::Acquire)
    }

    /// Enters the next call. Returns whether it is time to compare, before calls are overwritten.
    #[inline(always)]
    pub(super) fn enter(&self, entry: &Entry) -> bool {
        let seq = self.issued.load(Ordering::Relaxed);
        let before = if seq == 0 { 0 } else { self.slot(seq - 1).digest() };
        // With the fence in `read`: one who sees these stores sees that `issued` has reached `seq`.
        fence(Ordering::Release);
        self.slot(seq).store(entry, entry.digest(before));
        self.issued.store(seq + 1, Ordering::Release);
        (seq as usize + 1) & (self.slots.len() / 4 - 1) == 0
    }

    /// Keeps the lists of the next call, an uneven one of `rank`. Returns as [`enter`](Self::enter).
    pub(super) fn enter_counts(&self, op: &Op, rank: usize, world_size: usize) -> bool {
        let (seq, lists) = (self.issued(), &mut *lock(&self.lists));
        let is_full = lists.calls.len() == MAX_LISTS;
        let mut list = is_full.then(|| lists.calls.pop_front()).flatten().unwrap_or_default();
        let (sends, recvs) = (op.send_counts, op.recv_counts);
        let common = (op.signature.kind != OpKind::AllToAllV).then(|| common_counts(op));
        let digest = |peer: usize| {
            let before = mix(lists.calls.back().map_or(0, |last| last.digests[peer]), seq);
            mix(before, common.unwrap_or_else(|| pair_counts(op, rank, peer)))
        };
        list.digests.clear();
        list.digests.extend((0..world_size).map(digest));
        list.seq = seq;
        sends.clone_into(&mut list.sends);
        recvs.clone_into(&mut list.recvs);
        lists.calls.push_back(list);
        lists.entered += 1;
        lists.entered.is_multiple_of(MAX_LISTS / 4)
    }

    /// Whether a call has been entered and not handed over. It looks for a failure after that.
    pub(super) fn is_issuing(&self) -> bool {
        let issued = self.issued();
        self.returned.load(Ordering::Acquire) < issued
    }

    /// One more than the number of the last call that was queued, or 0.
    pub fn queued(&self) -> u64 {
        self.queued.load(Ordering::Relaxed)
    }

    /// Notes that the backend has taken call `seq`, the next in order, which is done or captured.
    #[inline]
    pub fn hand_over(&self, seq: u64) {
        self.returned.store(seq + 1, Ordering::Release);
    }

    /// The same for a call that is done when `mark` is. In exchange it gives the mark of one that
    /// is over, or events would come back only as often as the watchdog looks.
    #[inline(always)]
    pub fn hand_over_queued(&self, seq: u64, mark: &Mark, entry: &Entry) -> Option<Mark> {
        let marks = &mut *lock(&self.marks);
        let is_spent = marks.front().is_some_and(|head| head.0 < self.known_finished())
            || marks.len().is_multiple_of(TRIM)
                && marks.get(TRIM / 2).is_some_and(|(seq, mark, _)| self.look_at(*seq, mark));
        let spent = if is_spent { marks.pop_front() } else { None };
        marks.push_back((seq, mark.clone(), *entry));
        self.queued.store(seq + 1, Ordering::Relaxed);
        self.hand_over(seq);
        spent.map(|(_, mark, _)| mark)
    }

    /// Asks the device how many calls are over, and gives the mark of the next if it was queued.
    pub(super) fn poll(&self) -> Result<(u64, Option<Mark>)> {
        let returned = self.returned.load(Ordering::Acquire);
        loop {
            // Not under the lock: the driver may block, and callers need the lock.
            let head = lock(&self.marks).front().filter(|head| head.0 < returned).cloned();
            match head {
                Some((first, mark, _))
                    if first < self.known_finished() || mark.wait(std::time::Duration::ZERO)? =>
                {
                    let marks = &mut *lock(&self.marks);
                    if marks.front().is_some_and(|head| head.0 == first) {
                        marks.pop_front();
                    }
                }
                _ => {
                    let (finished, mark) =
                        head.map_or((returned, None), |(seq, it, _)| (seq, Some(it)));
                    self.finished.fetch_max(finished, Ordering::Relaxed);
                    return Ok((finished, mark));
                }
            }
        }
    }

    /// How many calls are known to be over, without asking the device.
    pub fn finished(&self) -> u64 {
        let returned = self.returned.load(Ordering::Acquire);
        let known = self.known_finished();
        if known >= self.queued() { returned.max(known) } else { known }
    }

    /// Call `seq`, if it is recent or unfinished.
    pub(super) fn entry(&self, seq: u64) -> Option<Entry> {
        let queued = || lock(&self.marks).iter().find(|it| it.0 == seq).map(|it| it.2);
        self.read(seq).map(|(entry, _)| entry).or_else(queued)
    }

    /// Call `seq` in words, and its counts to and from `peer` if it is an uneven all-to-all.
    pub(super) fn description(&self, seq: u64, peer: usize) -> Option<Description> {
        let (entry, lists) = (self.entry(seq)?, lock(&self.lists));
        let list = lists.calls.iter().find(|list| list.seq == seq);
        let call = entry.describe(list.map(|list| (&list.sends[..], &list.recvs[..])));
        let counts = list.and_then(|list| Some([*list.sends.get(peer)?, *list.recvs.get(peer)?]));
        let exchange = counts.map(|counts| (entry.signature.dtype, counts));
        Some(Description { call, site: entry.site(), exchange })
    }

    /// A digest of the first `count` calls, which `peer` must have too; unless they are too old.
    pub(super) fn digest(&self, count: u64, peer: usize) -> Option<u64> {
        let Some(last) = count.checked_sub(1) else { return Some(0) };
        let (digest, lists) = (self.read(last)?.1, lock(&self.lists));
        match lists.calls.iter().rfind(|list| list.seq < count) {
            Some(list) => Some(mix(digest, list.digests[peer])),
            None => (lists.entered <= MAX_LISTS).then_some(digest),
        }
    }

    #[inline]
    fn known_finished(&self) -> u64 {
        self.finished.load(Ordering::Relaxed).max(self.progress.good())
    }

    /// Asks the device whether call `seq`, and so each before it, is over.
    #[cold]
    fn look_at(&self, seq: u64, mark: &Mark) -> bool {
        let is_done = mark.is_done();
        if is_done {
            self.finished.fetch_max(seq + 1, Ordering::Relaxed);
        }
        is_done
    }

    fn read(&self, seq: u64) -> Option<(Entry, u64)> {
        let found = (seq < self.issued()).then(|| self.slot(seq).load())?;
        fence(Ordering::Acquire);
        // The slot's next call is written while `issued` is that call's number.
        found.filter(|_| self.issued.load(Ordering::Relaxed) < seq + self.slots.len() as u64)
    }

    #[inline]
    fn slot(&self, seq: u64) -> &Slot {
        &self.slots[seq as usize & (self.slots.len() - 1)]
    }
}
