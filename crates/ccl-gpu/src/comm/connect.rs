//! Setting up a communicator: who is on which GPU, the vendor's id, and the vendor's init.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ccl_core::{Error, ErrorKind, Health, Path, Rendezvous, Result, Setup, Span};

use crate::api::library::Library;
use crate::api::nccl::ncclUniqueId;
use crate::api::vendor::Vendor;
use crate::comm::communicator::Communicator;
use crate::comm::handle::Owner;
use crate::comm::library_calls::End;
use crate::comm::peer::{self, Proposal};
use crate::comm::peer_info::{
    Seat, has_thread_ranks, refuse_other_tuning, refuse_unwanted_sharing, shares,
};
use crate::comm::setup::{Rehearsal, on_helper};
use crate::comm::teardown::TeardownGuard;
use crate::comm::workspace::Layout;
use crate::device::GpuDevice;
use crate::runtime::gpu::Gpu;
use crate::runtime::visibility;
use crate::sharing::PrivateCopy;

pub(crate) fn connect<V: Vendor>(
    device: &GpuDevice<V>,
    library: &'static Library,
    setup: &Setup,
    rendezvous: &mut Rendezvous,
) -> Result<Communicator<V>> {
    let (gpu, rank, world_size) = (device.gpu, rendezvous.rank(), rendezvous.world_size());
    let kernels = device.kernels;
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
            let _ = copy.set(take_private_copy(gpu, library, timeout)?);
        }
        copy.get().inspect(|copy| copy.note_crowd(crowd));
        if let Some(copy) = copy.get().filter(|_| shares_context) {
            copy.mark_shared_context();
            gpu.keep_memory()?;
            kernels.load_ahead(
                Proposal::is_wanted::<V>(&tuning).then_some(world_size),
                own.capacity.clusters,
            );
        }
        if tuning.is_reproducible() && world_size > 1 {
            kernels
                .local_kernels()
                .map_err(|error| error.context("`reproducible` cannot be had"))?;
        }
        // Now, so that no call has to compile them. There are slower ways without them.
        let is_wanted =
            V::KERNELS_BY_DEFAULT || tuning.is_reproducible() || Proposal::is_wanted::<V>(&tuning);
        let has_kernels = is_wanted && kernels.local_kernels().is_ok();
        if world_size > 1 {
            kernels.wait_methods();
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
        kernels,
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
        peer::equip(
            &mut comm,
            layout,
            proposal,
            gpus,
            tuning.forced_path() == Some(Path::Peer),
            rendezvous,
        )?;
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

/// Gives this rank a copy of the library to itself. The thread is in the GPU's context.
fn take_private_copy<V: Vendor>(
    gpu: &'static Gpu<V>,
    library: &'static Library,
    timeout: Duration,
) -> Result<PrivateCopy> {
    // The owner outlives the closure, so that its teardown does not keep the environment locked.
    let mut owner = None;
    PrivateCopy::take::<V>(gpu.ordinal, library, |copy| {
        let new = Owner::new(gpu, copy, Health::new(timeout), "private copy", None)?;
        owner.insert(new).handle.init(copy.unique_id()?, 0, 1)
    })
}
