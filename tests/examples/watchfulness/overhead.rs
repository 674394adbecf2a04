//! The host time of a call through `ccl`, against that of NCCL's own call and one event record.
//!
//! Each rank has a second, bare communicator of the same library, and the two take turns.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::Instant;

use ccl::ReduceOp::Sum;
use ccl::{AsBuffer, Communicator, DType, Error, Launch, RawBufferMut, Result, Task};
use libloading::Library;

use crate::summary;

pub static TIME: Task<(), Vec<[f64; 3]>> = Task::new("overhead", time);

/// Calls between two synchronisations, and how many such bursts there are of each kind.
const BURST: usize = 24;
const ROUNDS: usize = 24;
const LEN: usize = 256;

type Handle = *mut c_void;

#[derive(Clone, Copy)]
#[repr(C)]
struct Id([u8; 128]);

pub fn measure(launch: Launch) -> Result<()> {
    let rounds = launch.processes(&TIME, &())?.concat();
    let median = |of: &dyn Fn(&[f64; 3]) -> f64| summary(rounds.iter().map(of).collect())[0];
    println!("overhead: ncclAllReduce and an event record take {:.2} µs", median(&|it| it[0]));
    for (index, what) in [(1, "an engine's memory"), (2, "a Buffer")] {
        let (time, more) = (median(&|it| it[index]), median(&|it| it[index] - it[0]));
        println!("overhead: all_reduce on {what} takes {time:.2} µs, {more:+.2} in the same round");
    }
    Ok(())
}

/// For each round, the median microseconds of a bare call, of ours on foreign memory and of ours
/// on a buffer. The dtype is one that our own kernels leave to the vendor.
fn time(comm: &Communicator, (): ()) -> Result<Vec<[f64; 3]>> {
    let (device, stream) = (comm.device(), comm.stream().as_raw());
    let (foreign, mut buffer) = (device.zeros::<i32>(LEN)?, device.zeros::<i32>(LEN)?);
    let memory = foreign.as_raw().as_ptr().cast_mut();
    let mut libraries = device.backend().libraries().into_iter().flatten();
    let nccl =
        libraries.find(|it| it.name == "NCCL").ok_or_else(|| Error::other("it needs NCCL"))?;
    // SAFETY: the functions have these types in cuda.h and nccl.h, the memory and the stream
    // outlive the calls, and no other thread of this worker reads the environment just now.
    unsafe {
        let open = |path: &std::path::Path| Library::new(path).map_err(Error::other);
        let (cuda, nccl) = (open("libcuda.so.1".as_ref())?, open(&nccl.path)?);
        macro_rules! function {
            ($library:ident.$name:ident($($argument:ty),*)) => {
                *$library
                    .get::<unsafe extern "C" fn($($argument),*) -> c_int>(stringify!($name))
                    .map_err(Error::other)?
            };
        }
        let all_reduce =
            function!(nccl.ncclAllReduce(Handle, Handle, usize, c_int, c_int, Handle, Handle));
        let record = function!(cuda.cuEventRecord(Handle, Handle));
        let (mut context, mut event, mut bare, mut id) =
            (null_mut(), null_mut(), null_mut(), Id([0; 128]));
        check(function!(cuda.cuDevicePrimaryCtxRetain(*mut Handle, c_int))(
            &mut context,
            device.ordinal() as c_int,
        ))?;
        check(function!(cuda.cuCtxSetCurrent(Handle))(context))?;
        // Without timing, as ours are.
        check(function!(cuda.cuEventCreate(*mut Handle, u32))(&mut event, 2))?;
        // Ranks that share a GPU must seem to be on different hosts.
        std::env::set_var("NCCL_HOSTID", format!("bare-{}", comm.rank()));
        check(function!(nccl.ncclGetUniqueId(*mut Id))(&mut id))?;
        comm.broadcast(&mut id.0, 0)?;
        let (rank, world_size) = (comm.rank() as c_int, comm.world_size() as c_int);
        check(function!(nccl.ncclCommInitRank(*mut Handle, c_int, Id, c_int))(
            &mut bare, world_size, id, rank,
        ))?;

        let burst = |call: &mut dyn FnMut() -> Result<()>| {
            let timed = |_| {
                let started = Instant::now();
                call().map(|()| started.elapsed().as_secs_f64() * 1e6)
            };
            let times = (0..BURST).map(timed).collect::<Result<_>>()?;
            comm.stream().synchronize().map(|()| summary(times)[0])
        };
        let round = |_| {
            Ok([
                burst(&mut || {
                    check(
                        all_reduce(memory, memory, LEN, 2, 0, bare, stream) | record(event, stream),
                    )
                })?,
                burst(&mut || {
                    comm.all_reduce(&mut RawBufferMut::new(device, memory, LEN, DType::I32), Sum)
                })?,
                burst(&mut || comm.all_reduce(&mut buffer, Sum))?,
            ])
        };
        let rounds = (0..ROUNDS).map(round).collect();
        check(function!(nccl.ncclCommAbort(Handle))(bare))?;
        rounds
    }
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::other(format!("a bare call returned {status}"))) }
}
