//! Lets the ranks of a job on one host find their store without an address.
//!
//! Rank 0 gives its [`UniqueId`] to processes of the same user, at an abstract Unix socket. The
//! name of such a socket disappears with its process.

use std::io::{self, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use ccl_core::{Error, ErrorKind, Result, ensure, spawn};
use sha2::{Digest, Sha256};

use super::UniqueId;
use crate::sys;

/// Rank 0 has this long to answer before it is asked again.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(2);

/// A server that gives out a job's id until it is dropped.
pub(super) struct LocalIdServer {
    listener: Arc<UnixListener>,
    thread: Option<JoinHandle<()>>,
}

impl LocalIdServer {
    pub fn start(job: &str, id: UniqueId) -> Result<Self> {
        let listener = UnixListener::bind_addr(&address(job)?);
        let listener = Arc::new(listener.map_err(|e| Error::io("opening the job's socket", e))?);
        ccl_net::keep_from_children(&listener)?;
        let served = listener.clone();
        let serve = move || {
            for mut peer in served.incoming().map_while(io::Result::ok).filter(sys::is_same_user) {
                // The id fits the socket's buffer, so a peer that never reads delays nobody.
                let _ = peer.write_all(&id.to_bytes());
            }
        };
        Ok(Self { listener, thread: Some(spawn("ccl local id", serve)?) })
    }

    /// Fetches the id from the server of `job`. `PeerLost` means that there is no server just now.
    pub fn fetch(job: &str) -> Result<UniqueId> {
        let absent = |error| Error::new(ErrorKind::PeerLost, format!("not on this host: {error}"));
        let mut socket = UnixStream::connect_addr(&address(job)?).map_err(absent)?;
        ensure!(sys::is_same_user(&socket), "another user holds the job's socket; set MASTER_PORT");
        let mut bytes = [0; UniqueId::BYTES];
        socket.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
        socket.read_exact(&mut bytes).map_err(absent)?;
        UniqueId::from_bytes(&bytes)
    }
}

impl Drop for LocalIdServer {
    fn drop(&mut self) {
        if let (Ok(()), Some(thread)) = (sys::stop_accepting(&self.listener), self.thread.take()) {
            let _ = thread.join();
        }
    }
}

fn address(job: &str) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ccl/{}/{:x}", sys::user(), Sha256::digest(job)))
}
