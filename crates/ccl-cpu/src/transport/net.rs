//! TCP between ranks that share no memory, and the thread that sleeps on a rank's sockets so that
//! the rank itself can sleep on its bell alone.

use std::io::{self, BufReader, IoSlice, Read};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Error, Health};
use ccl_store::link::{self, Interest, Poller};

use super::pipe::Channel;
use crate::shm::{Notifier, Segment};

/// A rank's wires. Dropping it ends the thread.
pub(crate) struct Watcher(Arc<Shared>);

struct Shared {
    wires: Vec<Wire>,
    /// A token is a wire's index times [`CHANNELS`], plus the channel.
    poller: Poller,
}

const CHANNELS: usize = 2;

/// The connections to one peer, one for each [`Channel`].
pub(crate) struct Wire {
    sockets: [Socket; CHANNELS],
    /// A connection has ended, so nothing more is on its way. It orders nothing.
    drained: AtomicBool,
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

impl Watcher {
    /// Rings the bell of `local_rank` when a wanted socket is ready.
    pub fn start(
        streams: Vec<[TcpStream; CHANNELS]>,
        health: Arc<Health>,
        segment: Arc<Segment>,
        local_rank: usize,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        for (token, stream) in streams.iter().flatten().enumerate() {
            stream.set_nonblocking(true)?;
            poller.add(stream, token, Interest::ONESHOT)?;
        }
        let shared =
            Arc::new(Shared { wires: streams.into_iter().map(Wire::new).collect(), poller });
        let watched = shared.clone();
        std::thread::Builder::new().name("ccl sockets".to_owned()).spawn(move || {
            if let Err(error) = watched.watch(&segment.notifiers()[local_rank]) {
                health.fail(Error::io("waiting on sockets", error));
            }
        })?;
        Ok(Self(shared))
    }

    pub fn wires(&self) -> &[Wire] {
        &self.0.wires
    }

    /// Asks for a ring of the bell once that channel of that wire is ready.
    pub fn want(&self, index: usize, channel: Channel, interest: Interest) {
        let (wire, token) = (&self.0.wires[index], index * CHANNELS + channel as usize);
        let socket = &wire.sockets[channel as usize];
        let mut wanted = lock(&socket.wanted);
        // An ended connection is always ready; the news about that one comes through `Health`.
        if !wanted.contains(interest) && !wire.is_drained() {
            *wanted |= interest;
            let asked = self.0.poller.renew(&socket.stream, token, *wanted | Interest::ONESHOT);
            asked.unwrap_or_else(|error| tracing::error!(%error, "cannot watch a socket"));
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.0.poller.stop();
    }
}

impl Shared {
    fn watch(&self, notifier: &Notifier) -> io::Result<()> {
        while let Some(tokens) = self.poller.wait(None)? {
            for token in tokens {
                let socket = &self.wires[token / CHANNELS].sockets[token % CHANNELS];
                *lock(&socket.wanted) = Interest::empty();
            }
            Notifier::notify_all([notifier]);
        }
        Ok(())
    }
}

impl Wire {
    /// Sends what the kernel takes now, and returns how much that is.
    pub fn write(&self, channel: Channel, parts: &[IoSlice]) -> usize {
        self.moved(link::send(&self.sockets[channel as usize].stream, parts))
    }

    /// Receives what has arrived, and returns how much that is.
    pub fn read(&self, channel: Channel, to: &mut [u8]) -> usize {
        self.moved(lock(&self.sockets[channel as usize].reader).read(to))
    }

    /// Whether the peer has closed its end, and all that it sent has been read.
    pub fn is_drained(&self) -> bool {
        self.drained.load(Ordering::Relaxed)
    }

    fn new(streams: [TcpStream; CHANNELS]) -> Self {
        let socket = |stream| {
            let stream = Arc::new(stream);
            let reader = Mutex::new(BufReader::with_capacity(2048, Reader(Arc::clone(&stream))));
            Socket { stream, reader, wanted: Mutex::new(Interest::empty()) }
        };
        Self { sockets: streams.map(socket), drained: false.into() }
    }

    fn moved(&self, result: io::Result<usize>) -> usize {
        match result {
            Ok(bytes @ 1..) => return bytes,
            Err(error) if link::is_transient(&error) => {}
            Ok(0) | Err(_) => self.drained.store(true, Ordering::Relaxed),
        }
        0
    }
}
