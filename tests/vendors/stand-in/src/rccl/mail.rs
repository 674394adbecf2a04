//! Messages between ranks, over one abstract Unix datagram socket each. A message to a rank that
//! is gone is dropped without a word.

use std::collections::{HashMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::entry::Watched;

/// Messages keep their order within a channel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    Hello,
    Collective,
    Data,
    Ready,
    /// The three by which ranks connect before their first call of each sort.
    Joining,
    Sending,
    Receiving,
}

pub struct Mailbox {
    job: String,
    rank: u32,
    socket: UnixDatagram,
    inbox: Watched<Inbox>,
}

#[derive(Default)]
struct Inbox {
    messages: HashMap<Header, VecDeque<Vec<u8>>>,
    closed: bool,
}

/// The sender's rank, then the channel.
type Header = [u8; 5];

/// A shorter piece ends its message.
const PIECE: usize = 64 << 10;

impl Mailbox {
    pub fn open(job: &str, rank: usize) -> io::Result<Arc<Self>> {
        let socket = UnixDatagram::bind_addr(&address(job, rank))?;
        // A stopped peer blocks its senders, who must still see an abort.
        socket.set_write_timeout(Some(Duration::from_millis(50)))?;
        let (job, rank) = (job.to_owned(), rank as u32);
        let mailbox = Arc::new(Self { job, rank, socket, inbox: Watched::default() });
        let receiver = mailbox.clone();
        thread::spawn(move || receiver.collect());
        Ok(mailbox)
    }

    pub fn post(&self, to: usize, channel: Channel, message: &[u8]) {
        let to = address(&self.job, to);
        for start in (0..=message.len()).step_by(PIECE) {
            let piece = &message[start..message.len().min(start + PIECE)];
            let datagram = [&header(self.rank, channel), piece].concat();
            while let Err(error) = self.socket.send_to_addr(&datagram, &to) {
                let busy = matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted);
                if !busy || self.is_closed() {
                    return;
                }
            }
        }
    }

    /// Waits for the next message, or for the mailbox to close.
    pub fn take(&self, from: usize, channel: Channel) -> Option<Vec<u8>> {
        self.inbox.wait(|inbox| match inbox.closed {
            true => Some(None),
            false => inbox.messages.get_mut(&header(from as u32, channel))?.pop_front().map(Some),
        })
    }

    /// Ends every wait. Messages can still be posted, as an aborted kernel goes on sending.
    pub fn close(&self) {
        self.inbox.update(|inbox| inbox.closed = true);
        self.socket.shutdown(Shutdown::Read).unwrap();
    }

    pub fn is_closed(&self) -> bool {
        self.inbox.read(|inbox| inbox.closed)
    }

    pub fn wait_until_closed(&self) {
        self.inbox.wait(|inbox| inbox.closed.then_some(()));
    }

    fn collect(&self) {
        let mut partial = HashMap::<Header, Vec<u8>>::new();
        let mut datagram = vec![0; size_of::<Header>() + PIECE];
        while !self.is_closed() {
            let Ok(len) = self.socket.recv(&mut datagram) else { continue };
            let Some((header, piece)) = datagram[..len].split_first_chunk() else { continue };
            partial.entry(*header).or_default().extend_from_slice(piece);
            if piece.len() < PIECE {
                let message = partial.remove(header).unwrap();
                self.inbox.update(|inbox| {
                    inbox.messages.entry(*header).or_default().push_back(message);
                });
            }
        }
    }
}

fn address(job: &str, rank: usize) -> SocketAddr {
    SocketAddr::from_abstract_name(format!("{job}-{rank}")).unwrap()
}

fn header(rank: u32, channel: Channel) -> Header {
    let [a, b, c, d] = rank.to_le_bytes();
    [a, b, c, d, channel as u8]
}
