//! A few sums through every protocol, checked on the host, before the peer path carries real data.

use std::time::Duration;

use ccl_core::{
    DType, Error, ErrorKind, Norm, Op, OpKind, ReduceOp, Result, Signature, Span, scalar,
};

use super::Peers;
use crate::Vendor;
use crate::gpu::Gpu;
use crate::handle::Handle;

/// How long the peers' data may take to show. After that the kernels are stopped.
const PATIENCE: Duration = Duration::from_secs(5);
/// Several warps, and a last pack that is not whole. It fits the smallest workspace.
const COUNT: usize = 1021;
const BYTES: usize = 4 * COUNT;

impl Peers {
    /// Sums by pushing, in two shots, and with a norm, each time what the sum before it gave.
    /// Every rank runs this at once, on a thread in the GPU's context. Its kernels are over when it
    /// returns, unless the communicator has failed.
    pub fn self_test<V: Vendor>(&self, gpu: &Gpu<V>, handle: &Handle, staging: Span) -> Result<()> {
        let (rank, world) = (self.arguments.rank as usize, self.arguments.world as usize);
        let values =
            |seed: usize| (0..COUNT).map(move |i| ((i * 31 + seed * 17) % 257) as f32 / 7.0);
        let bytes_of =
            |values: &[f32]| values.iter().flat_map(|x| x.to_ne_bytes()).collect::<Vec<_>>();
        let (mut residual, weight): (Vec<_>, Vec<_>) = (values(8).collect(), values(9).collect());
        let mut memory =
            bytes_of(&[values(rank).collect(), residual.clone(), weight.clone()].concat());
        // SAFETY: staging memory is larger than this, and nothing else uses it yet.
        unsafe { gpu.transfer(memory.as_ptr(), staging.ptr, memory.len()) }?;

        let part = |index: usize| staging.part(index * BYTES..(index + 1) * BYTES);
        let mut signature = Signature::new(OpKind::AllReduce, DType::F32);
        (signature.count, signature.reduce) = (COUNT, Some(ReduceOp::Sum));
        let sum = Op::new(signature, part(0), part(0));
        let mut fused = sum;
        fused.norm = Some(Norm { residual: part(1), weight: part(2), epsilon: 0.5 });
        let mut no_slots = *self;
        no_slots.layout.slots = 0;
        let queue = |stream| {
            [(self, &sum), (&no_slots, &sum), (self, &fused)].into_iter().try_for_each(
                |(peers, op)| {
                    // SAFETY: the workspaces outlive the kernels, which follow each other on one stream.
                    unsafe { peers.issue(gpu, op, 0, stream) }.map(drop)
                },
            )
        };
        let patience = PATIENCE.min(handle.health.timeout() / 2);
        let mut is_late = false;
        let stop = || {
            is_late = true;
            handle.signals.abort();
        };
        gpu.run_alone(&handle.health, queue, (patience, stop))?;

        // SAFETY: the kernels are over.
        unsafe { gpu.transfer(staging.ptr, memory.as_mut_ptr(), memory.len()) }?;
        let mut terms: Vec<_> = (0..world).map(values).collect();
        let mut total = || {
            let first =
                scalar::fold(ReduceOp::Sum, terms.iter_mut().map(|x| x.next().unwrap_or(0.0)))?;
            let again = |x: f32| scalar::fold(ReduceOp::Sum, std::iter::repeat_n(x, world));
            again(again(first)?)
        };
        let mut row: Vec<_> = (0..COUNT).filter_map(|_| total()).collect();
        scalar::rms_norm(&mut row, &mut residual, &weight, 0.5);
        if !is_late && memory == bytes_of(&[row, residual, weight].concat()) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Unsupported, "the self-test's sums were wrong or came too late"))
    }
}
