//! What a launcher and a process worker say to each other, over a socket that only they hold.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use ccl_core::{Error, Result, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Seat;

/// Holds the identity of the socket on a worker's standard input. A process that merely inherits
/// the variable has another standard input, and so is no worker.
pub(super) const WORKER_VARIABLE: &str = "CCL_WORKER";

/// The launcher's first message. The encoded argument follows, and later perhaps an [`Error`] that
/// tells the worker to stop.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub seat: Seat,
    pub task: String,
    pub backend: String,
    pub library: Option<PathBuf>,
    pub store: String,
    pub secret: String,
}

/// What a worker says.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// It has reached `worker_main`.
    Ready,
    /// The encoded result follows.
    Done,
    Failed(Error),
}

pub(super) fn send(socket: &UnixStream, message: &impl Serialize) -> Result<()> {
    send_bytes(socket, &codec::encode(message)?)
}

pub(super) fn receive<T: DeserializeOwned>(socket: &UnixStream) -> Result<T> {
    codec::decode(&receive_bytes(socket)?)
}

pub(super) fn send_bytes(mut socket: &UnixStream, bytes: &[u8]) -> Result<()> {
    socket.write_all(&(bytes.len() as u64).to_le_bytes())?;
    Ok(socket.write_all(bytes)?)
}

pub(super) fn receive_bytes(mut socket: &UnixStream) -> Result<Vec<u8>> {
    let mut length = [0; 8];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; codec::check_length(u64::from_le_bytes(length))?];
    socket.read_exact(&mut bytes)?;
    Ok(bytes)
}
