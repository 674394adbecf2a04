//! Byte streams between two ranks, through shared memory or TCP. Nothing here waits.

use std::io::IoSlice;

use ccl_core::Span;
use ccl_store::link::Interest;

use crate::collective::copy;
use crate::comm::Comm;
use crate::shm::Bell;
use crate::wait::Waiter;

/// Each pair of ranks has two streams each way, so that messages and collectives never queue
/// behind each other.
#[derive(Clone, Copy)]
pub(crate) enum Channel {
    Collectives,
    Messages,
}

/// How a rank is reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    /// It has this seat in our segment.
    Seat(usize),
    /// It is at the end of this wire.
    Wire(usize),
}

/// The most that goes through a ring before the other end is told, so that both work at once.
const PIECE: usize = 32 << 10;

impl Comm {
    /// Sends as much of `parts` as fits now, and takes it off them. Returns whether any did.
    ///
    /// # Safety
    ///
    /// `parts` may be read, and no other thread writes to this peer on this channel.
    pub unsafe fn write(
        &self,
        waiter: &Waiter,
        peer: usize,
        channel: Channel,
        parts: &mut [Span; 2],
    ) -> bool {
        let sent = match self.routes[peer] {
            Route::Seat(seat) => {
                let (ring, buffer) = self.segment.ring(self.seat, seat, channel as usize);
                let (room, mut filled) = (buffer.part(ring.writable(buffer.bytes)), 0);
                for part in *parts {
                    let end = room.bytes.min(PIECE).min(filled + part.bytes);
                    // SAFETY: the part may be read, and that stretch of the ring is the sender's.
                    unsafe { copy(part.ptr, room.part(filled..end)) };
                    filled = end;
                }
                if filled > 0 {
                    ring.wrote(filled);
                    Bell::ring_all([&self.segment.bells()[seat]]);
                }
                filled
            }
            Route::Wire(wire) => {
                // SAFETY: the parts may be read.
                let slices = parts.map(|part| IoSlice::new(unsafe { bytes(part) }));
                let sent = self.wires()[wire].write(channel, &slices);
                self.watch_if(sent == 0 && waiter.is_stalled(), wire, channel, Interest::OUT);
                sent
            }
        };
        let first = sent.min(parts[0].bytes);
        *parts = [rest(parts[0], first), rest(parts[1], sent - first)];
        sent > 0
    }

    /// Fills as much of `to` as has arrived, and takes it off `to`. Returns whether any had.
    ///
    /// # Safety
    ///
    /// `to` is not empty and may be written, and no other thread reads this peer on this channel.
    pub unsafe fn read(
        &self,
        waiter: &Waiter,
        peer: usize,
        channel: Channel,
        to: &mut Span,
    ) -> bool {
        let received = match self.routes[peer] {
            Route::Seat(seat) => {
                let (ring, buffer) = self.segment.ring(seat, self.seat, channel as usize);
                let data = buffer.part(ring.readable(buffer.bytes));
                let bytes = to.bytes.min(data.bytes).min(PIECE);
                if bytes > 0 {
                    // SAFETY: `to` may be written, and that stretch of the ring is the receiver's.
                    unsafe { copy(data.ptr, to.part(0..bytes)) };
                    ring.took(bytes);
                    Bell::ring_all([&self.segment.bells()[seat]]);
                }
                bytes
            }
            Route::Wire(wire) => {
                // SAFETY: `to` may be written.
                let to = unsafe { std::slice::from_raw_parts_mut(to.ptr, to.bytes) };
                let received = self.wires()[wire].read(channel, to);
                self.watch_if(received == 0 && waiter.is_stalled(), wire, channel, Interest::IN);
                received
            }
        };
        *to = rest(*to, received);
        received > 0
    }

    fn watch_if(&self, needed: bool, wire: usize, channel: Channel, interest: Interest) {
        if let Some(watcher) = self.watcher.as_ref().filter(|_| needed) {
            watcher.want(wire, channel, interest);
        }
    }
}

/// The memory of `value`, which stays borrowed for as long as the span is used.
pub(crate) fn span_of<T: bytemuck::Pod>(value: &mut [T]) -> Span {
    Span { ptr: value.as_mut_ptr().cast(), bytes: size_of_val(value) }
}

/// # Safety
///
/// `span` may be read, and is not written, for `'a`.
pub(crate) unsafe fn bytes<'a>(span: Span) -> &'a [u8] {
    // SAFETY: the caller's contract.
    if span.bytes == 0 { &[] } else { unsafe { std::slice::from_raw_parts(span.ptr, span.bytes) } }
}

fn rest(span: Span, done: usize) -> Span {
    span.part(done..span.bytes)
}
