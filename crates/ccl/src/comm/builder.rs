//! Setting up a communicator: the choices, the checks across ranks, and the warm-up.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Health, ReduceOp, Rendezvous, Result, Setup, Store, codec};
use ccl_store::{PrefixStore, Secret};
use serde::{Deserialize, Serialize};

use super::{Communicator, Departures, Lanes, Shared};
use crate::join::{BAD_NEWS, Stay, Venue, Wishes};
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
    pub(crate) rank: Option<usize>,
    pub(crate) world_size: Option<usize>,
    local_rank: Option<usize>,
    secret: Option<Secret>,
}

impl CommunicatorBuilder {
    /// The backend. The default is [`Backend::from_env`].
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend: Some(backend), ..self }
    }

    /// This rank's device, and with it the backend. The default is the device whose ordinal is the
    /// local rank, or the only one visible.
    pub fn device(self, device: &Device) -> Self {
        Self { device: Some(device.clone()), ..self }
    }

    /// What messages call it, `world` by default. Communicators that are set up through one store
    /// at the same time, or after one that failed in a store that a rank still hosts, need different
    /// names.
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

    /// This rank, in place of the launcher's or the URL's.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The number of ranks, in place of the launcher's or the URL's.
    pub fn world_size(self, world_size: usize) -> Self {
        Self { world_size: Some(world_size), ..self }
    }

    /// This rank's index among those on its host, which chooses the default device. The default is
    /// the launcher's, or else the rank.
    pub fn local_rank(self, local_rank: usize) -> Self {
        Self { local_rank: Some(local_rank), ..self }
    }

    /// What the ranks prove to each other, and to a store at an address. The default is
    /// `CCL_SECRET`. A [`UniqueId`](crate::UniqueId) brings its own.
    pub fn secret(self, secret: Secret) -> Self {
        Self { secret: Some(secret), ..self }
    }

    /// Meets the other ranks at `venue`.
    pub(crate) fn join(
        self,
        venue: Venue,
        rank: usize,
        world_size: usize,
        local_rank: usize,
    ) -> Result<Communicator> {
        let health = Health::new(self.timeout.map_or_else(env::timeout, Ok)?);
        let secret =
            self.secret.clone().map_or_else(Secret::from_env, |secret| Ok(Some(secret)))?;
        let name = self.name.as_deref().unwrap_or("world");
        // Ranks open their devices side by side, and tell each other of a failure once they have met.
        let (stream, wishes) =
            (self.open(self.local_rank.unwrap_or(local_rank)), Wishes::from_env());
        let mut deadline = health.deadline();
        if stream.is_err() || wishes.is_err() {
            deadline = deadline.min(Instant::now() + BAD_NEWS);
        }
        let has_begun = |store: &Arc<dyn Store>| {
            let store = Arc::new(PrefixStore::new(store.clone(), first_prefix(name)));
            // A failure that has been reported ends the wait too, and set-up then finds it again.
            let rendezvous = Rendezvous::new(store.clone(), health.clone(), rank, world_size);
            let failed = rendezvous.check().is_err();
            Ok(store.check(&[&claim_key(0)], deadline)? || failed)
        };
        let stay = match venue.enter(name, (rank, world_size), secret, deadline, has_begun) {
            Ok(stay) => Arc::new(stay),
            Err(error) => return Err(stream.err().or(wishes.err()).unwrap_or(error)),
        };
        let mut job = Job::new(stay.store.clone(), health, stay.secret.clone());
        job.stay = Some(stay.clone());
        let comm = Member::first(job, name, rank, world_size, self.share_devices).connect_with(
            || stream,
            |setup, rendezvous| wishes?.settle(stay.connection.as_deref(), setup, rendezvous),
        );
        venue.conclude(&stay, rank, world_size, comm.as_ref().err());
        comm
    }

    fn open(&self, local_rank: usize) -> Result<Stream> {
        let backend = match (&self.device, &self.backend) {
            (Some(device), _) => device.backend().clone(),
            (None, Some(backend)) => backend.clone(),
            (None, None) => Backend::from_env()?,
        };
        if self.share_devices {
            backend.raw.prepare_sharing();
        }
        let default = || backend.device(backend.default_ordinal(local_rank, self.share_devices)?);
        Stream::default_for(&self.device.clone().map_or_else(default, Ok)?)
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
    secret: Option<Secret>,
    /// Keeps a store that this process hosts, and hears of every failure.
    stay: Option<Arc<Stay>>,
}

impl Job {
    pub fn new(store: Arc<dyn Store>, health: Arc<Health>, secret: Option<Secret>) -> Self {
        Self { store, health, secret, stay: None }
    }

    /// The same job, for communicators that fail with `health`.
    pub fn under(self, health: Arc<Health>) -> Self {
        Self { health, ..self }
    }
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
    /// The communicator that it is split from, and the job's rank for each of its own.
    pub origin: Option<(Communicator, Box<[usize]>)>,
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

fn claim_key(rank: usize) -> String {
    format!("rank/{rank}")
}

fn first_prefix(name: &str) -> String {
    format!("ccl/{name}")
}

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
        setup.secret = job.secret.as_ref().map(|secret| secret.expose().to_owned());
        let (prefix, timeout) = (first_prefix(name), job.health.timeout());
        Self { job, prefix, rank, world_size, timeout, setup, origin: None }
    }

    /// Joins, on the device of the stream that `open` gives. Any failure, that of `open` too,
    /// reaches the other ranks.
    pub fn connect(self, open: impl FnOnce() -> Result<Stream>) -> Result<Communicator> {
        self.connect_with(open, |_, _| Ok(()))
    }

    /// As [`connect`](Self::connect), with a step that completes the set-up once all ranks agree.
    fn connect_with(
        mut self,
        open: impl FnOnce() -> Result<Stream>,
        locate: impl FnOnce(&mut Setup, &mut Rendezvous) -> Result<()>,
    ) -> Result<Communicator> {
        let (parent, members) = self.origin.take().unzip();
        let health = self.job.health.child(members);
        // Aborting the parent ends the set-up, but not the communicator that has been made.
        let until_made = Health::new(self.timeout);
        until_made.subscribe(&health);
        parent.iter().for_each(|parent| parent.shared.health.subscribe(&until_made));
        let departures = parent.map_or_else(Arc::default, |it| it.shared.departures.clone());
        self.job.stay.iter().for_each(|stay| health.subscribe(stay));
        health.set_timeout(self.timeout);
        let store = Arc::new(PrefixStore::new(self.job.store.clone(), self.prefix.as_str()));
        let mut rendezvous =
            Rendezvous::new(store.clone(), health.clone(), self.rank, self.world_size);
        let claim = claim_key(self.rank);
        let comm = open()
            .and_then(|stream| {
                let id = self.agree(&*store, &claim, stream.device(), &rendezvous)?;
                locate(&mut self.setup, &mut rendezvous)?;
                self.build(id, stream, departures, &mut rendezvous)
            })
            .map_err(|error| health.fail(error))
            .inspect_err(|error| rendezvous.report(error))?;
        drop(until_made);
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

    fn build(
        self,
        id: u64,
        stream: Stream,
        departures: Arc<Departures>,
        rendezvous: &mut Rendezvous,
    ) -> Result<Communicator> {
        let Self { job, rank, world_size, setup, .. } = self;
        let (device, health) = (stream.device().clone(), rendezvous.health().clone());
        let backend = device.backend().raw.connect(device.raw(), &setup, rendezvous)?;
        let (lanes, splits) = (Lanes::new(&health, world_size), AtomicU64::new(0));
        let shared = Shared {
            rank,
            world_size,
            setup,
            device,
            health,
            backend,
            lanes,
            id,
            splits,
            departures,
            job,
        };
        let comm = Communicator { shared: Arc::new(shared), stream };
        // The first call pays for connections and page faults, so that the user's does not.
        comm.all_reduce(&mut [0.0f32; 256], ReduceOp::Sum)?;
        Ok(comm)
    }
}
