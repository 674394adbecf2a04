//! Calls that cannot succeed end in an error that says why. Each breaks a split of its own.

use std::time::Duration;

use ccl::ReduceOp::Sum;
use ccl::{Communicator, Error, ErrorKind, Result};
use ccl_tests::model::{self, Kind, Step};
use ccl_tests::runner::{Case, Target};
use ccl_tests::{case, delay, eventually, expect_error, meet_in_store};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(a_peer_that_leaves_is_named),
        case!(a_peer_that_leaves_harms_no_call_that_is_done_with_it).worlds(&[3]),
        case!(a_timeout_names_the_call_and_the_absent_rank),
        case!(a_timeout_names_the_rank_at_the_end_of_a_chain).worlds(&[4]),
        case!(a_timeout_shows_communicators_that_wait_for_each_other).worlds(&[2]),
        case!(a_timeout_spares_a_rank_that_has_come_to_the_call_behind_it).worlds(&[3]),
        case!(a_timeout_spares_a_rank_that_has_done_its_part_and_left)
            .worlds(&[3])
            .targets(&[Target::Cpu]),
        case!(a_timeout_names_a_rank_whose_stream_is_held).worlds(&[3]).targets(&[Target::Cpu]),
        case!(a_long_queue_of_calls_that_move_has_no_timeout).worlds(&[2]),
        case!(a_receive_may_be_exempt_from_the_timeout).worlds(&[2]),
        case!(every_ranks_last_calls_can_be_read).worlds(&[3, 4]),
        case!(a_late_rank_gets_an_error_and_no_result_from_an_aborted_call),
        case!(four_threads_abort_one_blocked_communicator),
        case!(two_blocked_communicators_are_aborted_in_either_order).worlds(&[2]),
    ];
    cases.map(Case::with_peers).into()
}

const BRIEFLY: Duration = Duration::from_millis(500);

/// Checks that `comm` keeps returning `error`.
pub fn assert_stays(comm: &Communicator, error: &Error) {
    for again in [comm.check(), comm.barrier(), comm.all_reduce(&mut [1], Sum), comm.synchronize()]
    {
        assert_eq!(again.as_ref(), Err(error));
    }
}

fn a_peer_that_leaves_is_named(comm: &Communicator) -> Result<()> {
    let last = comm.world_size() - 1;
    type Wait<'a> = &'a dyn Fn(&Communicator) -> Result<()>;
    let waits: [Wait; 3] = [
        &|twin| twin.all_reduce(&mut [1.0f32; 4], Sum),
        &|twin| twin.recv(&mut [0u8; 4], last),
        &|twin| {
            // Until then, a send may end in the transport's buffers.
            eventually("it has left", || {
                twin.absent_ranks().contains(&last) || twin.check().is_err()
            });
            twin.send(&vec![0u8; 4 << 20], last)
        },
    ];
    for wait in waits {
        let twin = comm.split(0)?;
        model::check(&twin, [Step::new(Kind::AllReduce, 100)])?;
        comm.barrier()?;
        if let Some(twin) = Some(twin).filter(|_| comm.rank() != last) {
            let error = expect_error(wait(&twin), ErrorKind::PeerLeft, &[&format!("rank {last}")]);
            assert_eq!(error.ranks(), [last]);
            assert_stays(&twin, &error);
        }
    }
    Ok(())
}

fn a_peer_that_leaves_harms_no_call_that_is_done_with_it(comm: &Communicator) -> Result<()> {
    let (twin, rank) = (comm.split(0)?, comm.rank());
    if let Some(twin) = Some(twin).filter(|_| rank != 2) {
        eventually("rank 2 has left", || twin.absent_ranks() == [2]);
        let mut value = [rank as u8];
        if rank == 0 {
            std::thread::sleep(BRIEFLY);
        }
        if rank == 0 {
            twin.send(&value, 1)?
        } else {
            twin.recv(&mut value, 0)?
        }
        assert_eq!(value, [0]);
    }
    comm.barrier()
}

/// A communicator on a stream of its own, on which only rank 0 is impatient.
fn impatient(comm: &Communicator) -> Result<Communicator> {
    let twin = comm.split(0)?.on(&comm.device().new_stream()?);
    if comm.rank() == 0 {
        twin.set_timeout(Duration::from_secs(1));
    }
    comm.barrier().map(|()| twin)
}

fn a_timeout_names_the_call_and_the_absent_rank(comm: &Communicator) -> Result<()> {
    let (twin, absent) = (impatient(comm)?, comm.world_size() / 2);
    let mut buffer = comm.device().zeros::<f32>(4)?;
    if comm.rank() != absent {
        // More are queued behind it than the flight recorder shows.
        let queued = (0..40).try_for_each(|_| twin.all_reduce(&mut buffer, Sum));
        let words =
            ["all_reduce #1 ", file!(), "after 1s", &format!("rank {absent} has not arrived")];
        let error =
            expect_error(queued.and_then(|()| twin.synchronize()), ErrorKind::Timeout, &words);
        assert_eq!(error.ranks(), [absent]);
        assert_stays(&twin, &error);
    } else {
        eventually("the absent rank is told", || twin.check().is_err());
    }
    comm.barrier()
}

fn a_timeout_names_the_rank_at_the_end_of_a_chain(comm: &Communicator) -> Result<()> {
    let twin = impatient(comm)?;
    if comm.rank() < 3 {
        let outcome = twin.recv(&mut [0u8], comm.rank() + 1);
        let error = expect_error(outcome, ErrorKind::Timeout, &["rank 1 is waiting in recv #0"]);
        assert_eq!(error.ranks(), [3], "{error}");
    } else {
        eventually("the idle rank is told", || twin.check().is_err());
    }
    comm.barrier()
}

fn a_timeout_shows_communicators_that_wait_for_each_other(comm: &Communicator) -> Result<()> {
    let twins = [impatient(comm)?, impatient(comm)?];
    let outcome = twins[comm.rank()].barrier();
    if comm.rank() == 0 {
        let words = ["rank 1 is waiting in barrier #1", twins[1].name(), "wait for each other"];
        expect_error(outcome, ErrorKind::Timeout, &words);
        twins[1].abort_handle().abort("deadlock");
    }
    comm.barrier()
}

/// Rank 1 has no deadline, and so is never counted as stuck, like one that has only just come.
fn a_timeout_spares_a_rank_that_has_come_to_the_call_behind_it(comm: &Communicator) -> Result<()> {
    let (twin, other) = (impatient(comm)?, comm.split(0)?);
    let mut buffer = comm.device().zeros::<f32>(4)?;
    let other = if comm.rank() == 1 { other.without_timeout() } else { other };
    let queued = other.on(&comm.device().new_stream()?);
    if comm.rank() > 0 {
        queued.all_reduce(&mut buffer, Sum)?;
    }
    meet_in_store(comm)?;
    if comm.rank() == 0 {
        let error = expect_error(twin.recv(&mut [0u8], 2), ErrorKind::Timeout, &[]);
        assert_eq!(error.ranks(), [2], "{error}");
        queued.all_reduce(&mut buffer, Sum)?;
    }
    queued.synchronize()?;
    comm.barrier()
}

fn a_timeout_spares_a_rank_that_has_done_its_part_and_left(comm: &Communicator) -> Result<()> {
    let (twin, mut echo) = (impatient(comm)?, [0u8]);
    match comm.rank() {
        0 => {
            let outcome = twin.batch(|batch| batch.send(&[1u8], 1).and(batch.recv(&mut echo, 2)));
            let error = expect_error(outcome, ErrorKind::Timeout, &["rank 2 has not arrived"]);
            assert_eq!(error.ranks(), [2]);
        }
        1 => twin.recv(&mut echo, 0).and(twin.close())?,
        _ => eventually("the absent rank is told", || twin.check().is_err()),
    }
    comm.barrier()
}

fn a_timeout_names_a_rank_whose_stream_is_held(comm: &Communicator) -> Result<()> {
    let twin = impatient(comm)?;
    if comm.rank() == 1 {
        let watched = twin.clone();
        twin.stream().run(move || eventually("the others give up", || watched.check().is_err()))?;
    }
    let error = expect_error(twin.barrier(), ErrorKind::Timeout, &["held up by earlier work"]);
    assert_eq!(error.ranks(), [1]);
    comm.barrier()
}

fn a_long_queue_of_calls_that_move_has_no_timeout(comm: &Communicator) -> Result<()> {
    let (twin, mut buffer) = (impatient(comm)?, comm.device().upload(&[1])?);
    for _ in 0..12 {
        delay(twin.stream(), BRIEFLY / 4)?;
        twin.all_reduce(&mut buffer, Sum)?;
    }
    // This is the first of its kind, but has not begun until all those are done.
    let mut echo = comm.device().zeros::<i32>(1)?;
    twin.batch(|batch| {
        batch.send(&buffer, 1 - comm.rank()).and(batch.recv(&mut echo, 1 - comm.rank()))
    })?;
    assert_eq!(echo.to_vec()?, [1 << 12]);
    Ok(())
}

fn a_receive_may_be_exempt_from_the_timeout(comm: &Communicator) -> Result<()> {
    let (twin, mut job) = (impatient(comm)?, comm.device().upload(&[7 * comm.rank() as i32])?);
    if comm.rank() == 0 {
        twin.without_timeout().recv(&mut job, 1)?;
    } else {
        std::thread::sleep(3 * BRIEFLY);
        twin.send(&job, 0)?;
    }
    twin.all_reduce(&mut job, Sum)?;
    assert_eq!(job.to_vec()?, [14]);
    // It still ends when its sender goes.
    if let Some(twin) = Some(twin).filter(|_| comm.rank() == 0) {
        expect_error(twin.without_timeout().recv(&mut [0], 1), ErrorKind::PeerLeft, &["rank 1"]);
    }
    Ok(())
}

fn every_ranks_last_calls_can_be_read(comm: &Communicator) -> Result<()> {
    let twin = comm.split(0)?;
    (1..=20).try_for_each(|len| twin.broadcast(&mut vec![0u8; len], 1))?;
    comm.barrier()?;
    let check = |history: Vec<ccl::Record>| {
        let ranks: Vec<_> = history.chunk_by(|a, b| a.rank == b.rank).collect();
        assert_eq!(ranks.len(), comm.world_size(), "{history:#?}");
        for (rank, records) in ranks.into_iter().enumerate() {
            assert!(records.iter().map(|record| record.seq).eq(5..=20));
            let (last, start) =
                (&records[15], format!("rank {rank}: #20 broadcast(20 × u8, root 1)"));
            assert!(last.to_string().starts_with(&format!("{start} at {}", file!())), "{last}");
            assert!(last.finished);
        }
    };
    check(twin.history());
    comm.barrier()?;
    if comm.rank() == 2 {
        twin.abort_handle().abort("to see");
    }
    eventually("every rank is told", || twin.check().is_err());
    let error = twin.check().unwrap_err();
    drop(twin);
    check(error.history());
    let sent: Error = serde_json::from_value(serde_json::json!(error)).expect("an error");
    check(sent.history());
    comm.barrier()
}

fn a_late_rank_gets_an_error_and_no_result_from_an_aborted_call(comm: &Communicator) -> Result<()> {
    let (twin, last) = (comm.split(0)?.on(&comm.device().new_stream()?), comm.world_size() - 1);
    let mut buffer = comm.device().upload(&[1.0f32; 1024])?;
    comm.barrier()?;
    if comm.rank() == last {
        delay(twin.stream(), BRIEFLY / 2)?;
    }
    let queued = twin.all_reduce(&mut buffer, Sum);
    if comm.rank() == 0 {
        pause();
        twin.abort_handle().abort("enough");
    }
    match queued.and_then(|()| buffer.to_vec()) {
        Ok(sums) => assert_eq!(sums, [comm.world_size() as f32; 1024]),
        Err(error) => assert!(error.to_string().contains("enough"), "{error}"),
    }
    eventually("every rank is told", || twin.check().is_err());
    comm.barrier()
}

/// Blocks in a call that no other rank makes, until it is aborted.
fn block_until_aborted(comm: &Communicator) {
    let error =
        expect_error(comm.all_reduce(&mut [1.0f32; 4], Sum), ErrorKind::Aborted, &["enough"]);
    assert_stays(comm, &error);
}

/// Makes it likely that another thread has blocked. The outcome is the same if it has not.
fn pause() {
    std::thread::sleep(Duration::from_millis(30));
}

fn four_threads_abort_one_blocked_communicator(comm: &Communicator) -> Result<()> {
    let twin = comm.split(0)?;
    comm.barrier()?;
    if comm.rank() == 0 {
        std::thread::scope(|scope| {
            for handle in [(); 4].map(|()| twin.abort_handle()) {
                scope.spawn(move || {
                    pause();
                    handle.abort("enough");
                });
            }
            block_until_aborted(&twin);
        });
    } else {
        let error = expect_error(twin.recv(&mut [0], 0), ErrorKind::PeerFailed, &["enough"]);
        assert_eq!(error.ranks(), [0]);
    }
    comm.barrier()
}

fn two_blocked_communicators_are_aborted_in_either_order(comm: &Communicator) -> Result<()> {
    for order in [[0, 1], [1, 0]] {
        let twins = [comm.split(0)?, comm.split(0)?];
        comm.barrier()?;
        if comm.rank() == 0 {
            std::thread::scope(|scope| {
                twins.iter().for_each(|twin| drop(scope.spawn(|| block_until_aborted(twin))));
                for index in order {
                    pause();
                    twins[index].abort_handle().abort("enough");
                }
            });
        }
        comm.barrier()?;
    }
    Ok(())
}
