//! Calls that cannot succeed end in an error that says why. Each breaks a split of its own.

use std::time::Duration;

use ccl::ReduceOp::{Max, Sum};
use ccl::{Communicator, DType, Error, ErrorKind, Result};
use ccl_tests::model::{self, Kind, Memory, Staged, Step};
use ccl_tests::runner::Case;
use ccl_tests::{case, expect_error};

const UNCHECKED: &str = "the vendors do not compare calls across ranks";
const UNWATCHED: &str = "the vendors do not say which rank is missing";

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(differing_calls_are_a_mismatch_on_every_rank).cpu_only(UNCHECKED),
        case!(differing_empty_calls_are_a_mismatch).cpu_only(UNCHECKED),
        case!(differing_uneven_counts_are_a_mismatch).cpu_only(UNCHECKED),
        case!(an_uneven_all_to_all_names_the_pair_that_disagrees).cpu_only(UNCHECKED),
        case!(a_failed_input_fails_the_communicator_that_was_to_send_it).cpu_only(UNCHECKED),
        case!(a_queued_mismatch_comes_back_from_buffer_and_stream).cpu_only(UNCHECKED),
        case!(a_receive_of_another_size_is_an_error).cpu_only(UNCHECKED),
        case!(a_peer_that_leaves_is_named).cpu_only(UNWATCHED),
        case!(a_timeout_names_the_absent_rank).cpu_only(UNWATCHED),
        case!(four_threads_abort_one_blocked_communicator),
        case!(two_blocked_communicators_are_aborted_in_either_order).worlds(&[2]),
    ];
    cases.map(Case::with_peers).into()
}

/// Checks that `comm` keeps returning `error`.
fn assert_stays(comm: &Communicator, error: &Error) {
    for again in [comm.check(), comm.barrier(), comm.all_reduce(&mut [1], Sum), comm.synchronize()]
    {
        assert_eq!(again.as_ref(), Err(error));
    }
}

/// The last rank takes the step `odd` and the others `usual`; every error must show `phrases`.
fn mismatch(comm: &Communicator, usual: Step, odd: Step, phrases: &[&str]) -> Result<()> {
    let (twin, last) = (comm.split(0)?, comm.world_size() - 1);
    let step = if comm.rank() == last { odd } else { usual };
    let mut staged = Staged::new(&twin, Step { memory: Memory::Host, ..step })?;
    let error = expect_error(staged.call()?.issue(&twin), ErrorKind::Mismatch, phrases);
    assert!(error.ranks().contains(&last), "{error} blames {:?}", error.ranks());
    assert_stays(&twin, &error);
    staged.verify_untouched()
}

fn differing_calls_are_a_mismatch_on_every_rank(comm: &Communicator) -> Result<()> {
    for count in [1000, 100_000] {
        let sum = Step::new(Kind::AllReduce, count);
        let (half, broadcast) =
            (Step { dtype: DType::F16, ..sum }, Step::new(Kind::Broadcast, count));
        let counts = [count, count - 2].map(|count| format!("{count} × f32"));
        mismatch(comm, sum, Step { count: count - 2, ..sum }, &[&counts[0], &counts[1]])?;
        mismatch(comm, half, Step { dtype: DType::BF16, ..sum }, &["× f16", "× bf16"])?;
        mismatch(comm, sum, Step { op: Max, ..sum }, &["sum", "max"])?;
        mismatch(comm, sum, broadcast, &["all_reduce(", "broadcast("])?;
        mismatch(comm, broadcast, Step { root: 1, ..broadcast }, &["root 0", "root 1"])?;
    }
    // The two sides would choose different algorithms.
    let (small, large) = (Step::new(Kind::AllReduce, 2), Step::new(Kind::AllReduce, 300_000));
    mismatch(comm, small, large, &["(2 × f32", "(300000 × f32"])
}

fn differing_empty_calls_are_a_mismatch(comm: &Communicator) -> Result<()> {
    let empty = Step::new(Kind::Gather, 0);
    mismatch(comm, empty, Step { count: 1, ..empty }, &["(0 × f32", "(1 × f32"])?;
    mismatch(comm, empty, Step { root: 1, ..empty }, &["root 0", "root 1"])?;
    mismatch(comm, empty, Step::new(Kind::AllToAll, 0), &["gather(", "all_to_all("])
}

fn differing_uneven_counts_are_a_mismatch(comm: &Communicator) -> Result<()> {
    for kind in [Kind::AllGatherV, Kind::ReduceScatterV, Kind::AllToAllV] {
        // With this seed, rank 0 and the last rank always exchange something.
        let usual = Step { seed: 2, ..Step::new(kind, 10) };
        let twin = comm.split(0)?;
        let count = if comm.rank() == 0 { 20 } else { 10 };
        let mut staged = Staged::new(&twin, Step { count, ..usual })?;
        let error = expect_error(staged.call()?.issue(&twin), ErrorKind::Mismatch, &["_v"]);
        assert_stays(&twin, &error);
        staged.verify_untouched()?;
    }
    Ok(())
}

fn an_uneven_all_to_all_names_the_pair_that_disagrees(comm: &Communicator) -> Result<()> {
    let (twin, world) = (comm.split(0)?, comm.world_size());
    let (sends, mut recvs) = (vec![comm.rank(); world], (0..world).collect::<Vec<_>>());
    recvs[1] += usize::from(comm.rank() == 0);
    let (input, mut output) = (vec![1; comm.rank() * world], vec![0; recvs.iter().sum()]);
    let outcome = twin.all_to_all_v(&input, &sends, &mut output, &recvs);
    let words = ["rank 1 sends 1 × i32 to rank 0, which expects 2"];
    assert_eq!(expect_error(outcome, ErrorKind::Mismatch, &words).ranks(), [0, 1]);
    Ok(())
}

fn a_failed_input_fails_the_communicator_that_was_to_send_it(comm: &Communicator) -> Result<()> {
    let (first, second) = (comm.split(0)?.on(&comm.device().stream()?), comm.split(0)?);
    let mut buffer = comm.device().zeros::<f32>(comm.rank() + 1)?;
    comm.barrier()?;
    first.all_reduce(&mut buffer, Sum)?;
    let error = expect_error(second.all_reduce(&mut buffer, Sum), ErrorKind::Mismatch, &[]);
    assert_stays(&second, &error);
    Ok(())
}

fn a_queued_mismatch_comes_back_from_buffer_and_stream(comm: &Communicator) -> Result<()> {
    let twin = comm.split(0)?.on(&comm.device().stream()?);
    let mut buffer = comm.device().zeros::<f32>(if comm.rank() == 0 { 998 } else { 1000 })?;
    twin.all_reduce(&mut buffer, Sum)?;
    let error = expect_error(buffer.to_vec(), ErrorKind::Mismatch, &["998", "1000", file!()]);
    assert_eq!(twin.stream().synchronize().as_ref(), Err(&error));
    assert_stays(&twin, &error);
    buffer.copy_from_slice(&vec![1.0; buffer.len()])?;
    assert_eq!(buffer.to_vec()?[0], 1.0);
    Ok(())
}

fn a_receive_of_another_size_is_an_error(comm: &Communicator) -> Result<()> {
    for (sent, expected) in [(8, 4), (8, 16), (8, 0), (200_000, 100_000)] {
        let (twin, mut room) = (comm.split(0)?, vec![-1; sent + 16]);
        if comm.rank() == 0 {
            // A short send may be over before its receive begins.
            let outcome = twin.send(&vec![5; sent], 1).and_then(|()| twin.barrier());
            expect_error(outcome, ErrorKind::Mismatch, &[]);
        } else if comm.rank() == 1 {
            let sizes = [sent, expected].map(|len| format!("{len} × i32"));
            let outcome = twin.recv(&mut room[..expected], 0);
            assert_stays(
                &twin,
                &expect_error(outcome, ErrorKind::Mismatch, &[&sizes[0], &sizes[1]]),
            );
            assert!(room.iter().all(|&x| x == -1), "a refused message was written");
        }
        comm.barrier()?;
    }
    Ok(())
}

fn a_peer_that_leaves_is_named(comm: &Communicator) -> Result<()> {
    let last = comm.world_size() - 1;
    type Wait<'a> = &'a dyn Fn(&Communicator) -> Result<()>;
    let waits: [Wait; 3] = [
        &|twin| twin.all_reduce(&mut [1.0f32; 4], Sum),
        &|twin| twin.recv(&mut [0u8; 4], last),
        &|twin| twin.send(&vec![0u8; 4 << 20], last),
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

fn a_timeout_names_the_absent_rank(comm: &Communicator) -> Result<()> {
    let (twin, absent) = (comm.split(0)?.on(&comm.device().stream()?), comm.world_size() / 2);
    let mut buffer = comm.device().zeros::<f32>(4)?;
    // Only rank 0 is impatient, so that a rank which is merely slow to be scheduled has time.
    if comm.rank() == 0 {
        twin.set_timeout(Duration::from_secs(1));
    }
    if comm.rank() != absent {
        let outcome = twin.all_reduce(&mut buffer, Sum).and_then(|()| twin.synchronize());
        let error = expect_error(outcome, ErrorKind::Timeout, &[&format!("rank {absent}")]);
        assert_eq!(error.ranks(), [absent]);
        assert_stays(&twin, &error);
    }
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
    } else if comm.device().backend().name() == "cpu" {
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
