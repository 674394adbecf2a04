//! Launches: starting workers, as threads or as processes, and collecting what they return.

mod once;

use std::ffi::OsString;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use ccl_core::{Result, Tuning, bail, ensure};
use ccl_store::Secret;

pub use once::KeepGoing;

use crate::backend::Backend;
use crate::bootstrap::option_setters;
use crate::comm::check_world_size;
use crate::config::Options;
use crate::worker::{Program, RankSpec};

/// Begins a launch of workers, each of which gets a [`Communicator`](crate::Communicator) over them
/// all.
pub fn launch() -> Launch {
    Launch::default()
}

/// The options of a launch. End with [`threads`](Self::threads), [`processes`](Self::processes) or
/// [`session`](Self::session), each of which refuses an option that it cannot follow.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Launch {
    workers: Option<usize>,
    backend: Option<Backend>,
    devices: Option<Vec<usize>>,
    options: Options,
    pin_cores: bool,
    pub(crate) program: Program,
    pub(crate) kind: Option<Kind>,
    pub(crate) groups: Option<usize>,
    pub(crate) nodes: Option<(usize, Arc<TcpListener>)>,
    pub(crate) secret: Option<Secret>,
}

/// What a session's workers are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// Threads of this process.
    #[default]
    Thread,
    /// Processes on this host. The program must call [`worker_main`](crate::worker_main).
    Process,
    /// Processes that the controller reaches over TCP: on this host, and on the other
    /// [`nodes`](Launch::nodes) if there are any.
    Socket,
}

/// The most workers in one launch.
const MAX_WORKERS: usize = 1024;

impl Launch {
    /// Sets the number of workers in all. The default is one for each device, which on the CPU is
    /// one.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Sets the device ordinal of each rank. The default is the rank, or the only device visible.
    pub fn devices(self, ordinals: impl IntoIterator<Item = usize>) -> Self {
        Self { devices: Some(ordinals.into_iter().take(MAX_WORKERS + 1).collect()), ..self }
    }

    option_setters!();

    /// Keeps each worker, and the threads that it starts, on one of the CPUs allowed to the caller.
    pub fn pin_cores(self, pin_cores: bool) -> Self {
        Self { pin_cores, ..self }
    }

    /// Sets the arguments with which the program is run again for a process worker; by default
    /// there are none. See [`worker_main`](crate::worker_main) for their use under `cargo test`.
    pub fn worker_args(mut self, args: impl IntoIterator<Item: Into<OsString>>) -> Self {
        self.program.args = Some(args.into_iter().map(Into::into).collect());
        self
    }

    /// Sets an environment variable in process workers.
    pub fn worker_env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.program.env.push((name.into(), value.into()));
        self
    }

    /// Sets what a session's workers are; by default they are threads. [`threads`](Self::threads)
    /// and [`processes`](Self::processes) refuse any kind but their own.
    pub fn kind(self, kind: Kind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Divides a session's workers into this many equal groups of consecutive ranks, such as the
    /// stages of a pipeline.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Spreads a session's workers evenly over this host and `nodes - 1` others, which connect to
    /// `listener`. This implies [`Kind::Socket`].
    ///
    /// The other nodes run this very program with `CCL_CONTROLLER=host:port`, which makes
    /// [`worker_main`](crate::worker_main) serve. Unless `listener` is on loopback, all nodes need
    /// the same secret.
    ///
    /// A node whose executable has another size or build id is refused.
    pub fn nodes(self, nodes: usize, listener: TcpListener) -> Self {
        Self { nodes: Some((nodes, Arc::new(listener))), kind: Some(Kind::Socket), ..self }
    }

    /// Sets the secret that the other [`nodes`](Self::nodes) must have in `CCL_SECRET`. The default
    /// is this host's `CCL_SECRET`.
    pub fn secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self }
    }

    /// Refuses the options that would have no effect on workers of this `kind`.
    fn check_options(&self, kind: Kind) -> Result<()> {
        let for_processes = self.program.args.as_ref().map(|_| "worker_args");
        let for_processes = for_processes.or(self.program.env.first().map(|_| "worker_env"));
        if let (Kind::Thread, Some(setting)) = (kind, for_processes) {
            bail!(
                "`{setting}` is for process workers, but these are threads; remove it, or use \
                 `processes` or a session of Kind::Process"
            );
        }
        let is_used = self.secret.is_none() || self.nodes.is_some();
        ensure!(is_used, "`secret` is for a session with `nodes`; any other launch makes its own");
        Ok(())
    }

    /// Returns the backend and each rank's spec, or refuses what cannot work before any worker
    /// starts.
    pub(crate) fn plan(&self, kind: Kind) -> Result<(Backend, Vec<RankSpec>)> {
        if kind != Kind::Thread {
            self.program.check()?;
        }
        self.check_options(kind)?;
        let options = self.options.resolve_job()?;
        let backend = self.backend.clone().map_or_else(Backend::from_env, Ok)?;
        if options.shares_devices() {
            backend.raw.prepare_sharing();
        }
        let (device_count, listed) = (backend.device_count()?, self.devices.as_ref());
        let nodes = self.nodes.as_ref().map_or(1, |&(nodes, _)| nodes);
        let world_size = self.workers.or(listed.map(Vec::len));
        let world_size = world_size.unwrap_or(device_count.saturating_mul(nodes));
        let fits = world_size <= MAX_WORKERS;
        ensure!(fits, "a launch has at most {MAX_WORKERS} workers, not {world_size}");
        let count = listed.map_or(world_size, Vec::len);
        ensure!(count == world_size, "{count} devices are listed for {world_size} workers");
        let is_even = nodes > 0 && world_size.is_multiple_of(nodes);
        ensure!(is_even, "{world_size} workers do not spread evenly over {nodes} nodes");
        check_world_size(world_size)?;
        let spec = |rank| {
            let local_rank = rank % (world_size / nodes);
            let default = backend.default_ordinal(local_rank, options.shares_devices())?;
            let ordinal = listed.map_or(default, |listed| listed[rank]);
            let cpu = self.pin_cores.then_some(local_rank);
            Ok(RankSpec { rank, world_size, ordinal, cpu, options })
        };
        let specs = (0..world_size).map(spec).collect::<Result<_>>()?;
        if kind != Kind::Thread {
            backend.require_registered()?;
        }
        Ok((backend, specs))
    }
}
