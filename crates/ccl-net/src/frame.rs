//! Length-prefixed frames on a byte stream: a little-endian `u64`, then that many bytes.
//!
//! For a socket that does not block, frames are written to a `Vec` that is sent with [`flush`], and
//! are read with a [`FrameReader`]. Every reader has a cap on the length, so a bad prefix cannot
//! exhaust memory.

use std::io::{self, IoSlice, Read, Write};
use std::net::TcpStream;

use ccl_core::{Result, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::socket::{self, is_transient, read_array};

/// Writes `payload` as one frame.
pub fn write(mut stream: impl Write, payload: &[u8]) -> Result<()> {
    stream.write_all(&(payload.len() as u64).to_le_bytes())?;
    Ok(stream.write_all(payload)?)
}

/// Reads one frame of at most `max_len` bytes, and nothing that follows it.
pub fn read(mut stream: impl Read, max_len: usize) -> Result<Vec<u8>> {
    let mut payload = vec![0; payload_len(read_array(&mut stream)?, max_len)?];
    stream.read_exact(&mut payload)?;
    Ok(payload)
}

/// Encodes `value` with [`codec`], and writes it as one frame.
pub fn write_value(stream: impl Write, value: &impl Serialize) -> Result<()> {
    write(stream, &codec::encode(value)?)
}

/// Reads a frame that [`write_value`] wrote, of at most [`codec::MAX_BYTES`].
pub fn read_value<T: DeserializeOwned>(stream: impl Read) -> Result<T> {
    codec::decode(&read(stream, codec::MAX_BYTES)?)
}

/// Collects the frames of a stream that does not block.
pub struct FrameReader {
    max_len: usize,
    /// The bytes of a frame that has not arrived whole.
    buffer: Vec<u8>,
}

impl FrameReader {
    /// Makes a reader of frames of at most `max_len` bytes.
    pub fn new(max_len: usize) -> Self {
        Self { max_len, buffer: Vec::new() }
    }

    /// Reads what has arrived, and passes each whole frame to `deliver`.
    ///
    /// Returns whether more frames may come. None will if the stream has ended or failed, if a frame
    /// is too long, or if `deliver` has failed.
    pub fn receive(
        &mut self,
        mut stream: impl Read,
        mut deliver: impl FnMut(&[u8]) -> Result<()>,
    ) -> bool {
        let is_open = stream.read_to_end(&mut self.buffer).is_err_and(|error| is_transient(&error));
        let mut rest = &self.buffer[..];
        let is_valid = loop {
            let Some((prefix, after)) = rest.split_first_chunk() else { break true };
            let Ok(len) = payload_len(*prefix, self.max_len) else { break false };
            let Some((payload, after)) = after.split_at_checked(len) else { break true };
            if deliver(payload).is_err() {
                break false;
            }
            rest = after;
        };
        self.buffer.drain(..self.buffer.len() - rest.len());
        is_open && is_valid
    }
}

/// Sends as much of `backlog` as the kernel takes now, and removes that. If the connection has
/// failed, the backlog is discarded: the socket's reader reports that failure.
pub fn flush(stream: &TcpStream, backlog: &mut Vec<u8>) {
    match socket::send(stream, &[IoSlice::new(backlog)]) {
        Ok(sent) => drop(backlog.drain(..sent)),
        Err(error) if is_transient(&error) => {}
        Err(_) => backlog.clear(),
    }
}

fn payload_len(prefix: [u8; 8], max_len: usize) -> io::Result<usize> {
    let len = u64::from_le_bytes(prefix);
    usize::try_from(len).ok().filter(|&len| len <= max_len).ok_or_else(|| {
        let message = format!("a frame of {len} bytes is over the limit of {max_len}");
        io::Error::new(io::ErrorKind::InvalidData, message)
    })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use ccl_core::Error;

    use super::*;

    /// The end of what has arrived on a stream that is still open.
    struct WouldBlock;

    impl Read for WouldBlock {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::WouldBlock.into())
        }
    }

    fn framed(payloads: &[&[u8]]) -> Vec<u8> {
        let mut bytes = Vec::new();
        payloads.iter().for_each(|payload| write(&mut bytes, payload).unwrap());
        bytes
    }

    fn receive(reader: &mut FrameReader, stream: impl Read, frames: &mut Vec<Vec<u8>>) -> bool {
        reader.receive(stream, |frame| {
            frames.push(frame.to_vec());
            Ok(())
        })
    }

    fn nonblocking_pair() -> [TcpStream; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let pair = [client, listener.accept().unwrap().0];
        pair.iter().for_each(|stream| stream.set_nonblocking(true).unwrap());
        pair
    }

    #[test]
    fn a_blocking_read_takes_one_whole_frame() {
        let mut bytes = framed(&[b"abc"]);
        assert_eq!(bytes, b"\x03\0\0\0\0\0\0\0abc");
        assert!(read(&bytes[..bytes.len() - 1], 3).is_err());
        write_value(&mut bytes, &(7, "seven")).unwrap();
        let mut stream = &bytes[..];
        assert_eq!(read(&mut stream, 3).unwrap(), b"abc");
        assert_eq!(read_value(&mut stream), Ok((7, "seven".to_owned())));
        assert!(stream.is_empty());
    }

    #[test]
    fn frames_may_arrive_in_any_pieces() {
        let payloads: [&[u8]; 3] = [b"first", b"", b"third"];
        let bytes = framed(&payloads);
        for size in 1..=bytes.len() {
            let (mut reader, mut frames) = (FrameReader::new(5), Vec::new());
            for piece in bytes.chunks(size) {
                assert!(receive(&mut reader, piece.chain(WouldBlock), &mut frames));
            }
            assert_eq!(frames, payloads);
        }
    }

    #[test]
    fn a_length_over_the_cap_is_refused_before_its_payload_arrives() {
        for prefix in [6, u64::MAX].map(u64::to_le_bytes) {
            let error = read(&prefix[..], 5).unwrap_err();
            assert!(error.to_string().contains("over the limit of 5"), "{error}");
            assert!(!FrameReader::new(5).receive(prefix.chain(WouldBlock), |_| Ok(())));
        }
    }

    #[test]
    fn frames_before_the_end_of_the_stream_are_delivered() {
        let (bytes, mut frames) = (framed(&[b"whole", b"torn"]), Vec::new());
        assert!(!receive(&mut FrameReader::new(5), &bytes[..bytes.len() - 1], &mut frames));
        assert_eq!(frames, [b"whole"]);
    }

    #[test]
    fn a_refused_frame_ends_the_stream() {
        let bytes = framed(&[b"bad"]);
        let refuse = |_: &[u8]| Err(Error::other("refused"));
        assert!(!FrameReader::new(5).receive(bytes.chain(WouldBlock), refuse));
    }

    #[test]
    fn a_flush_keeps_what_the_socket_does_not_take() {
        let [sender, receiver] = nonblocking_pair();
        let (payload, mut backlog) = (vec![7; 1 << 20], Vec::new());
        let mut count = 0;
        while backlog.is_empty() {
            write(&mut backlog, &payload).unwrap();
            flush(&sender, &mut backlog);
            count += 1;
        }
        let (mut reader, mut frames) = (FrameReader::new(payload.len()), Vec::new());
        while frames.len() < count {
            flush(&sender, &mut backlog);
            assert!(receive(&mut reader, &receiver, &mut frames));
        }
        assert!(backlog.is_empty() && frames.iter().all(|frame| *frame == payload));
    }

    #[test]
    fn a_flush_discards_the_backlog_when_the_connection_has_failed() {
        let [sender, _receiver] = nonblocking_pair();
        sender.shutdown(std::net::Shutdown::Write).unwrap();
        let mut backlog = Vec::new();
        write(&mut backlog, b"lost").unwrap();
        flush(&sender, &mut backlog);
        assert!(backlog.is_empty());
    }
}
