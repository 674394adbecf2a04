//! What a launcher and a worker say over its lifeline: a socket that only they hold.

use std::io::{Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ccl_core::{Error, Result, codec};
use ccl_store::Secret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Seat;
use crate::Backend;
use crate::monitor::OpCounts;
use crate::session::Route;

/// Holds the identity of the socket on a worker's standard input. A process that merely inherits
/// the variable has another standard input, and so is no worker.
pub(crate) const WORKER_VARIABLE: &str = "CCL_WORKER";

/// The launcher's first message to a process worker. Any later one is a [`Notice`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub seat: Seat,
    pub duty: Duty,
    pub backend: String,
    pub library: Option<PathBuf>,
    pub store: String,
    /// Without one, it is `CCL_SECRET` if that is set.
    pub secret: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Duty {
    /// To run the task of that name and fingerprint. The encoded argument follows the order.
    Task(String, u64),
    /// To serve a session that has so many groups.
    Session(usize, Route),
}

/// What a worker heeds even while it is busy.
#[derive(Serialize, Deserialize)]
pub(crate) enum Notice {
    /// Its communicators are to fail with this error.
    Stop(Error),
    /// It may go on after a failed call of a session.
    Resume,
    /// It is to report its tally.
    Count,
}

/// What a worker says.
#[derive(Serialize, Deserialize)]
pub(crate) enum Report {
    /// It has reached `worker_main`.
    Ready,
    /// The encoded result follows.
    Done,
    Failed(Error),
    /// With the last call that it has begun.
    OpCounts(OpCounts, u64),
}

impl Order {
    pub fn new(
        seat: Seat,
        duty: Duty,
        backend: &Backend,
        store: SocketAddr,
        secret: Option<&Secret>,
    ) -> Self {
        let (library, backend) = (backend.library.clone(), backend.name().to_owned());
        let secret = secret.map(|secret| secret.expose().to_owned());
        Self { seat, duty, backend, library, store: store.to_string(), secret }
    }
}

pub(crate) fn send(socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    send_bytes(socket, &codec::encode(message)?)
}

pub(crate) fn receive<T: DeserializeOwned>(socket: &UnixStream) -> Result<T> {
    codec::decode(&receive_bytes(socket)?)
}

pub(crate) fn send_bytes(mut socket: &UnixStream, bytes: &[u8]) -> Result<()> {
    socket.write_all(&(bytes.len() as u64).to_le_bytes())?;
    Ok(socket.write_all(bytes)?)
}

pub(crate) fn receive_bytes(mut socket: &UnixStream) -> Result<Vec<u8>> {
    let mut length = [0; 8];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; codec::check_length(u64::from_le_bytes(length))?];
    socket.read_exact(&mut bytes)?;
    Ok(bytes)
}
