//! cudarc's slices, views and streams as arguments.

use ccl::ReduceOp::Sum;
use ccl::cudarc::driver::CudaContext;
use ccl::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use ccl::{Checks, Communicator, Error, ErrorKind, Result, Stream};
use ccl_tests::runner::{Case, Session, Target};
use ccl_tests::{case, delay, eventually, expect_error, meet, meet_in_store, ramp, ramp_sum};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(cudarc_memory_is_ordered_on_its_own_stream_and_on_ours),
        // Thread ranks share a context, in which one's capture and the other's allocations meet.
        case!(cudarc_memory_is_kept_when_a_capture_begins_during_its_call)
            .worlds(&[2])
            .sessions(&[Session::Process]),
    ];
    cases.map(|case| case.targets(&[Target::Nccl])).into()
}

fn cudarc_memory_is_ordered_on_its_own_stream_and_on_ours(comm: &Communicator) -> Result<()> {
    let (len, world) = (5000, comm.world_size());
    let context = CudaContext::new(comm.device().ordinal()).map_err(Error::other)?;
    let theirs = context.new_stream().map_err(Error::other)?;
    let borrowed = Stream::from_cudarc(comm.device(), &theirs)?;
    for stream in [&borrowed, comm.stream()] {
        let source = theirs.clone_htod(&ramp(comm.rank(), len)).map_err(Error::other)?;
        let mut input = theirs.alloc_zeros::<i32>(len).map_err(Error::other)?;
        let mut output = theirs.alloc_zeros::<i32>(len + 2).map_err(Error::other)?;
        // Thread ranks can share a context, whose allocations and pageable copies take turns. One
        // rank must not wait in such a call for a collective that another has yet to issue.
        comm.barrier()?;
        // The input is late on cudarc's stream, and the output on the call's.
        delay(&borrowed, std::time::Duration::from_millis(15))?;
        theirs.memcpy_dtod(&source, &mut input).map_err(Error::other)?;
        comm.on(stream).all_reduce_into(&input.slice(..), &mut output.slice_mut(1..=len), Sum)?;
        comm.on(stream).broadcast(&mut input, world - 1)?;
        borrowed.synchronize()?;
        let expected = [&[0], &ramp_sum(0..world, len)[..], &[0]].concat();
        assert!(theirs.clone_dtoh(&output).map_err(Error::other)? == expected);
        assert!(theirs.clone_dtoh(&input).map_err(Error::other)? == ramp(world - 1, len));
        // Freeing may wait for the device, which thread ranks can share.
        comm.barrier()?;
    }
    Ok(())
}

/// Strict checks keep rank 0 inside its call until rank 1 makes it too. Meanwhile another thread of
/// rank 0 tries to capture the call's stream, and then has cudarc capture the slice's.
fn cudarc_memory_is_kept_when_a_capture_begins_during_its_call(comm: &Communicator) -> Result<()> {
    let (len, twin) = (5000, comm.split(0)?.on(&comm.device().new_stream()?));
    let context = CudaContext::new(comm.device().ordinal()).map_err(Error::other)?;
    let theirs = context.new_stream().map_err(Error::other)?;
    let mut slice = theirs.clone_htod(&ramp(comm.rank(), len)).map_err(Error::other)?;
    theirs.synchronize().map_err(Error::other)?;
    twin.set_checks(if comm.rank() == 0 { Checks::Strict } else { Checks::Background });
    meet(comm)?;
    if comm.rank() == 1 {
        meet_in_store(comm)?;
        // The work is still running when rank 0 comes to give the slice back.
        delay(twin.stream(), std::time::Duration::from_millis(200))?;
        twin.broadcast(&mut slice, 1)?;
    } else {
        std::thread::scope(|scope| {
            let call = scope.spawn(|| twin.broadcast(&mut slice, 1));
            let is_in_call = || twin.history().iter().any(|it| it.call.contains("broadcast"));
            eventually("the call has taken the slice", is_in_call);
            let ours = twin.stream().capture(|| Ok(()));
            let begun = theirs.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
            meet_in_store(comm)?;
            let called = call.join().expect("the call does not panic");
            // It fails if the call has made the captured stream wait for its work.
            let ended = theirs.end_capture(CUgraphInstantiate_flags(0));
            expect_error(ours, ErrorKind::InvalidArgument, &["another thread is using the stream"]);
            begun.and(ended).map_err(Error::other)?;
            called
        })?;
    }
    assert!(theirs.clone_dtoh(&slice).map_err(Error::other)? == ramp(1, len));
    twin.synchronize().and(meet(comm))
}
