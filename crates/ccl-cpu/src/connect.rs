//! Set-up: finds out by trying which ranks can share memory, and joins the others by TCP.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, Once};

use ccl_core::{Rendezvous, Result, Setup};
use serde::{Deserialize, Serialize};

use crate::collective::{Beacon, Engine, Reach};
use crate::comm::Comm;
use crate::host_memory::{HostId, HostMemory};
use crate::net::Watcher;
use crate::pipe::Route;
use crate::shm::Segment;
use crate::sys;

#[derive(Serialize, Deserialize)]
struct Introduction {
    host: HostId,
    cpus: Vec<usize>,
    beacon: Beacon,
}

pub(crate) fn connect(setup: &Setup, rendezvous: &mut Rendezvous) -> Result<Arc<Comm>> {
    let (rank, world) = (rendezvous.rank(), rendezvous.world_size());
    let ranks = rendezvous.all_gather(&Introduction {
        host: HostId::here()?,
        cpus: sys::allowed_cpus().unwrap_or_default(),
        beacon: Beacon::here()?,
    })?;
    let (segment, routes, reach) = share_memory(&ranks, rendezvous)?;
    let (segment, health) = (Arc::new(segment), rendezvous.health().clone());
    let Route::Seat(seat) = routes[rank] else { unreachable!("a rank is in its own segment") };
    let distant: Vec<_> =
        (0..world).filter(|&peer| matches!(routes[peer], Route::Wire(_))).collect();
    // If any rank is out of our segment, every rank has some peer that is out of its own.
    let watcher = match distant.is_empty() {
        true => None,
        false => {
            let wires = ccl_store::link::mesh(setup, rendezvous, "cpu ranks", &distant)?;
            Some(Watcher::start(wires, health.clone(), segment.clone(), seat)?)
        }
    };
    let neighbours = || ranks.iter().filter(|other| other.host.kernel == ranks[rank].host.kernel);
    let cpus: BTreeSet<_> = neighbours().flat_map(|other| &other.cpus).collect();
    let crowded = neighbours().count() > cpus.len();
    tracing::debug!(setup.name, rank, crowded, over_tcp = distant.len(), "connected the ranks");
    let comm = Arc::new(Comm {
        name: setup.name.clone(),
        rank,
        world,
        health,
        routes,
        segment,
        seat,
        engine: Engine::new(rank, world, watcher.is_none()),
        watcher,
        crowded,
        reach,
        inboxes: (0..world).map(|_| Mutex::default()).collect(),
        announced: Once::new(),
        sleepers: 0.into(),
    });
    comm.health.subscribe(&comm);
    Ok(comm)
}

/// Gives the ranks of each host a segment, and finds the route to every rank.
fn share_memory(
    ranks: &[Introduction],
    rendezvous: &mut Rendezvous,
) -> Result<(Segment, Box<[Route]>, Reach)> {
    let (rank, hosts) = (rendezvous.rank(), Vec::from_iter(ranks.iter().map(|rank| &rank.host)));
    // Direct reads serve only a communicator that is all on one host.
    let whole = HostId::neighbours(&hosts, rank).len() == ranks.len();
    let beacons: Vec<_> = ranks.iter().filter(|_| whole).map(|rank| rank.beacon).collect();
    let mut reach = Reach::probe(&beacons, rank);
    let (memory, abilities) =
        HostMemory::share(&hosts, Segment::size, reach.abilities(), rendezvous)?;
    reach.agree(abilities.into_iter());
    let mut wires = 0..;
    let route = |other| match memory.seat_of(other, rank) {
        Some(seat) => Route::Seat(seat),
        None => Route::Wire(wires.next().unwrap_or_default()),
    };
    let routes = (0..ranks.len()).map(route).collect();
    Ok((Segment::new(memory.map, memory.seats.len()), routes, reach))
}
