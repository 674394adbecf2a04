//! The choices for a communicator that is set up by hand.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ccl_core::{Health, Rendezvous, Result, Store, Tuning};
use ccl_store::{PrefixStore, Secret};

use crate::bootstrap::{BAD_NEWS, Venue, Wishes};
use crate::comm::{AbortHandle, Communicator, Job, Member, claim_key, first_prefix};
use crate::{Backend, Device, Stream, config};

/// The choices for a communicator that is set up by hand.
///
/// ```
/// let store = std::sync::Arc::new(ccl::store::HashStore::new());
/// let builder = ccl::Communicator::builder().backend(ccl::Backend::cpu()).name("solo");
/// let comm = builder.connect_store(store, 0, 1)?;
/// assert_eq!((comm.name(), comm.rank(), comm.world_size()), ("solo", 0, 1));
/// # Ok::<(), ccl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CommunicatorBuilder {
    backend: Option<Backend>,
    device: Option<Device>,
    name: Option<String>,
    timeout: Option<Duration>,
    share_devices: Option<bool>,
    tuning: Tuning,
    reproducible: Option<bool>,
    pub(crate) rank: Option<usize>,
    pub(crate) world_size: Option<usize>,
    local_rank: Option<usize>,
    secret: Option<Secret>,
    abort: Option<AbortHandle>,
}

impl Communicator {
    /// Sets up a communicator by hand, for ranks that [`launch`](crate::launch()) did not start.
    pub fn builder() -> CommunicatorBuilder {
        CommunicatorBuilder::default()
    }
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

    pub(crate) fn chosen_name(&self) -> &str {
        self.name.as_deref().unwrap_or("world")
    }

    /// How long set-up, and then each call, may wait. The default is `CCL_TIMEOUT`, or 10 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Lets several ranks use one GPU: right but slow, for development. It sets environment
    /// variables for the driver at once, so call it before [`Backend::auto`] or anything else
    /// starts that. The default is `CCL_SHARE_DEVICES`.
    pub fn share_devices(self, share_devices: bool) -> Self {
        if share_devices {
            Backend::prepare_drivers_for_sharing();
        }
        Self { share_devices: Some(share_devices), ..self }
    }

    /// How GPUs do the calls.
    pub fn tuning(self, tuning: Tuning) -> Self {
        Self { tuning, ..self }
    }

    /// Sets [`Tuning::reproducible`], whatever [`tuning`](Self::tuning) is given before or after.
    pub fn reproducible(self, reproducible: bool) -> Self {
        Self { reproducible: Some(reproducible), ..self }
    }

    /// This rank, in place of the launcher's or the URL's. One given with a store or an id must agree.
    pub fn rank(self, rank: usize) -> Self {
        Self { rank: Some(rank), ..self }
    }

    /// The number of ranks, in place of the launcher's or the URL's, as with [`rank`](Self::rank).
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

    /// Lets `handle` end set-up from another thread. Later it aborts the communicator together with
    /// all that were split or shrunk from it.
    pub fn aborted_by(self, handle: &AbortHandle) -> Self {
        Self { abort: Some(handle.clone()), ..self }
    }

    /// Meets the other ranks at `venue`.
    pub(crate) fn join(
        self,
        venue: Venue,
        rank: usize,
        world_size: usize,
        local_rank: usize,
    ) -> Result<Communicator> {
        let health = Health::new(self.timeout.map_or_else(config::timeout, Ok)?);
        self.abort.iter().for_each(|handle| handle.0.subscribe(&health));
        let secret =
            self.secret.clone().map_or_else(Secret::from_env, |secret| Ok(Some(secret)))?;
        let name = self.chosen_name();
        let share_devices = config::share_devices(self.share_devices)?;
        // Ranks open their devices side by side, and tell each other of a failure once they have met.
        let (stream, wishes) =
            (self.open(self.local_rank.unwrap_or(local_rank), share_devices), Wishes::from_env());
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
        let tuning = self.reproducible.map_or(self.tuning, |yes| self.tuning.reproducible(yes));
        let comm = Member::first(job, name, rank, world_size, share_devices).tuned(tuning).connect(
            || stream,
            |setup, rendezvous| wishes?.settle(stay.connection.as_deref(), setup, rendezvous),
        );
        let comm = comm.map_err(|error| stay.explain(error, world_size));
        venue.conclude(&stay, rank, world_size, comm.as_ref().err());
        comm
    }

    fn open(&self, local_rank: usize, share_devices: bool) -> Result<Stream> {
        let backend = match (&self.device, &self.backend) {
            (Some(device), _) => device.backend().clone(),
            (None, Some(backend)) => backend.clone(),
            (None, None) => Backend::from_env()?,
        };
        if share_devices {
            backend.raw.prepare_sharing();
        }
        let default = || backend.device(backend.default_ordinal(local_rank, share_devices)?);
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
