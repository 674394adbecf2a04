//! A process worker's side of a launch.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ccl_core::{Error, Health, Result};
use ccl_store::{Secret, TcpStore};

use super::channel::{self, Order, Report, WORKER_VARIABLE};
use super::{AnyTask, outcome};
use crate::comm::Job;
use crate::{Backend, env, sys};

/// Whether this program has called [`worker_main`], and so will serve when it is run again.
pub(super) static HAS_WORKER_MAIN: AtomicBool = AtomicBool::new(false);

/// Call this first in `main` if the program starts process workers.
///
/// A process worker is this program, run again. There this function runs the task that the
/// launcher names, and never returns. Anywhere else it returns at once.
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
///     assert_eq!(ccl::launch().workers(2).processes(&SUM, &10)?, [21, 21]);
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
    }
}

/// Whether this process was started as a worker, and has not yet taken its orders.
pub(super) fn is_worker() -> bool {
    let stdin = sys::identity(std::io::stdin()).ok();
    stdin.is_some() && stdin == env::var(WORKER_VARIABLE)
}

fn serve(socket: UnixStream, tasks: &[&dyn AnyTask]) -> Result<()> {
    channel::send(&socket, &Report::Ready)?;
    let order: Order = channel::receive(&socket)?;
    let argument = channel::receive_bytes(&socket)?;
    let health = Health::new(order.seat.timeout);
    watch_launcher(socket.try_clone()?, health.clone())?;
    let mut sent = Ok(());
    let mut report = |result: Result<Vec<u8>>| {
        sent = match result {
            Ok(value) => channel::send(&socket, &Report::Done)
                .and_then(|()| channel::send_bytes(&socket, &value)),
            Err(error) => channel::send(&socket, &Report::Failed(error)),
        };
    };
    match outcome::catch(order.seat.rank, || prepare(&order, tasks, health)) {
        Ok((task, backend, job)) => {
            order.seat.run(&backend, job, |comm| task.run_encoded(comm, &argument), report)
        }
        Err(error) => report(Err(error)),
    }
    sent
}

fn prepare<'a>(
    order: &Order,
    tasks: &[&'a dyn AnyTask],
    health: Arc<Health>,
) -> Result<(&'a dyn AnyTask, Backend, Job)> {
    let name = &order.task;
    let named: Vec<_> = tasks.iter().filter(|task| task.task_name() == name).collect();
    let [&task] = named[..] else {
        let known: Vec<_> = tasks.iter().map(|task| task.task_name()).collect();
        return Err(Error::invalid(format!(
            "worker_main must list exactly one task named {name:?}, but lists {known:?}"
        )));
    };
    let backend = match &order.library {
        Some(path) => Backend::with_library(&order.backend, path)?,
        None => Backend::named(&order.backend)?,
    };
    if order.seat.share_devices {
        backend.raw.prepare_sharing();
    }
    let secret = Secret::new(&order.secret)?;
    let store = Arc::new(TcpStore::connect(&order.store, Some(&secret), health.deadline())?);
    Ok((task, backend, Job::new(store, health, Some(secret))))
}

/// Fails the job when the launcher says so, and ends the process when the launcher is gone. The
/// socket closes with the launcher's process, not with the thread that started us.
fn watch_launcher(socket: UnixStream, health: Arc<Health>) -> Result<()> {
    let watch = move || {
        while let Ok(error) = channel::receive(&socket) {
            health.fail(error);
        }
        sys::die()
    };
    std::thread::Builder::new().name("ccl launcher".to_owned()).spawn::<_, ()>(watch)?;
    Ok(())
}
