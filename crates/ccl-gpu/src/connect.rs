//! Setting up a communicator: who is on which GPU, the vendor's id, and the vendor's init.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use ccl_core::{
    DeviceInfo, Error, ErrorKind, Overtime, Path, Ranks, Rendezvous, Result, Setup, Span, Tuning,
};
use serde::{Deserialize, Serialize};

use crate::backend::visibility;
use crate::collectives::Communicator;
use crate::device::GpuDevice;
use crate::gpu::Gpu;
use crate::handle::Owner;
use crate::library::Library;
use crate::nccl::ncclUniqueId;
use crate::peer::Proposal;
use crate::queue::End;
use crate::rehearsal::Rehearsal;
use crate::sharing::PrivateCopy;
use crate::teardown::TeardownGuard;
use crate::vendor::Capacity;
use crate::workspace::Layout;
use crate::{Vendor, exit};

/// How long a rank waits for its helper between looks at the peers' failures.
const SLICE: Duration = Duration::from_millis(50);

/// Names this process, whose id may repeat across containers, and whose random keys do across forks.
pub(crate) static PROCESS: LazyLock<u64> =
    LazyLock::new(|| RandomState::new().hash_one(std::process::id()));

pub(crate) fn connect<V: Vendor>(
    device: &GpuDevice<V>,
    library: &'static Library,
    setup: &Setup,
    rendezvous: &mut Rendezvous,
) -> Result<Communicator<V>> {
    let (gpu, rank, world_size) = (device.gpu, rendezvous.rank(), rendezvous.world_size());
    let own = Seat::of(device, setup)?;
    let seats = rendezvous.all_gather(&own)?;
    let visible = || {
        let count = gpu.vendor.device_count().unwrap_or(0);
        format!("visible GPUs: {count}; {}", visibility::<V>())
    };
    refuse_unwanted_sharing(&seats, visible)?;
    refuse_other_tuning(&seats)?;
    let neighbours: Vec<_> = seats.iter().filter(|seat| seat.gpu == own.gpu).collect();
    let crowd = neighbours.len();
    let shares_context = device.copy.get().is_some_and(PrivateCopy::shares_context)
        || neighbours.iter().filter(|seat| seat.process == own.process).count() > 1;
    // The library's teardown involves all ranks of a host, so they all put it off or none does.
    let host = Vec::from_iter(seats.iter().filter(|seat| seat.gpu.1 == own.gpu.1));
    let is_guarded = shares_context || has_thread_ranks(&host);
    // Ranks that share a context also share its hardware queues with the library's teardown.
    let is_local = !shares_context && host.iter().all(|seat| seat.process == own.process);
    let tuning = setup.tuning;
    let one_host = host.len() == world_size;
    let proposal = Proposal::new::<V>(&tuning, &shares(&seats), one_host);
    let without_peers = |_: &Error| Layout::new(world_size, None, tuning.workspace_limit_bytes());
    let layout = proposal.as_ref().map_or_else(without_peers, |proposal| proposal.layout);

    let (copy, timeout) = (device.copy.clone(), rendezvous.health().timeout());
    let (library, teardown, id, has_kernels) = on_helper(gpu, rendezvous, "loading", move || {
        let teardown = is_guarded.then(|| TeardownGuard::begin(is_local));
        if crowd > 1 && copy.get().is_none() {
            // If another thread of this rank got there first, this copy goes back unused.
            let _ = copy.set(PrivateCopy::take(gpu, library, timeout)?);
        }
        copy.get().inspect(|copy| copy.note_crowd(crowd));
        if let Some(copy) = copy.get().filter(|_| shares_context) {
            copy.mark_shared_context();
            gpu.keep_memory()?;
            gpu.load_ahead(
                Proposal::is_wanted::<V>(&tuning).then_some(world_size),
                own.capacity.clusters,
            );
        }
        if tuning.is_reproducible() && world_size > 1 {
            gpu.local_kernels().map_err(|error| error.context("`reproducible` cannot be had"))?;
        }
        // Now, so that no call has to compile them. There are slower ways without them.
        let is_wanted =
            V::KERNELS_BY_DEFAULT || tuning.is_reproducible() || Proposal::is_wanted::<V>(&tuning);
        let has_kernels = is_wanted && gpu.local_kernels().is_ok();
        if world_size > 1 {
            gpu.wait_methods();
        }
        let library = copy.get().map_or(library, PrivateCopy::library);
        let id = if rank == 0 { library.unique_id()?.internal.to_vec() } else { Vec::new() };
        Ok((library, teardown, id, has_kernels))
    })?;
    let offers = rendezvous.all_gather(&(
        id,
        shares_context,
        RandomState::new().hash_one(()),
        has_kernels,
    ))?;
    let internal = offers[0].0.as_slice().try_into();
    let internal = internal.map_err(|_| Error::new(ErrorKind::Protocol, "rank 0 sent no id"))?;

    let mut comm = Communicator {
        owner: Owner::new(gpu, library, rendezvous.health().clone(), &setup.name, teardown)?,
        end: End { rank, world_size, chunk: layout.chunk },
        id: offers[0].2,
        reproducible: tuning.is_reproducible(),
        takes_norms: offers.iter().all(|&(.., has_kernels)| has_kernels),
        crowded: offers.iter().any(|&(_, shares_context, ..)| shares_context),
        peers: None,
        semaphores: OnceLock::new(),
        staging: Span::EMPTY,
        workspace_bytes: 0,
        _copy: device.copy.clone(),
    };
    let finish = |rendezvous: &mut Rendezvous| {
        // A fold's first messages would wait for a peer that the same thread is yet to call for.
        let (handle, connects) = (comm.owner.handle.clone(), comm.crowded || comm.reproducible);
        let init = move || {
            handle
                .init(ncclUniqueId { internal }, rank, world_size)
                .and_then(|()| connects.then(|| Rehearsal::new(gpu)).transpose())
        };
        let rehearsal = on_helper(gpu, rendezvous, "initialising", init)?;
        if world_size == 1 {
            return Ok(());
        }
        let gpus = seats.iter().map(|seat| seat.info.clone()).collect();
        comm.equip(layout, proposal, gpus, tuning.forced_path() == Some(Path::Peer), rendezvous)?;
        if let Some(rehearsal) = rehearsal {
            let (end, handle) = (comm.end, Arc::clone(&comm.owner.handle));
            on_helper(gpu, rendezvous, "connecting", move || end.connect_all(&rehearsal, &handle))?;
        }
        Ok(())
    };
    finish(rendezvous).map_err(|error| {
        // The peers get the cause before the abort gives them errors of their own.
        rendezvous.report(&error);
        rendezvous.health().fail(error)
    })?;
    comm.owner.handle.open();
    Ok(comm)
}

/// Where a rank runs.
#[derive(Serialize, Deserialize)]
struct Seat {
    gpu: GpuIdentity,
    info: DeviceInfo,
    process: u64,
    /// Whether its process has a communicator in use whose teardown is put off.
    is_guarded: bool,
    share_devices: bool,
    tuning: Tuning,
    capacity: Capacity,
    /// The ranks that its earlier communicators had on the GPU.
    crowd: usize,
}

/// The UUID, with the host and the bus id for those AMD cards that all report the same one.
type GpuIdentity = (Option<[u8; 16]>, String, Option<String>);

impl Seat {
    fn of<V: Vendor>(device: &GpuDevice<V>, setup: &Setup) -> Result<Self> {
        let Gpu { vendor, ordinal, ref info, .. } = *device.gpu;
        Ok(Self {
            gpu: (
                info.uuid,
                ccl_store::link::boot_id().unwrap_or_default(),
                info.pci_bus_id.clone(),
            ),
            info: info.clone(),
            process: *PROCESS,
            is_guarded: TeardownGuard::any_active(),
            share_devices: setup.share_devices,
            tuning: setup.tuning,
            capacity: vendor.capacity(ordinal)?,
            crowd: device.copy.get().map_or(1, PrivateCopy::crowd),
        })
    }
}

/// Returns whether one of these ranks is known to share its process with another rank.
fn has_thread_ranks(seats: &[&Seat]) -> bool {
    let mut processes = HashSet::new();
    seats.iter().any(|seat| seat.is_guarded || !processes.insert(seat.process))
}

/// Each rank's part of its GPU.
fn shares(seats: &[Seat]) -> Vec<Capacity> {
    let mut crowds = HashMap::<_, usize>::new();
    seats.iter().for_each(|seat| *crowds.entry(&seat.gpu).or_default() += 1);
    let share = |Seat { gpu, capacity, crowd, .. }: &Seat| Capacity {
        processors: capacity.processors / crowds[gpu].max(*crowd),
        ..*capacity
    };
    seats.iter().map(share).collect()
}

/// Gives every rank the same error, if they could disagree on which way a call goes.
fn refuse_other_tuning(seats: &[Seat]) -> Result<()> {
    let first = seats[0].tuning;
    let Some(other) = seats.iter().map(|seat| seat.tuning).find(|&other| other != first) else {
        return Ok(());
    };
    let ranks: Vec<_> = (0..seats.len()).filter(|&rank| seats[rank].tuning == other).collect();
    let message = format!(
        "all ranks need the same tuning, from code and from CCL_ variables alike: rank 0 has \
         {first}, against {other} on {}",
        Ranks(&ranks)
    );
    Err(Error::new(ErrorKind::Mismatch, message).with_ranks(ranks))
}

/// Gives every rank the same error, if any two are on one GPU without both having asked for that.
fn refuse_unwanted_sharing(seats: &[Seat], visible: impl Fn() -> String) -> Result<()> {
    let mut users = HashMap::<_, Vec<_>>::new();
    for (rank, seat) in seats.iter().enumerate() {
        users.entry(&seat.gpu).or_default().push(rank);
    }
    let unwanted = |ranks: &Vec<usize>| ranks.iter().any(|&rank| !seats[rank].share_devices);
    let Some(ranks) = users.into_values().filter(|ranks| ranks.len() > 1 && unwanted(ranks)).min()
    else {
        return Ok(());
    };
    let Seat { info: DeviceInfo { name, .. }, gpu: (_, _, bus), .. } = &seats[ranks[0]];
    let message = format!(
        "{} are on the same GPU ({name} at {}); give each its own, or set `share_devices` or \
         CCL_SHARE_DEVICES=1 on all of them ({})",
        Ranks(&ranks),
        bus.as_deref().unwrap_or("an unknown address"),
        visible(),
    );
    Err(Error::invalid(message).with_ranks(ranks))
}

/// Runs `work` on a thread that is abandoned at the deadline, or when any rank fails.
pub(crate) fn on_helper<V: Vendor, T: Send + 'static>(
    gpu: &'static Gpu<V>,
    rendezvous: &Rendezvous,
    doing: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    gpu.spawn("ccl-gpu-setup", move || drop(sender.send(work())))?;
    let (name, mut overtime) = (V::COLLECTIVES.name, Overtime::after(rendezvous.deadline()));
    let error = loop {
        match receiver.recv_timeout(SLICE) {
            // A peer's failure explains ours.
            Ok(result) => return result.or_else(|error| rendezvous.check().and(Err(error))),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => {
                return Err(Error::new(ErrorKind::Panic, format!("{doing} {name} panicked")));
            }
        }
        if let Err(error) = rendezvous.check() {
            break error;
        } else if overtime.until().is_none() {
            let timeout = rendezvous.health().timeout();
            let message = format!(
                "set-up timed out after {timeout:?} while {name} was {doing}; NCCL_DEBUG=INFO \
                 shows where it stopped"
            );
            break rendezvous.health().explain(Error::new(ErrorKind::Timeout, message));
        }
    };
    // The helper may be in a library that it has only just loaded, such as the compiler.
    exit::stay_ahead(move |time| {
        !matches!(receiver.recv_timeout(time), Err(RecvTimeoutError::Timeout))
    });
    Err(error)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seat(host: &str, gpu: u8, share_devices: bool) -> Seat {
        let gpu = (Some([gpu; 16]), host.into(), Some("0000:3b:00.0".into()));
        let (tuning, capacity) = (Tuning::default(), Capacity { processors: 132, clusters: true });
        let (info, is_guarded) = (DeviceInfo::gpu("H100", [0; 16]), false);
        Seat { gpu, info, process: 0, is_guarded, share_devices, tuning, capacity, crowd: 1 }
    }

    #[test]
    fn ranks_divide_a_gpu_with_those_outside_the_communicator_too() {
        let mut seats =
            [seat("a", 1, true), seat("a", 1, true), seat("a", 2, true), seat("a", 3, true)];
        seats[3].crowd = 4;
        assert!(shares(&seats).iter().map(|share| share.processors).eq([66, 66, 132, 33]));
    }

    #[test]
    fn ranks_on_one_gpu_are_named_unless_all_of_them_share() {
        let seats = |last| [seat("a", 1, false), seat("a", 2, true), seat("a", 2, last)];
        assert_eq!(refuse_unwanted_sharing(&seats(true), String::new), Ok(()));
        let error = refuse_unwanted_sharing(&seats(false), String::new).unwrap_err();
        assert_eq!(error.ranks(), [1, 2]);
        assert!(error.to_string().starts_with("ranks 1, 2 are on the same GPU (H100 at 0000:3b"));
    }

    #[test]
    fn cards_without_a_uuid_on_different_hosts_do_not_collide() {
        assert_eq!(
            refuse_unwanted_sharing(&[seat("a", 0, false), seat("b", 0, false)], String::new),
            Ok(())
        );
    }
}
