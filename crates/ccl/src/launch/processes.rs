//! The launcher's side of process workers: starting, watching and reaping them.

use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Health, Result, codec};
use ccl_store::{Secret, TcpStoreServer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{self, Order, Report, WORKER_VARIABLE};
use super::outcome::{self, Outcomes};
use super::{Launch, Task, worker};
use crate::sys;

/// How long workers get to stop by themselves after a failure, before they are killed.
const GRACE: Duration = Duration::from_millis(500);

/// How long a dying worker gets to be seen dead: releasing a GPU takes a while.
const GRACE_FOR_CAUSE: Duration = Duration::from_secs(5);

const FORGOT: &str = "call ccl::worker_main first in `main`; under `cargo test`, see its docs";

impl Launch {
    /// Runs `task` in a process for each worker, and returns their results in rank order. The
    /// program must call [`worker_main`](crate::worker_main).
    ///
    /// The first error, panic or early exit is returned with its rank. The others' calls fail, and
    /// any worker still running half a second later is killed. Workers also end with this process.
    pub fn processes<A, R>(self, task: &Task<A, R>, argument: &A) -> Result<Vec<R>>
    where
        A: Serialize,
        R: DeserializeOwned,
    {
        let values = self.run_processes(task.name(), &codec::encode(argument)?)?.finish()?;
        values.iter().map(|bytes| codec::decode(bytes)).collect()
    }

    pub(super) fn run_processes(&self, task: &str, argument: &[u8]) -> Result<Outcomes<Vec<u8>>> {
        let prepared =
            worker::HAS_WORKER_MAIN.load(Ordering::Relaxed) || self.worker_args.is_some();
        if worker::is_worker() || !prepared {
            return Err(Error::invalid(format!("process workers cannot start: {FORGOT}")));
        }
        let (backend, seats) = self.plan()?;
        if !backend.is_built_in {
            let name = backend.name();
            let message =
                format!("process workers cannot load the custom backend {name:?}; use threads");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let secret = Secret::generate()?;
        let store = TcpStoreServer::bind("127.0.0.1:0", Some(secret.clone()))?;
        let (events, inbox) = mpsc::channel();
        // The workers are dropped inside the scope, which ends the threads that talk to them.
        std::thread::scope(|scope| {
            let mut workers = Vec::new();
            for &seat in &seats {
                let worker = self.start().map_err(|error| outcome::blame(seat.rank, error))?;
                let order = Order {
                    seat,
                    task: task.to_owned(),
                    backend: backend.name().to_owned(),
                    library: backend.library.clone(),
                    store: store.local_addr().to_string(),
                    secret: secret.expose().to_owned(),
                };
                let (link, events) = (worker.link.clone(), events.clone());
                workers.push(worker);
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    events.send((seat.rank, link.attend(&order, argument)))
                })?;
            }
            Ok(supervise(&mut workers, &inbox, seats[0].timeout, self.keep_going))
        })
    }

    fn start(&self) -> Result<Worker> {
        let (socket, theirs) = UnixStream::pair()?;
        let program = std::env::current_exe()?;
        let child = Command::new(&program)
            .args(self.worker_args.iter().flatten())
            .envs(self.worker_env.iter().map(|(name, value)| (name, value)))
            .env(WORKER_VARIABLE, sys::identity(&theirs)?)
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .map_err(|error| Error::io(format_args!("starting {}", program.display()), error))?;
        Ok(Worker { child, link: Arc::new(Link { socket, ordered: AtomicBool::new(false) }) })
    }
}

/// What became of a worker's conversation.
enum Event {
    Finished(Result<Vec<u8>>),
    /// Its socket closed without a result, before or after it reached `worker_main`.
    Vanished {
        ready: bool,
    },
}

/// Collects results until all are in, or until a failure's grace is over.
fn supervise(
    workers: &mut [Worker],
    inbox: &Receiver<(usize, Event)>,
    timeout: Duration,
    keep_going: bool,
) -> Outcomes<Vec<u8>> {
    let mut outcomes = Outcomes::new(workers.len());
    let mut failed_at: Option<Instant> = None;
    for _ in 0..workers.len() {
        let grace = if outcomes.awaits_cause() { GRACE_FOR_CAUSE } else { GRACE };
        let patience = failed_at.map_or(Duration::MAX, |at| grace.saturating_sub(at.elapsed()));
        let Ok((rank, event)) = inbox.recv_timeout(patience) else { break };
        let result = match event {
            Event::Finished(result) => result,
            Event::Vanished { ready } => {
                let status = workers[rank].wait(Instant::now() + GRACE_FOR_CAUSE);
                Err(outcome::blame(rank, exit_error(status, ready)))
            }
        };
        outcomes.add(rank, result);
        if let (false, None, Some(error)) = (keep_going, failed_at, outcomes.failure()) {
            workers.iter().for_each(|worker| worker.link.stop(&outcome::echo(error)));
            failed_at = Some(Instant::now());
        }
    }
    let deadline = failed_at.map_or_else(|| Health::new(timeout).deadline(), |at| at + GRACE);
    for worker in workers {
        worker.wait(deadline);
    }
    outcomes
}

fn exit_error(status: Option<ExitStatus>, ready: bool) -> Error {
    let how = status.map_or("it closed its socket".to_owned(), |status| status.to_string());
    let message = match ready {
        true => format!("the worker ended without a result ({how})"),
        false => format!("the worker ended before it was ready ({how}); {FORGOT}"),
    };
    let error = Error::new(ErrorKind::Exit, message);
    match status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal))) {
        Some(code) => error.with_code(code),
        None => error,
    }
}

/// A running worker, which is killed and reaped when dropped.
struct Worker {
    child: Child,
    link: Arc<Link>,
}

impl Worker {
    fn wait(&mut self, deadline: Instant) -> Option<ExitStatus> {
        let mut pause = Duration::from_micros(100);
        loop {
            match self.child.try_wait() {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(pause),
                status => return status.ok().flatten(),
            }
            pause = (pause * 3 / 2).min(Duration::from_millis(20));
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        let _ = self.link.socket.shutdown(Shutdown::Both);
    }
}

struct Link {
    socket: UnixStream,
    /// Set once the order has been written whole, after which another message may follow.
    ordered: AtomicBool,
}

impl Link {
    /// Holds the conversation with one worker.
    fn attend(&self, order: &Order, argument: &[u8]) -> Event {
        let (socket, timeout, started) = (&self.socket, order.seat.timeout, Instant::now());
        let _ = socket.set_read_timeout(Some(timeout));
        if channel::receive::<Report>(socket).is_err() {
            if started.elapsed() < timeout {
                return Event::Vanished { ready: false };
            }
            let message = format!("the worker was not ready after {timeout:?}; {FORGOT}");
            let error = Error::new(ErrorKind::Timeout, message);
            return Event::Finished(Err(outcome::blame(order.seat.rank, error)));
        }
        let converse = || {
            socket.set_read_timeout(None)?;
            channel::send(socket, order)?;
            channel::send_bytes(socket, argument)?;
            self.ordered.store(true, Ordering::Release);
            Ok::<_, Error>(match channel::receive(socket)? {
                Report::Failed(error) => Err(error),
                _ => Ok(channel::receive_bytes(socket)?),
            })
        };
        converse().map_or(Event::Vanished { ready: true }, Event::Finished)
    }

    /// Asks the worker to stop. One that cannot be told is killed in any case.
    fn stop(&self, error: &Error) {
        if self.ordered.load(Ordering::Acquire) {
            let _ = self.socket.set_write_timeout(Some(Duration::from_millis(10)));
            let _ = channel::send(&self.socket, error);
        }
    }
}
