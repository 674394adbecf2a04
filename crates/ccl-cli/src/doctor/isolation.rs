//! Runs a check in a child process, where a library may hang, crash or print.
//!
//! The child's standard input is a socket. It carries the answer, and its closing tells the child
//! that the doctor is gone. The child's standard output is our standard error.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use ccl::{Error, ErrorKind, Result};
use indicatif::{ProgressBar, ProgressFinish};
use serde::de::DeserializeOwned;

use super::checks::Check;
use crate::sys;

/// How long a killed child gets to exit. A child that is stuck inside a driver may never do so.
const KILL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Isolation {
    pub timeout: Duration,
    progress: ProgressBar,
}

impl Isolation {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, progress: ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear) }
    }

    /// Returns the answer to `check`. A missing answer is an error of kind `Timeout` or `Exit`.
    pub fn run<T: DeserializeOwned>(&self, check: &Check) -> Result<T> {
        self.progress.set_message(check.to_string());
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(self.timeout))?;
        let child = ccl::hidden::own_program()
            .args(["doctor", "--check", &serde_json::to_string(check).map_err(Error::other)?])
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            .spawn()
            .map_err(|error| Error::io("starting a process", error))?;
        let mut answer = String::new();
        let read = BufReader::new(&socket).read_line(&mut answer);
        let status = stop(child);
        if read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            let message = format!("{check} did not finish in {:?}", self.timeout);
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        serde_json::from_str(&answer).unwrap_or_else(|_| {
            let how = status.map(|status| format!(" ({status})")).unwrap_or_default();
            Err(Error::new(ErrorKind::Exit, format!("{check} ended the process{how}")))
        })
    }
}

/// Runs a check in the child, and sends the answer.
pub fn serve(check: &str) -> Result<()> {
    let check: Check = serde_json::from_str(check).map_err(Error::other)?;
    // Unlike standard input itself, this copy is not handed on to workers.
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut lifeline = socket.try_clone()?;
    thread::Builder::new().spawn::<_, ()>(move || {
        let _ = io::copy(&mut lifeline, &mut io::sink());
        sys::die()
    })?;
    let answer = serde_json::to_string(&check.answer()).map_err(Error::other)? + "\n";
    Ok(socket.write_all(answer.as_bytes())?)
}

/// Kills `child` rather than wait for a library's exit handlers. Its workers end with it.
fn stop(mut child: Child) -> Option<ExitStatus> {
    let _ = child.kill();
    let deadline = Instant::now() + KILL_TIMEOUT;
    loop {
        match child.try_wait() {
            Ok(None) if Instant::now() < deadline => thread::sleep(Duration::from_millis(2)),
            status => return status.ok().flatten(),
        }
    }
}
