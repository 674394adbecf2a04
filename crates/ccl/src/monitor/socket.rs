//! Messages on one connection between monitors: a length and a value each. Nothing here waits.

use std::io::{self, IoSlice, Read};
use std::net::TcpStream;
use std::sync::Mutex;

use ccl_core::codec;
use ccl_core::sync::lock;
use ccl_store::link;

use super::message::Message;

/// The longest message. The longest real ones, a rank's last calls, take a few kilobytes.
const MAX_BYTES: usize = 1 << 24;

pub(super) struct Socket {
    pub stream: TcpStream,
    incoming: Mutex<Vec<u8>>,
    /// What the kernel has not taken yet.
    outgoing: Mutex<Vec<u8>>,
}

impl Socket {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self { stream, incoming: Mutex::default(), outgoing: Mutex::default() })
    }

    /// Sends what is left from before, and `message`. Calls `backlog` when there begins or ceases to
    /// be something left. A connection that has failed shows that to the reader.
    pub fn send(&self, message: Option<&Message>, backlog: impl FnOnce(bool)) {
        let outgoing = &mut *lock(&self.outgoing);
        let was_behind = !outgoing.is_empty();
        if let Some(Ok(bytes)) = message.map(codec::encode) {
            outgoing.extend((bytes.len() as u32).to_le_bytes());
            outgoing.extend(bytes);
        }
        match link::send(&self.stream, &[IoSlice::new(outgoing)]) {
            Ok(sent) => drop(outgoing.drain(..sent)),
            Err(error) if link::is_transient(&error) => {}
            Err(_) => outgoing.clear(),
        }
        if was_behind == outgoing.is_empty() {
            backlog(!was_behind);
        }
    }

    /// Hands over each message that has arrived whole, and returns whether more may come.
    pub fn receive(&self, mut deliver: impl FnMut(Message)) -> bool {
        let incoming = &mut *lock(&self.incoming);
        let open = (&self.stream).read_to_end(incoming).is_err_and(|e| link::is_transient(&e));
        let mut rest = &incoming[..];
        while let Some((length, after)) = rest.split_first_chunk() {
            let length = u32::from_le_bytes(*length) as usize;
            match after.get(..length).map(codec::decode) {
                Some(Ok(message)) => deliver(message),
                None if length <= MAX_BYTES => break,
                _ => return false,
            }
            rest = &after[length..];
        }
        incoming.drain(..incoming.len() - rest.len());
        open
    }
}
