//! The runner's side of a launch: a child process whose members run one case after another.
//!
//! Even thread workers live in a child, so that a hang can be killed, a crash costs one cell, and
//! the variables of one backend reach no other. The members talk to the runner over a Unix socket,
//! which owes nothing to the code under test and crosses network namespaces.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use ccl::{Error, Result};
use tempfile::NamedTempFile;

use super::member::Reply;
use super::setting::ChildSpec;
use super::{Body, Case, Network, Setting};

/// A launch, a cell or a shutdown may take this long. That exceeds the communicators' timeout,
/// whose error says more.
const STEP_TIMEOUT: Duration = Duration::from_secs(150);
/// The other ranks have this long to report after one rank has failed.
const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The child process of a launch, and the connections of its members.
pub(super) struct TestProcess {
    pub setting: Setting,
    child: Child,
    members: Vec<UnixStream>,
    /// The members' replies. A member that is gone sends `None`.
    replies: Receiver<Option<Reply>>,
    /// What the child and its workers print.
    log: NamedTempFile,
}

impl TestProcess {
    /// Starts the members that `case` needs, and waits until they are ready.
    pub fn start(setting: &Setting, case: &Case, nocapture: bool) -> Result<Self> {
        let (folder, log) = (tempfile::tempdir()?, NamedTempFile::new()?);
        let is_launcher = matches!(case.body, Body::Launcher(_));
        let spec = ChildSpec {
            setting: setting.clone(),
            is_launcher,
            socket: folder.path().join("runner"),
        };
        let listener = UnixListener::bind(&spec.socket)?;
        listener.set_nonblocking(true)?;
        let program = std::env::current_exe()?;
        let mut command = match Network::of(setting.session, setting.world) {
            Some(network) => network.command(&program),
            None => Command::new(program),
        };
        command.env(ChildSpec::VARIABLE, serde_json::to_string(&spec).map_err(Error::other)?);
        command.envs(setting.target.env()?).envs(case.env.iter().copied()).stdin(Stdio::null());
        if !nocapture {
            command.stdout(log.as_file().try_clone()?).stderr(log.as_file().try_clone()?);
        }
        let (sender, replies) = mpsc::channel();
        let (setting, child) = (spec.setting, command.spawn()?);
        let mut this = Self { setting, child, members: Vec::new(), replies, log };
        let deadline = Instant::now() + STEP_TIMEOUT;
        while this.members.len() < if is_launcher { 1 } else { this.setting.world } {
            match listener.accept() {
                Ok((member, _)) => {
                    let (lines, sender) =
                        (BufReader::new(member.try_clone()?).lines(), sender.clone());
                    let replies = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
                    let mut replies = replies.map(Some).chain([None]);
                    std::thread::spawn(move || replies.try_for_each(|reply| sender.send(reply)));
                    this.members.push(member);
                }
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
                Err(_) if this.child.try_wait()?.is_some() || Instant::now() > deadline => {
                    return Err(this.failure("the workers did not start"));
                }
                Err(_) => std::thread::sleep(POLL_INTERVAL),
            }
        }
        Ok(this)
    }

    /// Has every member run `case`. After a failure the process is of no more use.
    pub fn run(&mut self, case: &Case) -> Result<()> {
        for mut member in &self.members {
            // A member that is gone shows among the replies.
            let _ = writeln!(member, "{}", case.name);
        }
        let (mut deadline, mut failures) = (Instant::now() + STEP_TIMEOUT, Vec::new());
        let mut losses = case.losses.unwrap_or(0);
        for missing in (1..=self.members.len()).rev() {
            match self.replies.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(Some(Ok(()))) => continue,
                Ok(Some(Err(failure))) => failures.push(failure),
                Ok(None) if losses > 0 => {
                    losses -= 1;
                    continue;
                }
                Ok(None) => failures.push("a worker ended".to_owned()),
                Err(_) => {
                    failures.push(format!("{missing} of {} did not finish", self.members.len()));
                    break;
                }
            }
            deadline = deadline.min(Instant::now() + FAILURE_REPORT_TIMEOUT);
        }
        failures.extend((losses > 0).then(|| format!("{losses} too few workers ended")));
        if failures.is_empty() { Ok(()) } else { Err(self.failure(&failures.join("\n"))) }
    }

    /// Tells the members to end, and checks that the launch ends well.
    pub fn shutdown(mut self) -> Result<()> {
        self.members.iter().try_for_each(|member| member.shutdown(std::net::Shutdown::Write))?;
        let deadline = Instant::now() + STEP_TIMEOUT;
        loop {
            match self.child.try_wait()? {
                Some(status) if status.success() => return Ok(()),
                None if Instant::now() < deadline => std::thread::sleep(POLL_INTERVAL),
                _ => return Err(self.failure("the launch did not end cleanly")),
            }
        }
    }

    fn failure(&mut self, what: &str) -> Error {
        let status = self.child.try_wait().ok().flatten();
        let status = status.map_or(String::new(), |status| format!(" ({status})"));
        let log = std::fs::read(self.log.path()).unwrap_or_default();
        let (seed, log) = (self.setting.seed, String::from_utf8_lossy(&log));
        Error::other(format!("{what}{status}\nCCL_TEST_SEED={seed}\n{log}"))
    }
}

/// Process workers end with their launcher.
impl Drop for TestProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
