//! What every transport must do, shown on TCP over loopback.

use std::io::IoSlice;
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use ccl_core::Health;
use ccl_net::{Ready, TcpTransport, Transport};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A transport with one peer and two channels, and its wake-ups.
struct End {
    transport: Box<dyn Transport>,
    wakes: Receiver<()>,
}

impl End {
    fn pair() -> [Self; 2] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let dialled = [(); 2].map(|()| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        let accepted = [(); 2].map(|()| listener.accept().unwrap().0);
        [dialled, accepted].map(|streams| {
            let (waker, wakes) = channel();
            let wake = move || waker.send(()).unwrap_or_default();
            let transport = TcpTransport::start(vec![streams], Health::new(TIMEOUT), wake);
            Self { transport: Box::new(transport.unwrap()), wakes }
        })
    }

    fn sleep_until(&self, channel: usize, ready: Ready) {
        self.transport.wake_when(0, channel, ready);
        self.wakes.recv_timeout(TIMEOUT).expect("a wake-up");
    }

    /// Receives `len` bytes, or fewer if the peer closes first.
    fn receive(&self, channel: usize, len: usize) -> Vec<u8> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            match self.transport.receive(0, channel, &mut bytes[filled..]) {
                0 if self.transport.is_closed(0, channel) => break,
                0 => self.sleep_until(channel, Ready::ToReceive),
                count => filled += count,
            }
        }
        bytes[..filled].to_vec()
    }
}

#[test]
fn a_full_channel_holds_up_no_other_and_wakes_its_sender_when_it_has_room() {
    let [sender, receiver] = End::pair();
    let (block, mut sent) = (vec![7; 1 << 20], 0);
    while let count @ 1.. = sender.transport.send(0, 0, &[IoSlice::new(&block)]) {
        sent += count;
    }
    assert!(!sender.transport.is_closed(0, 0));
    assert_eq!(sender.transport.send(0, 1, &[IoSlice::new(b"head"), IoSlice::new(b"tail")]), 8);
    assert_eq!(receiver.receive(1, 8), b"headtail");
    assert!(receiver.receive(0, sent) == vec![7; sent]);
    sender.sleep_until(0, Ready::ToSend);
    assert_eq!(sender.transport.send(0, 0, &[IoSlice::new(b"more")]), 4);
}

#[test]
fn what_a_peer_sent_is_received_before_it_counts_as_closed() {
    let [sender, receiver] = End::pair();
    assert_eq!(sender.transport.send(0, 0, &[IoSlice::new(b"last")]), 4);
    drop(sender);
    assert_eq!(receiver.receive(0, 2), b"la");
    assert!(!receiver.transport.is_closed(0, 0));
    assert_eq!(receiver.receive(0, 100), b"st");
    assert!(receiver.transport.is_closed(0, 0));
}

#[test]
fn the_end_of_one_channel_does_not_close_another_that_has_bytes_left() {
    let [sender, receiver] = End::pair();
    assert_eq!(sender.transport.send(0, 0, &[IoSlice::new(b"last")]), 4);
    drop(sender);
    assert_eq!(receiver.receive(1, 1), b"");
    assert!(receiver.transport.is_closed(0, 1) && !receiver.transport.is_closed(0, 0));
    assert_eq!(receiver.receive(0, 4), b"last");
}
