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
use crate::comm::library_calls::CommInfo;
use crate::comm::peer::{self, PeerConfig};
use crate::comm::peer_info::{
    PeerInfo, has_thread_ranks, refuse_other_tuning, refuse_unwanted_sharing, shares,
};
use crate::comm::setup::{SetupStream, run_on_thread};
use crate::comm::teardown::TeardownGuard;
use crate::comm::workspace::WorkspaceLayout;
use crate::device::GpuDevice;
use crate::runtime::describe_visibility;
use crate::runtime::gpu::Gpu;
use crate::sharing::PrivateCopy;

pub(crate) fn connect<V: Vendor>(
    device: &GpuDevice<V>,
    library: &'static Library,
    setup: &Setup,
    rendezvous: &mut Rendezvous,
) -> Result<Communicator<V>> {
    let (gpu, rank, world_size) = (device.gpu, rendezvous.rank(), rendezvous.world_size());
    let kernels = device.kernels;
    let own = PeerInfo::of(device, setup)?;
    let peers = rendezvous.all_gather(&own)?;
    let visible = || {
        let count = gpu.vendor.device_count().unwrap_or(0);
        format!("visible GPUs: {count}; {}", describe_visibility::<V>())
    };
    refuse_unwanted_sharing(&peers, visible)?;
    refuse_other_tuning(&peers)?;
    let on_same_gpu: Vec<_> = peers.iter().filter(|peer| peer.gpu == own.gpu).collect();
    let ranks_on_gpu = on_same_gpu.len();
    let shares_context = device.copy.get().is_some_and(PrivateCopy::shares_context)
        || on_same_gpu.iter().filter(|peer| peer.process == own.process).count() > 1;
    // The library's teardown involves all ranks of a host, so they all put it off or none does.
    let host = Vec::from_iter(peers.iter().filter(|peer| peer.gpu.1 == own.gpu.1));
    let is_guarded = shares_context || has_thread_ranks(&host);
    // Ranks that share a context also share its hardware queues with the library's teardown.
    let is_local = !shares_context && host.iter().all(|peer| peer.process == own.process);
    let tuning = setup.tuning;
    let one_host = host.len() == world_size;
    let peer_config = PeerConfig::new::<V>(&tuning, &shares(&peers), one_host);
    let without_peers =
        |_: &Error| WorkspaceLayout::new(world_size, None, tuning.workspace_limit_bytes());
    let layout = peer_config.as_ref().map_or_else(without_peers, |peer_config| peer_config.layout);

    let (copy, timeout) = (device.copy.clone(), rendezvous.health().timeout());
    let (library, teardown, id, has_kernels) =
        run_on_thread(gpu, rendezvous, "loading", move || {
            let teardown = is_guarded.then(|| TeardownGuard::begin(is_local));
            if ranks_on_gpu > 1 && copy.get().is_none() {
                // If another thread of this rank got there first, this copy goes back unused.
                let _ = copy.set(take_private_copy(gpu, library, timeout)?);
            }
            copy.get().inspect(|copy| copy.note_ranks_on_gpu(ranks_on_gpu));
            if let Some(copy) = copy.get().filter(|_| shares_context) {
                copy.mark_shared_context();
                gpu.keep_memory()?;
                kernels.preload(
                    PeerConfig::is_wanted::<V>(&tuning).then_some(world_size),
                    own.properties.clusters,
                );
            }
            if tuning.is_reproducible() && world_size > 1 {
                kernels
                    .local_kernels()
                    .map_err(|error| error.context("`reproducible` cannot be had"))?;
            }
            // Now, so that no call has to compile them. There are slower ways without them.
            let is_wanted = V::KERNELS_BY_DEFAULT
                || tuning.is_reproducible()
                || PeerConfig::is_wanted::<V>(&tuning);
            let has_kernels = is_wanted && kernels.local_kernels().is_ok();
            if world_size > 1 {
                kernels.wait_methods();
            }
            let library = copy.get().map_or(library, PrivateCopy::library);
            let id = if rank == 0 { library.unique_id()?.internal.to_vec() } else { Vec::new() };
            Ok((library, teardown, id, has_kernels))
        })?;
    let gathered = rendezvous.all_gather(&(
        id,
        shares_context,
        RandomState::new().hash_one(()),
        has_kernels,
    ))?;
    let internal = gathered[0].0.as_slice().try_into();
    let internal = internal.map_err(|_| Error::new(ErrorKind::Protocol, "rank 0 sent no id"))?;

    let mut comm = Communicator {
        owner: Owner::new(gpu, library, rendezvous.health().clone(), &setup.name, teardown)?,
        kernels,
        info: CommInfo { rank, world_size, chunk: layout.chunk },
        id: gathered[0].2,
        reproducible: tuning.is_reproducible(),
        takes_norms: gathered.iter().all(|&(.., has_kernels)| has_kernels),
        has_shared_context: gathered.iter().any(|&(_, shares_context, ..)| shares_context),
        peer_path: None,
        semaphores: OnceLock::new(),
        staging: Span::EMPTY,
        workspace_bytes: 0,
        _copy: device.copy.clone(),
    };
    let finish = |rendezvous: &mut Rendezvous| {
        // A fold's first messages would wait for a peer that the same thread is yet to call for.
        let (handle, connects) =
            (comm.owner.handle.clone(), comm.has_shared_context || comm.reproducible);
        let init = move || {
            handle
                .init(ncclUniqueId { internal }, rank, world_size)
                .and_then(|()| connects.then(|| SetupStream::new(gpu)).transpose())
        };
        let setup_stream = run_on_thread(gpu, rendezvous, "initialising", init)?;
        if world_size == 1 {
            return Ok(());
        }
        let gpus = peers.iter().map(|peer| peer.info.clone()).collect();
        peer::set_up(
            &mut comm,
            layout,
            peer_config,
            gpus,
            tuning.forced_path() == Some(Path::Peer),
            rendezvous,
        )?;
        if let Some(setup_stream) = setup_stream {
            let (info, handle) = (comm.info, Arc::clone(&comm.owner.handle));
            run_on_thread(gpu, rendezvous, "connecting", move || {
                info.connect_all(&setup_stream, &handle)
            })?;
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
