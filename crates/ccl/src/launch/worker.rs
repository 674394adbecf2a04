//! A process worker's side of a launch or a session.

use std::io::{Write, stderr};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ccl_core::{Error, Health, Result};
use ccl_cpu::exchange::Exchange;
use ccl_store::{Secret, TcpStore};

use super::channel::{self, Duty, Order, Report, WORKER_VARIABLE};
use super::{AnyTask, outcome};
use crate::comm::Job;
use crate::config::CONTROLLER_VARIABLE;
use crate::session::{Lifeline, Loans, Role, Route, dial, node_main};
use crate::{Backend, Communicator, Worker, config, sys};

/// Whether this program has called [`worker_main`], and so will serve when it is run again.
pub(super) static HAS_WORKER_MAIN: AtomicBool = AtomicBool::new(false);

/// Call this first in `main` if the program starts process workers.
///
/// A process worker is this program, run again. There this function runs the tasks that the
/// launcher names, and never returns. Nor does it where `CCL_CONTROLLER` is set: there it serves as
/// one of a session's [nodes](crate::Launch::nodes). Anywhere else it returns at once.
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
    HAS_WORKER_MAIN.store(true, Ordering::Relaxed);
    if is_worker() {
        // An error here means that the launcher is gone, so there is nobody to tell.
        let served = sys::take_stdin().map_err(Error::from).and_then(|socket| serve(socket, tasks));
        std::process::exit(i32::from(served.is_err()));
    } else if let Some(address) = config::var(CONTROLLER_VARIABLE) {
        let served =
            node_main(&address).inspect_err(|error| drop(writeln!(stderr(), "error: {error}")));
        std::process::exit(i32::from(served.is_err()));
    }
}

/// Whether this process was started as a worker, and has not yet taken its orders.
pub(super) fn is_worker() -> bool {
    let stdin = sys::identity(std::io::stdin()).ok();
    stdin.is_some() && stdin == config::var(WORKER_VARIABLE)
}

fn serve(socket: UnixStream, tasks: &[&dyn AnyTask]) -> Result<()> {
    channel::send(&socket, &Report::Ready)?;
    let order: Order = channel::receive(&socket)?;
    let is_task = matches!(order.duty, Duty::Task(..));
    let argument = is_task.then(|| channel::receive_bytes(&socket)).transpose()?;
    // The socket closes with the launcher's process, not with the thread that started us.
    let lifeline =
        Lifeline::start(socket, Health::new(order.seat.options.timeout()), || sys::die())?;
    let mut sent = Ok(());
    let report = |result| sent = lifeline.report(result);
    let prepared = outcome::catch(order.seat.rank, || {
        let secret = order
            .secret
            .as_deref()
            .map_or_else(Secret::from_env, |it| Secret::new(it).map(Some))?;
        let work = work(&order, tasks, &lifeline, argument.unwrap_or_default(), secret.as_ref())?;
        let store = TcpStore::connect(&order.store, secret.as_ref(), lifeline.health.deadline())?;
        Ok((work, backend(&order)?, Arc::new(store), secret))
    });
    match prepared {
        Ok((work, backend, store, secret)) => {
            let job = Job::new(store.clone(), lifeline.health.clone(), secret, order.seat.options);
            let across_hosts = matches!(order.duty, Duty::Session(_, Route::Tcp(_)));
            order.seat.run(&backend, job, across_hosts.then_some(&store), work, report);
        }
        Err(error) => return lifeline.report(Err(error)),
    }
    sent
}

/// What a worker does once it has joined the others. It gives an encoded result.
type Work<'a> = Box<dyn FnOnce(&Communicator) -> Result<Vec<u8>> + 'a>;

fn work<'a>(
    order: &Order,
    tasks: &'a [&dyn AnyTask],
    lifeline: &'a Lifeline,
    argument: Vec<u8>,
    secret: Option<&Secret>,
) -> Result<Work<'a>> {
    let (rank, by_name) = (order.seat.rank, |name: &str, _| find(tasks, name));
    Ok(match order.duty {
        Duty::Task(ref name, fingerprint) => {
            let task = find(tasks, name)?;
            task.require_same(fingerprint)?;
            Box::new(move |world| {
                task.run_erased(&Worker::new(world, 1)?, world, Loans::default(), &argument)?
                    .encode()
            })
        }
        Duty::Session(groups, Route::Memory(address)) => {
            let refused =
                |e| Error::io("mapping the controller's memory; Kind::Socket needs none", e);
            let pipes = Exchange::open(address).map_err(refused)?.worker_ends(rank);
            Box::new(move |world| lifeline.serve(world, groups, pipes, by_name))
        }
        Duty::Session(groups, Route::Tcp(ref address)) => {
            let socket =
                dial(address, secret, Role::Commands, rank as u32, lifeline.health.deadline())?;
            Box::new(move |world| lifeline.serve(world, groups, (&socket, &socket), by_name))
        }
    })
}

fn find<'a>(tasks: &[&'a dyn AnyTask], name: &str) -> Result<&'a dyn AnyTask> {
    let mut named = tasks.iter().filter(|task| task.task_name() == name);
    let (Some(&task), None) = (named.next(), named.next()) else {
        let known: Vec<_> = tasks.iter().map(|task| task.task_name()).collect();
        return Err(Error::invalid(format!(
            "worker_main must list exactly one task named {name:?}, but lists {known:?}"
        )));
    };
    Ok(task)
}

fn backend(order: &Order) -> Result<Backend> {
    let backend = match &order.library {
        Some(path) => Backend::with_library(&order.backend, path)?,
        None => Backend::named(&order.backend)?,
    };
    if order.seat.options.shares_devices() {
        backend.raw.prepare_sharing();
    }
    Ok(backend)
}
