//! A worker's side of a session: it runs the controller's commands in order, on one thread.

use std::io::{BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use ccl_core::sync::lock;
use ccl_core::{Error, Health, Result};

use super::values::{Loans, Value, Values};
use super::wire::{self, Aftermath, Command, Reply, Work};
use super::{Worker, buffers};
use crate::launch::channel::{self, Notice, Report};
use crate::launch::outcome::{blame_in, catch, contain};
use crate::monitor::Scope;
use crate::{AnyTask, Communicator};

/// A worker's end of its lifeline: the socket on which it hears from whoever started it, even while
/// it is busy.
pub(crate) struct Lifeline {
    /// Failing it fails all the worker's communicators.
    pub health: Arc<Health>,
    socket: UnixStream,
    writing: Mutex<()>,
    /// While it serves a session.
    world: Mutex<Option<Communicator>>,
    /// The last call that it has begun. It is read after a tally, which so has nothing of a later one.
    call: AtomicU64,
    paused: Mutex<bool>,
    resumed: Condvar,
}

impl Lifeline {
    /// Starts a thread that heeds the notices on `socket`, and calls `orphaned` when it closes.
    pub fn start(socket: UnixStream, health: Arc<Health>, orphaned: fn()) -> Result<Arc<Self>> {
        let (writing, world, call, paused, resumed) = Default::default();
        let lifeline = Arc::new(Self { health, socket, writing, world, call, paused, resumed });
        let this = lifeline.clone();
        std::thread::Builder::new().name("ccl lifeline".to_owned()).spawn(move || {
            while let Ok(notice) = channel::receive(&this.socket) {
                this.heed(notice);
            }
            orphaned();
            this.heed(Notice::Stop(super::shut_down()));
        })?;
        Ok(lifeline)
    }

    /// Says how the worker has ended: with this encoded value, or with an error.
    pub fn report(&self, result: Result<Vec<u8>>) -> Result<()> {
        let _writing = lock(&self.writing);
        match result {
            Ok(value) => channel::send(&self.socket, &Report::Done)
                .and_then(|()| channel::send_bytes(&self.socket, &value)),
            Err(error) => channel::send(&self.socket, &Report::Failed(error)),
        }
    }

    /// Closes the socket, as the end of a process would.
    pub fn hang_up(&self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Both);
    }

    /// Runs a session's commands until they end. `find` gives a task by its name and address.
    pub fn serve<'a>(
        &self,
        world: &Communicator,
        groups: usize,
        (replies, commands): (impl Write, impl Read),
        find: impl Fn(&str, usize) -> Result<&'a dyn AnyTask>,
    ) -> Result<Vec<u8>> {
        let worker = Worker::new(world, groups)?;
        *lock(&self.world) = Some(world.clone());
        let served = self.obey(&worker, replies, BufReader::new(commands), find);
        *lock(&self.world) = None;
        served.map(|()| Vec::new())
    }

    fn obey<'a>(
        &self,
        worker: &Worker,
        mut replies: impl Write,
        mut commands: BufReader<impl Read>,
        find: impl Fn(&str, usize) -> Result<&'a dyn AnyTask>,
    ) -> Result<()> {
        let (rank, mut values, mut reported) = (worker.rank(), Values::default(), 0);
        let mut unseen = Ok(());
        while let Some((command, payload)) =
            self.idle(worker, &mut unseen, || wire::read(&mut commands))?
        {
            let read = |id, encode: fn(&Value) -> Result<Vec<u8>>| {
                let value = values.0.get(&id).ok_or_else(|| Error::other("the value is missing"));
                let bytes = unseen.clone().and_then(|()| catch(rank, || encode(value?)));
                bytes.map_or_else(|e| (Reply::Refused(e), Vec::new()), |it| (Reply::Done(0), it))
            };
            let (reply, payload) = match command {
                Command::Fetch(id) => read(id, Value::encode),
                Command::Download(id) => read(id, buffers::download),
                Command::Free(id) => {
                    if let Err(error) = catch(rank, || Ok(values.0.remove(&id).map(drop))) {
                        tracing::warn!(%error, "a remote could not be dropped");
                    }
                    continue;
                }
                Command::Call(id, work, borrows) => {
                    self.call.store(id, Ordering::SeqCst);
                    let run = |loans: Loans<'_>| {
                        let run = || {
                            self.health.check()?;
                            perform(worker, &work, loans, &payload, &find)
                        };
                        contain(run).map_err(|error| {
                            blame_in(&self.health, rank, error.context(work.what()))
                        })
                    };
                    let result = values.lend(&borrows, run);
                    let total = worker.world().monitor().balance();
                    let balance = total.wrapping_sub(std::mem::replace(&mut reported, total));
                    let reply = match result {
                        Ok(value) => {
                            values.0.extend(value.map(|value| (id, value)));
                            Reply::Done(balance)
                        }
                        Err(error) => {
                            *lock(&self.paused) = true;
                            Reply::Failed(error, balance, aftermath(worker))
                        }
                    };
                    (reply, Vec::new())
                }
            };
            replies.write_all(&wire::frame(&reply, &payload)?)?;
            if let Reply::Failed(..) = reply {
                replies.flush()?;
                self.idle(worker, &mut unseen, || self.pause());
            }
        }
        Ok(())
    }

    /// Runs `wait`, between tasks. If queued calls fail meanwhile, a later task could read their
    /// outputs by its own means, so the worker fails as a whole and `unseen` gets the error.
    fn idle<T>(&self, worker: &Worker, unseen: &mut Result<()>, wait: impl FnOnce() -> T) -> T {
        let (result, released) = worker.world().monitor().reporting(Scope::All, wait);
        if let Err(error) = released {
            *unseen = Err(self.health.fail(error));
        }
        result
    }

    /// Keeps the next call's collectives from pairing with those that peers made in the failed one.
    fn pause(&self) {
        let paused = |paused: &mut bool| *paused && self.health.check().is_ok();
        let waited = self.resumed.wait_while(lock(&self.paused), paused);
        drop(waited.unwrap_or_else(PoisonError::into_inner));
    }

    fn heed(&self, notice: Notice) {
        match notice {
            Notice::Stop(error) => drop(self.health.fail(error)),
            Notice::Resume => {}
            Notice::Count => {
                let op_counts = lock(&self.world).as_ref().map(|world| world.monitor().op_counts());
                let report =
                    op_counts.map(|it| Report::OpCounts(it, self.call.load(Ordering::SeqCst)));
                let _writing = lock(&self.writing);
                // If nobody listens, the next read says so.
                let _ = report.map(|report| channel::send(&self.socket, &report));
                return;
            }
        }
        *lock(&self.paused) = false;
        self.resumed.notify_all();
    }
}

fn aftermath(worker: &Worker) -> Aftermath {
    match worker.world().check().and(worker.group().check()) {
        Err(_) => Aftermath::Fatal,
        Ok(()) if worker.world().monitor().has_foreign_graphs() => Aftermath::Uncounted,
        Ok(()) => Aftermath::Counted,
    }
}

fn perform<'a>(
    worker: &Worker,
    work: &Work,
    loans: Loans<'_>,
    payload: &[u8],
    find: impl Fn(&str, usize) -> Result<&'a dyn AnyTask>,
) -> Result<Option<Value>> {
    match work {
        Work::Task { name, fingerprint, address, in_groups } => {
            let comm = if *in_groups { worker.group() } else { worker.world() };
            let task = find(name, *address)?;
            task.require_same(*fingerprint)?;
            task.run_erased(worker, comm, loans, payload).map(Some)
        }
        Work::Buffers(operation) => operation.perform(worker, loans, payload),
        Work::Sync => worker.world().synchronize().and(worker.group().synchronize()).map(|()| None),
    }
}
