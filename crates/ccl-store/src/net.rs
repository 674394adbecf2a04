//! Connecting, reading and writing by a deadline.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Result};

use crate::handshake::authenticate;
use crate::limits::{Backoff, time_left, with_grace};
use crate::{Secret, sys};

/// How long one address gets to answer before the next is tried.
const ATTEMPT: Duration = Duration::from_secs(4);

/// Connects to `addr` in one attempt, and authenticates. The stream is blocking, with `TCP_NODELAY`.
pub fn connect(
    addr: SocketAddr,
    secret: Option<&Secret>,
    purpose: &str,
    deadline: Instant,
) -> Result<TcpStream> {
    let stream = dial(addr, deadline).map_err(link_error)?;
    authenticate(&stream, secret, purpose, deadline)?;
    Ok(stream)
}

/// Connects to `host:port`, trying again while the name or the listener is not there yet. It
/// also gives the address that answered, which the stream forgets if the connection is reset.
pub fn connect_patiently(
    addr: &str,
    secret: Option<&Secret>,
    purpose: &str,
    deadline: Instant,
) -> Result<(TcpStream, SocketAddr)> {
    let parts = addr.rsplit_once(':');
    if !parts.is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().unwrap_or(0) > 0) {
        return Err(Error::invalid(
            "write it as host:port or [::1]:port, with a port of 1 to 65535",
        ));
    }
    let mut backoff = Backoff::up_to(Duration::from_millis(250));
    loop {
        let limit = with_grace(deadline);
        let mut last = Error::other("the name has no address");
        for addr in resolve(addr, limit).map_err(|error| last = error).unwrap_or_default() {
            let stream = dial(addr, limit.min(Instant::now() + ATTEMPT)).map_err(Error::from);
            match stream.and_then(|s| authenticate(&s, secret, purpose, limit).map(|()| (s, addr)))
            {
                Err(e) if !matches!(e.kind(), ErrorKind::InvalidArgument | ErrorKind::Protocol) => {
                    last = e;
                }
                settled => return settled,
            }
        }
        if !backoff.sleep(deadline) {
            let message = format!("timed out; is it running? The last attempt gave: {last}");
            return Err(Error::new(ErrorKind::Timeout, message));
        }
    }
}

/// The addresses of `host:port`, in one attempt.
pub fn resolve(addr: &str, deadline: Instant) -> Result<Vec<SocketAddr>> {
    if let Ok(addr) = addr.parse() {
        return Ok(vec![addr]);
    }
    // The resolver takes no deadline, so it runs on a thread that can be left behind.
    let (name, (sender, receiver)) = (addr.to_owned(), mpsc::channel());
    thread::Builder::new().name("ccl-dns".into()).spawn(move || {
        let _ = sender.send(name.to_socket_addrs());
    })?;
    let answer = receiver.recv_timeout(time_left(deadline).unwrap_or_default());
    Ok(answer.map_err(|_| Error::other("no answer from DNS"))??.collect())
}

fn dial(addr: SocketAddr, deadline: Instant) -> io::Result<TcpStream> {
    let left = time_left(deadline).ok_or(io::ErrorKind::TimedOut)?;
    let stream = TcpStream::connect_timeout(&addr, left)?;
    // While nobody listens on a local port, the kernel may pick it for our end, and join the two.
    if stream.local_addr()? == stream.peer_addr()? {
        sys::reset(stream)?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    sys::tune(&stream)?;
    sys::keep_from_children(&stream)?;
    Ok(stream)
}

/// A blocking stream whose reads and writes fail with `WouldBlock` once the deadline has come.
pub(crate) struct Timed<'a> {
    pub(crate) stream: &'a TcpStream,
    pub(crate) deadline: Instant,
    /// What it gets, once, if it finds the deadline past without having waited for it: then this
    /// process was stopped, and the other end has had no chance to answer.
    pub(crate) respite: Duration,
}

impl<'a> Timed<'a> {
    pub(crate) fn new(stream: &'a TcpStream, deadline: Instant) -> Self {
        Self { stream, deadline, respite: Duration::from_secs(1) }
    }

    fn timeout(&mut self) -> io::Result<Option<Duration>> {
        if time_left(self.deadline).is_none() {
            self.deadline = Instant::now() + std::mem::take(&mut self.respite);
        }
        time_left(self.deadline).map(Some).ok_or(io::ErrorKind::WouldBlock.into())
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.timeout()?)?;
        self.stream.read(buffer)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.timeout()?)?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn read_array<const N: usize>(input: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}

/// Whether `error` only says that a socket that does not block is not ready.
pub fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// Says what the failure of a connection means.
pub(crate) fn link_error(error: io::Error) -> Error {
    use io::ErrorKind::*;
    let (kind, message) = match error.kind() {
        WouldBlock | TimedOut => (ErrorKind::Timeout, "it did not answer in time".to_owned()),
        InvalidData => (ErrorKind::Protocol, format!("it speaks another protocol: {error}")),
        UnexpectedEof | ConnectionReset | BrokenPipe | NotConnected => {
            (ErrorKind::PeerLost, "it closed the connection".to_owned())
        }
        ConnectionRefused | HostUnreachable | NetworkUnreachable => {
            (ErrorKind::PeerLost, error.to_string())
        }
        _ => return error.into(),
    };
    Error::new(kind, message)
}
