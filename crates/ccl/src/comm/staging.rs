//! Staging, for calls that a backend cannot take as they are: calls with host slices, which must be
//! done before the borrow ends, and an in-place all-to-all where the backend has none.

use ccl_core::{OpKind, Result, Span, ensure};

use super::Communicator;
use super::issue::submit_all;
use super::submit::List;
use super::validate::CheckedOp;
use crate::device::{AsBuffer, AsBufferMut, Buffer, RawBuffer, RawBufferMut, StreamMode};

/// Submits `ops` on copies where they need those, and waits for the ones that have host slices.
pub(super) fn submit(ops: &[CheckedOp]) -> Result<()> {
    for op in ops {
        op.comm.require_healthy()?;
    }
    if ops.iter().any(CheckedOp::has_host_slice) {
        for op in ops {
            op.comm.admit_host_slice().map_err(|error| op.blame(error))?;
        }
    }
    let stages = ops.iter().map(StagedBuffers::new).collect::<Result<List<_>>>()?;
    let staged = ops.iter().zip(&stages).map(|(op, stage)| stage.apply(op));
    let staged = staged.collect::<Result<List<_>>>()?;
    if staged.iter().any(CheckedOp::has_host_slice) {
        // The device works on the slices themselves, so the calling thread does the work.
        staged.iter().try_for_each(|op| op.comm.stream.record()?.drain())?;
        return submit_all(&staged, |op| Ok(StreamMode::Inline(op.comm.device())));
    }
    submit_all(&staged, |op| op.comm.stream.mode())?;
    for (op, staged) in ops.iter().zip(&staged) {
        if op.has_host_slice() {
            op.wait()?;
        }
        if op.output.is_host_slice() {
            staged.output.download_into(RawBufferMut(op.output))?;
        }
    }
    Ok(())
}

impl CheckedOp<'_> {
    #[inline]
    pub fn has_host_slice(&self) -> bool {
        self.input.is_host_slice()
            || self.output.is_host_slice()
            || self.norm.is_some_and(|norm| norm.has_host_slice())
    }

    /// Returns whether this is an in-place all-to-all that the backend cannot do.
    #[inline]
    pub fn needs_copy(&self) -> bool {
        self.signature.kind == OpKind::AllToAll
            && self.input.span.overlaps(self.output.span)
            && !self.comm.shared.backend.exchanges_in_place()
    }
}

impl Communicator {
    /// Refuses a host slice where a call must not block.
    pub(crate) fn admit_host_slice(&self) -> Result<()> {
        self.stream.refuse_capture("a host slice")?;
        let may_block = !self.overlapping;
        ensure!(may_block, "a host slice would block, and cannot be in an overlap; use a Buffer");
        Ok(())
    }
}

/// Device buffers that replace a call's own. They are separate even if the call is in place.
struct StagedBuffers {
    input: Option<Buffer<u8>>,
    output: Option<Buffer<u8>>,
}

impl StagedBuffers {
    fn new(op: &CheckedOp) -> Result<Self> {
        let device = op.comm.device();
        let is_unreachable =
            |buffer: &RawBuffer| buffer.is_host_slice() && !device.info().host_memory;
        let Span { ptr, bytes } = op.input.span;
        let input = if op.input.is_host_slice() && (is_unreachable(&op.input) || op.needs_copy()) {
            // SAFETY: it is a borrowed slice, and elements have no padding.
            Some(device.upload(unsafe { std::slice::from_raw_parts(ptr, bytes) })?)
        } else if op.needs_copy() {
            let mut copy = device.zeros::<u8>(bytes)?;
            let mut typed = copy.as_raw_mut().reinterpret(op.signature.dtype)?;
            op.comm.stream.copy(&op.input, &mut typed)?;
            Some(copy)
        } else {
            None
        };
        let output = is_unreachable(&op.output).then(|| device.zeros(op.output.span.bytes));
        Ok(Self { input, output: output.transpose()? })
    }

    fn apply<'a>(&'a self, op: &CheckedOp<'a>) -> Result<CheckedOp<'a>> {
        let choose = |staged: &'a Option<Buffer<u8>>, own: RawBuffer<'a>| {
            staged.as_ref().map_or(Ok(own), |buffer| buffer.as_raw().reinterpret(own.dtype()))
        };
        let (input, output) = (choose(&self.input, op.input)?, choose(&self.output, op.output)?);
        Ok(CheckedOp { input, output, ..*op })
    }
}
