//! Workers: the threads and processes that a launch or a session starts, and the tasks that they
//! run.
//!
//! The *launcher*, which for a session is its controller, supervises workers with a
//! [`WorkerGroup`]. It speaks the `protocol` to each worker over the worker's [`Lifeline`], a
//! socket whose closing tells either side that the other is gone. A worker joins its peers as its
//! [`RankSpec`] says.

pub(crate) mod failure;
mod group;
mod lifeline;
mod process;
pub(crate) mod protocol;
mod rank;
mod task;
pub(crate) mod values;

use ccl_core::{Error, Result};

pub(crate) use group::{WorkerEvent, WorkerGroup};
pub(crate) use lifeline::Lifeline;
pub(crate) use process::{CAUSE_TIMEOUT, EXIT_TIMEOUT, Program, take_lifeline};
pub(crate) use rank::RankSpec;
pub(crate) use task::Call;
pub use task::{AnyTask, Task};
pub use values::Remotes;

use crate::comm::Communicator;
use crate::device::{AsBuffer, AsBufferMut, Device};

/// A worker's communicators, and its place in the pipeline.
///
/// Groups are runs of consecutive ranks, and serve as the stages of a pipeline. A worker's
/// neighbours have the same rank within the groups before and after its own.
#[derive(Debug)]
pub struct Worker {
    world: Communicator,
    group: Communicator,
}

impl Worker {
    /// Returns the communicator of all workers.
    pub fn world(&self) -> &Communicator {
        &self.world
    }

    /// Returns the communicator of this worker's group.
    pub fn group(&self) -> &Communicator {
        &self.group
    }

    /// Returns this worker's rank among all workers.
    pub fn rank(&self) -> usize {
        self.world.rank()
    }

    /// Returns this worker's device.
    pub fn device(&self) -> &Device {
        self.world.device()
    }

    /// Returns the index of this worker's group, from 0.
    pub fn group_index(&self) -> usize {
        self.rank() / self.group.world_size()
    }

    /// Returns the number of groups.
    pub fn group_count(&self) -> usize {
        self.world.world_size() / self.group.world_size()
    }

    /// Returns the rank of this worker's neighbour in the next group, unless its own group is the
    /// last.
    pub fn next(&self) -> Option<usize> {
        Some(self.rank() + self.group.world_size()).filter(|&rank| rank < self.world.world_size())
    }

    /// Returns the rank of this worker's neighbour in the previous group, unless its own group is
    /// the first.
    pub fn previous(&self) -> Option<usize> {
        self.rank().checked_sub(self.group.world_size())
    }

    /// Sends `input` to the [`next`](Self::next) worker.
    #[track_caller]
    pub fn send_to_next(&self, input: &(impl AsBuffer + ?Sized)) -> Result<()> {
        self.world.send(input, self.neighbour(self.next(), "next")?)
    }

    /// Receives what the [`previous`](Self::previous) worker sends.
    #[track_caller]
    pub fn recv_from_previous(&self, output: &mut (impl AsBufferMut + ?Sized)) -> Result<()> {
        self.world.recv(output, self.neighbour(self.previous(), "previous")?)
    }

    /// Sends `input` to the [`previous`](Self::previous) worker.
    #[track_caller]
    pub fn send_to_previous(&self, input: &(impl AsBuffer + ?Sized)) -> Result<()> {
        self.world.send(input, self.neighbour(self.previous(), "previous")?)
    }

    /// Receives what the [`next`](Self::next) worker sends.
    #[track_caller]
    pub fn recv_from_next(&self, output: &mut (impl AsBufferMut + ?Sized)) -> Result<()> {
        self.world.recv(output, self.neighbour(self.next(), "next")?)
    }

    /// Splits `world` into `groups`, a number that divides the world size. Every rank calls this.
    pub(crate) fn new(world: &Communicator, groups: usize) -> Result<Self> {
        let index = world.rank() / (world.world_size() / groups);
        let split = || world.split_as(&format!("group {index}"), index);
        let group = (groups > 1).then(split).transpose()?.flatten();
        Ok(Self { world: world.clone(), group: group.unwrap_or_else(|| world.clone()) })
    }

    fn neighbour(&self, rank: Option<usize>, side: &str) -> Result<usize> {
        let (index, count) = (self.group_index(), self.group_count());
        rank.ok_or_else(|| Error::invalid(format!("group {index} of {count} has no {side} group")))
    }
}
