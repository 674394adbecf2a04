//! One operation: the check of its arguments, and the data it moves. In a collective every rank
//! sends every rank what that one needs, so that each can finish alone.

use std::sync::Arc;

use super::comm::Comm;
use super::mail::Channel;
use super::premul::PreMulSum;
use super::*;
use crate::hip::memory::Region;

/// Each byte of wrong data.
const GARBAGE: u8 = 0x3b;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
    Send,
    Recv,
}

/// The arguments of a call, with zeros for those it lacks.
#[derive(Default)]
pub struct Args {
    pub from: usize,
    pub to: usize,
    pub count: usize,
    pub dtype: i32,
    pub reduction: i32,
    /// The root, or the other end of a send or receive.
    pub peer: i32,
    pub stream: Handle,
}

/// A peer, the channel on which to greet it, and the channel of its answer.
pub type Connection = (usize, Channel, Channel);

pub struct Op {
    pub comm: Arc<Comm>,
    pub kind: Kind,
    pub peer: usize,
    /// The size of what one rank sends another.
    pub bytes: usize,
    pub stream: Handle,
    pub captured: bool,
    pub fault: Option<Fault>,
    dtype: i32,
    reduction: i32,
    /// What multiplies this rank's input before it is summed.
    premul: Option<PreMulSum>,
    /// One more than the offset that peers take the buffers to have in a window, or 0.
    window_offset: usize,
    input: Region,
    output: Region,
}

impl Op {
    pub fn new(comm: &Arc<Comm>, kind: Kind, args: Args, fault: Option<Fault>) -> Result<Self> {
        use Kind::*;
        let Args { from, to, count, dtype, reduction, peer, stream } = args;
        let width = reduce::width(dtype)?;
        let premul = PreMulSum::find(comm, reduction, dtype)?;
        let reduction = if premul.is_some() { reduce::SUM } else { reduction };
        if kind.reduces() {
            reduce::check(dtype, reduction)?;
        }
        let in_range = (0..comm.size as i32).contains(&peer);
        require(in_range, INVALID_ARGUMENT, "the root or peer is out of range")?;
        let (peer, bytes) = (peer as usize, count.saturating_mul(width));

        // How many times `bytes` each buffer holds.
        let (all, root) = (comm.size, usize::from(peer == comm.rank));
        let (inputs, outputs) = match kind {
            AllReduce => (1, 1),
            Reduce => (1, root),
            ReduceScatter => (all, 1),
            Broadcast => (root, 1),
            AllGather => (1, all),
            Gather => (1, root * all),
            Scatter => (root * all, 1),
            AllToAll => (all, all),
            Send => (1, 0),
            Recv => (0, 1),
        };
        let region = |address: usize, parts| {
            let len = bytes.saturating_mul(parts);
            let aligned = len == 0 || address.is_multiple_of(width);
            require(aligned, INVALID_ARGUMENT, "a buffer is misaligned")?;
            from_hip((HIP.region)(address, len, comm.device), INVALID_ARGUMENT)
        };
        let (input, output) = (region(from, inputs)?, region(to, outputs)?);
        let in_place = match kind {
            AllGather | Gather => from == to.wrapping_add(comm.rank * bytes),
            ReduceScatter | Scatter => to == from.wrapping_add(comm.rank * bytes),
            AllToAll => false,
            _ => from == to,
        };
        let apart =
            input.len.min(output.len) == 0 || from + input.len <= to || to + output.len <= from;
        require(apart || in_place, INVALID_ARGUMENT, "the buffers overlap but are not in place")?;

        let (stream, captured) = from_hip((HIP.stream)(stream, comm.device), UNHANDLED_HIP_ERROR)?;
        let window_offset = match (kind, comm.window_offset(from).zip(comm.window_offset(to))) {
            (AllReduce | ReduceScatter, Some((offset, _))) | (AllGather, Some((_, offset))) => {
                offset + 1
            }
            _ => 0,
        };
        let comm = comm.clone();
        Ok(Self {
            comm,
            kind,
            peer,
            bytes,
            stream,
            captured,
            fault,
            dtype,
            reduction,
            premul,
            window_offset,
            input,
            output,
        })
    }

    /// The connections that it needs and that no earlier call has asked for.
    pub fn new_connections(&self) -> Vec<Connection> {
        let mut needed = match self.kind {
            Kind::Send => vec![(self.peer, Channel::Sending, Channel::Receiving)],
            Kind::Recv => vec![(self.peer, Channel::Receiving, Channel::Sending)],
            _ if self.bytes == 0 || !self.comm.connects_late => Vec::new(),
            _ => {
                (0..self.comm.size).map(|peer| (peer, Channel::Joining, Channel::Joining)).collect()
            }
        };
        self.comm.state.update(|state| needed.retain(|new| state.connected.insert(*new)));
        needed
    }

    /// Sends all that this rank has to give.
    pub fn post(&self) {
        let mail = &self.comm.mail;
        match self.kind {
            Kind::Send => mail.post(self.peer, Channel::Data, &self.message(&self.input)),
            Kind::Recv => mail.post(self.peer, Channel::Ready, &[]),
            _ if self.bytes == 0 => {}
            _ => (0..self.comm.size)
                .for_each(|to| mail.post(to, Channel::Collective, &self.message(&self.share(to)))),
        }
    }

    /// Waits for the peers and writes the output, unless the communicator is aborted.
    pub fn complete(&self) -> Option<()> {
        match self.kind {
            Kind::Send => drop(self.comm.mail.take(self.peer, Channel::Ready)?),
            Kind::Recv => self.output.write(&self.receive(self.peer, Channel::Data)?),
            _ if self.bytes == 0 => {}
            _ => {
                let parts = (0..self.comm.size).map(|from| self.receive(from, Channel::Collective));
                let parts = parts.collect::<Option<Vec<_>>>()?;
                self.output.write(&match self.kind.reduces() {
                    true => reduce::reduce(self.dtype, self.reduction, &parts),
                    false => parts.concat(),
                });
            }
        }
        Some(())
    }

    /// The part of the input that rank `to` needs.
    fn share(&self, to: usize) -> Region {
        match self.kind {
            Kind::Reduce | Kind::Gather if to != self.peer => Region::default(),
            Kind::ReduceScatter | Kind::Scatter | Kind::AllToAll if self.input.len > 0 => {
                self.input.part(to * self.bytes, self.bytes)
            }
            _ => self.input.clone(),
        }
    }

    /// What ranks must agree on for the call to finish, and then for its result to be right.
    fn signature(&self) -> [Vec<u8>; 2] {
        let fields = match self.kind {
            Kind::Send | Kind::Recv => [[self.bytes, 0, 0], [0; 3]],
            kind => [
                [self.bytes, kind as usize, self.peer],
                [self.dtype as usize, self.reduction as usize, self.window_offset],
            ],
        };
        fields.map(|fields| fields.map(usize::to_le_bytes).concat())
    }

    fn message(&self, data: &Region) -> Vec<u8> {
        let mut message = data.read();
        if let Some(premul) = &self.premul {
            message = premul.apply(message);
        }
        if self.comm.mail.is_closed() {
            message.fill(GARBAGE);
        }
        message.extend(self.signature().concat());
        message
    }

    /// Calls that do not match hang or give garbage, as they do in the real library.
    fn receive(&self, from: usize, channel: Channel) -> Option<Vec<u8>> {
        let (mut message, [shape, meaning]) =
            (self.comm.mail.take(from, channel)?, self.signature());
        let is_right = message.split_off(message.len() - meaning.len()) == meaning;
        if message.split_off(message.len() - shape.len()) != shape {
            self.comm.mail.wait_until_closed();
            return None;
        } else if !is_right {
            message.fill(GARBAGE);
        }
        Some(message)
    }
}

impl Kind {
    fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }
}
