//! The client of a TCP store, ours or PyTorch's.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use ccl_core::sync::lock;
use ccl_core::{Error, ErrorKind, Result, Store};
use ccl_net::deadline::{DeadlineStream, allow_round_trip};
use ccl_net::{Secret, connection_error, read_array};

use crate::server::PURPOSE;
use crate::table::timed_out;
use crate::wire::{NOT_READY, Op, READY, Request, WORKERS_KEY, read_value};

/// A client of a [`TcpStoreServer`](crate::TcpStoreServer) or of PyTorch's `TCPStore`.
///
/// A connection carries one call at a time, so threads that call at once open more of them.
///
/// The server must answer `ping`. It always gets 2 s to answer, so a call whose deadline has passed
/// still sees the keys that exist.
#[derive(derive_more::Debug)]
#[debug("TcpStore {{ server: {server}, .. }}")]
pub struct TcpStore {
    name: String,
    server: SocketAddr,
    local: SocketAddr,
    secret: Option<Secret>,
    idle: Mutex<Vec<TcpStream>>,
    /// The error with which the server was lost. It is final, since whatever listens on that port
    /// next belongs to another job.
    lost: OnceLock<Error>,
    /// The rank whose process serves the store, if that is known.
    host: OnceLock<usize>,
}

impl TcpStore {
    /// Connects to `host:port` or `[::1]:port`. Until the deadline it keeps trying a name that
    /// does not resolve and a port that is closed; a wrong or missing secret fails at once.
    pub fn connect(addr: &str, secret: Option<&Secret>, deadline: Instant) -> Result<Self> {
        let name = format!("the store at {}", addr.trim());
        let (stream, server) = ccl_net::connect_with_retry(addr.trim(), secret, PURPOSE, deadline)
            .map_err(|error| error.context(format_args!("cannot connect to {name}")))?;
        Ok(Self {
            name,
            server,
            local: stream.local_addr()?,
            secret: secret.cloned(),
            idle: Mutex::new(vec![stream]),
            lost: OnceLock::new(),
            host: OnceLock::new(),
        })
    }

    /// Returns our end of the connection: the address at which hosts that reach the store can reach
    /// us.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// Returns the address at which the store was reached.
    pub fn server_addr(&self) -> SocketAddr {
        self.server
    }

    /// Counts this client as a worker, for a server that waits for its workers.
    pub fn join(&self, deadline: Instant) -> Result<()> {
        self.increase(WORKERS_KEY.to_vec(), 1, deadline).map(drop)
    }

    /// From now on, an error names `rank` if the store has gone or does not answer; but not
    /// after a hang-up in `add`, which may be a refusal.
    #[doc(hidden)]
    pub fn set_host(&self, rank: usize) {
        let _ = self.host.set(rank);
    }

    fn increase(&self, key: Vec<u8>, number: i64, deadline: Instant) -> Result<i64> {
        let request = Request { op: Op::Add, blobs: vec![key], number };
        self.call(&[request], deadline, |reply| read_array(reply).map(i64::from_ne_bytes))
    }

    /// Sends `requests` and reads their replies. A connection that fails is not used again.
    fn call<T>(
        &self,
        requests: &[Request],
        deadline: Instant,
        read: impl FnOnce(&mut DeadlineStream) -> io::Result<T>,
    ) -> Result<T> {
        if let Some(error) = self.lost.get() {
            return Err(error.clone());
        }
        let mut bytes = Vec::new();
        requests.iter().try_for_each(|request| request.encode(&mut bytes))?;
        let deadline = allow_round_trip(deadline);
        let idle = lock(&self.idle).pop();
        let connect = || ccl_net::connect(self.server, self.secret.as_ref(), PURPOSE, deadline);
        let stream = idle.map_or_else(connect, Ok).map_err(|error| self.failed(error))?;
        let mut timed = DeadlineStream::new(&stream, deadline);
        let result = timed.write_all(&bytes).and_then(|()| read(&mut timed));
        let reply = result.map_err(connection_error).map_err(|error| match requests[0].op {
            // The protocol has no error replies: a server hangs up on an add that it cannot do.
            Op::Add if error.kind() == ErrorKind::PeerLost => error.context(format_args!(
                "cannot add: either the value is not a decimal integer or we lost {}",
                self.name
            )),
            _ => self.failed(error),
        })?;
        lock(&self.idle).push(stream);
        Ok(reply)
    }

    fn failed(&self, error: Error) -> Error {
        let blame = |error: Error, how: &str| {
            let Some(&rank) = self.host.get() else { return error };
            let context = format!("rank {rank}, which hosts the store, {how}");
            error.context(context).with_ranks([rank])
        };
        match error.kind() {
            ErrorKind::PeerLost => {
                let message =
                    format!("lost {}: {error}; has the process that hosts it ended?", self.name);
                let lost = || blame(Error::new(ErrorKind::PeerLost, message), "is gone");
                self.lost.get_or_init(lost).clone()
            }
            ErrorKind::Timeout => blame(error.context(&self.name), "does not answer"),
            _ => error.context(&self.name),
        }
    }
}

impl Store for TcpStore {
    fn set(&self, key: &str, value: &[u8], deadline: Instant) -> Result<()> {
        // A set has no reply. The check's reply shows that other connections now see the value.
        let requests = [request(Op::Set, &[key], &[value]), request(Op::Check, &[key], &[])];
        self.call(&requests, deadline, read_ready).map(drop)
    }

    fn get(&self, key: &str, deadline: Instant) -> Result<Vec<u8>> {
        // A key that was deleted after the wait reads as empty. The checks tell the two apart.
        let requests = [Op::Check, Op::Get, Op::Check].map(|op| request(op, &[key], &[]));
        loop {
            self.wait(&[key], deadline)?;
            let (before, value, after) = self.call(&requests, deadline, |reply| {
                Ok((read_ready(reply)?, read_value(&mut *reply)?, read_ready(reply)?))
            })?;
            if !value.is_empty() || (before && after) {
                return Ok(value);
            }
        }
    }

    fn add(&self, key: &str, amount: i64, deadline: Instant) -> Result<i64> {
        self.increase(wire_key(key), amount, deadline)
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8], deadline: Instant) -> Result<Vec<u8>> {
        let request = request(Op::CompareSet, &[key], &[old, new]);
        self.call(&[request], deadline, |reply| read_value(reply))
    }

    fn wait(&self, keys: &[&str], deadline: Instant) -> Result<()> {
        let ready = self.call(&[request(Op::Wait, keys, &[])], deadline, |reply| {
            (reply.deadline, reply.extension) = (deadline, Duration::ZERO);
            match read_ready(reply) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            *reply = DeadlineStream::new(reply.stream, allow_round_trip(deadline));
            reply.write_all(&[Op::CancelWait as u8])?;
            // The wait's own reply may still come before the reply to the cancellation.
            Ok(read_ready(reply)? && !read_ready(reply)?)
        })?;
        if ready { Ok(()) } else { Err(timed_out(keys)) }
    }

    fn check(&self, keys: &[&str], deadline: Instant) -> Result<bool> {
        self.call(&[request(Op::Check, keys, &[])], deadline, read_ready)
    }

    fn delete(&self, key: &str, deadline: Instant) -> Result<bool> {
        let reply = self.call(&[request(Op::Delete, &[key], &[])], deadline, |r| read_array(r))?;
        Ok(i64::from_ne_bytes(reply) == 1)
    }
}

fn wire_key(key: &str) -> Vec<u8> {
    format!("/{key}").into_bytes()
}

fn request(op: Op, keys: &[&str], values: &[&[u8]]) -> Request {
    let blobs = keys.iter().map(|key| wire_key(key)).chain(values.iter().map(|v| v.to_vec()));
    Request { op, blobs: blobs.collect(), number: keys.len() as i64 }
}

fn read_ready(reply: &mut DeadlineStream) -> io::Result<bool> {
    match read_array(reply)? {
        [READY] => Ok(true),
        [NOT_READY] => Ok(false),
        [other] => Err(io::Error::new(io::ErrorKind::InvalidData, format!("a status of {other}"))),
    }
}
