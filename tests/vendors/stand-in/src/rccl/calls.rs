//! The exported collectives, send and receive.

use super::comm::call_on;
use super::op::{Args, Kind, Op};
use super::*;

/// Exports functions whose last arguments are a communicator and a stream.
macro_rules! operations {
    ($($name:ident($($arg:ident: $type:ty),*) = $kind:ident;)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($arg: $type,)* comm: Handle, stream: Handle) -> Status {
            #[allow(clippy::needless_update, reason = "only ncclReduce has every argument")]
            let args = Args { $($arg,)* stream, ..Args::default() };
            call_on(stringify!($name), comm, |comm, fault| {
                group::add(comm, Op::new(comm, Kind::$kind, args, fault))
            })
        }
    )*};
}

operations! {
    ncclAllReduce(from: usize, to: usize, count: usize, dtype: i32, reduction: i32) = AllReduce;
    ncclReduce(from: usize, to: usize, count: usize, dtype: i32, reduction: i32, peer: i32)
        = Reduce;
    ncclReduceScatter(from: usize, to: usize, count: usize, dtype: i32, reduction: i32)
        = ReduceScatter;
    ncclBroadcast(from: usize, to: usize, count: usize, dtype: i32, peer: i32) = Broadcast;
    ncclAllGather(from: usize, to: usize, count: usize, dtype: i32) = AllGather;
    ncclGather(from: usize, to: usize, count: usize, dtype: i32, peer: i32) = Gather;
    ncclScatter(from: usize, to: usize, count: usize, dtype: i32, peer: i32) = Scatter;
    ncclAllToAll(from: usize, to: usize, count: usize, dtype: i32) = AllToAll;
    ncclSend(from: usize, count: usize, dtype: i32, peer: i32) = Send;
    ncclRecv(to: usize, count: usize, dtype: i32, peer: i32) = Recv;
}
