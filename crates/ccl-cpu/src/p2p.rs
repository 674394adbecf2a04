//! Point-to-point calls. A message is an envelope and then the bytes, on the pipe between two
//! ranks.

#![expect(clippy::await_holding_lock, reason = "`ccl` runs a lane's calls one at a time")]

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};
use ccl_core::sync::lock;
use ccl_core::{Call, DType, Error, ErrorKind, Result, Span, at_site};

use crate::span::{copy, span_of};
use crate::transport::pipe::{self, Channel};
use crate::transport::{Comm, Waiter};

/// The messages from one peer that arrived before the one with the wanted tag, queued by tag.
#[derive(Default)]
pub(crate) struct UnexpectedQueue(HashMap<u32, VecDeque<(Envelope, Vec<u8>)>>);

/// What precedes the bytes of a message.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    bytes: u64,
    tag: u32,
    dtype: u32,
}

/// Sends the call's input to its peer.
///
/// # Safety
///
/// The call's input may be read until this ends.
pub(crate) async unsafe fn send(comm: &Comm, waiter: &Waiter, call: &Call<'_>) -> Result<()> {
    comm.check()?;
    let (op, peer) = (&call.op, call.op.signature.root);
    let mut envelope =
        Envelope { bytes: op.input.bytes as u64, tag: op.tag, dtype: op.signature.dtype as u32 };
    let mut parts = [span_of(bytemuck::bytes_of_mut(&mut envelope)), op.input];
    while parts.iter().any(|part| part.bytes > 0) {
        let write = || {
            // SAFETY: the parts may be read, and sends to a peer run one at a time.
            unsafe { pipe::write(comm, waiter, peer, Channel::PointToPoint, &mut parts) }
                .then_some(())
        };
        comm.until(waiter, call, write, |rank| rank == peer).await?;
    }
    Ok(())
}

/// Receives the peer's next message that has the call's tag. Those with other tags are set aside in
/// the peer's queue of `unexpected`.
///
/// # Safety
///
/// The call's output may be written until this ends.
pub(crate) async unsafe fn receive(
    comm: &Comm,
    unexpected: &[Mutex<UnexpectedQueue>],
    waiter: &Waiter,
    call: &Call<'_>,
) -> Result<()> {
    comm.health.check()?;
    let mut queue = lock(&unexpected[call.op.signature.root]);
    if let Some((envelope, bytes)) = queue.take(call.op.tag) {
        check(comm, call, envelope)?;
        // SAFETY: the output may be written, and is as long as the message.
        unsafe { copy(bytes.as_ptr(), call.op.output) };
        return Ok(());
    }
    loop {
        let mut envelope = Envelope::zeroed();
        // SAFETY: the envelope outlives the read, and any bytes are a valid envelope.
        unsafe { read(comm, waiter, call, span_of(bytemuck::bytes_of_mut(&mut envelope))).await? };
        if envelope.tag == call.op.tag {
            check(comm, call, envelope)?;
            // SAFETY: the output may be written.
            return unsafe { read(comm, waiter, call, call.op.output).await };
        }
        // Memory grows with what arrives, not with what is announced.
        let mut bytes = Vec::new();
        while (bytes.len() as u64) < envelope.bytes {
            let (start, more) =
                (bytes.len(), (envelope.bytes - bytes.len() as u64).min(1 << 20) as usize);
            bytes.try_reserve(more).map_err(|_| {
                let message = format!("{}: no memory to set a message aside", comm.describe(call));
                Error::new(ErrorKind::OutOfMemory, message)
            })?;
            bytes.resize(start + more, 0);
            // SAFETY: the vector outlives the read.
            unsafe { read(comm, waiter, call, span_of(&mut bytes[start..])).await? };
        }
        queue.0.entry(envelope.tag).or_default().push_back((envelope, bytes));
    }
}

/// Fills `to`, which may be written, with the next bytes from the call's peer.
async unsafe fn read(comm: &Comm, waiter: &Waiter, call: &Call<'_>, mut to: Span) -> Result<()> {
    let peer = call.op.signature.root;
    while to.bytes > 0 {
        let read = || {
            // SAFETY: the caller vouches for `to`, and receives from a peer run one at a time.
            unsafe { pipe::read(comm, waiter, peer, Channel::PointToPoint, &mut to) }.then_some(())
        };
        comm.until(waiter, call, read, |rank| rank == peer).await?;
    }
    Ok(())
}

/// Fails unless the message has the dtype and the length that `call` expects.
fn check(comm: &Comm, call: &Call, envelope: Envelope) -> Result<()> {
    let (op, peer) = (&call.op, call.op.signature.root);
    if (envelope.bytes, envelope.dtype) == (op.output.bytes as u64, op.signature.dtype as u32) {
        return Ok(());
    }
    let dtype = DType::ALL.get(envelope.dtype as usize).unwrap_or(&DType::U8);
    let (count, rank) = (envelope.bytes / dtype.size() as u64, comm.rank);
    let (what, site) = (comm.describe(call), at_site(call.site));
    let message =
        format!("{what}: rank {peer} sent {count} × {dtype}; rank {rank} called {op}{site}");
    Err(Error::new(ErrorKind::Mismatch, message).with_ranks([rank.min(peer), rank.max(peer)]))
}

impl UnexpectedQueue {
    fn take(&mut self, tag: u32) -> Option<(Envelope, Vec<u8>)> {
        let queue = self.0.get_mut(&tag)?;
        let message = queue.pop_front();
        if queue.is_empty() {
            self.0.remove(&tag);
        }
        message
    }
}
