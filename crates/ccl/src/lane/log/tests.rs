use std::sync::mpsc;
use std::time::Duration;

use ccl_core::{CallSite, Health, ReduceOp, Signature, Span};

use super::*;
use crate::device::Device;

fn log(length: usize) -> OpLog {
    let progress = Progress::new(Health::new(Duration::from_secs(60)), Arc::default(), None);
    OpLog::new(LaneId::Collective, progress, length, &[1])
}

fn op(kind: OpKind, count: usize) -> Op<'static> {
    let mut signature = Signature::new(kind, DType::F32);
    signature.count = count;
    Op::new(signature, Span::EMPTY, Span::EMPTY)
}

fn entry(count: usize) -> LogEntry {
    LogEntry::new(&op(OpKind::AllGather, count), CallSite(None), 0)
}

fn digest_of(entries: &[LogEntry]) -> u64 {
    let log = log(8);
    for entry in entries {
        log.record(entry);
    }
    log.digest(entries.len() as u64, 1).unwrap()
}

/// Records a variable-count all-to-all of `rank`, and returns whether it is time to compare.
fn record_counts(log: &OpLog, rank: usize, sends: [usize; 3], recvs: [usize; 3]) -> bool {
    let mut op = op(OpKind::AllToAllV, 0);
    (op.send_counts, op.recv_counts) = (&sends, &recvs);
    op.output.bytes = 4 * recvs.iter().sum::<usize>();
    let is_due = log.record_counts(&op, rank, 3);
    log.record(&LogEntry::new(&op, CallSite(None), 0));
    is_due
}

#[test]
fn an_entry_comes_back_as_it_was_recorded() {
    let mut op = op(OpKind::Reduce, 1 << 40);
    (op.signature.reduce, op.signature.root, op.tag) = (Some(ReduceOp::Max), 1023, u32::MAX);
    let mut entry = LogEntry::new(&op, CallSite::caller(), LogEntry::CAPTURED);
    (entry.order, entry.millis) = (7, 8);
    entry.set_windows([(0, 16), (2, 32)]);
    let log = log(8);
    log.record(&entry);
    let found = log.entry(0).unwrap();
    assert_eq!(found.signature, op.signature);
    assert_eq!(
        (found.tag, found.order, found.millis, found.site.0),
        (u32::MAX, 7, 8, entry.site.0)
    );
    let text = found.describe(None);
    assert!(
        text.ends_with("from byte 16 of window 0 to byte 32 of window 2 in a capture"),
        "{text}"
    );
}

#[test]
fn a_log_that_wraps_around_keeps_its_last_calls_and_a_digest_of_all() {
    let (short, long) = (log(8), log(64));
    for count in 0..20 {
        short.record(&entry(count));
        long.record(&entry(count));
    }
    assert_eq!(short.issued(), 20);
    // The oldest slot is the next to be written, so it cannot be read.
    let kept = (0..30).filter_map(|seq| short.entry(seq)).map(|entry| entry.signature.count);
    assert_eq!(Vec::from_iter(kept), Vec::from_iter(13..20));
    for count in 0..30 {
        let expected = long.digest(count, 1).filter(|_| count == 0 || count > 13);
        assert_eq!(short.digest(count, 1), expected, "{count} calls");
    }
    assert!(short.digest(20, 1).is_some() && short.digest(21, 1).is_none());
}

#[test]
fn a_comparison_is_due_at_each_quarter_of_the_log() {
    let log = log(16);
    let due = (1..=20).filter(|_| log.record(&entry(1)));
    assert_eq!(Vec::from_iter(due), [4, 8, 12, 16, 20]);
}

#[test]
fn a_digest_depends_on_each_argument_that_ranks_must_share() {
    let changes: [fn(&mut LogEntry); 9] = [
        |_| (),
        |it| it.signature.kind = OpKind::AllReduce,
        |it| it.signature.dtype = DType::I32,
        |it| it.signature.count = 2,
        |it| it.signature.reduce = Some(ReduceOp::Sum),
        |it| it.signature.root = 1,
        |it| it.tag = 1,
        |it| it.flags = LogEntry::CAPTURED,
        |it| it.set_windows([(0, 0); 2]),
    ];
    let digests = changes.map(|change| {
        let mut first = entry(1);
        change(&mut first);
        // The difference must outlast equal calls.
        digest_of(&[first, entry(5), entry(6)])
    });
    assert_eq!(std::collections::BTreeSet::from(digests).len(), changes.len());
    assert_ne!(digest_of(&[entry(1), entry(2)]), digest_of(&[entry(2), entry(1)]));
}

#[test]
fn a_digest_ignores_what_differs_between_ranks() {
    let mut own = LogEntry::new(&op(OpKind::AllGather, 1), CallSite::caller(), LogEntry::UNTIMED);
    (own.order, own.millis) = (3, 4);
    assert_eq!(digest_of(&[own]), digest_of(&[entry(1)]));

    let [send, recv] = [(OpKind::Send, 1), (OpKind::Recv, 0)].map(|(kind, peer)| {
        let mut op = op(kind, 9);
        op.signature.root = peer;
        LogEntry::new(&op, CallSite(None), 0)
    });
    assert_eq!(digest_of(&[send]), digest_of(&[recv]));
}

#[test]
fn variable_counts_are_compared_pair_by_pair() {
    let logs = [log(8), log(8), log(8)];
    record_counts(&logs[0], 0, [0, 1, 2], [0, 3, 5]);
    record_counts(&logs[1], 1, [3, 0, 4], [1, 0, 6]);
    // Rank 1 sends 4.
    record_counts(&logs[2], 2, [5, 6, 0], [2, 7, 0]);
    for log in &logs {
        log.record(&entry(1));
    }
    for count in [1, 2] {
        let pairs = [(0, 1), (0, 2), (1, 2)];
        let are_equal = pairs.map(|(a, b)| logs[a].digest(count, b) == logs[b].digest(count, a));
        assert_eq!(are_equal, [true, true, false]);
    }
    assert_eq!(logs[2].description(0, 1).unwrap().pair_counts, Some((DType::F32, [6, 7])));
}

#[test]
fn a_call_whose_counts_are_forgotten_has_no_digest() {
    let log = log(1024);
    let due = (0..=MAX_COUNT_LISTS).filter(|_| record_counts(&log, 0, [1; 3], [1; 3]));
    assert_eq!(due.count(), 4);
    assert!(log.digest(1, 1).is_none() && log.digest(2, 1).is_some());
    assert_eq!(log.description(0, 1).unwrap().call, "all_to_all_v(into 3 × f32)");
}

#[test]
fn an_inline_call_has_finished_once_it_is_enqueued() {
    let log = log(8);
    log.record(&entry(1));
    assert_eq!((log.issued(), log.is_issuing(), log.finished()), (1, true, 0));
    log.mark_enqueued(0);
    assert_eq!((log.is_issuing(), log.deferred(), log.finished()), (false, 0, 1));
}

#[test]
fn a_queued_call_has_finished_once_a_poll_has_seen_its_event() {
    let (log, stream) = (log(4), Device::open("cpu").unwrap().new_stream().unwrap());
    let (unblock, blocked) = mpsc::channel::<()>();
    stream.run(move || blocked.recv().unwrap_or_default()).unwrap();
    for seq in 0..10 {
        log.record(&entry(seq as usize));
        let event = stream.mode().unwrap().record(None, &Default::default()).unwrap().unwrap();
        assert!(log.mark_deferred(seq, &event, &entry(seq as usize)).is_none());
    }
    log.note_unheld_call(9);
    assert!(matches!(log.poll(), Ok((0, Some(_)))));
    assert_eq!((log.deferred(), log.finished(), log.has_unheld_calls()), (10, 0, true));
    // The ring has overwritten this call, which is still unfinished.
    assert_eq!(log.entry(1).unwrap().signature.count, 1);

    drop(unblock);
    stream.synchronize().unwrap();
    assert_eq!(log.finished(), 0);
    assert!(matches!(log.poll(), Ok((10, None))));
    assert_eq!((log.finished(), log.has_unheld_calls()), (10, false));
    assert!(log.entry(1).is_none());
}

#[test]
fn the_event_of_a_verified_call_is_handed_back_for_reuse() {
    let (log, stream) = (log(8), Device::open("cpu").unwrap().new_stream().unwrap());
    let queue = |seq| {
        log.record(&entry(1));
        let event = stream.mode().unwrap().record(None, &Default::default()).unwrap().unwrap();
        log.mark_deferred(seq, &event, &entry(1)).is_some()
    };
    assert_eq!([queue(0), queue(1)], [false; 2]);
    log.progress.mark_verified(0);
    assert_eq!([queue(2), queue(3)], [true, false]);
    assert_eq!(log.finished(), 1);
}
