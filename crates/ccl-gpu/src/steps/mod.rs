//! The steps of expert parallelism as kernel launches, and the inboxes that they write to.

pub(crate) mod self_test;

use std::sync::{Arc, Mutex};

use ccl_core::steps::{Inboxes, Kernels, Kind, LINE, OPERANDS, Shape, Step};
use ccl_core::sync::lock;
use ccl_core::{RawStream, Rendezvous, Result};

use crate::Vendor;
use crate::collectives::Communicator;
use crate::connect::on_helper;
use crate::gpu::Gpu;
use crate::kernels::{BLOCK, PACK, THREADS, TokenKernels, float_index};
use crate::peer::unanimous;
use crate::workspace::Workspace;

/// `Step` of tokens.cu. An empty operand is null.
#[repr(C)]
pub(crate) struct Arguments([usize; OPERANDS], Shape);

/// The blocks that share the padding of one expert's rows.
const PADDERS: usize = 8;

// SAFETY: the kernels keep within the operands and inboxes, and are queued on the stream.
unsafe impl<V: Vendor> Kernels for Gpu<V> {
    unsafe fn run(&self, step: &Step, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.launch_step(self.token_kernels()?, step, stream) }
    }
}

impl<V: Vendor> Gpu<V> {
    /// Queues `step`, as [`Kernels::run`] does.
    unsafe fn launch_step(
        &self,
        kernels: &TokenKernels,
        step: &Step,
        stream: RawStream,
    ) -> Result<()> {
        let float = float_index(step.dtype).unwrap_or(0);
        let Shape { tokens, hidden, experts, world, locals, chunk, row_bytes, .. } = step.shape;
        let [tokens, hidden, experts, world, locals, chunk, row_bytes] =
            [tokens, hidden, experts, world, locals, chunk, row_bytes].map(|it| it as usize);
        let casters = |most| divide(hidden.div_ceil(PACK), most).1;
        let (parts, summers) = divide(row_bytes.div_ceil(PACK), BLOCK);
        let (kernel, grid) = match step.kind {
            Kind::Cast => (kernels.cast[float], (tokens, casters(THREADS))),
            Kind::CastBack => (kernels.cast_back[float], (tokens, casters(THREADS))),
            Kind::Route => (kernels.route[float], (tokens.div_ceil(4), 4 * 32)),
            Kind::Plan => (
                kernels.plan,
                (1 + experts.div_ceil(BLOCK / 32) + tokens.div_ceil(chunk) * world, BLOCK),
            ),
            Kind::Arrange => {
                let parts = if step.shape.alignment > 1 { PADDERS } else { 1 };
                (kernels.arrange, ((locals + 1) * parts, BLOCK))
            }
            // Even without tokens, these take their turn in the inboxes.
            Kind::Pack => (kernels.pack[float], (tokens.max(1), casters(BLOCK))),
            Kind::Sum => (kernels.sum[float], ((tokens * parts).max(1), summers)),
            Kind::Unpack => (kernels.unpack, (world * chunk, BLOCK / 2)),
            Kind::Return => (kernels.send_back, (world * chunk, BLOCK)),
        };
        let operands = step.operands.map(|span| if span.bytes == 0 { 0 } else { span.ptr.addr() });
        // SAFETY: the caller's promise.
        self.enter(|_| unsafe {
            self.launch(kernel, grid, Arguments(operands, step.shape), stream)
        })
    }
}

/// Cuts `work` into the fewest equal parts of at most `most` threads, in whole warps.
fn divide(work: usize, most: usize) -> (usize, usize) {
    let parts = work.div_ceil(most).max(1);
    (parts, work.div_ceil(parts).next_multiple_of(32))
}

impl<V: Vendor> Communicator<V> {
    /// `None` on all ranks if there is no peer path, or if one rank cannot have its inbox.
    pub fn make_inboxes(
        &self,
        half: usize,
        rendezvous: &mut Rendezvous,
    ) -> Result<Option<Inboxes>> {
        if self.peers.is_none() {
            return Ok(None);
        }
        let (gpu, rank, handle) = (self.owner.gpu, self.end.rank, self.owner.handle.clone());
        let allocate = move || {
            let inbox =
                gpu.token_kernels().and_then(|_| Workspace::new(gpu, LINE + 2 * half, LINE));
            Ok(inbox.and_then(|inbox| Ok((inbox.offer()?, Arc::new(Mutex::new(inbox))))))
        };
        let own = on_helper(gpu, rendezvous, "allocating an inbox", allocate)?;
        let addresses = unanimous(rendezvous, &own.clone().map(|(address, _)| address))?;
        let mapped = match addresses.and_then(|addresses| Ok((addresses, own?.1))) {
            Ok((addresses, inbox)) => {
                handle.keep(inbox.clone());
                let theirs = inbox.clone();
                let map = move || Ok(lock(&theirs).map(rank, &addresses));
                let all = on_helper(gpu, rendezvous, "mapping the peers' inboxes", map)?;
                let all = unanimous(rendezvous, &all.clone().map(drop))?.and(all);
                all.inspect(|all| lock(&inbox).share(rank, all.clone()))
            }
            Err(why) => Err(why),
        };
        let all = mapped.inspect_err(|why| tracing::warn!("tokens go the vendor's way: {why}"));
        Ok(all.ok().map(|all| Inboxes {
            ranks: std::array::from_fn(|rank| all.get(rank).map_or(0, |it| it.ptr.addr() as u64)),
            half: half as u64,
        }))
    }
}
