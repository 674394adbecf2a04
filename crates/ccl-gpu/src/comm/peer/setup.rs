//! Whether ranks may try the peer path, and the steps by which they all decide alike.

use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{DeviceInfo, Error, ErrorKind, Path, Rendezvous, Result, Tuning};

use super::{Peers, links, self_test};
use crate::api::vendor::{Capacity, Vendor};
use crate::comm::communicator::Communicator;
use crate::comm::senders::Senders;
use crate::comm::setup::{Rehearsal, on_helper, unanimous};
use crate::comm::workspace::{Address, Layout, Workspace};
use crate::device::GpuDevice;
use crate::kernels::BOUNDS;

/// Up to here the kernels should win on the links that allow them. `ccl bench` finds the size for a
/// machine.
const DEFAULT_LIMIT: usize = 256 << 10;

/// What every rank works out alike from what the ranks have said about themselves.
#[derive(Clone, Copy)]
pub(crate) struct Proposal {
    pub layout: Layout,
    pub clusters: bool,
    pub limit: usize,
    /// The place in `BOUNDS` of the kernels to use.
    size: usize,
}

impl Proposal {
    /// Whether the user wants the peer path wherever it works.
    pub fn is_wanted<V: Vendor>(tuning: &Tuning) -> bool {
        let by_default = tuning.peer_limit_bytes().map_or(V::KERNELS_BY_DEFAULT, |limit| limit > 0);
        tuning.forced_path().map_or(by_default, |path| path == Path::Peer)
    }

    /// `shares` is each rank's part of its GPU. An error says why there is no peer path.
    pub fn new<V: Vendor>(tuning: &Tuning, shares: &[Capacity], one_host: bool) -> Result<Self> {
        let refuse = |why| Error::new(ErrorKind::Unsupported, why);
        if !Self::is_wanted::<V>(tuning) {
            return Err(refuse("it was not asked for"));
        } else if !one_host {
            return Err(refuse("the ranks are on several hosts"));
        }
        let size = BOUNDS.iter().position(|&bound| shares.len() <= bound);
        let processors = shares.iter().map(|share| share.processors).min();
        let unlimited = tuning.forced_path().map(|_| usize::MAX);
        Ok(Self {
            size: size.ok_or_else(|| refuse("there are more than 8 ranks"))?,
            layout: Layout::new(shares.len(), processors, tuning.workspace_limit_bytes()),
            clusters: shares.iter().all(|share| share.clusters),
            limit: tuning.peer_limit_bytes().or(unlimited).unwrap_or(DEFAULT_LIMIT),
        })
    }
}

/// Gives the communicator its workspace, and the peer path if that works on every rank's GPU in
/// `gpus`. If it `insists`, it is an error that it does not. All ranks have loaded their
/// kernels when it returns, and before any of them starts to spin.
pub(crate) fn equip<V: Vendor>(
    comm: &mut Communicator<V>,
    layout: Layout,
    proposal: Result<Proposal>,
    gpus: Vec<DeviceInfo>,
    insists: bool,
    rendezvous: &mut Rendezvous,
) -> Result<()> {
    let (gpu, kernels, proposed) = (comm.owner.gpu, comm.kernels, proposal.clone());
    let (workspace, address) = on_helper(gpu, rendezvous, "getting its kernels", move || {
        let workspace = Workspace::new(gpu, layout.bytes(), layout.peer_bytes())?;
        let address = proposed.and_then(|Proposal { size, clusters, .. }| {
            links::check(&GpuDevice::new(gpu), &gpus, insists)?;
            kernels.local_kernels().and(kernels.peer_kernels(size, clusters))?;
            workspace.offer()
        });
        Ok((workspace, address))
    })?;
    (comm.staging, comm.workspace_bytes) = (workspace.staging(), layout.bytes());
    // From here on peers may write to it, whatever happens to this rank.
    let workspace = Arc::new(Mutex::new(workspace));
    comm.owner.handle.keep(workspace.clone());
    let addresses = unanimous(rendezvous, &address)?;
    let tried = match proposal.and_then(|proposal| Ok((proposal, addresses?))) {
        Ok((proposal, addresses)) => try_peers(comm, proposal, addresses, workspace, rendezvous)?,
        Err(why) => Err(why),
    };
    match tried {
        Ok(peers) => comm.peers = Some(peers),
        Err(why) if insists => {
            let message = format!("the peer path was forced, and cannot be used: {why}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Err(why) => tracing::info!("the peer path is not used: {why}"),
    }
    Ok(())
}

/// Maps the workspaces and runs the self-test. The inner result is the same on all ranks.
fn try_peers<V: Vendor>(
    comm: &Communicator<V>,
    proposal: Proposal,
    addresses: Vec<Address>,
    workspace: Arc<Mutex<Workspace<V>>>,
    rendezvous: &mut Rendezvous,
) -> Result<Result<Peers>> {
    let (gpu, rank, theirs) = (comm.owner.gpu, comm.end.rank, workspace.clone());
    let (handle, staging) = (comm.owner.handle.clone(), comm.staging);
    let map = move || {
        self_test::prepare(gpu, rank, staging)?;
        Ok((lock(&theirs).map(rank, &addresses), Rehearsal::new(gpu)?))
    };
    let (mapped, rehearsal) = on_helper(gpu, rendezvous, "mapping the peers' memory", map)?;
    let all = match unanimous(rendezvous, &mapped.clone().map(drop))?.and(mapped) {
        Ok(all) => all,
        Err(why) => return Ok(Err(why)),
    };
    let kernels = comm.kernels.peer_kernels(proposal.size, proposal.clusters)?;
    let peers = Peers::new(kernels, &proposal, rank, &all, handle.signals.address());
    let test = move || Ok(self_test::run(&peers, &rehearsal, &handle, staging));
    let passed = on_helper(gpu, rendezvous, "testing the peer path", test)?;
    let verdict = unanimous(rendezvous, &passed)?;
    match &verdict {
        Ok(_) => {
            Senders::of(gpu).add(all[rank].ptr, &comm.owner.handle.health);
            lock(&workspace).share(rank, all);
        }
        Err(why) => tracing::warn!("{} takes every call: {why}", V::COLLECTIVES.name),
    }
    Ok(verdict.map(|_| peers))
}
