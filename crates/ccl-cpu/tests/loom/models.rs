//! Model checks of the protocols, on their real code. Payloads are loom cells, so an access that
//! the protocol does not order fails the model, as does a sleeper that nobody wakes.

use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::Arc;

use crate::bell::Bell;
use crate::board::{Board, Post};
use crate::ring::Ring;
use crate::standing::{Lease, Verdict};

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

/// The waiter's loop, without its spinning.
fn until<T>(bell: &Bell, mut ready: impl FnMut() -> Option<T>) -> T {
    let mut armed = None;
    loop {
        match (ready(), armed.take()) {
            (Some(value), _) => return value,
            (None, Some(armed)) => bell.sleep(armed, Duration::MAX),
            (None, None) => armed = Some(bell.arm()),
        }
    }
}

struct Slots {
    posts: Vec<Post>,
    payloads: Vec<UnsafeCell<[u64; 2]>>,
    bells: Vec<Bell>,
}

impl Slots {
    /// For `THREADS` ranks that take part, with the slots laid out as for `RANKS`.
    fn new<const THREADS: usize, const RANKS: usize>() -> Self {
        fn many<T: Default>(count: usize) -> Vec<T> {
            (0..count).map(|_| T::default()).collect()
        }
        let posts: Vec<Post> = many(2 * RANKS);
        for before in [START - 2, START - 1] {
            for mut board in (0..THREADS).map(|rank| Board::new(rank, RANKS, before)) {
                board.post(&posts[board.next_slot()], &[0; 3]);
            }
        }
        Self { posts, payloads: many(2 * RANKS), bells: many(THREADS) }
    }

    /// Posts the next slot, and waits for the peers'.
    fn exchange(&self, board: &mut Board, rank: usize, round: u64) {
        board.post(&self.posts[board.next_slot()], &[round, rank as u64, 0]);
        let post = |peer| &self.posts[board.slot_of(peer)];
        until(&self.bells[rank], || {
            self.peers(rank).all(|peer| board.has(post(peer))).then_some(())
        });
        assert!(self.peers(rank).all(|peer| post(peer).says(&[round, peer as u64, 0])));
        Bell::ring_all(&self.bells);
    }

    fn peers(&self, rank: usize) -> impl Iterator<Item = usize> {
        (0..self.bells.len()).filter(move |&peer| peer != rank)
    }

    /// With `ANSWERS`, a rank overwrites each payload that it has read.
    fn rounds<const ROUNDS: u64, const ANSWERS: bool>(&self, rank: usize) {
        let mut board = Board::new(rank, self.posts.len() / 2, START);
        // SAFETY: loom checks that the protocol makes this access exclusive.
        let swap =
            |slot: usize, new| self.payloads[slot].with_mut(|old| unsafe { old.replace(new) });
        for round in 0..ROUNDS {
            let answer = swap(board.next_slot(), [round, rank as u64]);
            assert!(!ANSWERS || round < 2 || answer == [round - 2, u64::MAX]);
            self.exchange(&mut board, rank, round);
            for peer in self.peers(rank) {
                let payload = match ANSWERS {
                    true => swap(board.slot_of(peer), [round, u64::MAX]),
                    // SAFETY: loom checks that the protocol orders this read after the write.
                    false => self.payloads[board.slot_of(peer)].with(|payload| unsafe { *payload }),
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
    type Queue = (Ring, [UnsafeCell<usize>; 2], [Bell; 2]);
    model(2, 3, Queue::default, |(ring, bytes, bells), rank| {
        for value in 1..=3 {
            let stretch = if rank == 0 { Ring::writable } else { Ring::readable };
            let at = until(&bells[rank], || stretch(ring, bytes.len()).next());
            if rank == 0 {
                // SAFETY: loom checks that the protocol makes this access exclusive.
                bytes[at].with_mut(|byte| unsafe { *byte = value });
                ring.wrote(1);
            } else {
                // SAFETY: loom checks that the protocol orders this read after the write.
                assert_eq!(bytes[at].with(|byte| unsafe { *byte }), value);
                ring.took(1);
            }
            Bell::ring_all([&bells[1 - rank]]);
        }
    });
}

#[test]
fn a_failing_rank_gets_its_buffer_back_only_from_a_finished_reader() {
    type Shared = (Verdict, Lease, UnsafeCell<u8>);
    model(2, 4, Shared::default, |(verdict, lease, buffer), rank| {
        if rank == 0 {
            verdict.raise(0);
            while !lease.is_free() {
                loom::thread::yield_now();
            }
            // SAFETY: loom checks that the lease makes this access exclusive.
            buffer.with_mut(|byte| unsafe { *byte = 1 });
        } else {
            for _chunk in 0..2 {
                // SAFETY: loom checks that the lease orders this read before the write.
                let read = lease.hold(verdict, || buffer.with(|byte| unsafe { *byte }));
                assert_ne!(read, Some(1));
            }
        }
    });
}

#[test]
fn a_process_never_accepts_what_a_failed_rank_wrote_afterwards() {
    use crate::atomic::{AtomicU8, Ordering::Relaxed};
    type Shared = (Verdict, Lease, AtomicU8);
    model(2, 4, Shared::default, |(verdict, lease, buffer), rank| {
        if rank == 0 {
            verdict.raise(0);
            buffer.store(1, Relaxed);
        } else {
            assert_ne!(lease.hold(verdict, || buffer.load(Relaxed)), Some(1));
        }
    });
}

#[test]
fn a_failure_wakes_every_thread_asleep_on_a_bell() {
    model(3, 3, <(Verdict, Bell)>::default, |(verdict, bell), thread| {
        if thread == 0 {
            verdict.raise(4);
            Bell::ring_all([bell]);
        } else {
            assert_eq!(until(bell, || verdict.failed_rank()), 4);
        }
    });
}
