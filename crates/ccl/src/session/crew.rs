//! Starting a session's workers, hearing of their end, and dismissing them.

use std::net::{Ipv4Addr, Shutdown};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Health, Result};
use ccl_cpu::exchange::Address;
use ccl_store::{HashStore, Secret, TcpStoreServer};
use serde::{Deserialize, Serialize};

use super::controller::Controller;
use super::{Kind, Lifeline, shut_down};
use crate::comm::Job;
use crate::launch::Seat;
use crate::launch::channel::{self, Duty, Order, Report};
use crate::launch::outcome::{Outcomes, blame, explains};
use crate::launch::process::{GRACE, GRACE_FOR_CAUSE, Process, vanished};
use crate::{Backend, Launch};

/// How long a worker that does not read its lifeline may hold up the controller.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(1);

/// Where a process worker gets its commands.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Route {
    Memory(Address),
    /// From the controller's listener.
    Tcp(String),
}

/// All that a session has started. It must be [dismissed](Self::dismiss).
pub(super) struct Crew {
    pub controller: Arc<Controller>,
    pub store: Option<TcpStoreServer>,
    /// The connections of other nodes, which are told how the session has ended.
    pub nodes: Vec<UnixStream>,
    /// Shutting these down ends the threads, and the processes, at their other ends.
    pub sockets: Vec<Arc<UnixStream>>,
    processes: Vec<Arc<Process>>,
    /// The threads that end once the sockets have.
    helpers: Vec<JoinHandle<()>>,
    thread_workers: Vec<JoinHandle<()>>,
    /// How each worker has ended, until the crew is dismissed.
    endings: Option<(Sender<Ending>, Mutex<Receiver<Ending>>)>,
    watched: usize,
}

type Ending = (usize, Result<()>);

impl Crew {
    pub fn start(launch: &Launch) -> Result<Self> {
        let kind = launch.kind.unwrap_or_default();
        if kind != Kind::Thread {
            launch.program.check()?;
        }
        let (backend, seats) = launch.plan(kind)?;
        let (world_size, groups) = (seats.len(), launch.groups.unwrap_or(1));
        if groups == 0 || !world_size.is_multiple_of(groups) {
            return Err(Error::invalid(format!(
                "{world_size} workers do not make {groups} equal groups"
            )));
        } else if launch.nodes.is_some() && kind != Kind::Socket {
            return Err(Error::invalid("a session on several nodes must be of Kind::Socket"));
        } else if kind != Kind::Thread {
            backend.require_built_in()?;
        }
        let controller =
            Controller::new(world_size, world_size / groups, seats[0].options.timeout())?;
        let (store, nodes, sockets, processes, helpers, thread_workers, watched) =
            Default::default();
        let (sender, receiver) = mpsc::channel();
        let (attendant, endings) = (controller.clone(), Some((sender, Mutex::new(receiver))));
        let mut crew = Self {
            controller,
            store,
            nodes,
            sockets,
            processes,
            helpers,
            thread_workers,
            endings,
            watched,
        };
        let started =
            crew.spawn("ccl session", move || attendant.attend()).and_then(|()| match kind {
                Kind::Thread => crew.start_threads(&backend, &seats, groups),
                Kind::Process => crew.start_processes(launch, &backend, &seats, groups),
                Kind::Socket => crew.start_nodes(launch, &backend, &seats, groups),
            });
        match started {
            Ok(()) => Ok(crew),
            Err(error) => Err(crew.abandon(error)),
        }
    }

    /// Ends a session that could not start, and gives the cause of `error`.
    pub fn abandon(&mut self, error: Error) -> Error {
        self.controller.with(|schedule| schedule.give_up(error.clone()));
        let outcomes = self.disband(Err(error.clone()), Instant::now());
        outcomes.failure().filter(|cause| explains(cause, &error)).cloned().unwrap_or(error)
    }

    /// Does nothing the second time.
    pub fn dismiss(&mut self, timeout: Duration) -> Result<()> {
        if self.endings.is_none() {
            return Ok(());
        }
        let deadline = Health::new(timeout).deadline();
        let drained = self.controller.block(|schedule| {
            let left = deadline.saturating_duration_since(Instant::now());
            if schedule.check().is_ok() && !schedule.is_empty() {
                if !left.is_zero() {
                    return Err(left);
                }
                schedule.give_up(schedule.overdue(u64::MAX).context("shutting down"));
            }
            Ok(schedule.close())
        });
        let untold = self.controller.with(|schedule| schedule.take_untold());
        // A thread cannot be killed, and the program may crash if it exits while one is still
        // tearing down a vendor's communicator.
        let patience =
            if self.thread_workers.is_empty() { Duration::ZERO } else { GRACE_FOR_CAUSE };
        let deadline =
            if drained.is_ok() { deadline } else { deadline.min(Instant::now() + patience) };
        let ended = self.disband(drained.clone(), deadline).finish();
        drained.and(untold).and(ended.map(drop))
    }

    /// Starts a process worker on this host.
    pub fn start_process(&mut self, launch: &Launch, order: Order) -> Result<()> {
        let (process, lifeline) = launch.program.start(order.seat.rank)?;
        let process = Arc::new(process);
        self.processes.push(process.clone());
        self.watch(order.seat.rank, lifeline, Some(order), Some(process))
    }

    /// Starts a thread that gives the worker `rank` its order, if it needs one, and hears its reports.
    pub fn watch(
        &mut self,
        rank: usize,
        lifeline: UnixStream,
        order: Option<Order>,
        process: Option<Arc<Process>>,
    ) -> Result<()> {
        let (controller, lifeline) = (self.controller.clone(), Arc::new(lifeline));
        let endings = self.endings.as_ref().map(|endings| endings.0.clone());
        self.sockets.push(lifeline.clone());
        self.spawn("ccl watcher", move || {
            let process = process.as_deref();
            let delivered = order.map_or(Ok(()), |order| order.deliver(&lifeline, process));
            let ending = delivered.and_then(|()| hear(&controller, rank, &lifeline, process));
            let error = ending.clone().err().unwrap_or_else(|| blame(rank, shut_down()));
            controller.with(|schedule| schedule.lose(rank, error));
            // The lifeline closes once the worker has let go of its device.
            let _ = std::io::copy(&mut &*lifeline, &mut std::io::sink());
            let _ = endings.map(|endings| endings.send((rank, ending)));
        })?;
        self.watched += 1;
        Ok(())
    }

    pub fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        self.helpers.push(spawn(name, work)?);
        Ok(())
    }

    fn start_threads(&mut self, backend: &Backend, seats: &[Seat], groups: usize) -> Result<()> {
        let (store, secret) = (Arc::new(HashStore::new()), Secret::generate()?);
        for &seat in seats {
            let (ours, theirs) = UnixStream::pair()?;
            self.watch(seat.rank, ours, None, None)?;
            let lifeline = Lifeline::start(theirs, Health::new(seat.options.timeout()), || ())?;
            let job = Job::new(
                store.clone(),
                lifeline.health.clone(),
                Some(secret.clone()),
                seat.options,
            );
            let (backend, controller) = (backend.clone(), self.controller.clone());
            self.thread_workers.push(spawn(&format!("ccl rank {}", seat.rank), move || {
                let find = |_: &str, address| {
                    let task = lock(&controller.tasks).get(&address).copied();
                    task.ok_or_else(|| Error::invalid("the task is unknown"))
                };
                let pipes = controller.exchange.worker_ends(seat.rank);
                let serve = |world: &_| lifeline.serve(world, groups, pipes, find);
                seat.run(&backend, job, None, serve, |result| drop(lifeline.report(result)));
                lifeline.hang_up();
            })?);
        }
        Ok(())
    }

    fn start_processes(
        &mut self,
        launch: &Launch,
        backend: &Backend,
        seats: &[Seat],
        groups: usize,
    ) -> Result<()> {
        let secret = Secret::generate()?;
        let store = TcpStoreServer::bind((Ipv4Addr::LOCALHOST, 0), Some(&secret))?;
        let store = self.store.insert(store).local_addr();
        let duty = Duty::Session(groups, Route::Memory(self.controller.exchange.address()));
        let order = |&seat| Order::new(seat, duty.clone(), backend, store, Some(&secret));
        seats.iter().try_for_each(|seat| self.start_process(launch, order(seat)))
    }

    /// Waits for the workers to end, until a little after `deadline`, and then ends everything.
    fn disband(&mut self, verdict: Result<()>, deadline: Instant) -> Outcomes<()> {
        let mut outcomes = Outcomes::new(self.controller.world_size);
        let Some((_, endings)) = self.endings.take() else { return outcomes };
        self.controller.exchange.close();
        while self.watched > 0 {
            let grace = if outcomes.awaits_cause() { GRACE_FOR_CAUSE } else { GRACE };
            let left = (deadline + grace).saturating_duration_since(Instant::now());
            let Ok((rank, ending)) = lock(&endings).recv_timeout(left) else { break };
            outcomes.add(rank, ending);
            self.watched -= 1;
        }
        if self.watched > 0 && outcomes.failure().is_none() {
            let message = format!("{} of the workers did not end in time", self.watched);
            outcomes.add(0, Err(Error::new(ErrorKind::Timeout, message)));
        }
        self.nodes.drain(..).for_each(|node| drop(channel::send(&node, &verdict)));
        self.processes.drain(..).for_each(|process| process.kill());
        self.sockets.drain(..).for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        self.controller.end();
        let workers = self.thread_workers.drain(..).filter(|_| self.watched == 0);
        // A waker that owns the session may drop it on the session's own thread.
        let is_other = |it: &JoinHandle<()>| it.thread().id() != std::thread::current().id();
        self.helpers.drain(..).chain(workers).filter(is_other).for_each(|it| drop(it.join()));
        self.store = None;
        outcomes
    }
}

/// Passes on a worker's reports until it has ended.
fn hear(
    controller: &Controller,
    rank: usize,
    lifeline: &Arc<UnixStream>,
    process: Option<&Process>,
) -> Result<()> {
    lifeline.set_write_timeout(Some(NOTICE_TIMEOUT))?;
    controller.with(|schedule| schedule.attach(rank, lifeline.clone()));
    loop {
        match channel::receive(lifeline) {
            Ok(Report::Tally(tally, call)) => {
                controller.with(|schedule| schedule.count(rank, tally, call))
            }
            Ok(Report::Failed(error)) => return Err(error),
            Ok(_) => return Ok(()),
            Err(_) => return Err(vanished(rank, process, true)),
        }
    }
}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    thread.map_err(|error| Error::io("starting a thread", error))
}
