//! The peer path: small collectives by our own kernels, which write straight into the other ranks'
//! workspaces. This file chooses which calls they take, and launches the right kernel of peer.cu.

mod links;
mod self_test;
mod setup;

use ccl_core::{Op, OpKind, RawStream, ReduceOp, Result, Signature, Span};

pub(crate) use setup::{PeerConfig, set_up};

use crate::api::vendor::Vendor;
use crate::comm::communicator::Communicator;
use crate::comm::workspace::WorkspaceLayout;
use crate::kernels::loaded::PeerKernels;
use crate::kernels::{CLUSTER, NormArguments, PACK, THREADS, TILE_BYTES, float_index};
use crate::runtime::gpu::Gpu;

/// One rank's peer kernels and their arguments. Every choice here follows from values that all
/// ranks agreed on, so all ranks launch the same kernel.
#[derive(Clone, Copy)]
pub(crate) struct PeerPath {
    kernels: &'static PeerKernels,
    config: PeerConfig,
    /// The arguments that are the same in every call.
    arguments: PeerArguments,
}

/// The host's side of `PeerArguments` in peer.cu.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct PeerArguments {
    input: usize,
    output: usize,
    own: usize,
    rank: u32,
    world: u32,
    slots: u32,
    op_id: u32,
    tile: u32,
    bytes: usize,
    peers: [usize; 8],
    signals: usize,
    norm: NormArguments,
}

/// The smallest tile of a two-shot kernel. Smaller tiles would only add barriers.
const MIN_TILE_BYTES: usize = 16 << 10;

impl PeerPath {
    /// Returns whether the peer path takes a call with this signature.
    #[inline]
    pub fn takes(&self, Signature { kind, dtype, reduce, count, .. }: &Signature) -> bool {
        let PeerConfig { layout, limit, .. } = self.config;
        let (bytes, room) = (count.saturating_mul(dtype.size()), layout.slots * PACK);
        let sums = *reduce == Some(ReduceOp::Sum) && float_index(*dtype).is_some();
        let is_small = |room| bytes <= room && bytes * self.arguments.world as usize <= limit;
        match kind {
            _ if bytes == 0 => false,
            OpKind::AllReduce => sums && bytes <= limit,
            OpKind::ReduceScatter => sums && is_small(room),
            OpKind::AllGather => is_small(room / 2),
            _ => false,
        }
    }

    /// Queues `op`, which the peer path [`takes`](Self::takes), and returns whether the kernel also
    /// does its norm.
    ///
    /// # Safety
    ///
    /// As for `Collectives::enqueue`. The thread is in the GPU's context, and the communicator's
    /// previous kernel has ended when this one starts.
    #[inline]
    pub unsafe fn issue<V: Vendor>(
        &self,
        gpu: &Gpu<V>,
        op: &Op<'_>,
        op_id: u32,
        stream: RawStream,
    ) -> Result<bool> {
        let Signature { kind, dtype, count, .. } = op.signature;
        let (kernels, WorkspaceLayout { slots, blocks, .. }) = (self.kernels, self.config.layout);
        let (float, bytes) = (float_index(dtype).unwrap_or(0), count * dtype.size());
        let (input, output) = (op.input.ptr.addr(), op.output.ptr.addr());
        let mut arguments = PeerArguments { input, output, op_id, bytes, ..self.arguments };
        // Small blocks spread a small call over more processors.
        let grid = |slots: usize| {
            let threads = if slots > 8192 { 256 } else { 128 };
            (slots.div_ceil(threads), threads)
        };
        let (world, packs) = (arguments.world as usize, bytes.div_ceil(PACK));
        let share = packs.div_ceil(world).next_multiple_of(256);
        let (kernel, shape) = match (kind, self.cluster_for_each_row(op)) {
            (OpKind::AllGather, _) => {
                let kernel = if op.slabs { kernels.all_gather_fenced } else { kernels.all_gather };
                (kernel, grid(bytes.div_ceil(PACK / 2)))
            }
            (OpKind::ReduceScatter, _) => (kernels.reduce_scatter[float], grid(packs)),
            (_, Some(shape)) => {
                arguments.norm = NormArguments::of(op);
                (kernels.one_shot_norm[float], shape)
            }
            _ if packs <= slots => (kernels.one_shot[float], grid(packs)),
            _ if 2 * share <= slots => (kernels.two_shot_lamport[float], grid(share)),
            _ => {
                let largest = TILE_BYTES / world.next_power_of_two() * world;
                let mut tile =
                    bytes.div_ceil(blocks).next_multiple_of(512).clamp(MIN_TILE_BYTES, largest);
                let row = op.norm.map(|norm| norm.weight.bytes);
                if let Some(row) = row.filter(|&row| row <= largest && bytes / row <= blocks) {
                    (tile, arguments.norm) = (row, NormArguments::of(op));
                }
                arguments.tile = tile as u32;
                (kernels.two_shot[float], (bytes.div_ceil(tile).min(blocks), THREADS))
            }
        };
        // SAFETY: the caller's promise; the shape is within the workspaces' slots and blocks.
        unsafe { gpu.vendor.launch(kernel, shape, arguments, stream) }?;
        Ok(arguments.norm.row_bytes > 0)
    }

    fn new<V: Vendor>(comm: &Communicator<V>, config: PeerConfig, all: &[Span]) -> Result<Self> {
        let kernels = comm.kernels.peer_kernels(config.variant, config.clusters)?;
        let arguments = PeerArguments {
            own: all[comm.info.rank].ptr.addr(),
            rank: comm.info.rank as u32,
            world: all.len() as u32,
            slots: config.layout.slots as u32,
            peers: std::array::from_fn(|rank| all.get(rank).map_or(0, |at| at.ptr.addr())),
            signals: comm.owner.handle.signals.address(),
            ..PeerArguments::default()
        };
        Ok(Self { kernels, config, arguments })
    }

    /// Returns the blocks and threads of `one_shot_norm`, if `op` has a norm and there is a slot
    /// for each pack of its padded rows.
    #[inline]
    fn cluster_for_each_row(&self, op: &Op<'_>) -> Option<(usize, usize)> {
        let (row, PeerConfig { layout, clusters, .. }) = (op.norm?.weight.bytes, self.config);
        let cluster = if clusters { CLUSTER } else { 1 };
        let threads = row.div_ceil(PACK * cluster).next_multiple_of(32);
        let (blocks, most) = (op.output.bytes / row * cluster, 1024.min(2048 / cluster));
        (threads <= most && blocks * threads <= layout.slots).then_some((blocks, threads))
    }
}
