//! The entry point of process workers and of nodes. It serves launches as well as sessions.

use std::io::{Write, stderr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ccl_core::{Error, Result, bail};
use ccl_cpu::session_pipes::SessionPipes;
use ccl_store::{Secret, TcpStore};
use itertools::Itertools;

use super::nodes::{Role, connect, node_main};
use super::serve::serve;
use crate::comm::{Communicator, Job};
use crate::config::{self, CONTROLLER_VARIABLE};
use crate::sys;
use crate::worker::failure::run_as_rank;
use crate::worker::protocol::{CommandChannel, WorkerMode, WorkerSpec};
use crate::worker::values::BorrowedValues;
use crate::worker::{AnyTask, Call, Lifeline, Worker, take_lifeline};

/// Serves as a process worker, if this process is one. Call this first in `main` if the program
/// starts process workers.
///
/// A process worker is this program, run again: the same build, even if the program's file has been
/// replaced since. In a worker this function runs the tasks that the launcher names, and never
/// returns. Nor does it return where `CCL_CONTROLLER` is set: there it serves as one of a session's
/// [nodes](crate::Launch::nodes). Anywhere else it returns at once.
///
/// A worker leads a process group of its own, so Ctrl-C and Ctrl-Z reach only the launcher. If the
/// launcher dies, the worker and its group are killed.
///
/// ```standalone_crate
/// use ccl::{ReduceOp, Task};
///
/// static SUM: Task<u32, u32> = Task::new("sum", |comm, base| {
///     let mut x = [base + comm.rank() as u32];
///     comm.all_reduce(&mut x, ReduceOp::Sum)?;
///     Ok(x[0])
/// });
///
/// fn main() -> ccl::Result<()> {
///     ccl::worker_main(&[&SUM]);
///     assert_eq!(ccl::launch().workers(2).processes(&SUM, 10)?, [21, 21]);
///     Ok(())
/// }
/// ```
///
/// Under `cargo test` there is no `main` of yours. Call it from a test of its own, say
/// `#[test] fn worker() { ccl::worker_main(&[&SUM]) }`, and launch with
/// [`.worker_args(["--exact", "worker", "--nocapture"])`](crate::Launch::worker_args).
pub fn worker_main(tasks: &[&dyn AnyTask]) {
    if let Some(socket) = take_lifeline() {
        match socket.and_then(|socket| run_worker(socket, tasks)) {
            Ok(()) => std::process::exit(0),
            // The launcher is gone, so there is nobody to tell.
            Err(_) => sys::die(),
        }
    } else if let Some(address) = config::var(CONTROLLER_VARIABLE) {
        let served =
            node_main(&address).inspect_err(|error| drop(writeln!(stderr(), "error: {error}")));
        std::process::exit(i32::from(served.is_err()));
    }
}

fn run_worker(socket: UnixStream, tasks: &[&dyn AnyTask]) -> Result<()> {
    let (lifeline, spec) = Lifeline::start_in_process(socket)?;
    let prepared = run_as_rank(spec.rank.rank, || {
        let secret = spec.secret()?;
        let work = prepare_work(&spec, tasks, &lifeline, secret.as_ref())?;
        let store = TcpStore::connect(&spec.store, secret.as_ref(), lifeline.health.deadline())?;
        Ok((work, spec.backend()?, Arc::new(store), secret))
    });
    let (work, backend, store, secret) = match prepared {
        Ok(prepared) => prepared,
        Err(error) => return lifeline.report(Err(error)),
    };
    let job = Job::new(store.clone(), lifeline.health.clone(), secret, spec.rank.options);
    let across_hosts =
        matches!(spec.mode, WorkerMode::Session { channel: CommandChannel::Tcp(_), .. });
    let mut sent = Ok(());
    let report = |result| sent = lifeline.report(result);
    spec.rank.run(&backend, job, across_hosts.then_some(&store), work, report);
    sent
}

/// What a worker runs once it has joined its peers. The result is encoded.
type WorkerBody<'a> = Box<dyn FnOnce(&Communicator) -> Result<Vec<u8>> + 'a>;

/// Finds the worker's task, or opens its channel for a session's commands.
fn prepare_work<'a>(
    spec: &'a WorkerSpec,
    tasks: &'a [&dyn AnyTask],
    lifeline: &'a Lifeline,
    secret: Option<&Secret>,
) -> Result<WorkerBody<'a>> {
    let (rank, by_name) = (spec.rank.rank, |name: &str, _| find(tasks, name));
    Ok(match &spec.mode {
        WorkerMode::Task { name, fingerprint, argument } => {
            let task = find(tasks, name)?;
            task.require_same(*fingerprint)?;
            Box::new(move |world| {
                let (worker, borrowed) = (&Worker::new(world, 1)?, BorrowedValues::default());
                task.run_erased(Call { worker, comm: world, borrowed }, argument)?.encode()
            })
        }
        WorkerMode::Session { groups, channel: CommandChannel::SharedMemory(address) } => {
            let refused =
                |e| Error::io("mapping the controller's memory; Kind::Socket needs none", e);
            let pipes = SessionPipes::open(*address).map_err(refused)?.worker_ends(rank);
            Box::new(move |world| serve(lifeline, world, *groups, pipes, by_name))
        }
        WorkerMode::Session { groups, channel: CommandChannel::Tcp(address) } => {
            let socket =
                connect(address, secret, Role::Commands, rank as u32, lifeline.health.deadline())?;
            Box::new(move |world| serve(lifeline, world, *groups, (&socket, &socket), by_name))
        }
    })
}

fn find<'a>(tasks: &[&'a dyn AnyTask], name: &str) -> Result<&'a dyn AnyTask> {
    tasks.iter().copied().filter(|task| task.task_name() == name).exactly_one().or_else(|_| {
        let known: Vec<_> = tasks.iter().map(|task| task.task_name()).collect();
        bail!("worker_main must list exactly one task named {name:?}, but lists {known:?}")
    })
}
