//! Remote buffers, their collectives in 2 × 2 groups and over all workers, and pipelines.

use std::ops::Range;

use ccl::ErrorKind::InvalidArgument;
use ccl::ReduceOp::Sum;
use ccl::{AnyTask, Buffer, Remote, Result, Session, Task, Worker, Workers, bf16};
use ccl_tests::runner::{Case, Setting};
use ccl_tests::{case, expect_error, ramp, ramp_sum};

use super::{every_kind, plain};

pub fn cases() -> Vec<Case> {
    vec![
        every_kind(case!(launcher two_by_two_groups_run_each_collective_and_both_directions), &[4]),
        plain(case!(launcher buffers_of_any_size_are_copied_to_and_from_any_worker), &[2]),
        plain(case!(launcher a_refused_buffer_call_harms_no_other), &[4]),
    ]
}

pub static TASKS: &[&dyn AnyTask] = &[&DOUBLE, &THERE_AND_BACK];

static THERE_AND_BACK: Task<(), Vec<i32>> = Task::with_worker("there and back", there_and_back);
static DOUBLE: Task<(), (), &mut Buffer<u32>> = Task::with_worker("double", |_, (buffer, ())| {
    buffer.as_mut_slice().map(|values| values.iter_mut().for_each(|value| *value *= 2))
});

/// This length is a multiple of every number of ranks here.
const LEN: usize = 12;

/// Each stage reduces what it has, and passes it on; the last passes its result back.
fn there_and_back(worker: &Worker, (): ()) -> Result<Vec<i32>> {
    assert_eq!((worker.group_index(), worker.group_count()), (worker.rank() / 2, 2));
    let mut x = worker.device().upload(&ramp(worker.rank(), LEN))?;
    if worker.previous().is_some() {
        worker.recv_from_previous(&mut x)?;
    }
    worker.group().all_reduce(&mut x, Sum)?;
    if worker.next().is_some() {
        worker.send_to_next(&x)?;
        worker.recv_from_next(&mut x)?;
    } else {
        worker.send_to_previous(&x)?;
    }
    x.to_vec()
}

/// Returns a buffer that has each rank's ramp.
fn ramps(session: &Session) -> Result<Remote<Buffer<i32>>> {
    let buffer = session.zeros(LEN)?;
    for rank in session.ranks() {
        session.worker(rank)?.copy_from_slice(&buffer, &ramp(rank, LEN))?;
    }
    Ok(buffer)
}

fn two_by_two_groups_run_each_collective_and_both_directions(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.groups(2).session()?;
    check_collectives(&session, &session, 4)?;
    check_collectives(&session, &session.each_group(), 2)?;
    check_collectives(&session, &session.group(1)?, 2)?;

    let (input, forward, back) = (ramps(&session)?, session.zeros(LEN)?, session.zeros(LEN)?);
    session.synchronize()?;
    session.send_to_next(&input, &forward)?;
    session.send_to_previous(&input, &back)?;
    session.worker(1)?.send_to_next(&input, &input)?;
    for rank in 0..2 {
        assert_eq!([forward.to_vec(rank)?, back.to_vec(rank + 2)?], [[0; LEN]; 2]);
        assert_eq!(forward.to_vec(rank + 2)?, ramp(rank, LEN));
        assert_eq!(back.to_vec(rank)?, ramp(rank + 2, LEN));
    }
    assert_eq!([input.to_vec(2)?, input.to_vec(3)?], [ramp(2, LEN), ramp(1, LEN)]);

    let twice: Vec<_> = ramp_sum(0..2, LEN).iter().map(|sum| 2 * sum).collect();
    assert_eq!(session.call(&THERE_AND_BACK, ())?.fetch_all()?, vec![twice; 4]);
    drop((input, forward, back));
    session.shutdown(super::LONG_TIMEOUT)
}

/// Runs each collective on `workers`, among `size` ranks at a time, and checks every rank.
fn check_collectives(session: &Session, workers: &Workers, size: usize) -> Result<()> {
    let (root, part) = (size - 1, LEN / size);
    let [summed, reduced, broadcast, input] = [(); 4].map(|()| ramps(session));
    let (summed, reduced, broadcast, input) = (summed?, reduced?, broadcast?, input?);
    let (all, gathered) = (workers.zeros(LEN * size)?, workers.zeros(LEN * size)?);
    let (share, scattered) = (workers.zeros(part)?, workers.zeros(part)?);
    let exchanged = workers.zeros(LEN)?;
    // Freeing may wait for the device, which thread workers can share.
    session.synchronize()?;
    workers.all_reduce(&summed, Sum)?;
    workers.reduce(&reduced, Sum, root)?;
    workers.broadcast(&broadcast, root)?;
    workers.all_gather(&input, &all)?;
    workers.gather(&input, &gathered, root)?;
    workers.reduce_scatter(&input, &share, Sum)?;
    workers.scatter(&input, &scattered, root)?;
    workers.all_to_all(&input, &exchanged)?;
    session.synchronize()?;
    for rank in session.ranks() {
        if !workers.ranks().contains(&rank) {
            assert_eq!(summed.to_vec(rank)?, ramp(rank, LEN));
            continue;
        }
        let peers = rank / size * size..rank / size * size + size;
        let (is_root, mine) = (rank % size == root, rank % size * part..(rank % size + 1) * part);
        let (sum, roots) = (ramp_sum(peers.clone(), LEN), ramp(peers.start + root, LEN));
        let joined = |range: Range<usize>| -> Vec<_> {
            peers.clone().flat_map(|peer| ramp(peer, LEN)[range.clone()].to_vec()).collect()
        };
        assert_eq!(summed.to_vec(rank)?, sum);
        assert_eq!(reduced.to_vec(rank)?, if is_root { sum.clone() } else { ramp(rank, LEN) });
        assert_eq!(broadcast.to_vec(rank)?, roots);
        assert_eq!(all.to_vec(rank)?, joined(0..LEN));
        assert_eq!(
            gathered.to_vec(rank)?,
            if is_root { joined(0..LEN) } else { vec![0; LEN * size] }
        );
        assert_eq!(share.to_vec(rank)?, sum[mine.clone()]);
        assert_eq!(scattered.to_vec(rank)?, roots[mine.clone()]);
        assert_eq!(exchanged.to_vec(rank)?, joined(mine));
    }
    Ok(())
}

fn buffers_of_any_size_are_copied_to_and_from_any_worker(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.session()?;
    for len in [0, 1, 1 << 20] {
        let values: Vec<u32> = (0..2 * len).collect();
        let whole = session.worker(1)?.upload(&values)?;
        let (parts, back) = (session.zeros(len as usize)?, session.worker(0)?.zeros(values.len())?);
        session.scatter(&whole, &parts, 1)?;
        session.call(&DOUBLE, (&parts, ()))?;
        session.gather(&parts, &back, 0)?;
        assert!(back.to_vec(0)?.into_iter().eq(values.iter().map(|value| 2 * value)));
        assert!(whole.to_vec(1)? == values);
    }
    let halves = [bf16::ONE, bf16::MIN];
    assert_eq!(session.upload(&halves)?.to_vec(1)?, halves);
    assert_eq!(session.upload(&[true, false])?.to_vec(0)?, [true, false]);
    Ok(())
}

fn a_refused_buffer_call_harms_no_other(setting: &Setting) -> Result<()> {
    let session = setting.launch()?.groups(2).session()?;
    let (x, first) = (ramps(&session)?, session.group(0)?.zeros::<i32>(LEN)?);
    let refused = |result: Result<()>, words| drop(expect_error(result, InvalidArgument, &[words]));
    refused(session.all_reduce(&first, Sum), "is on ranks 0, 1, not on rank 3");
    refused(session.worker(0)?.all_reduce(&x, Sum), "not one worker");
    refused(session.each_group().scatter(&first, &x, 2), "no root 2");
    refused(session.all_to_all(&x, &x), "passed twice");
    refused(session.group(1)?.send_to_next(&x, &x), "no group");
    refused(first.to_vec(2).map(drop), "not on rank 2");
    refused(session.group(2).map(drop), "no group 2");

    session.copy_from_slice(&x, &[1, 2])?;
    refused(x.to_vec(0).map(drop), "48 bytes");
    // Only the root can see what is wrong here.
    session.scatter(&first, &x, 1)?;
    refused(x.to_vec(3).map(drop), "12 elements, not 4 × 12");
    refused(session.zeros::<f64>(usize::MAX)?.wait(), "more than memory");

    session.all_reduce(&x, Sum)?;
    assert_eq!(x.to_vec(2)?, ramp_sum(0..4, LEN));
    session.synchronize()
}
