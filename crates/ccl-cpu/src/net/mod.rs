//! TCP between ranks that share no memory.

mod dial;
mod watch;

use std::io::{self, BufReader, IoSlice, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use ccl_core::sync::lock;

pub(crate) use dial::dial;
pub(crate) use watch::Watcher;

use crate::pipe::Channel;
use crate::sys::{self, Interest};

/// The connections to one peer: one for each [`Channel`], and one that says only how the peer
/// ended, which could not be said in the middle of a message.
pub(crate) struct Wire {
    rank: usize,
    sockets: [Socket; 2],
    parting_line: TcpStream,
    /// How the peer ended, once its parting line has closed.
    parting: OnceLock<Parting>,
    /// A data connection has ended, so nothing more is on its way. It orders nothing.
    drained: AtomicBool,
}

/// How a peer went, if not with an error of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Parting {
    Left,
    Lost,
}

struct Socket {
    stream: Arc<TcpStream>,
    /// Brings a header and a small payload in one system call.
    reader: Mutex<BufReader<Reader>>,
    /// What sleeping threads wait for; the watcher has been asked to report it once.
    wanted: Mutex<Interest>,
}

struct Reader(Arc<TcpStream>);

impl Read for Reader {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        (&*self.0).read(to)
    }
}

const GOODBYE: &[u8] = b"goodbye";

impl Wire {
    fn new(rank: usize, streams: [TcpStream; 3]) -> io::Result<Self> {
        streams.iter().try_for_each(|stream| stream.set_nonblocking(true))?;
        let [collectives, messages, parting_line] = streams;
        let socket = |stream| {
            let stream = Arc::new(stream);
            let reader = Mutex::new(BufReader::with_capacity(2048, Reader(Arc::clone(&stream))));
            Socket { stream, reader, wanted: Mutex::new(Interest::empty()) }
        };
        let sockets = [socket(collectives), socket(messages)];
        Ok(Self { rank, sockets, parting_line, parting: OnceLock::new(), drained: false.into() })
    }

    /// Sends what the kernel takes now, and returns how much that is.
    pub fn write(&self, channel: Channel, parts: &[IoSlice]) -> usize {
        self.moved(sys::send(&self.sockets[channel as usize].stream, parts))
    }

    /// Receives what has arrived, and returns how much that is.
    pub fn read(&self, channel: Channel, to: &mut [u8]) -> usize {
        self.moved(lock(&self.sockets[channel as usize].reader).read(to))
    }

    /// How the peer went, once all that it sent has been read.
    pub fn parting(&self) -> Option<Parting> {
        self.parting.get().copied().filter(|_| self.drained.load(Ordering::Relaxed))
    }

    /// Tells the peer that this rank has failed with this encoded error, or else that it has left.
    /// Only the first word counts. It fits an idle socket, and a peer that is gone needs none.
    pub fn part(&self, last_words: Option<&[u8]>) {
        let _ = (&self.parting_line).write_all(last_words.unwrap_or(GOODBYE));
        let _ = self.parting_line.shutdown(Shutdown::Write);
    }

    fn moved(&self, result: io::Result<usize>) -> usize {
        match result {
            Ok(bytes @ 1..) => return bytes,
            Err(error) if is_transient(&error) => {}
            Ok(0) | Err(_) => self.drained.store(true, Ordering::Relaxed),
        }
        0
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}
