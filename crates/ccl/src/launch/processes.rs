//! Process workers that run one task: the launcher's side.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use ccl_core::{Error, Health, Result, codec};
use ccl_store::{Secret, TcpStoreServer};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{self, Duty, Notice, Order, Report};
use super::outcome::{self, Outcomes};
use super::process::{GRACE, GRACE_FOR_CAUSE, Process, vanished};
use super::{Launch, Task};
use crate::Kind;

impl Launch {
    /// Runs `task` in a process for each worker, and returns their results in rank order. The
    /// program must call [`worker_main`](crate::worker_main).
    ///
    /// The first error, panic or early exit is returned with its rank. The others' calls fail, and
    /// any worker still running half a second later is killed. Workers also end with this process.
    pub fn processes<A, R>(self, task: &Task<A, R>, argument: A) -> Result<Vec<R>>
    where
        A: Serialize,
        R: DeserializeOwned,
    {
        let values = self.run_processes(task, &codec::encode(&argument)?)?.finish()?;
        values.iter().map(|bytes| codec::decode(bytes)).collect()
    }

    pub(super) fn run_processes<A, R>(
        &self,
        task: &Task<A, R>,
        argument: &[u8],
    ) -> Result<Outcomes<Vec<u8>>> {
        self.program.check()?;
        let (backend, seats) = self.plan_once(Kind::Process)?;
        backend.require_built_in()?;
        let secret = Secret::generate()?;
        let store = TcpStoreServer::bind("127.0.0.1:0", Some(&secret))?;
        let (events, inbox) = mpsc::channel();
        // The workers are dropped inside the scope, which ends the threads that talk to them.
        std::thread::scope(|scope| {
            let mut workers = Vec::new();
            for &seat in &seats {
                let (process, socket) = self.program.start(seat.rank)?;
                let worker =
                    Worker(Arc::new(Link { process, socket, ordered: AtomicBool::new(false) }));
                let duty = Duty::Task(task.name().to_owned(), task.fingerprint());
                let order = Order::new(seat, duty, &backend, store.local_addr(), Some(&secret));
                let (link, events) = (worker.0.clone(), events.clone());
                workers.push(worker);
                std::thread::Builder::new().spawn_scoped(scope, move || {
                    events.send((seat.rank, link.attend(&order, argument)))
                })?;
            }
            Ok(supervise(&workers, &inbox, seats[0].options.timeout(), self.keep_going))
        })
    }
}

/// Collects results until all are in, or until a failure's grace is over.
fn supervise(
    workers: &[Worker],
    inbox: &Receiver<(usize, Result<Vec<u8>>)>,
    timeout: Duration,
    keep_going: bool,
) -> Outcomes<Vec<u8>> {
    let mut outcomes = Outcomes::new(workers.len());
    let mut failed_at: Option<Instant> = None;
    for _ in 0..workers.len() {
        let grace = if outcomes.awaits_cause() { GRACE_FOR_CAUSE } else { GRACE };
        let patience = failed_at.map_or(Duration::MAX, |at| grace.saturating_sub(at.elapsed()));
        let Ok((rank, result)) = inbox.recv_timeout(patience) else { break };
        outcomes.add(rank, result);
        if let (false, None, Some(error)) = (keep_going, failed_at, outcomes.failure()) {
            workers.iter().for_each(|worker| worker.0.stop(&outcome::echo(error)));
            failed_at = Some(Instant::now());
        }
    }
    let deadline = failed_at.map_or_else(|| Health::new(timeout).deadline(), |at| at + GRACE);
    for worker in workers {
        worker.0.process.wait(deadline);
    }
    outcomes
}

/// Dropping it ends the worker, and with it the conversation.
struct Worker(Arc<Link>);

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.process.kill();
        let _ = self.0.socket.shutdown(Shutdown::Both);
    }
}

struct Link {
    process: Process,
    socket: UnixStream,
    /// Set once the order has been written whole, after which another message may follow.
    ordered: AtomicBool,
}

impl Link {
    /// Holds the conversation with one worker.
    fn attend(&self, order: &Order, argument: &[u8]) -> Result<Vec<u8>> {
        let (socket, process) = (&self.socket, Some(&self.process));
        order.deliver(socket, process)?;
        let converse = || {
            channel::send_bytes(socket, argument)?;
            self.ordered.store(true, Ordering::Release);
            Ok::<_, Error>(match channel::receive(socket)? {
                Report::Failed(error) => Err(error),
                _ => Ok(channel::receive_bytes(socket)?),
            })
        };
        converse().unwrap_or_else(|_| Err(vanished(order.seat.rank, process, true)))
    }

    /// Asks the worker to stop. One that cannot be told is killed in any case.
    fn stop(&self, error: &Error) {
        if self.ordered.load(Ordering::Acquire) {
            let _ = self.socket.set_write_timeout(Some(Duration::from_millis(10)));
            let _ = channel::send(&self.socket, &Notice::Stop(error.clone()));
        }
    }
}
