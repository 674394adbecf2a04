//! The exported functions. Each is also exported under its profiling name, which begins with `p`.
//!
//! No exported function calls another, since the loader could bind such a call to the vendor's
//! library.

use std::ffi::{c_char, c_int, c_void};

use ccl::{OpKind, Result};

use crate::abi::{Config, DataType, Id, In, Out, RedOp, VERSION, non_negative};
use crate::call::{Arguments, Call};
use crate::handle::Handle;
use crate::status::{self, Status, misuse};
use crate::{group, lifecycle, memory};

type Source = *const c_void;
type Memory = *mut c_void;
type Stream = *mut c_void;

/// This symbol keeps `ccl` from mistaking this library for the vendor's.
#[unsafe(export_name = "cclIsNcclFrontEnd")]
static FRONT_END: u8 = 1;

/// Exports functions whose bodies do not panic.
macro_rules! export {
    ($(fn $name:ident($($arg:tt: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        const _: () = {
            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn plain($($arg: $type),*) -> $result { $body }
            #[unsafe(export_name = concat!("p", stringify!($name)))]
            unsafe extern "C" fn profiling($($arg: $type),*) -> $result { $body }
        };
    )*};
}

/// Exports functions that return the status of a `Result`.
macro_rules! fallible {
    ($(fn $name:ident($($arg:tt: $type:ty),*) = $body:expr;)*) => {
        export! {
            $(fn $name($($arg: $type),*) -> Status = status::guard(stringify!($name), || $body);)*
        }
    };
}

/// Exports operations. Their parameters are named as the fields of [`Arguments`], and are followed by
/// the communicator and the stream.
macro_rules! operations {
    ($(fn $name:ident($($arg:ident: $type:ty),*) = $kind:ident;)*) => {
        fallible! {$(
            fn $name($($arg: $type,)* comm: Handle, stream: Stream) = {
                #[allow(clippy::needless_update, reason = "ncclReduce has every argument")]
                let arguments = Arguments { $($arg,)* ..Arguments::UNUSED };
                // SAFETY: this function's caller keeps the contract of `nccl.h`.
                group::add_call(unsafe { Call::new(OpKind::$kind, arguments, comm, stream) })
            };
        )*}
    };
}

export! {
    fn ncclGetErrorString(status: c_int) -> *const c_char = status::describe(status);
    fn ncclGetLastError(_: Handle) -> *const c_char = status::last_error();
    fn ncclResetDebugInit() -> () = {};
}

fallible! {
    fn ncclGetVersion(out: Out<c_int>) = out.set(VERSION, "version");
    fn ncclGetUniqueId(out: Out<Id>) = lifecycle::unique_id(out);

    fn ncclCommInitRank(out: Out<Handle>, ranks: c_int, id: Id, rank: c_int) =
        lifecycle::init_rank(out, (rank, ranks), Ok(&[id]), In::NULL);
    fn ncclCommInitRankConfig(
        out: Out<Handle>, ranks: c_int, id: Id, rank: c_int, config: In<Config>
    ) = lifecycle::init_rank(out, (rank, ranks), Ok(&[id]), config);
    fn ncclCommInitRankScalable(
        out: Out<Handle>, ranks: c_int, rank: c_int, count: c_int, ids: In<Id>, config: In<Config>
    ) = {
        let ids = non_negative(count, "nId").and_then(|count| ids.slice(count, "commIds"));
        lifecycle::init_rank(out, (rank, ranks), ids, config)
    };
    fn ncclCommInitAll(out: Out<Handle>, count: c_int, devices: In<c_int>) =
        lifecycle::init_all(out, count, devices);
    fn ncclCommSplit(comm: Handle, color: c_int, key: c_int, out: Out<Handle>, config: In<Config>) =
        lifecycle::split(comm, (color, key), out, config);
    fn ncclCommShrink(
        comm: Handle, excluded: In<c_int>, count: c_int, out: Out<Handle>, config: In<Config>,
        flags: c_int
    ) = lifecycle::shrink(comm, (excluded, count), out, config, flags);
    fn ncclCommFinalize(comm: Handle) = lifecycle::finalize(comm);
    fn ncclCommDestroy(comm: Handle) = lifecycle::destroy(comm);
    fn ncclCommAbort(comm: Handle) = lifecycle::abort(comm);

    fn ncclCommGetAsyncError(comm: Handle, out: Out<Status>) =
        out.set(comm.get()?.progress().unwrap_or_else(|it| status::record(&it)), "asyncError");
    fn ncclCommCount(comm: Handle, out: Out<c_int>) =
        out.set(comm.get()?.open()?.comm.world_size() as c_int, "count");
    fn ncclCommUserRank(comm: Handle, out: Out<c_int>) =
        out.set(comm.get()?.open()?.comm.rank() as c_int, "rank");
    fn ncclCommCuDevice(comm: Handle, out: Out<c_int>) =
        out.set(comm.get()?.ordinal as c_int, "device");

    fn ncclGroupStart() = { group::start(); Ok(()) };
    fn ncclGroupEnd() = group::end();

    fn ncclMemAlloc(out: Out<Memory>, size: usize) = memory::alloc(out, size);
    fn ncclMemFree(start: Memory) = memory::free(start);
    fn ncclCommRegister(comm: Handle, buffer: Memory, _: usize, out: Out<Memory>) =
        memory::register(comm, buffer, out);
    fn ncclCommDeregister(comm: Handle, handle: Memory) = memory::deregister(comm, handle);
    fn ncclCommWindowRegister(comm: Handle, buffer: Memory, _: usize, out: Out<Memory>, _: c_int) =
        memory::register(comm, buffer, out);
    fn ncclCommWindowDeregister(comm: Handle, window: Memory) = memory::deregister(comm, window);
}

operations! {
    fn ncclAllReduce(send: Source, recv: Memory, count: usize, dtype: DataType, op: RedOp) =
        AllReduce;
    fn ncclReduce(
        send: Source, recv: Memory, count: usize, dtype: DataType, op: RedOp, root: c_int
    ) = Reduce;
    fn ncclReduceScatter(send: Source, recv: Memory, count: usize, dtype: DataType, op: RedOp) =
        ReduceScatter;
    fn ncclBroadcast(send: Source, recv: Memory, count: usize, dtype: DataType, root: c_int) =
        Broadcast;
    fn ncclAllGather(send: Source, recv: Memory, count: usize, dtype: DataType) = AllGather;
    fn ncclAlltoAll(send: Source, recv: Memory, count: usize, dtype: DataType) = AllToAll;
    // This is RCCL's spelling.
    fn ncclAllToAll(send: Source, recv: Memory, count: usize, dtype: DataType) = AllToAll;
    fn ncclGather(send: Source, recv: Memory, count: usize, dtype: DataType, root: c_int) = Gather;
    fn ncclScatter(send: Source, recv: Memory, count: usize, dtype: DataType, root: c_int) =
        Scatter;
    fn ncclSend(send: Source, count: usize, dtype: DataType, root: c_int) = Send;
    fn ncclRecv(recv: Memory, count: usize, dtype: DataType, root: c_int) = Recv;
}

fallible! {
    fn ncclBcast(
        recv: Memory, count: usize, dtype: DataType, root: c_int, comm: Handle, stream: Stream
    ) = {
        let arguments = Arguments { send: recv, recv, count, dtype, root, ..Arguments::UNUSED };
        // SAFETY: this function's caller keeps the contract of `nccl.h`.
        group::add_call(unsafe { Call::new(OpKind::Broadcast, arguments, comm, stream) })
    };
}

// These functions ignore their arguments, as the C calling convention allows.
fallible! {
    fn ncclCommRevoke() = unsupported("use ncclCommAbort, or ncclCommShrink with NCCL_SHRINK_ABORT");
    fn ncclRedOpCreatePreMulSum() = unsupported("scale the input yourself, or use ncclAvg");
    fn ncclRedOpDestroy() = unsupported("only the built-in operators exist");
    fn ncclGroupSimulateEnd() = {
        let refused = unsupported("the group is dropped").or_else(group::refuse);
        refused.inspect_err(|_| drop(group::end()))
    };
}

/// Exports stubs for the functions of other headers. Without them, under `LD_PRELOAD`, the vendor's
/// functions would be given our handles.
macro_rules! foreign {
    ($($name:ident)*) => {
        fallible! { $(fn $name() = unsupported("it has the functions of NCCL 2.28's nccl.h");)* }
    };
}

foreign! {
    ncclDevCommCreate ncclDevCommDestroy ncclAllToAllv ncclAllReduceWithBias
    ncclCommGrow ncclCommGetUniqueId ncclCommSuspend ncclCommResume ncclCommMemStats
    ncclPutSignal ncclSignal ncclWaitSignal ncclWinGetUserPtr
    ncclAllGatherConfig ncclAllReduceConfig ncclAlltoAllConfig ncclBroadcastConfig ncclGatherConfig
    ncclReduceConfig ncclReduceScatterConfig ncclScatterConfig
}

fn unsupported(advice: &str) -> Result<Status> {
    Err(misuse(format!("libccl_nccl.so does not implement this; {advice}")))
}
