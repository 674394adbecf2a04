//! cudarc's slices, views and streams as arguments.

use ccl::ReduceOp::Sum;
use ccl::cudarc::driver::CudaContext;
use ccl::{Communicator, Error, Result, Stream};
use ccl_tests::runner::{Case, Target};
use ccl_tests::{case, delay, ramp, ramp_sum};

pub fn cases() -> Vec<Case> {
    vec![case!(cudarc_memory_is_ordered_on_its_own_stream_and_on_ours).targets(&[Target::Nccl])]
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
