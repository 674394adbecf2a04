//! Calls that a backend cannot take as they are: those with host slices, which must be done before
//! the borrow ends, and an in-place all-to-all where the backend has none.

use ccl_core::{Error, OpKind, Result, Span};

use super::request::Request;
use super::submit::{List, dispatch};
use crate::device::stream::Queue;
use crate::{AsBuffer, AsBufferMut, Buffer, Communicator, RawBuffer, RawBufferMut};

pub(super) fn submit(requests: &[Request]) -> Result<()> {
    for request in requests {
        request.comm.require_healthy()?;
    }
    if requests.iter().any(Request::has_host_slice) {
        for request in requests {
            request.comm.admit_host_slice().map_err(|error| request.blame(error))?;
        }
    }
    let stages = requests.iter().map(Stage::new).collect::<Result<List<_>>>()?;
    let staged = requests.iter().zip(&stages).map(|(request, stage)| stage.apply(request));
    let staged = staged.collect::<Result<List<_>>>()?;
    if staged.iter().any(Request::has_host_slice) {
        // The device works on the slices themselves, so the calling thread does the work.
        staged.iter().try_for_each(|request| request.comm.stream.record()?.drain())?;
        return dispatch(&staged, |request| Ok(Queue::Inline(request.comm.device())));
    }
    dispatch(&staged, |request| request.comm.stream.queue())?;
    for (request, staged) in requests.iter().zip(&staged) {
        if request.has_host_slice() {
            request.wait()?;
        }
        if request.output.is_host_slice() {
            staged.output.download_into(RawBufferMut(request.output))?;
        }
    }
    Ok(())
}

impl Request<'_> {
    #[inline]
    pub fn has_host_slice(&self) -> bool {
        self.input.is_host_slice()
            || self.output.is_host_slice()
            || self.norm.is_some_and(|norm| norm.has_host_slice())
    }

    /// Whether it is an in-place all-to-all that the backend cannot do.
    #[inline]
    pub fn needs_copy(&self) -> bool {
        self.signature.kind == OpKind::AllToAll
            && self.input.span.overlaps(self.output.span)
            && !self.comm.shared.backend.exchanges_in_place()
    }
}

impl Communicator {
    /// Fails where a call must not block.
    pub(crate) fn admit_host_slice(&self) -> Result<()> {
        self.stream.refuse_capture("a host slice")?;
        if self.overlapping {
            let message = "a host slice would block, and cannot be in an overlap; use a Buffer";
            return Err(Error::invalid(message));
        }
        Ok(())
    }
}

/// Device buffers that stand in for a call's own. They are separate even if the call is in place.
struct Stage {
    input: Option<Buffer<u8>>,
    output: Option<Buffer<u8>>,
}

impl Stage {
    fn new(request: &Request) -> Result<Self> {
        let device = request.comm.device();
        let foreign = |buffer: &RawBuffer| buffer.is_host_slice() && !device.info().host_memory;
        let Span { ptr, bytes } = request.input.span;
        let input =
            if request.input.is_host_slice() && (foreign(&request.input) || request.needs_copy()) {
                // SAFETY: it is a borrowed slice, and elements have no padding.
                Some(device.upload(unsafe { std::slice::from_raw_parts(ptr, bytes) })?)
            } else if request.needs_copy() {
                let mut copy = device.zeros::<u8>(bytes)?;
                let mut typed = copy.as_raw_mut().reinterpret(request.signature.dtype)?;
                request.comm.stream.copy(&request.input, &mut typed)?;
                Some(copy)
            } else {
                None
            };
        let output = foreign(&request.output).then(|| device.zeros(request.output.span.bytes));
        Ok(Self { input, output: output.transpose()? })
    }

    fn apply<'a>(&'a self, request: &Request<'a>) -> Result<Request<'a>> {
        let choose = |stand_in: &'a Option<Buffer<u8>>, own: RawBuffer<'a>| {
            stand_in.as_ref().map_or(Ok(own), |buffer| buffer.as_raw().reinterpret(own.dtype()))
        };
        let (input, output) =
            (choose(&self.input, request.input)?, choose(&self.output, request.output)?);
        Ok(Request { input, output, ..*request })
    }
}
