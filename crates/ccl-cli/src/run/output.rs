//! Passes a rank's output on in whole lines, each prefixed with the rank.

use std::io::{self, BufRead, BufReader, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::sys;

/// A line longer than this is cut, and its rest begins a new line.
const MAX_LINE: u64 = 1 << 20;

/// Copies `pipe` to `out`, whose `write_all` must keep other threads out. The copy ends when the
/// pipe does, or once `end` is closed and what was in the pipe by then has been written.
///
/// If nobody reads `out`, the pipe is closed, so that the rank finds that out as it would without a
/// launcher.
pub fn relay(rank: usize, pipe: OwnedFd, end: Arc<PipeReader>, mut out: impl Write) {
    let mut input = BufReader::new(UntilEnd { pipe: pipe.into(), end, left: None });
    let mut line = format!("[{rank}] ").into_bytes();
    let prefix = line.len();
    while let Ok(1..) = input.by_ref().take(MAX_LINE).read_until(b'\n', &mut line) {
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        if out.write_all(&line).is_err() {
            return;
        }
        line.truncate(prefix);
    }
}

/// A pipe that ends with the job, even if a daemon that left its rank's session still holds it.
struct UntilEnd {
    pipe: PipeReader,
    end: Arc<PipeReader>,
    left: Option<usize>,
}

impl Read for UntilEnd {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left.is_none() && sys::wait_for_either(&self.pipe, &self.end)? {
            self.left = Some(rustix::io::ioctl_fionread(&self.pipe)? as usize);
        }
        let most = self.left.unwrap_or(usize::MAX).min(buffer.len());
        let count = self.pipe.read(&mut buffer[..most])?;
        self.left = self.left.map(|left| left - count);
        Ok(count)
    }
}
