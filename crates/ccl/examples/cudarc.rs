//! Embedding in an engine that uses cudarc: its buffers and its stream, with no copy and no
//! `unsafe`.
//!
//! `cargo run -p ccl-runtime --features nccl --example cudarc`

use ccl::ReduceOp::Sum;
use ccl::cudarc::driver::CudaContext;
use ccl::{Backend, Communicator, Error, Result, Stream};

fn rank_main(comm: &Communicator) -> Result<Vec<f32>> {
    // What the engine already has.
    let context = CudaContext::new(comm.device().ordinal()).map_err(Error::other)?;
    let stream = context.new_stream().map_err(Error::other)?;
    let mut x = stream.clone_htod(&[comm.rank() as f32, 1.0]).map_err(Error::other)?;

    // The collective is queued on the engine's stream, in order with its kernels.
    let comm = comm.on(&Stream::from_cudarc(comm.device(), &stream)?);
    // The barriers are for threads that share a GPU: there, an allocation or a free on one rank
    // would wait for the other's collective.
    comm.barrier()?;
    comm.all_reduce(&mut x, Sum)?;
    comm.synchronize()?;

    let sum = stream.clone_dtoh(&x).map_err(Error::other)?;
    comm.barrier()?;
    Ok(sum)
}

fn main() -> Result<()> {
    let launch = ccl::launch().backend(Backend::named("nccl")?).workers(2).share_devices(true);
    for (rank, sum) in launch.threads(rank_main)?.iter().enumerate() {
        println!("rank {rank} has {sum:?}");
    }
    Ok(())
}
