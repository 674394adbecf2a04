//! One worker process: starting it, giving it its order, and reaping it.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::sync::Mutex;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::channel::{self, Order, Report, WORKER_VARIABLE};
use super::{outcome, worker};
use crate::config::CONTROLLER_VARIABLE;
use crate::{Backend, sys};

/// How long workers get to stop by themselves after a failure, before they are killed.
pub(crate) const GRACE: Duration = Duration::from_millis(500);

/// How long a dying worker gets to be seen dead: releasing a GPU takes a while.
pub(crate) const GRACE_FOR_CAUSE: Duration = Duration::from_secs(5);

const FORGOT: &str = "call ccl::worker_main first in `main`; under `cargo test`, see its docs";

/// How this program is run again as a worker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Program {
    pub args: Option<Vec<OsString>>,
    pub env: Vec<(OsString, OsString)>,
}

/// A running worker, which is killed and reaped when dropped.
pub(crate) struct Process(Mutex<Child>);

impl Program {
    /// Refuses to start workers that would only start more.
    pub fn check(&self) -> Result<()> {
        let prepared = worker::HAS_WORKER_MAIN.load(Ordering::Relaxed) || self.args.is_some();
        if worker::is_worker() || !prepared {
            return Err(Error::invalid(format!("process workers cannot start: {FORGOT}")));
        }
        Ok(())
    }

    /// Starts the worker `rank`, and gives the other end of its lifeline.
    pub fn start(&self, rank: usize) -> Result<(Process, UnixStream)> {
        let (ours, theirs) = UnixStream::pair().map_err(|e| outcome::blame(rank, e.into()))?;
        Ok((self.start_on(rank, theirs)?, ours))
    }

    /// Starts the worker `rank`, which takes its order from `lifeline`, and ends when that closes.
    pub fn start_on(&self, rank: usize, lifeline: UnixStream) -> Result<Process> {
        outcome::catch(rank, || {
            let program = std::env::current_exe()?;
            let child = Command::new(&program)
                .args(self.args.iter().flatten())
                .envs(self.env.iter().map(|(name, value)| (name, value)))
                .env_remove(CONTROLLER_VARIABLE)
                .env(WORKER_VARIABLE, sys::identity(&lifeline)?)
                .stdin(OwnedFd::from(lifeline))
                .spawn()
                .map_err(|e| Error::io(format_args!("starting {}", program.display()), e))?;
            Ok(Process(Mutex::new(child)))
        })
    }
}

impl Backend {
    /// Fails unless another process can load it.
    pub(crate) fn require_built_in(&self) -> Result<()> {
        if self.is_built_in {
            return Ok(());
        }
        let name = self.name();
        let message =
            format!("process workers cannot load the custom backend {name:?}; use threads");
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

impl Order {
    /// Waits until the worker on `lifeline` has reached `worker_main`, and sends it this. `process`
    /// is the worker's, if that is a child of this one.
    pub fn deliver(&self, lifeline: &UnixStream, process: Option<&Process>) -> Result<()> {
        let (rank, timeout, started) =
            (self.seat.rank, self.seat.options.timeout(), Instant::now());
        lifeline.set_read_timeout(Some(timeout))?;
        match channel::receive(lifeline) {
            Ok(Report::Failed(error)) => return Err(error),
            Ok(_) => lifeline.set_read_timeout(None)?,
            Err(_) if started.elapsed() < timeout => return Err(vanished(rank, process, false)),
            Err(_) => {
                let message = format!("the worker was not ready after {timeout:?}; {FORGOT}");
                return Err(outcome::blame(rank, Error::new(ErrorKind::Timeout, message)));
            }
        }
        channel::send(lifeline, self).map_err(|_| vanished(rank, process, true))
    }
}

impl Process {
    pub fn id(&self) -> u32 {
        lock(&self.0).id()
    }

    pub fn wait(&self, deadline: Instant) -> Option<ExitStatus> {
        let mut pause = Duration::from_micros(100);
        loop {
            let status = lock(&self.0).try_wait();
            match status {
                Ok(None) if Instant::now() < deadline => std::thread::sleep(pause),
                status => return status.ok().flatten(),
            }
            pause = (pause * 3 / 2).min(Duration::from_millis(20));
        }
    }

    pub fn kill(&self) {
        let mut child = lock(&self.0);
        let _ = child.kill();
        let _ = child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The error of a worker whose lifeline has closed without a result, before or after it was `ready`.
pub(crate) fn vanished(rank: usize, process: Option<&Process>, ready: bool) -> Error {
    let status = process.and_then(|process| process.wait(Instant::now() + GRACE_FOR_CAUSE));
    let how = status.map_or("it closed its socket".to_owned(), |status| status.to_string());
    let message = match ready {
        true => format!("the worker ended without a result ({how})"),
        false => format!("the worker ended before it was ready ({how}); {FORGOT}"),
    };
    let error = outcome::blame(rank, Error::new(ErrorKind::Exit, message));
    match status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal))) {
        Some(code) => error.with_code(code),
        None => error,
    }
}
