//! A thread that sleeps on a rank's sockets, so that the rank itself can sleep on its bell alone.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ccl_core::sync::lock;
use ccl_core::{Error, Health};

use super::{GOODBYE, Parting, Wire, is_transient};
use crate::last_words;
use crate::pipe::Channel;
use crate::shm::{Bell, Segment};
use crate::sys::{Interest, Poller};

/// A rank's wires. Dropping it says goodbye on them and ends the thread.
pub(crate) struct Watcher(Arc<Shared>);

struct Shared {
    wires: Vec<Wire>,
    poller: Poller,
}

/// A token is a wire's index times this, plus the channel or [`PARTING_LINE`].
const LINES: usize = 3;
const PARTING_LINE: usize = 2;

impl Watcher {
    /// Rings the bell of `seat` when a wanted socket is ready, and fails `health` when a peer has.
    pub fn start(
        wires: Vec<Wire>,
        health: Arc<Health>,
        segment: Arc<Segment>,
        seat: usize,
    ) -> io::Result<Self> {
        let poller = Poller::new()?;
        for (index, wire) in wires.iter().enumerate() {
            for (line, socket) in wire.sockets.iter().enumerate() {
                poller.add(&socket.stream, index * LINES + line, Interest::empty())?;
            }
            poller.add(&wire.parting_line, index * LINES + PARTING_LINE, Interest::IN)?;
        }
        let shared = Arc::new(Shared { wires, poller });
        let watched = shared.clone();
        std::thread::Builder::new().name("ccl sockets".to_owned()).spawn(move || {
            if let Err(error) = watched.watch(&health, &segment.bells()[seat]) {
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
        let wire = &self.0.wires[index];
        let socket = &wire.sockets[channel as usize];
        let mut wanted = lock(&socket.wanted);
        // An ended connection is always ready; the parting line has the news about that one.
        if !wanted.contains(interest) && !wire.drained.load(Ordering::Relaxed) {
            *wanted |= interest;
            let asked =
                self.0.poller.renew(&socket.stream, index * LINES + channel as usize, *wanted);
            asked.unwrap_or_else(|error| tracing::error!(%error, "cannot watch a socket"));
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.wires().iter().for_each(|wire| wire.part(None));
        self.0.poller.stop();
    }
}

impl Shared {
    fn watch(&self, health: &Health, bell: &Bell) -> io::Result<()> {
        let mut heard = vec![Vec::new(); self.wires.len()];
        while let Some(tokens) = self.poller.wait()? {
            for token in tokens {
                let (index, wire) = (token / LINES, &self.wires[token / LINES]);
                if let Some(socket) = wire.sockets.get(token % LINES) {
                    *lock(&socket.wanted) = Interest::empty();
                    continue;
                }
                let room = (last_words::MAX_BYTES - heard[index].len()) as u64;
                match (&wire.parting_line).take(room).read_to_end(&mut heard[index]) {
                    Err(error) if is_transient(&error) => {
                        self.poller.renew(&wire.parting_line, token, Interest::IN)?
                    }
                    _ => wire.hear(&heard[index], health),
                }
            }
            Bell::ring_all([bell]);
        }
        Ok(())
    }
}

impl Wire {
    /// Acts on all that came down the parting line.
    fn hear(&self, words: &[u8], health: &Health) {
        match words {
            GOODBYE => drop(self.parting.set(Parting::Left)),
            b"" => drop(self.parting.set(Parting::Lost)),
            _ => drop(health.fail(last_words::decode(words, self.rank))),
        }
    }
}
