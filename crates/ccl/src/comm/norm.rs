//! The all-reduce that ends a tensor-parallel layer, with the residual add and the RMSNorm after it.

use std::ptr::slice_from_raw_parts_mut;

use ccl_core::scalar::{self, Reducible};
use ccl_core::sync::lock;
use ccl_core::{DType, Element, Error, Norm, OpKind, ReduceOp, Result, Span};
use half::{bf16, f16};

use super::issue::issue_all;
use super::validate::CheckedOp;
use super::{Communicator, Operation};

use crate::device::{
    Access, AsBuffer, AsBufferMut, CapturedUses, PendingOps, RawBuffer, RawBufferMut, StreamMode,
    bytes_of,
};

/// The operands that a fused call has beyond those of an all-reduce.
pub(super) struct NormOperands<'a> {
    pub residual: RawBuffer<'a>,
    pub weight: RawBuffer<'a>,
    epsilon: f32,
}

impl Communicator {
    /// Sums `x` over all ranks and adds that to `residual`. Then replaces each row of `x` with that
    /// row of `residual`, divided by the root of its mean square plus `epsilon`, times `weight`.
    ///
    /// Rows are as long as `weight`, and all three are f32, f16 or bf16 alike. It is one kernel
    /// where our own GPU kernels serve, and otherwise an all-reduce and a second pass. On a GPU where
    /// none of our kernels is in use, that pass is queued for the host, and cannot be captured.
    ///
    /// ```
    /// # ccl::launch().workers(2).threads(|comm| {
    /// let (mut x, mut residual) = ([1.0f32, -1.0], [1.0f32, -1.0]);
    /// comm.all_reduce_rms_norm(&mut x, &mut residual, &[0.5f32, 2.0], 0.0)?;
    /// assert_eq!((x, residual), ([0.5, -2.0], [3.0, -3.0]));
    /// # Ok(()) })?; Ok::<(), ccl::Error>(())
    /// ```
    #[track_caller]
    pub fn all_reduce_rms_norm(
        &self,
        x: &mut (impl AsBufferMut + ?Sized),
        residual: &mut (impl AsBufferMut + ?Sized),
        weight: &(impl AsBuffer + ?Sized),
        epsilon: f32,
    ) -> Result<()> {
        let norm =
            NormOperands { residual: residual.as_raw_mut().0, weight: weight.as_raw(), epsilon };
        let sum = Operation::in_place(OpKind::AllReduce, x.as_raw_mut()).reduce(ReduceOp::Sum);
        let sum = CheckedOp::new(self, sum)?;
        norm.check(&sum).map_err(|error| sum.blame(error))?;
        if norm.has_host_slice() {
            sum.comm.admit_host_slice().map_err(|error| sum.blame(error))?;
        }
        if CapturedUses::exist() && !matches!(self.stream.mode()?, StreamMode::Captured(_)) {
            // The host may come to these only after the sum.
            CapturedUses::refuse_conflict(&norm.residual, Access::Update)?;
            CapturedUses::refuse_conflict(&norm.weight, Access::Read)?;
        }
        if self.shared.backend.takes_norms() {
            return match norm.has_host_slice() && !self.device().info().host_memory {
                true => norm.submit_copies(sum),
                false => issue_all(&[CheckedOp { norm: Some(&norm), ..sum }]),
            };
        }
        self.stream.refuse_capture("a norm on the host").map_err(|error| sum.blame(error))?;
        issue_all(&[sum])?;
        let second_pass = match sum.signature.dtype {
            DType::F32 => norm.on_host::<f32>(&sum),
            DType::F16 => norm.on_host::<f16>(&sum),
            _ => norm.on_host::<bf16>(&sum),
        };
        second_pass.map_err(|error| self.fail(error))
    }
}

impl NormOperands<'_> {
    pub fn spans(&self) -> Norm {
        Norm::new(self.residual.span, self.weight.span, self.epsilon)
    }

    pub fn has_host_slice(&self) -> bool {
        self.residual.is_host_slice() || self.weight.is_host_slice()
    }

    fn check(&self, sum: &CheckedOp) -> Result<()> {
        let (x, Self { residual, weight, epsilon }) = (sum.output, self);
        residual.require_device(sum.comm.device(), "residual")?;
        weight.require_device(sum.comm.device(), "weight")?;
        let pairs = [(x, *residual), (x, *weight), (*residual, *weight)];
        let fault = if !matches!(x.dtype(), DType::F32 | DType::F16 | DType::BF16) {
            format!("a norm takes f32, f16 or bf16, not {}", x.dtype())
        } else if (residual.dtype(), residual.len()) != (x.dtype(), x.len()) {
            format!("the input is {x}, but the residual {residual}")
        } else if weight.dtype() != x.dtype() || weight.is_empty() || x.len() % weight.len() != 0 {
            format!("the input, {x}, is not whole rows like the weight, {weight}")
        } else if !(0.0..f32::INFINITY).contains(epsilon) {
            format!("epsilon is {epsilon}; it must be finite and not negative")
        } else if pairs.iter().any(|(a, b)| a.span.overlaps(b.span)) {
            "the input, the residual and the weight must not overlap".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::invalid(fault))
    }

    /// Makes the call on a GPU with copies of these operands, and waits to copy the residual back.
    fn submit_copies(&self, sum: CheckedOp) -> Result<()> {
        let (comm, dtype) = (sum.comm, sum.signature.dtype);
        comm.stream.refuse_capture("a host slice").map_err(|error| sum.blame(error))?;
        comm.stream.record()?.drain()?;
        let copy = |buffer: RawBuffer| comm.device().upload(&buffer.to_bytes()?);
        let (residual, weight) = (copy(self.residual)?, copy(self.weight)?);
        let (residual, weight) =
            (residual.as_raw().reinterpret(dtype)?, weight.as_raw().reinterpret(dtype)?);
        let norm = NormOperands { residual, weight, epsilon: self.epsilon };
        issue_all(&[CheckedOp { norm: Some(&norm), ..sum }])?;
        RawBufferMut(self.residual).copy_from_bytes(&residual.to_bytes()?)
    }

    /// Does the residual add and the norm on the host, after `sum` has been issued. It blocks only if
    /// an operand is a host slice, or the device cannot queue such work.
    fn on_host<T: Element + Reducible<Wide = f32>>(&self, sum: &CheckedOp) -> Result<()> {
        let Self { residual, weight, epsilon } = *self;
        let (comm, x) = (sum.comm, sum.output);
        if x.is_empty() {
            return Ok(());
        }
        let mut is_queued = false;
        if !x.is_host_slice() && !self.has_host_slice() && !comm.stream.is_inline() {
            // SAFETY: the three spans are aligned, initialised and apart, and this work alone uses them.
            let work = Box::new(move |spans: &[Span]| unsafe {
                let [rows, residual, weight] = [0, 1, 2].map(|index| {
                    let Span { ptr, bytes } = spans[index];
                    slice_from_raw_parts_mut(ptr.cast::<T>(), bytes / size_of::<T>())
                });
                normalize(&mut *rows, &mut *residual, &*weight, epsilon);
            });
            let mut lane = lock(sum.lane());
            // The residual depends on the sum, even if `x` is memory that is not tracked.
            let sums = lane.pending();
            let enqueue = |mode: StreamMode, pending: &mut PendingOps| {
                pending.merge(&sums);
                let (device, spans) = (comm.device().raw(), [x.span, residual.span, weight.span]);
                // SAFETY: tracking orders the work on the operands, and keeps them alive.
                is_queued = unsafe { device.run_on_copies(&spans, 2, work, mode.raw()) }?;
                Ok(())
            };
            let operands =
                [(x, Access::Update), (residual, Access::Update), (weight, Access::Read)];
            let track = || comm.stream.track(operands.into_iter(), enqueue);
            comm.stream.without_capture(|| lane.run_local(comm.stream.mode()?, track))?;
        }
        if is_queued {
            return Ok(());
        }
        comm.stream.record()?.synchronize()?;
        let (mut rows, mut added): (Vec<T>, Vec<T>) = (x.download()?, residual.download()?);
        normalize(&mut rows, &mut added, &weight.download()?, epsilon);
        RawBufferMut(x).copy_from_bytes(bytes_of(&rows))?;
        RawBufferMut(residual).copy_from_bytes(bytes_of(&added))
    }
}

/// Adds `rows` to `residual`, and replaces each row with the norm of that sum.
fn normalize<T: Reducible<Wide = f32>>(
    rows: &mut [T],
    residual: &mut [T],
    weight: &[T],
    epsilon: f32,
) {
    for (row, residual) in rows.chunks_mut(weight.len()).zip(residual.chunks_mut(weight.len())) {
        scalar::rms_norm(row, residual, weight, epsilon);
    }
}
