//! Joining a job that something else started: finding this rank's place, and the job's store.

mod attempt;
mod beacon;
mod builder;
mod host;
mod id;
mod launcher;
mod network;
mod url;
mod venue;

use std::sync::Arc;

use ccl_core::{Error, Result, Store};
use ccl_store::FileStore;

pub use builder::CommunicatorBuilder;
pub use host::listen_address;
pub use id::UniqueId;
pub use launcher::{RUN_STORE_VARIABLE, echo_key};
pub(crate) use network::Wishes;
pub use network::authority;
pub(crate) use venue::{BAD_NEWS, Stay, Venue};

use self::launcher::{Place, Variables};
use self::url::{Scheme, Url};
use crate::{Communicator, config};

impl Communicator {
    /// Joins the job that torchrun, `ccl run`, Open MPI, MPICH or Slurm started this process in.
    ///
    /// ```no_run
    /// let world = ccl::Communicator::from_env()?;
    /// let tp = world.split(world.rank() / 4)?;
    /// # Ok::<(), ccl::Error>(())
    /// ```
    ///
    /// Over several hosts, the last three need `MASTER_ADDR` and `MASTER_PORT`. It may be called
    /// again, by all ranks, for another communicator.
    pub fn from_env() -> Result<Self> {
        Self::builder().connect_env()
    }
}

impl CommunicatorBuilder {
    /// As [`Communicator::from_env`]. What was chosen here wins over a variable.
    pub fn connect_env(self) -> Result<Communicator> {
        self.connect_url("env://")
    }

    /// Joins at `env://`, `tcp://host:port`, where rank 0 hosts the store, or `file:///path`.
    ///
    /// The rank and the world size come from this builder, or else from a query such as
    /// `?rank=0&world_size=2`, or else from the launcher's variables.
    pub fn connect_url(self, url: &str) -> Result<Communicator> {
        let url: Url = url.parse()?;
        let variables = Variables(&config::var);
        let place = variables.place(self.rank.or(url.rank), self.world_size.or(url.world_size))?;
        let venue = match url.scheme {
            Scheme::Env => variables.venue(&place)?,
            Scheme::Tcp(host, port) => variables.venue_at(&host, port, &place),
            Scheme::File(path) => {
                let store = FileStore::open_as(path.as_ref(), self.chosen_name(), place.rank)?;
                Venue::Store(Arc::new(store))
            }
        };
        self.join_as(venue, &place)
    }

    /// Joins the other ranks, which pass the same id and world size.
    pub fn connect_id(self, id: &UniqueId, rank: usize, world_size: usize) -> Result<Communicator> {
        self.join_at(Venue::Id(*id), rank, world_size)
    }

    /// Joins the other ranks, which pass the same store and world size.
    pub fn connect_store(
        self,
        store: Arc<dyn Store>,
        rank: usize,
        world_size: usize,
    ) -> Result<Communicator> {
        self.join_at(Venue::Store(store), rank, world_size)
    }

    fn join_at(self, venue: Venue, rank: usize, world_size: usize) -> Result<Communicator> {
        for (what, chosen, given) in
            [("rank", self.rank, rank), ("world size", self.world_size, world_size)]
        {
            if let Some(chosen) = chosen.filter(|&chosen| chosen != given) {
                let message = format!("the {what} is {given} here, but {chosen} in the builder");
                return Err(Error::invalid(message));
            }
        }
        self.join_as(venue, &Variables(&config::var).place(Some(rank), Some(world_size))?)
    }

    fn join_as(self, venue: Venue, place: &Place) -> Result<Communicator> {
        self.join(venue, place.rank, place.world_size, place.local_rank.unwrap_or(place.rank))
    }
}

/// Reads a count or an index, which messages call `name`.
fn number(name: &str, text: &str) -> Result<usize> {
    let refuse = |_| Error::invalid(format!("{name} is {text:?}, which is not a whole number"));
    text.trim().parse().map_err(refuse)
}

fn port(name: &str, text: &str) -> Result<u16> {
    let port = text.trim().parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| Error::invalid(format!("{name} is {text:?}, not a port from 1 to 65535")))
}
