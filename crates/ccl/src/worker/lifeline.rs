//! A worker's end of its lifeline.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, Weak};

use ccl_core::sync::lock;
use ccl_core::{Health, Result, spawn};
use ccl_net::frame;

use super::failure::shut_down;
use super::protocol::{ControlMessage, Report, WorkerSpec};
use crate::monitor::RankMonitor;
use crate::sys;

/// The socket on which a worker hears from its launcher, even while the worker is busy.
pub(crate) struct Lifeline {
    /// Failing this health fails all of the worker's communicators.
    pub health: Arc<Health>,
    socket: UnixStream,
    /// This lock keeps the frames of two threads apart.
    writing: Mutex<()>,
    /// In a session, the monitor whose counts answer [`ControlMessage::GetCounts`].
    pub monitor: OnceLock<Weak<RankMonitor>>,
    /// The last call that the worker has begun. It is written before the call's operations are
    /// counted and read after the counts, so a report counts nothing of a later call.
    call: AtomicU64,
    paused: Mutex<bool>,
    resumed: Condvar,
}

impl Lifeline {
    /// Starts a thread that acts on the messages from `socket`, and calls `on_close` at their end.
    pub fn start(socket: UnixStream, health: Arc<Health>, on_close: fn()) -> Result<Arc<Self>> {
        let (writing, monitor, call, paused, resumed) = Default::default();
        let lifeline = Arc::new(Self { health, socket, writing, monitor, call, paused, resumed });
        let this = lifeline.clone();
        spawn("ccl lifeline", move || {
            while let Ok(message) = frame::read_value(&this.socket) {
                this.handle(message);
            }
            on_close();
            this.handle(ControlMessage::Abort(shut_down()));
        })?;
        Ok(lifeline)
    }

    /// Asks the launcher for this process's spec, and ties the process's life to the launcher's.
    pub fn start_in_process(socket: UnixStream) -> Result<(Arc<Self>, WorkerSpec)> {
        frame::write_value(&socket, &Report::Ready)?;
        let spec = WorkerSpec::receive(&socket)?;
        // Leaving the group any sooner could let this process outlive a launcher that Ctrl-C ends.
        if spec.leaves_process_group {
            sys::lead_process_group();
        }
        // The socket closes with the launcher's process, not with the thread that started this one.
        let lifeline =
            Self::start(socket, Health::new(spec.rank.options.timeout()), || sys::die())?;
        Ok((lifeline, spec))
    }

    /// Reports how the worker has ended: with an encoded value, or with an error.
    pub fn report(&self, result: Result<Vec<u8>>) -> Result<()> {
        let _writing = lock(&self.writing);
        match result {
            Ok(value) => {
                frame::write_value(&self.socket, &Report::Done)?;
                frame::write(&self.socket, &value)
            }
            Err(error) => frame::write_value(&self.socket, &Report::Failed(error)),
        }
    }

    /// Closes the socket, as the end of a process would.
    pub fn close(&self) {
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Notes that the worker begins the session's call `id`.
    pub fn begin_call(&self, id: u64) {
        self.call.store(id, Ordering::SeqCst);
    }

    /// Makes [`wait_until_resumed`](Self::wait_until_resumed) wait for a new message.
    pub fn pause(&self) {
        *lock(&self.paused) = true;
    }

    /// Waits until the launcher has resumed or aborted the worker, or the worker has failed.
    pub fn wait_until_resumed(&self) {
        let paused = |paused: &mut bool| *paused && self.health.check().is_ok();
        drop(self.resumed.wait_while(lock(&self.paused), paused));
    }

    fn handle(&self, message: ControlMessage) {
        match message {
            ControlMessage::Abort(error) => drop(self.health.fail(error)),
            ControlMessage::Resume => {}
            ControlMessage::GetCounts => return self.report_counts(),
        }
        *lock(&self.paused) = false;
        self.resumed.notify_all();
    }

    fn report_counts(&self) {
        let Some(monitor) = self.monitor.get().and_then(Weak::upgrade) else { return };
        let report = Report::Counts(monitor.op_counts(), self.call.load(Ordering::SeqCst));
        let _writing = lock(&self.writing);
        // If the launcher is gone, the next read says so.
        let _ = frame::write_value(&self.socket, &report);
    }
}
