//! One connection between monitors, with a frame for each message. Nothing here blocks.

use std::net::TcpStream;
use std::sync::Mutex;
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Result, codec};
use ccl_net::frame::{self, FrameReader};

use super::message::Message;

/// The longest message. The longest real ones, a rank's last calls, take a few kilobytes.
const MAX_BYTES: usize = 1 << 24;

pub(super) struct Socket {
    pub stream: TcpStream,
    incoming: Mutex<FrameReader>,
    /// The bytes that the kernel has not taken yet.
    outgoing: Mutex<Vec<u8>>,
}

impl Socket {
    /// Wraps `stream`. Between hosts, the connection ends once the peer's kernel has not responded
    /// for `silence`.
    pub fn new(stream: TcpStream, silence: Duration) -> Result<Self> {
        // A connection that a dying peer has reset still has its own address.
        if !stream.local_addr()?.ip().is_loopback() {
            ccl_net::set_heartbeat(&stream, silence)?;
        }
        stream.set_nonblocking(true)?;
        let incoming = Mutex::new(FrameReader::new(MAX_BYTES));
        Ok(Self { stream, incoming, outgoing: Mutex::default() })
    }

    /// Sends what is left from before, and then `message`. Calls `backlog` with true when unsent
    /// bytes begin to queue up, and with false when they are gone. The reader reports a failed
    /// connection.
    pub fn send(&self, message: Option<&Message>, backlog: impl FnOnce(bool)) {
        let outgoing = &mut *lock(&self.outgoing);
        let was_behind = !outgoing.is_empty();
        let _ = message.map(|message| frame::write_value(&mut *outgoing, message));
        frame::flush(&self.stream, outgoing);
        if was_behind == outgoing.is_empty() {
            backlog(!was_behind);
        }
    }

    /// Passes each message that has arrived whole to `deliver`, and returns whether more may come.
    pub fn receive(&self, mut deliver: impl FnMut(Message)) -> bool {
        lock(&self.incoming).receive(&self.stream, |frame| codec::decode(frame).map(&mut deliver))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_connection_that_has_been_reset_is_taken_and_found_ended() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (peer, _) = listener.accept().unwrap();
        // Closing with a byte unread resets it.
        stream.write_all(&[0]).unwrap();
        peer.peek(&mut [0]).unwrap();
        drop(peer);
        assert_eq!(stream.peek(&mut [0]).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        assert!(!Socket::new(stream, Duration::MAX).unwrap().receive(|_| ()));
    }
}
