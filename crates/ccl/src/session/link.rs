//! The controller's side of one worker: the jobs on their way to it, and the replies coming back.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;

use ccl_core::{Error, Result};
use ccl_cpu::exchange::{Receiver, Sender};

use super::wire::{self, Reply};
use crate::launch::channel::{self, Notice};

/// A worker's unfinished jobs, and the bytes that wait for it, past which calls on it block.
pub(super) const MAX_JOBS: usize = 1024;
const MAX_BYTES: usize = 64 << 20;

pub(super) struct Link {
    /// What it has not been sent yet.
    queue: VecDeque<Entry>,
    /// How many jobs are in the queue, and how many bytes.
    queued: (usize, usize),
    /// The jobs that it has been sent, and has not answered.
    pub running: VecDeque<u64>,
    /// When it last finished a job.
    pub progress: Instant,
    pub hold: Option<Hold>,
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

/// A worker has missed some of a call's work, and must do no more until it is known that no peer
/// counted on that.
pub(super) struct Hold {
    /// The call, and why.
    pub job: u64,
    pub cause: Error,
    /// Whether it failed in the call, and waits for [`Notice::Resume`]. Otherwise it was not sent it.
    pub paused: bool,
}

impl Link {
    pub fn new((sender, receiver): (Sender, Receiver)) -> Self {
        let (queue, queued, running, hold, gone, lifeline, sending, inbox, consumed) =
            Default::default();
        let progress = Instant::now();
        Self {
            queue,
            queued,
            running,
            progress,
            hold,
            gone,
            lifeline,
            sender,
            sending,
            receiver,
            inbox,
            consumed,
        }
    }

    pub fn is_full(&self) -> bool {
        self.queued.0 + self.running.len() >= MAX_JOBS || self.queued.1 >= MAX_BYTES
    }

    pub fn push(&mut self, entry: Entry) {
        self.queued.0 += usize::from(entry.job.is_some());
        self.queued.1 += entry.frame.len();
        self.queue.push_back(entry);
    }

    pub fn peek(&self) -> Option<&Entry> {
        self.queue.front()
    }

    pub fn pop(&mut self) -> Option<Entry> {
        let entry = self.queue.pop_front()?;
        self.queued.0 -= usize::from(entry.job.is_some());
        self.queued.1 -= entry.frame.len();
        Some(entry)
    }

    /// Whether it has yet to finish a job up to `id`.
    pub fn owes(&self, id: u64) -> bool {
        self.next_job().is_some_and(|next| next <= id)
    }

    /// The first job that it has not finished.
    pub fn next_job(&self) -> Option<u64> {
        self.running.front().copied().or_else(|| self.queue.iter().find_map(|entry| entry.job))
    }

    /// Whether it is waiting for the controller to write or to read.
    pub fn needs_attention(&self) -> bool {
        let has_work = self.hold.is_none() && !self.queue.is_empty();
        self.gone.is_none() && (has_work || self.sending.is_some() || !self.inbox.is_empty())
    }

    /// Starts on the first entry of the queue. The frame before it has been [flushed](Self::flush).
    pub fn send_next(&mut self) {
        if let Some(Entry { job, frame }) = self.pop() {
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
