//! Setting up a communicator: the choices, the checks across ranks, and the warm-up.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use ccl_core::{Error, ErrorKind, Health, ReduceOp, Rendezvous, Result, Setup, Store, codec};
use ccl_store::PrefixStore;
use serde::{Deserialize, Serialize};

use super::{Communicator, Lanes, Shared};
use crate::{Backend, Device, Stream, env};

/// The most ranks in one communicator.
pub const MAX_WORLD_SIZE: usize = 1 << 14;

/// The choices for a communicator that is set up by hand.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CommunicatorBuilder {
    backend: Option<Backend>,
    device: Option<Device>,
    name: Option<String>,
    timeout: Option<Duration>,
    share_devices: bool,
}

impl CommunicatorBuilder {
    /// The backend. The default is [`Backend::from_env`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// This rank's device, and with it the backend. The default is the device whose ordinal is the
    /// rank, or the only one visible.
    pub fn device(self, device: &Device) -> Self {
        Self { device: Some(device.clone()), ..self }
    }

    /// What messages call it, `world` by default. Communicators that are set up through one store
    /// at the same time, or after one that failed, need different names.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// How long set-up, and then each call, may wait. The default is `CCL_TIMEOUT`, or 10 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Lets several ranks use one GPU: right but slow, for development. It sets environment
    /// variables for the vendor's library, so do it before other threads read the environment.
    pub fn share_devices(self, share_devices: bool) -> Self {
        Self { share_devices, ..self }
    }

    /// Joins the other ranks, which pass the same store and world size.
    pub fn connect(
        self,
        store: Arc<dyn Store>,
        rank: usize,
        world_size: usize,
    ) -> Result<Communicator> {
        check_world_size(world_size)?;
        if rank >= world_size {
            return Err(Error::invalid(format!("rank {rank} is not one of {world_size} ranks")));
        }
        let timeout = self.timeout.map_or_else(env::timeout, Ok)?;
        let job = Job { store, health: Health::new(timeout) };
        let name = self.name.as_deref().unwrap_or("world");
        Member::first(job, name, rank, world_size, self.share_devices).connect(|| {
            let backend = match (&self.device, self.backend) {
                (Some(device), _) => device.backend().clone(),
                (None, Some(backend)) => backend,
                (None, None) => Backend::from_env()?,
            };
            if self.share_devices {
                backend.raw.prepare_sharing();
            }
            let default = || backend.device(backend.default_ordinal(rank, self.share_devices)?);
            Stream::default_for(&self.device.map_or_else(default, Ok)?)
        })
    }
}

impl Backend {
    /// The device of the rank that is `local_rank`th on its host.
    pub(crate) fn default_ordinal(&self, local_rank: usize, share_devices: bool) -> Result<usize> {
        let count = self.device_count()?;
        Ok(if share_devices || count == 1 { local_rank % count } else { local_rank })
    }
}

pub(crate) fn check_world_size(world_size: usize) -> Result<()> {
    if !(1..=MAX_WORLD_SIZE).contains(&world_size) {
        let message = format!("there must be 1 to {MAX_WORLD_SIZE} ranks, not {world_size}");
        return Err(Error::invalid(message));
    }
    Ok(())
}

/// What a first communicator and all that are split from it have in common.
#[derive(Clone)]
pub(crate) struct Job {
    pub store: Arc<dyn Store>,
    /// Failing it fails them all.
    pub health: Arc<Health>,
}

/// A rank's place in a communicator that is about to be made.
pub(crate) struct Member {
    pub job: Job,
    /// Where in the store its ranks meet.
    pub prefix: String,
    pub rank: usize,
    pub world_size: usize,
    pub timeout: Duration,
    pub setup: Setup,
}

/// What the first rank to arrive leaves for the others to compare with their own.
#[derive(Serialize, Deserialize)]
struct Terms {
    rank: usize,
    id: u64,
    version: String,
    backend: String,
    world_size: usize,
}

const TERMS_KEY: &str = "terms";

impl Member {
    /// A place in a job's first communicator.
    pub fn first(
        job: Job,
        name: &str,
        rank: usize,
        world_size: usize,
        share_devices: bool,
    ) -> Self {
        let mut setup = Setup::default();
        (setup.name, setup.share_devices) = (name.to_owned(), share_devices);
        let (prefix, timeout) = (format!("ccl/{name}"), job.health.timeout());
        Self { job, prefix, rank, world_size, timeout, setup }
    }

    /// Joins, on the device of the stream that `open` gives. Any failure, that of `open` too,
    /// reaches the other ranks.
    pub fn connect(self, open: impl FnOnce() -> Result<Stream>) -> Result<Communicator> {
        let health = self.job.health.child();
        health.set_timeout(self.timeout);
        let store = Arc::new(PrefixStore::new(self.job.store.clone(), self.prefix.as_str()));
        let mut rendezvous =
            Rendezvous::new(store.clone(), health.clone(), self.rank, self.world_size);
        let claim = format!("rank/{}", self.rank);
        let comm = open()
            .and_then(|stream| {
                let id = self.agree(&*store, &claim, stream.device(), &rendezvous)?;
                self.build(id, stream, &mut rendezvous)
            })
            .map_err(|error| health.fail(error))
            .inspect_err(|error| rendezvous.report(error))?;
        // The warm-up needed every rank, so none needs the keys any more.
        store.delete(&claim, rendezvous.deadline())?;
        if comm.rank() == 0 {
            store.delete(TERMS_KEY, rendezvous.deadline())?;
        }
        rendezvous.finish();
        // After this no rank has keys left, so the prefix can be used again.
        comm.barrier()?;
        tracing::debug!(?comm, "connected");
        Ok(comm)
    }

    /// Claims the rank, checks that all ranks mean the same job, and gives the communicator's id.
    fn agree(
        &self,
        store: &dyn Store,
        claim: &str,
        device: &Device,
        rendezvous: &Rendezvous,
    ) -> Result<u64> {
        let (rank, deadline) = (self.rank, rendezvous.deadline());
        let mine = Terms {
            rank,
            id: getrandom::u64().map_err(Error::other)?,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            backend: device.backend().name().to_owned(),
            world_size: self.world_size,
        };
        let token = mine.id.to_le_bytes();
        if store.compare_set(claim, b"", &token, deadline)? != token {
            let message = format!("two processes claim rank {rank} of {:?}", self.setup.name);
            return Err(Error::new(ErrorKind::Mismatch, message).with_ranks([rank]));
        }
        let first: Terms =
            codec::decode(&store.compare_set(TERMS_KEY, b"", &codec::encode(&mine)?, deadline)?)?;
        let sizes = [mine.world_size, first.world_size].map(|size| size.to_string());
        let pairs = [
            ("ccl version", &mine.version, &first.version),
            ("world size", &sizes[0], &sizes[1]),
            ("backend", &mine.backend, &first.backend),
        ];
        match pairs.iter().find(|(_, ours, theirs)| ours != theirs) {
            Some((what, ours, theirs)) => {
                let other = first.rank;
                let message =
                    format!("rank {rank} has {what} {ours}, but rank {other} has {theirs}");
                Err(Error::new(ErrorKind::Mismatch, message).with_ranks([rank, other]))
            }
            None => Ok(first.id),
        }
    }

    fn build(self, id: u64, stream: Stream, rendezvous: &mut Rendezvous) -> Result<Communicator> {
        let Self { job, rank, world_size, setup, .. } = self;
        let (device, health) = (stream.device().clone(), rendezvous.health().clone());
        let backend = device.backend().raw.connect(device.raw(), &setup, rendezvous)?;
        let (lanes, splits) = (Lanes::new(&health, world_size), AtomicU64::new(0));
        let shared =
            Shared { rank, world_size, setup, device, health, backend, lanes, id, splits, job };
        let comm = Communicator { shared: Arc::new(shared), stream };
        // The first call pays for connections and page faults, so that the user's does not.
        comm.all_reduce(&mut [0.0f32; 256], ReduceOp::Sum)?;
        Ok(comm)
    }
}
