//! The controller's side of one worker: the jobs on their way to it, and the replies coming back.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use ccl_core::{Error, Result};
use ccl_cpu::exchange::{Receiver, Sender};

use super::wire::{self, Reply};
use crate::launch::channel::{self, Notice};

pub(super) struct Link {
    /// What it has not been sent yet.
    pub queue: VecDeque<Entry>,
    /// The jobs that it has been sent, and has not answered.
    pub running: VecDeque<u64>,
    pub hold: Hold,
    /// Why it will answer no more.
    pub gone: Option<Error>,
    pub lifeline: Option<Arc<UnixStream>>,
    sender: Sender,
    /// A frame that did not fit the pipe, and how much of it did.
    sending: Option<(Arc<Vec<u8>>, usize)>,
    receiver: Receiver,
    inbox: Vec<u8>,
    /// How much of the inbox has been read.
    consumed: usize,
}

/// A frame, and its job unless it frees a remote.
pub(super) struct Entry {
    pub job: Option<u64>,
    pub frame: Arc<Vec<u8>>,
}

/// Whether a worker has missed some of a call's work, and must do no more until it is known that no
/// peer counted on that.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Hold {
    None,
    /// It was not sent a call.
    Skipped,
    /// It failed in a call, and waits for [`Notice::Resume`].
    Paused,
}

impl Link {
    pub fn new((sender, receiver): (Sender, Receiver)) -> Self {
        let (queue, running, gone, lifeline, sending, inbox) = Default::default();
        let (hold, consumed) = (Hold::None, 0);
        Self { queue, running, hold, gone, lifeline, sender, sending, receiver, inbox, consumed }
    }

    /// The first job that it has not finished.
    pub fn next_job(&self) -> Option<u64> {
        self.running.front().copied().or_else(|| self.queue.iter().find_map(|entry| entry.job))
    }

    /// Whether it is waiting for the controller to write or to read.
    pub fn needs_attention(&self) -> bool {
        let has_work = self.hold == Hold::None && !self.queue.is_empty();
        self.gone.is_none() && (has_work || self.sending.is_some() || !self.inbox.is_empty())
    }

    /// Starts on the first entry of the queue. The frame before it has been [flushed](Self::flush).
    pub fn send_next(&mut self) {
        if let Some(Entry { job, frame }) = self.queue.pop_front() {
            self.running.extend(job);
            self.sending = Some((frame, 0));
        }
    }

    /// Writes what fits of the frame under way, and says whether that was all. `moved` is set if
    /// anything did fit.
    pub fn flush(&mut self, moved: &mut bool) -> bool {
        while let Some((frame, sent)) = &mut self.sending {
            match self.sender.put(&frame[*sent..]) {
                0 => return false,
                count => (*sent, *moved) = (*sent + count, true),
            }
            self.sending.take_if(|(frame, sent)| *sent == frame.len());
        }
        true
    }

    /// The next reply, if it has arrived whole. `moved` is set if any bytes have.
    pub fn receive(&mut self, moved: &mut bool) -> Result<Option<(Reply, Vec<u8>)>> {
        loop {
            let mut unread = &self.inbox[self.consumed..];
            if wire::frame_length(unread).is_some_and(|length| length <= unread.len() as u64) {
                let reply = wire::read(&mut unread);
                self.consumed = self.inbox.len() - unread.len();
                if self.consumed == self.inbox.len() {
                    self.consumed = 0;
                    self.inbox.clear();
                    self.inbox.shrink_to(1 << 16);
                }
                return reply;
            }
            self.inbox.drain(..std::mem::take(&mut self.consumed));
            let append = |bytes: &[u8]| {
                self.inbox.extend_from_slice(bytes);
                bytes.len()
            };
            if self.receiver.take_with(append) == 0 {
                return Ok(None);
            }
            *moved = true;
        }
    }

    /// Tells it something, even while it is busy. That it cannot be told shows on its lifeline.
    pub fn notify(&self, notice: &Notice) {
        let _ = self.lifeline.as_ref().map(|lifeline| channel::send(lifeline, notice));
    }
}
