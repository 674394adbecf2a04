//! Set-up: the ranks map one segment, and find out by trying how they can read each other.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Once};

use ccl_core::{Error, ErrorKind, Rendezvous, Result, Setup};
use serde::{Deserialize, Serialize};

use crate::collective::{Beacon, Reach, Sequence};
use crate::comm::Comm;
use crate::shm::Segment;
use crate::sys::{self, FileAddress, SharedFile};

#[derive(Serialize, Deserialize)]
struct Introduction {
    pid_space: String,
    cpus: Vec<usize>,
    beacon: Beacon,
    segment: Option<FileAddress>,
}

pub(crate) fn connect(setup: &Setup, rendezvous: &mut Rendezvous) -> Result<Arc<Comm>> {
    let (rank, world) = (rendezvous.rank(), rendezvous.world_size());
    if world > Segment::MAX_RANKS {
        let message = format!("the cpu backend has at most {} ranks", Segment::MAX_RANKS);
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let sharing = |error| Error::io("sharing memory", error);
    let file = (rank == 0)
        .then(|| SharedFile::create(Segment::size(world)))
        .transpose()
        .map_err(sharing)?;
    let ranks = rendezvous.all_gather(&Introduction {
        pid_space: sys::pid_space().map_err(|error| Error::io("reading /proc", error))?,
        cpus: sys::allowed_cpus(),
        beacon: Beacon::here()?,
        segment: file.as_ref().map(|file| file.address),
    })?;
    let address = ranks[0].segment.filter(|_| ranks[0].pid_space == ranks[rank].pid_space);
    let address = address.ok_or_else(|| {
        Error::new(ErrorKind::Unsupported, format!("rank {rank} is not on the host of rank 0"))
    })?;
    let segment = Segment::new(address.map(true).map_err(sharing)?, world);
    let mut reach = Reach::probe(&ranks.iter().map(|rank| rank.beacon).collect::<Vec<_>>(), rank);
    reach.agree(rendezvous.all_gather(&reach.abilities())?);
    let cpus: BTreeSet<_> = ranks.iter().flat_map(|rank| &rank.cpus).collect();
    let comm = Arc::new(Comm {
        name: setup.name.clone(),
        rank,
        world,
        health: rendezvous.health().clone(),
        segment,
        crowded: world > cpus.len(),
        reach,
        sequence: Mutex::new(Sequence::new(rank, world)),
        inboxes: (0..world).map(|_| Mutex::default()).collect(),
        announced: Once::new(),
    });
    comm.health.subscribe(&comm);
    Ok(comm)
}
