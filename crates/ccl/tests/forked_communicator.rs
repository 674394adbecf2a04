//! A forked child can neither use nor end its parent's communicator.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use ccl::ReduceOp::Sum;
use ccl::{Backend, Buffer, Communicator, ErrorKind, Graph, Result, Stream, Task, UniqueId};

static SURVIVE: Task<(), Vec<String>> = Task::new("survive", |comm, ()| survive_children(comm));

/// What a rank has when it forks.
struct Parent {
    comm: Communicator,
    graph: Graph,
    background: Stream,
    /// The output of a call that cannot finish while the child lives.
    pending: Buffer<u32>,
}

/// What a child does.
type Child = fn(Parent);

const CHILDREN: &[(&str, Child)] = &[
    ("drops", drop),
    ("panics", |it| drop(catch_unwind(AssertUnwindSafe(|| panic_with(it))))),
    ("closes", |it| expect_refusal(it.comm.close())),
    ("aborts", |it| it.comm.abort_handle().abort("enough")),
    ("calls", |it| expect_refusal(it.comm.all_reduce(&mut [1u32], Sum))),
    ("batches", |it| expect_refusal(it.comm.batch(|batch| batch.barrier()))),
    ("splits", |it| expect_refusal(it.comm.split(0))),
    ("shrinks", |it| expect_refusal(it.comm.shrink())),
    ("injects", |it| expect_refusal(it.comm.with_faults(&ccl::Faults::seeded(0)))),
    ("launches", |it| expect_refusal(it.graph.launch())),
    ("waits", |it| {
        expect_refusal(it.pending.to_vec());
        expect_refusal(it.background.synchronize());
        expect_refusal(it.comm.synchronize());
        expect_refusal(it.comm.finish());
    }),
    ("asks", |it| {
        expect_refusal(it.comm.check());
        expect_refusal(it.comm.overlap(|_| Ok(())));
        expect_refusal(it.comm.store().set("child", b"", std::time::Instant::now()));
        assert!(it.comm.history().is_empty());
    }),
];

fn panic_with(_parent: Parent) {
    std::panic::resume_unwind(Box::new("on purpose"));
}

#[track_caller]
fn expect_refusal<T: Debug>(result: Result<T>) {
    let error = result.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("forked"));
}

/// Runs `child` in a forked process, and returns `parent` with whether the child passed.
fn fork(parent: Parent, child: Child) -> (Parent, bool) {
    // SAFETY: the child never returns, and its alarm ends it if it meets a lock that is taken.
    unsafe {
        let (pid, mut status) = (libc::fork(), 0);
        if pid == 0 {
            libc::alarm(10);
            libc::_exit(catch_unwind(AssertUnwindSafe(|| child(parent))).is_err().into());
        }
        (parent, libc::waitpid(pid, &mut status, 0) == pid && status == 0)
    }
}

/// Has rank 0 fork, and returns what went wrong.
fn survive_children(world: &Communicator) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    for &(name, child) in CHILDREN {
        if let Err(error) = survive(world, child) {
            faults.push(format!("the child {name}: {error}"));
        }
    }
    Ok(faults)
}

fn survive(world: &Communicator, child: Child) -> Result<()> {
    // A job of its own, so that the child has the last handle on all of its connections.
    let id = (world.rank() == 0).then(UniqueId::new).transpose()?.map(|it| it.to_bytes().to_vec());
    let id = UniqueId::from_bytes(&world.broadcast_value(id.as_ref(), 0)?)?;
    let builder = Communicator::builder().backend(Backend::cpu()).timeout(Duration::from_secs(5));
    let comm = builder.connect_id(&id, world.rank(), 2)?;
    let (mut sum, background) = (comm.device().upload(&[1u32])?, comm.device().new_stream()?);
    let graph = comm.capture(|comm| comm.all_reduce(&mut sum, Sum))?;
    let pending = comm.device().upload(&[comm.rank() as u32])?;
    let (mut parent, mut has_passed) = (Parent { comm, graph, background, pending }, true);
    if world.rank() == 0 {
        parent.comm.on(&parent.background).recv(&mut parent.pending, 1)?;
        (parent, has_passed) = fork(parent, child);
    }
    world.barrier()?;
    if world.rank() == 1 {
        parent.comm.send(&parent.pending, 0)?;
    }
    parent.graph.launch()?;
    assert_eq!((sum.to_vec()?, parent.pending.to_vec()?), (vec![2], vec![1]));
    // The peer's history comes over the monitor's connection, after any word that the rank has
    // left.
    let is_linked = parent.comm.history().iter().any(|record| record.rank != world.rank());
    let is_whole = is_linked && parent.comm.absent_ranks().is_empty();
    parent.comm.barrier()?;
    match (is_whole, has_passed) {
        (false, _) => Err(ccl::Error::other("a rank seems to be gone")),
        (_, false) => Err(ccl::Error::other("it was not refused")),
        _ => Ok(()),
    }
}

#[test]
fn worker() {
    ccl::worker_main(&[&SURVIVE]);
}

#[test]
fn a_child_can_neither_use_nor_end_its_parents_communicator() {
    let launch = ccl::launch().backend(Backend::cpu()).workers(2);
    let launch = launch.worker_args(["--exact", "worker", "--nocapture"]);
    assert_eq!(launch.processes(&SURVIVE, ()).unwrap().concat(), [""; 0]);
}
