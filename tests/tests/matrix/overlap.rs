//! Overlap: work on a side stream, and every way in which its handle can end.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ccl::ReduceOp::Sum;
use ccl::{Communicator, Error, ErrorKind, Overlap, Result};
use ccl_tests::model::{self, Kind, Staged, Step};
use ccl_tests::runner::Case;
use ccl_tests::{case, delay, eventually, expect_error, ramp, ramp_sum};

use crate::streams::{DELAY, GATED, delay_and_flag, hold};

pub fn cases() -> Vec<Case> {
    let pairs = [
        case!(the_side_follows_its_origin),
        case!(each_way_of_joining_holds_back_the_stream),
        case!(the_origin_goes_on_while_the_side_is_held).cpu_only(GATED),
        case!(a_leaked_overlap_keeps_and_orders_its_buffers),
        case!(extras_live_until_the_work_is_done),
        case!(an_overlap_refuses_host_slices),
        case!(an_overlap_that_returns_an_error_is_joined),
        case!(the_side_stream_is_reused_and_can_be_chosen),
        case!(the_handle_answers_for_the_work_that_it_followed),
        case!(a_failure_comes_back_from_the_handle),
    ];
    let pairs = pairs.map(|case| case.worlds(&[2]));
    [case!(every_collective_can_overlap)].into_iter().chain(pairs).collect()
}

const LEN: usize = 5000;

fn every_collective_can_overlap(comm: &Communicator) -> Result<()> {
    let mut staged = model::stage(comm, Step::every_form(300))?;
    let pending = staged.iter_mut().map(|staged| comm.overlap(|side| staged.issue(side)));
    let pending = pending.collect::<Result<Vec<_>>>()?;
    let last = comm.overlap(Communicator::barrier)?;
    last.synchronize()?;
    for pending in pending.into_iter().rev() {
        assert!(pending.is_complete()?);
        pending.join()?;
    }
    staged.iter().try_for_each(Staged::verify)
}

fn the_side_follows_its_origin(comm: &Communicator) -> Result<()> {
    let origin = comm.on(&comm.device().new_stream()?);
    let passed = delay_and_flag(origin.stream())?;
    let check = move || assert!(passed.load(Ordering::Relaxed), "the side overtook its origin");
    origin.overlap(|side| side.stream().run(check))?.synchronize()
}

fn each_way_of_joining_holds_back_the_stream(comm: &Communicator) -> Result<()> {
    let third = comm.device().new_stream()?;
    for origin in [comm, &comm.on(&comm.device().new_stream()?)] {
        for way in ["join", "drop", "join_into", "synchronize", "poll"] {
            let mut passed = Arc::default();
            let flag = |side: &Communicator| delay_and_flag(side.stream()).map(|it| passed = it);
            let (pending, mut stream) = (origin.overlap(flag)?, origin.stream());
            match way {
                "join" => pending.join()?,
                "drop" => drop(pending),
                "join_into" => pending.join_into(&third).map(|()| stream = &third)?,
                "synchronize" => pending.synchronize().map(|()| stream = &third)?,
                _ => {
                    eventually("it is complete", || pending.is_complete().unwrap());
                    stream = &third;
                }
            }
            stream.run(move || assert!(passed.load(Ordering::Relaxed), "{way} did not wait"))?;
            stream.synchronize()?;
        }
    }
    Ok(())
}

fn the_origin_goes_on_while_the_side_is_held(comm: &Communicator) -> Result<()> {
    let (twin, gate) = (comm.split(0)?, hold(&comm.side_stream()?)?);
    let mut staged = Staged::new(comm, Step::new(Kind::AllGather, LEN))?;
    let pending = comm.overlap(|side| staged.issue(side).and(side.barrier()))?;
    model::check(&twin, [Step::new(Kind::AllReduce, 100)])?;
    assert!(!pending.is_complete()?);
    drop(gate);
    pending.join()?;
    staged.verify()
}

/// Overlaps `work` after a delay.
fn late(comm: &Communicator, work: impl FnOnce(&Communicator) -> Result<()>) -> Result<Overlap> {
    comm.overlap(|side| delay(side.stream(), 2 * DELAY).and_then(|()| work(side)))
}

fn a_leaked_overlap_keeps_and_orders_its_buffers(comm: &Communicator) -> Result<()> {
    let device = comm.device();
    let (input, mut output) = (device.upload(&ramp(comm.rank(), LEN))?, device.zeros::<i32>(LEN)?);
    std::mem::forget(late(comm, |side| side.all_reduce_into(&input, &mut output, Sum))?);
    drop(input);
    let fresh = device.upload(&[-7; LEN])?;
    assert!(output.to_vec()? == ramp_sum(0..2, LEN) && fresh.to_vec()? == [-7; LEN]);
    Ok(())
}

fn extras_live_until_the_work_is_done(comm: &Communicator) -> Result<()> {
    let (origin, witness) = (comm.on(&comm.device().new_stream()?), Arc::new(()));
    let weak = Arc::downgrade(&witness);
    let watch = weak.clone();
    let check = move || assert!(watch.strong_count() > 0, "the extra went before the work");
    let mut pending = late(&origin, |side| side.stream().run(check))?;
    pending.keep(witness);
    pending.join()?;
    eventually("the extra is dropped", || weak.strong_count() == 0);
    origin.stream().synchronize()
}

fn an_overlap_refuses_host_slices(comm: &Communicator) -> Result<()> {
    let alone = comm.overlap(|side| side.all_reduce(&mut [1.0f32], Sum));
    let mut slice = [0u8];
    let batched = comm.overlap(|side| side.batch(|batch| batch.broadcast(&mut slice, 0)));
    let (mut x, mut residual) = (comm.device().zeros::<f32>(1)?, [0.0f32]);
    let fused =
        comm.overlap(|side| side.all_reduce_rms_norm(&mut x, &mut residual, &[1.0f32], 0.1));
    for outcome in [alone, batched, fused] {
        expect_error(outcome, ErrorKind::InvalidArgument, &["a host slice", "overlap"]);
    }
    comm.barrier()
}

fn an_overlap_that_returns_an_error_is_joined(comm: &Communicator) -> Result<()> {
    let mut passed = Arc::default();
    let outcome = comm.overlap(|side| {
        passed = delay_and_flag(side.stream())?;
        Err(Error::other("on purpose"))
    });
    expect_error(outcome, ErrorKind::Other, &["on purpose"]);
    comm.stream().synchronize()?;
    assert!(passed.load(Ordering::Relaxed));
    Ok(())
}

fn the_side_stream_is_reused_and_can_be_chosen(comm: &Communicator) -> Result<()> {
    let (mut chooser, urgent) = (comm.clone(), comm.device().new_high_priority_stream()?);
    let usual = comm.side_stream()?;
    chooser.set_side_stream(&urgent)?;
    assert!(usual != *comm.stream() && chooser.side_stream()? == urgent);
    for (comm, expected) in [(comm, &usual), (&chooser.on(comm.stream()), &urgent), (comm, &usual)]
    {
        let mut staged = Staged::new(comm, Step::new(Kind::AllReduce, 100))?;
        let pending = comm.overlap(|side| {
            assert!(side.stream() == expected);
            side.overlap(|nested| staged.issue(nested))?.join()
        });
        pending?.join().and_then(|()| staged.verify())?;
    }
    Ok(())
}

fn the_handle_answers_for_the_work_that_it_followed(comm: &Communicator) -> Result<()> {
    let origin = comm.on(&comm.device().new_stream()?);
    origin.stream().run(|| panic!("on purpose"))?;
    expect_error(origin.overlap(|_| Ok(()))?.synchronize(), ErrorKind::Panic, &["on purpose"]);
    // The side stream still has that failure, which is not this overlap's.
    comm.overlap(Communicator::barrier)?.synchronize()?;
    expect_error(comm.side_stream()?.synchronize(), ErrorKind::Panic, &["on purpose"]);
    Ok(())
}

fn a_failure_comes_back_from_the_handle(comm: &Communicator) -> Result<()> {
    let (twin, mut buffer) = (comm.split(0)?, comm.device().zeros::<f32>(4)?);
    comm.barrier()?;
    if comm.rank() == 0 {
        // It borrows the side stream of `comm`, which must not keep the failure.
        let pending = comm.overlap(|side| twin.on(side.stream()).all_reduce(&mut buffer, Sum))?;
        twin.abort_handle().abort("enough");
        let error = expect_error(pending.synchronize(), ErrorKind::Aborted, &["enough"]);
        assert_eq!(pending.is_complete(), Err(error.clone()));
        let joined = pending.join().and_then(|()| comm.stream().synchronize());
        assert_eq!((joined, buffer.to_vec()), (Err(error.clone()), Err(error.clone())));
        assert_eq!(comm.side_stream()?.synchronize(), Err(error));
    }
    comm.overlap(Communicator::barrier)?.synchronize()
}
