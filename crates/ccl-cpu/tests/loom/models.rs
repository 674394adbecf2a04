//! Model checks of the protocols, on their real code. Payloads are loom cells, so an access that
//! the protocol does not order fails the model, as does a sleeper that nobody wakes.

use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::Arc;

use crate::abort::{AbortFlag, Lease};
use crate::byte_ring::ByteRing;
use crate::notifier::Notifier;
use crate::slot_ring::{SlotHead, SlotRing};

/// The last round before a model begins, so that its second wraps around.
const START: u32 = u32::MAX - 1;

/// Runs `rank_main` for each rank on a fresh `make()`, in every order with few enough preemptions.
fn model<S: 'static>(ranks: usize, preemptions: usize, make: fn() -> S, rank_main: fn(&S, usize)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let shared = Arc::new(make());
        let spawn = |rank| {
            let shared = shared.clone();
            loom::thread::spawn(move || rank_main(&shared, rank))
        };
        let others: Vec<_> = (1..ranks).map(spawn).collect();
        rank_main(&shared, 0);
        others.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

/// Waits as the real waiter does, but without its spinning.
fn until<T>(notifier: &Notifier, mut ready: impl FnMut() -> Option<T>) -> T {
    let mut wait_key = None;
    loop {
        match (ready(), wait_key.take()) {
            (Some(value), _) => return value,
            (None, Some(wait_key)) => notifier.wait(wait_key, Duration::MAX),
            (None, None) => wait_key = Some(notifier.prepare_wait()),
        }
    }
}

struct Slots {
    heads: Vec<SlotHead>,
    payloads: Vec<UnsafeCell<[u64; 2]>>,
    notifiers: Vec<Notifier>,
}

impl Slots {
    /// Makes the slots for `THREADS` ranks that take part, laid out as for `RANKS`.
    fn new<const THREADS: usize, const RANKS: usize>() -> Self {
        fn many<T: Default>(count: usize) -> Vec<T> {
            (0..count).map(|_| T::default()).collect()
        }
        let heads: Vec<SlotHead> = many(2 * RANKS);
        for before in [START - 2, START - 1] {
            for mut slot_ring in (0..THREADS).map(|rank| SlotRing::new(rank, RANKS, before)) {
                slot_ring.post(&heads[slot_ring.next_slot()], &[0; 3]);
            }
        }
        Self { heads, payloads: many(2 * RANKS), notifiers: many(THREADS) }
    }

    /// Posts the next slot, and waits for the peers'.
    fn exchange(&self, slot_ring: &mut SlotRing, rank: usize, round: u64) {
        slot_ring.post(&self.heads[slot_ring.next_slot()], &[round, rank as u64, 0]);
        let head = |peer| &self.heads[slot_ring.slot_of(peer)];
        until(&self.notifiers[rank], || {
            self.peers(rank).all(|peer| slot_ring.is_posted(head(peer))).then_some(())
        });
        assert!(self.peers(rank).all(|peer| head(peer).matches(&[round, peer as u64, 0])));
        Notifier::notify_all(&self.notifiers);
    }

    fn peers(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.notifiers.len()).filter(move |&peer| peer != rank)
    }

    /// Runs the rounds of `rank`. With `ANSWERS`, the rank overwrites each payload that it has
    /// read.
    fn rounds<const ROUNDS: u64, const ANSWERS: bool>(&self, rank: usize) {
        let mut slot_ring = SlotRing::new(rank, self.heads.len() / 2, START);
        // SAFETY: loom checks that the protocol makes this access exclusive.
        let swap =
            |slot: usize, new| self.payloads[slot].with_mut(|old| unsafe { old.replace(new) });
        for round in 0..ROUNDS {
            let answer = swap(slot_ring.next_slot(), [round, rank as u64]);
            assert!(!ANSWERS || round < 2 || answer == [round - 2, u64::MAX]);
            self.exchange(&mut slot_ring, rank, round);
            for peer in self.peers(rank) {
                let slot = slot_ring.slot_of(peer);
                let payload = match ANSWERS {
                    true => swap(slot, [round, u64::MAX]),
                    // SAFETY: loom checks that the protocol orders this read after the write.
                    false => self.payloads[slot].with(|payload| unsafe { *payload }),
                };
                assert_eq!(payload, [round, peer as u64]);
            }
        }
    }
}

#[test]
fn a_pair_swaps_its_slots_safely_across_the_wrap_around() {
    model(2, 3, Slots::new::<2, 2>, Slots::rounds::<3, false>);
}

#[test]
fn ranks_of_a_larger_group_reuse_their_slots_safely_across_the_wrap_around() {
    model(2, 3, Slots::new::<2, 3>, Slots::rounds::<3, false>);
}

#[test]
fn an_answer_in_a_peers_slot_is_there_when_the_slot_comes_round_again() {
    model(2, 3, Slots::new::<2, 3>, Slots::rounds::<3, true>);
}

#[test]
fn a_round_of_three_wakes_every_sleeper() {
    model(3, 2, Slots::new::<3, 3>, Slots::rounds::<1, false>);
}

#[test]
fn a_ring_delivers_more_than_it_holds_in_order() {
    type Queue = (ByteRing, [UnsafeCell<usize>; 2], [Notifier; 2]);
    model(2, 3, Queue::default, |(ring, bytes, notifiers), rank| {
        for value in 1..=3 {
            let contiguous = if rank == 0 { ByteRing::writable } else { ByteRing::readable };
            let at = until(&notifiers[rank], || contiguous(ring, bytes.len()).next());
            if rank == 0 {
                // SAFETY: loom checks that the protocol makes this access exclusive.
                bytes[at].with_mut(|byte| unsafe { *byte = value });
                ring.produce(1);
            } else {
                // SAFETY: loom checks that the protocol orders this read after the write.
                assert_eq!(bytes[at].with(|byte| unsafe { *byte }), value);
                ring.consume(1);
            }
            Notifier::notify_all([&notifiers[1 - rank]]);
        }
    });
}

#[test]
fn a_failing_rank_gets_its_buffer_back_only_from_a_finished_reader() {
    type Shared = (AbortFlag, Lease, UnsafeCell<u8>);
    model(2, 4, Shared::default, |(abort_flag, lease, buffer), rank| {
        if rank == 0 {
            abort_flag.raise(0);
            while !lease.is_free() {
                loom::thread::yield_now();
            }
            // SAFETY: loom checks that the lease makes this access exclusive.
            buffer.with_mut(|byte| unsafe { *byte = 1 });
        } else {
            for _chunk in 0..2 {
                // SAFETY: loom checks that the lease orders this read before the write.
                let read = lease.hold(abort_flag, || buffer.with(|byte| unsafe { *byte }));
                assert_ne!(read, Some(1));
            }
        }
    });
}

#[test]
fn a_process_never_accepts_what_a_failed_rank_wrote_afterwards() {
    use crate::atomic::{AtomicU8, Ordering::Relaxed};
    type Shared = (AbortFlag, Lease, AtomicU8);
    model(2, 4, Shared::default, |(abort_flag, lease, buffer), rank| {
        if rank == 0 {
            abort_flag.raise(0);
            buffer.store(1, Relaxed);
        } else {
            assert_ne!(lease.hold(abort_flag, || buffer.load(Relaxed)), Some(1));
        }
    });
}

#[test]
fn a_failure_wakes_every_thread_asleep_on_a_notifier() {
    model(3, 3, <(AbortFlag, Notifier)>::default, |(abort_flag, notifier), thread| {
        if thread == 0 {
            abort_flag.raise(4);
            Notifier::notify_all([notifier]);
        } else {
            assert_eq!(until(notifier, || abort_flag.failed_rank()), 4);
        }
    });
}
