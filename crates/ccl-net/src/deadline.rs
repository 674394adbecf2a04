//! Reading, writing and retrying until a deadline.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

/// Extends `deadline` to at least two seconds from now, for a step that needs nothing of other
/// ranks. A call on a store whose deadline has passed then still sees the keys that exist.
pub fn allow_round_trip(deadline: Instant) -> Instant {
    deadline.max(Instant::now() + Duration::from_secs(2))
}

/// Returns the time until `deadline`, or `None` if it has come.
pub fn time_left(deadline: Instant) -> Option<Duration> {
    deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero())
}

/// The pauses between attempts: brief at first, then longer.
pub struct Backoff {
    pause: Duration,
    longest: Duration,
}

impl Backoff {
    /// Makes a backoff whose pauses are at most `longest`.
    pub fn up_to(longest: Duration) -> Self {
        Self { pause: Duration::from_micros(250), longest }
    }

    /// Sleeps, or returns false if `deadline` has come.
    pub fn sleep(&mut self, deadline: Instant) -> bool {
        let Some(left) = time_left(deadline) else { return false };
        std::thread::sleep(self.pause.min(left));
        self.pause = (self.pause * 5 / 4).min(self.longest);
        true
    }
}

/// A blocking stream whose reads and writes fail with `WouldBlock` once the deadline has come.
pub struct DeadlineStream<'a> {
    /// The connection.
    pub stream: &'a TcpStream,
    /// When reads and writes begin to fail.
    pub deadline: Instant,
    /// The extra time that the stream gets, once, if it finds the deadline past without having
    /// waited for it. This process was then stopped, and the other end has had no chance to answer.
    pub extension: Duration,
}

impl<'a> DeadlineStream<'a> {
    /// Wraps `stream`, with an extension of one second.
    pub fn new(stream: &'a TcpStream, deadline: Instant) -> Self {
        Self { stream, deadline, extension: Duration::from_secs(1) }
    }

    fn timeout(&mut self) -> io::Result<Option<Duration>> {
        if time_left(self.deadline).is_none() {
            self.deadline = Instant::now() + std::mem::take(&mut self.extension);
        }
        time_left(self.deadline).map(Some).ok_or(io::ErrorKind::WouldBlock.into())
    }
}

impl Read for DeadlineStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(self.timeout()?)?;
        self.stream.read(buffer)
    }
}

impl Write for DeadlineStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(self.timeout()?)?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
