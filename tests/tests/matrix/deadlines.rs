//! Calls that have a timeout of their own, in place of their communicator's.

use std::time::Duration;

use ccl::ReduceOp::Sum;
use ccl::{Communicator, ErrorKind, Result};
use ccl_tests::runner::Case;
use ccl_tests::{case, eventually, expect_error, meet_in_store};

use crate::graphs::{capture, retire};

pub fn cases() -> Vec<Case> {
    vec![
        case!(a_shorter_timeout_names_the_late_rank).worlds(&[3]),
        case!(a_longer_timeout_outlasts_the_communicators).worlds(&[2]),
        case!(a_graph_keeps_the_timeout_of_its_calls).worlds(&[2]),
        case!(a_new_timeout_reaches_a_call_that_is_under_way).worlds(&[2]),
    ]
}

const SECOND: Duration = Duration::from_secs(1);

/// Returns a communicator on a stream of its own.
fn queued_twin(comm: &Communicator) -> Result<Communicator> {
    Ok(comm.split(0)?.on(&comm.device().new_stream()?))
}

fn a_shorter_timeout_names_the_late_rank(comm: &Communicator) -> Result<()> {
    for twin in [comm.split(0)?, queued_twin(comm)?] {
        let mut buffer = comm.device().zeros::<f32>(4)?;
        meet_in_store(comm)?;
        if comm.rank() == 1 {
            eventually("the late rank is told", || twin.check().is_err());
        } else {
            // Ranks need not agree on a call's timeout.
            let own = if comm.rank() == 0 { twin.with_timeout(SECOND / 2) } else { twin.clone() };
            let result = own.all_reduce(&mut buffer, Sum).and_then(|()| twin.synchronize());
            let words = ["all_reduce #1 ", file!(), "after 500ms", "rank 1 has not arrived"];
            assert_eq!(expect_error(result, ErrorKind::Timeout, &words).ranks(), [1]);
            assert_eq!(own.timeout(), comm.timeout());
        }
        comm.barrier()?;
    }
    Ok(())
}

fn a_longer_timeout_outlasts_the_communicators(comm: &Communicator) -> Result<()> {
    for (twin, timeout) in [(comm.split(0)?, 60 * SECOND), (queued_twin(comm)?, Duration::MAX)] {
        let mut buffer = comm.device().upload(&[1; 4])?;
        meet_in_store(comm)?;
        if comm.rank() == 0 {
            twin.set_timeout(SECOND / 2);
        } else {
            std::thread::sleep(2 * SECOND);
        }
        twin.with_timeout(timeout).all_reduce(&mut buffer, Sum)?;
        assert_eq!(buffer.to_vec()?, [2; 4]);
        twin.set_timeout(comm.timeout());
    }
    Ok(())
}

fn a_graph_keeps_the_timeout_of_its_calls(comm: &Communicator) -> Result<()> {
    let (twin, mut buffer) = (queued_twin(comm)?, comm.device().upload(&[1; 4])?);
    let graph = capture(&twin, || twin.with_timeout(60 * SECOND).all_reduce(&mut buffer, Sum))?;
    if comm.rank() == 0 {
        twin.set_timeout(SECOND / 2);
    } else {
        std::thread::sleep(2 * SECOND);
    }
    graph.launch()?;
    assert_eq!(buffer.to_vec()?, [2; 4]);
    twin.set_timeout(comm.timeout());
    retire(&twin, graph)
}

fn a_new_timeout_reaches_a_call_that_is_under_way(comm: &Communicator) -> Result<()> {
    let (twin, mut buffer) = (queued_twin(comm)?, comm.device().zeros::<f32>(4)?);
    twin.side_stream()?;
    meet_in_store(comm)?;
    if comm.rank() == 0 {
        let pending = twin.overlap(|side| side.all_reduce(&mut buffer, Sum))?;
        assert!(!pending.is_complete()?);
        twin.set_timeout(SECOND / 2);
        eventually("the poll fails", || pending.is_complete().is_err());
        expect_error(pending.is_complete(), ErrorKind::Timeout, &["rank 1 has not arrived"]);
    } else {
        eventually("the late rank is told", || twin.check().is_err());
    }
    comm.barrier()
}
