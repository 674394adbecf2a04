//! The stand-in must be as strict and as asynchronous as it claims, or passing on it means little.

use std::process::{Command, Stdio};
use std::sync::{Barrier, mpsc};
use std::time::Duration;
use std::{env, thread};

use crate::entry::{Fault, Handle, Rule, Status};
use crate::hip::{self, capture::*, device::*, memory::*, stream::*};
use crate::rccl::{self, calls::*, comm::*, group::*};

const I32: i32 = 2;
const SUM: i32 = 0;

/// Calls a function that writes its answer through a pointer.
#[track_caller]
fn get<T: Default>(call: impl FnOnce(Option<&mut T>) -> Status) -> T {
    let mut value = T::default();
    assert_eq!(call(Some(&mut value)), 0);
    value
}

fn new_stream() -> Handle {
    get(|stream| hipStreamCreateWithPriority(stream, NON_BLOCKING, 0))
}

fn copy(to: usize, from: usize, count: usize, stream: Handle) {
    // SAFETY: the host memory is borrowed by the callers until the copy is done.
    assert_eq!(unsafe { hipMemcpyAsync(to, from, 4 * count, 4, stream) }, 0);
    assert_eq!(hipStreamSynchronize(stream), 0);
}

fn upload(values: &[i32]) -> usize {
    let address = get(|address| hipMalloc(address, 4 * values.len()));
    copy(address, values.as_ptr() as usize, values.len(), new_stream());
    address
}

fn download(address: usize, count: usize, stream: Handle) -> Vec<i32> {
    let mut values = vec![0; count];
    copy(values.as_mut_ptr() as usize, address, count, stream);
    values
}

/// Holds back a stream until the result is dropped.
fn hold(stream: Handle) -> mpsc::Sender<()> {
    extern "C" fn wait(gate: usize) {
        // SAFETY: this is the box that `hold` gave up, and the function runs once.
        let _ = unsafe { Box::from_raw(gate as *mut mpsc::Receiver<()>) }.recv();
    }
    let (release, gate) = mpsc::channel();
    assert_eq!(hipLaunchHostFunc(stream, Some(wait), Box::into_raw(Box::new(gate)) as usize), 0);
    release
}

fn new_id() -> UniqueId {
    let mut id = UniqueId([0; 128]);
    assert_eq!(ncclGetUniqueId(Some(&mut id)), 0);
    id
}

fn on_ranks(size: i32, body: impl Fn(i32, Handle, Handle) + Sync) {
    let (id, body) = (new_id(), &body);
    thread::scope(|scope| {
        for rank in 0..size {
            scope.spawn(move || {
                assert_eq!(hipSetDevice(rank), 0);
                body(rank, get(|comm| ncclCommInitRank(comm, size, id, rank)), new_stream());
            });
        }
    });
}

const NON_BLOCKING_CONFIG: Config = Config {
    size: size_of::<Config>(),
    magic: 0xcafe_beef,
    version: 21800,
    blocking: 0,
    cluster_size: UNSET,
    min_ctas: UNSET,
    max_ctas: UNSET,
    net_name: 0,
    split_share: UNSET,
    traffic_class: UNSET,
};

fn settled(comm: Handle) -> Status {
    loop {
        match get(|status| ncclCommGetAsyncError(comm, status)) {
            rccl::IN_PROGRESS => thread::sleep(Duration::from_millis(1)),
            status => return status,
        }
    }
}

#[test]
fn a_stream_that_does_not_wait_for_its_event_reads_poison() {
    let (first, second) = (new_stream(), new_stream());
    let (memory, event) = (get(|m| hipMalloc(m, 4)), get(|e| hipEventCreateWithFlags(e, 0)));
    let release = hold(first);
    assert_eq!([hipMemsetAsync(memory, 0, 4, first), hipEventRecord(event, first)], [0, 0]);
    assert_eq!(hipEventQuery(event), hip::NOT_READY);
    assert_eq!(download(memory, 1, second), [i32::from_ne_bytes([FRESH; 4])]);
    assert_eq!(hipStreamWaitEvent(second, event, 0), 0);
    assert_eq!(hipStreamQuery(second), hip::NOT_READY);
    drop(release);
    assert_eq!(download(memory, 1, second), [0]);
}

#[test]
fn memory_freed_under_queued_work_reads_as_poison() {
    let (slow, other, from, to) = (new_stream(), new_stream(), upload(&[7]), upload(&[0]));
    let release = hold(slow);
    // SAFETY: both sides are device memory.
    assert_eq!(unsafe { hipMemcpyAsync(to, from, 4, 3, slow) }, 0);
    assert_eq!([hipFreeAsync(from, other), hipStreamSynchronize(other)], [0, 0]);
    drop(release);
    assert_eq!(download(to, 1, slow), [i32::from_ne_bytes([FREED; 4])]);
}

#[test]
fn stale_handles_and_ranges_outside_an_allocation_are_refused() {
    let (stream, memory, event) =
        (new_stream(), upload(&[1, 2]), get(|event| hipEventCreateWithFlags(event, 0)));
    assert_eq!(hipMemsetAsync(memory + 4, 0, 5, stream), hip::INVALID_VALUE);
    assert_eq!(hipFreeAsync(memory + 4, stream), hip::INVALID_VALUE);
    assert_eq!([hipFreeAsync(memory, stream), hipFree(memory)], [0, hip::INVALID_VALUE]);
    assert_eq!([hipStreamDestroy(stream), hipEventRecord(event, stream)], [0, hip::INVALID_HANDLE]);
    assert_eq!([hipEventDestroy(event), hipEventQuery(event)], [0, hip::INVALID_HANDLE]);
    assert_eq!(hipSetDevice(8), hip::INVALID_DEVICE);
}

#[test]
fn a_capture_must_be_joined_and_not_looked_at() {
    let (stream, side, memory) = (new_stream(), new_stream(), upload(&[0]));
    let event = get(|event| hipEventCreateWithFlags(event, 0));
    assert_eq!([hipStreamBeginCapture(stream, RELAXED), hipEventRecord(event, stream)], [0, 0]);
    assert_eq!([hipStreamWaitEvent(side, event, 0), hipMemsetAsync(memory, 1, 4, side)], [0, 0]);
    assert_eq!(hipStreamEndCapture(stream, Some(&mut 0)), hip::CAPTURE_UNJOINED);

    assert_eq!([hipStreamBeginCapture(stream, RELAXED), hipEventRecord(event, stream)], [0, 0]);
    assert_eq!(hipEventQuery(event), hip::CAPTURED_EVENT);
    assert_eq!(hipStreamEndCapture(stream, Some(&mut 0)), hip::CAPTURE_INVALIDATED);
}

#[test]
fn a_graph_repeats_its_collective() {
    on_ranks(2, |rank, comm, stream| {
        let x = upload(&[rank + 1]);
        assert_eq!(hipStreamBeginCapture(stream, RELAXED), 0);
        assert_eq!(ncclAllReduce(x, x, 1, I32, SUM, comm, stream), 0);
        let graph = get(|graph| hipStreamEndCapture(stream, graph));
        let exec = get(|exec| hipGraphInstantiateWithFlags(exec, graph, 0));
        assert_eq!([hipGraphLaunch(exec, stream), hipGraphLaunch(exec, stream)], [0, 0]);
        assert_eq!(download(x, 1, stream), [6]);
        assert_eq!([hipGraphExecDestroy(exec), hipGraphDestroy(graph)], [0, 0]);
        assert_eq!(ncclCommDestroy(comm), 0);
    });
}

#[test]
fn each_collective_moves_the_right_elements() {
    on_ranks(3, |rank, comm, stream| {
        let x = upload(&[10 * rank, 10 * rank + 1, 10 * rank + 2]);
        let check = |call: &dyn Fn(usize) -> Status, expected: [i32; 3]| {
            let y = upload(&[-1; 3]);
            assert_eq!((call(y), download(y, 3, stream)), (0, expected.to_vec()));
        };
        let at_root = |values| if rank == 1 { values } else { [-1; 3] };
        check(&|y| ncclAllReduce(x, y, 3, I32, 4, comm, stream), [10, 11, 12]);
        check(&|y| ncclReduce(x, y, 3, I32, 2, 1, comm, stream), at_root([20, 21, 22]));
        check(&|y| ncclReduceScatter(x, y, 1, I32, SUM, comm, stream), [30 + 3 * rank, -1, -1]);
        check(&|y| ncclBroadcast(x, y, 3, I32, 2, comm, stream), [20, 21, 22]);
        check(&|y| ncclAllGather(x, y, 1, I32, comm, stream), [0, 10, 20]);
        check(&|y| ncclGather(x, y, 1, I32, 1, comm, stream), at_root([0, 10, 20]));
        check(&|y| ncclScatter(x, y, 1, I32, 1, comm, stream), [10 + rank, -1, -1]);
        check(&|y| ncclAllToAll(x, y, 1, I32, comm, stream), [rank, 10 + rank, 20 + rank]);
    });
}

#[test]
fn a_grouped_ring_of_large_messages_finishes() {
    const COUNT: usize = 1 << 20;
    let values = |rank: i32| (0..COUNT as i32).map(|i| 3 * i + rank).collect::<Vec<_>>();
    on_ranks(3, |rank, comm, stream| {
        let (x, y, before) = (upload(&values(rank)), upload(&values(9)), (rank + 2) % 3);
        assert_eq!([ncclGroupStart(), ncclGroupStart()], [0, 0]);
        assert_eq!(ncclSend(x, COUNT, I32, (rank + 1) % 3, comm, stream), 0);
        assert_eq!([ncclGroupEnd(), ncclRecv(y, COUNT, I32, before, comm, stream)], [0, 0]);
        assert_eq!(ncclGroupEnd(), 0);
        assert!(download(y, COUNT, stream) == values(before));
    });
}

#[test]
fn mismatched_calls_and_lone_sends_hang_until_abort() {
    type Call = fn(usize, i32, Handle, Handle) -> Status;
    let calls: [Call; 2] = [
        |x, rank, comm, stream| ncclAllReduce(x, x, 1 + rank as usize, I32, SUM, comm, stream),
        |x, rank, comm, stream| ncclSend(x, 1, I32, 1 - rank, comm, stream),
    ];
    for call in calls {
        on_ranks(2, |rank, comm, stream| {
            let x = upload(&[1, 2]);
            assert_eq!([ncclGroupStart(), ncclSend(x, 1, I32, 1 - rank, comm, stream)], [0, 0]);
            assert_eq!([ncclRecv(x + 4, 1, I32, 1 - rank, comm, stream), ncclGroupEnd()], [0, 0]);
            assert_eq!(call(x, rank, comm, stream), 0);
            thread::sleep(Duration::from_millis(100));
            assert_eq!((hipStreamQuery(stream), settled(comm)), (hip::NOT_READY, 0));
            assert_eq!([ncclCommAbort(comm), hipStreamSynchronize(stream)], [0, 0]);
            assert_eq!(ncclCommAbort(comm), rccl::INVALID_ARGUMENT);
        });
    }
}

#[test]
fn a_first_call_waits_for_its_peer_and_a_grouped_abort_ends_it() {
    on_ranks(2, |rank, comm, stream| {
        thread::scope(|scope| {
            let x = upload(&[1]);
            let call = scope.spawn(move || ncclSend(x, 1, I32, 1 - rank, comm, stream));
            thread::sleep(Duration::from_millis(100));
            assert!(!call.is_finished());
            assert_eq!([ncclGroupStart(), ncclCommAbort(comm)], [0, 0]);
            assert_eq!([call.join().unwrap(), ncclGroupEnd()], [rccl::INTERNAL_ERROR, 0]);
        });
    });
}

#[test]
fn ranks_may_be_processes() {
    const ID: &str = "STAND_IN_TEST_ID";
    let (rank, id, child) = match env::var(ID) {
        Ok(id) => (1, UniqueId(id.into_bytes().try_into().unwrap()), None),
        Err(_) => {
            let (id, mut child) = (new_id(), Command::new(env::current_exe().unwrap()));
            child.arg("ranks_may_be_processes").env(ID, str::from_utf8(&id.0).unwrap());
            (0, id, Some(child.stdout(Stdio::null()).spawn().unwrap()))
        }
    };
    assert_eq!(hipSetDevice(rank), 0);
    let (comm, x) = (get(|comm| ncclCommInitRank(comm, 2, id, rank)), upload(&[rank + 1, 10]));
    assert_eq!(ncclAllReduce(x, x, 2, I32, SUM, comm, PER_THREAD), 0);
    assert_eq!(download(x, 2, NULL), [3, 20]);
    assert!(child.is_none_or(|mut child| child.wait().unwrap().success()));
}

#[test]
fn bad_arguments_are_refused() {
    on_ranks(1, |_, comm, stream| {
        let (x, host) = (upload(&[1, 2, 3]), [0; 3]);
        assert_eq!(hipSetDevice(1), 0);
        let (foreign, foreign_stream) = (upload(&[1]), new_stream());
        let statuses = [
            ncclAllReduce(x, x, 1, I32, SUM, 0, stream),
            ncclAllReduce(x, x, 1, 12, SUM, comm, stream),
            ncclAllReduce(x, x, 1, I32, 5, comm, stream),
            ncclAllReduce(x, x, 4, I32, SUM, comm, stream),
            ncclAllReduce(x, x + 4, 2, I32, SUM, comm, stream),
            ncclAllReduce(x, foreign, 1, I32, SUM, comm, stream),
            ncclAllReduce(host.as_ptr() as usize, x, 1, I32, SUM, comm, stream),
            ncclBroadcast(x, x, 1, I32, 1, comm, stream),
            ncclCommInitRank(Some(&mut 0), 2, new_id(), 2),
            ncclCommInitRank(Some(&mut 0), 1, UniqueId([0; 128]), 0),
        ];
        assert_eq!(statuses, [rccl::INVALID_ARGUMENT; 10]);
        assert_eq!(ncclSend(x, 1, I32, 0, comm, foreign_stream), rccl::UNHANDLED_HIP_ERROR);
        assert_eq!(ncclSend(x, 1, I32, 0, comm, stream), rccl::INVALID_USAGE);
        assert_eq!(ncclGroupEnd(), rccl::INVALID_USAGE);
        assert_eq!(ncclAllReduce(x, x, 3, I32, SUM, comm, stream), 0);
    });
    let good = NON_BLOCKING_CONFIG;
    for bad in
        [Config { size: 8, ..good }, Config { magic: 0, ..good }, Config { max_ctas: 0, ..good }]
    {
        let status = ncclCommInitRankConfig(Some(&mut 0), 1, new_id(), 0, Some(&bad));
        assert_eq!(status, rccl::INVALID_ARGUMENT);
    }
}

#[test]
fn a_communicator_in_progress_is_unusable_and_finds_a_shared_gpu() {
    let (id, x) = (new_id(), upload(&[1]));
    let start = |rank| {
        let mut comm = 0;
        let status =
            ncclCommInitRankConfig(Some(&mut comm), 2, id, rank, Some(&NON_BLOCKING_CONFIG));
        assert_eq!(status, rccl::IN_PROGRESS);
        comm
    };
    let first = start(0);
    assert_eq!(ncclAllReduce(x, x, 1, I32, SUM, first, NULL), rccl::INVALID_ARGUMENT);
    assert_eq!([start(1), first].map(settled), [rccl::INVALID_USAGE; 2]);
}

#[test]
fn two_threads_cannot_use_one_communicator_at_once() {
    on_ranks(1, |_, comm, stream| {
        let (x, barrier) = (upload(&[1]), Barrier::new(2));
        let reduce = || ncclAllReduce(x, x, 1, I32, SUM, comm, stream);
        thread::scope(|scope| {
            let other = scope.spawn(|| (barrier.wait(), reduce()).1);
            assert_eq!([ncclGroupStart(), reduce()], [0, 0]);
            barrier.wait();
            assert_eq!([other.join().unwrap(), ncclGroupEnd()], [rccl::INVALID_USAGE, 0]);
        });
    });
}

#[test]
fn a_fault_strikes_its_function_and_rank_after_its_count() {
    let mut rule = Rule::parse("ncclSend:error:rank=1:after=1:code=6").unwrap();
    let calls =
        [("ncclSend", 1), ("ncclRecv", 1), ("ncclSend", 0), ("ncclSend", 0), ("ncclSend", 1)];
    let faults = calls.map(|(function, rank)| rule.apply(function, Some(rank)));
    assert_eq!(faults, [None, None, None, None, Some(Fault::Error(Some(6)))]);
    assert!(Rule::parse("ncclSend:explode").is_none());
}
