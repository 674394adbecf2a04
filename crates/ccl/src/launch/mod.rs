//! Starting workers on this host, as threads or as processes, and collecting what they return.

mod channel;
mod outcome;
mod processes;
mod survive;
mod task;
mod threads;
mod worker;

use std::ffi::OsString;
use std::time::Duration;

use ccl_core::{Error, Result};
use serde::{Deserialize, Serialize};

pub(crate) use outcome::{is_echo, panic_error};
pub use survive::KeepGoing;
pub use task::{AnyTask, Task};
pub use worker::worker_main;

use crate::comm::{Job, Member, check_world_size};
use crate::{Backend, Communicator, Stream, env, sys};

/// Begins a launch of workers, each of which gets a [`Communicator`] over them all.
pub fn launch() -> Launch {
    Launch::default()
}

/// The choices for a launch. End with [`threads`](Self::threads) or [`processes`](Self::processes).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Launch {
    workers: Option<usize>,
    backend: Option<Backend>,
    devices: Option<Vec<usize>>,
    timeout: Option<Duration>,
    share_devices: bool,
    pin_cores: bool,
    keep_going: bool,
    worker_args: Option<Vec<OsString>>,
    worker_env: Vec<(OsString, OsString)>,
}

/// The most workers in one launch.
const MAX_WORKERS: usize = 1024;

impl Launch {
    /// How many workers. The default is one for each device, which on the CPU is one.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// The backend. The default is [`Backend::from_env`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// The device ordinal of each rank. The default is the rank, or the only one visible.
    pub fn devices(self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        Self { devices: Some(ordinals.into_iter().take(MAX_WORKERS + 1).collect()), ..self }
    }

    /// How long set-up, and then each call, may wait. The default is `CCL_TIMEOUT`, or 10 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Lets several workers use one GPU: right but slow, for development. It sets environment
    /// variables for the vendor's library, so launch before other threads read the environment.
    pub fn share_devices(self, share_devices: bool) -> Self {
        Self { share_devices, ..self }
    }

    /// Keeps each worker, and the threads that it starts, on one of the CPUs allowed to the caller.
    pub fn pin_cores(self, pin_cores: bool) -> Self {
        Self { pin_cores, ..self }
    }

    /// The arguments with which the program is run again for a process worker; by default none.
    /// See [`worker_main`] for their use under `cargo test`.
    pub fn worker_args(self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        Self { worker_args: Some(args.into_iter().map(Into::into).collect()), ..self }
    }

    /// Sets an environment variable in process workers.
    pub fn worker_env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.worker_env.push((name.into(), value.into()));
        self
    }

    /// Settles the defaults, and refuses what cannot work before any worker starts.
    fn plan(&self) -> Result<(Backend, Vec<Seat>)> {
        if self.share_devices {
            // Choosing a backend may already start the vendor's driver.
            match &self.backend {
                Some(backend) => backend.raw.prepare_sharing(),
                None => Backend::compiled().for_each(|backend| backend.raw.prepare_sharing()),
            }
        }
        let backend = self.backend.clone().map_or_else(Backend::from_env, Ok)?;
        let (device_count, listed) = (backend.device_count()?, self.devices.as_ref());
        let world_size = self.workers.or(listed.map(Vec::len)).unwrap_or(device_count);
        if world_size > MAX_WORKERS {
            let message = format!("a launch has at most {MAX_WORKERS} workers, not {world_size}");
            return Err(Error::invalid(message));
        } else if let Some(listed) = listed.filter(|listed| listed.len() != world_size) {
            let message = format!("{} devices are listed for {world_size} workers", listed.len());
            return Err(Error::invalid(message));
        }
        check_world_size(world_size)?;
        let timeout = self.timeout.map_or_else(env::timeout, Ok)?;
        let cpus = self.pin_cores.then(sys::allowed_cpus).transpose()?;
        let share_devices = self.share_devices;
        let seat = |rank| {
            let default = backend.default_ordinal(rank, share_devices)?;
            let ordinal = listed.map_or(default, |listed| listed[rank]);
            let cpu = cpus.as_ref().map(|cpus| cpus[rank % cpus.len()]);
            Ok(Seat { rank, world_size, ordinal, cpu, timeout, share_devices })
        };
        let seats = (0..world_size).map(seat).collect::<Result<_>>()?;
        Ok((backend, seats))
    }
}

/// One worker's place in a launch.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Seat {
    rank: usize,
    world_size: usize,
    ordinal: usize,
    cpu: Option<usize>,
    timeout: Duration,
    share_devices: bool,
}

impl Seat {
    /// A worker's life: joins the others, runs `work`, and waits for what that left queued.
    /// `report` gets the outcome before the communicator goes, so that it precedes any echo.
    fn run<T>(
        &self,
        backend: &Backend,
        job: Job,
        work: impl FnOnce(&Communicator) -> Result<T>,
        report: impl FnOnce(Result<T>),
    ) {
        // A thread's failure is its own, until the launch passes it on.
        let health = job.health.child(None);
        let job = job.under(health.clone());
        let mut comm = None;
        let result = outcome::catch(self.rank, || {
            self.cpu.map(sys::pin_to).transpose()?;
            let member =
                Member::first(job, "world", self.rank, self.world_size, self.share_devices);
            let comm = comm
                .insert(member.connect(|| Stream::default_for(&backend.device(self.ordinal)?))?);
            let value = work(comm)?;
            comm.finish().map(|()| value)
        });
        let failure = result.as_ref().err().map(outcome::echo);
        report(result);
        failure.into_iter().for_each(|failure| drop(health.fail(failure)));
    }
}
