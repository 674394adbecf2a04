//! A few collectives on every device of a backend, with every value checked.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use ccl::{Backend, Communicator, Error, ReduceOp, Result, Task, Topology};
use serde::{Deserialize, Serialize};

pub static ROUND_TRIP: Task<(), Outcome> = Task::new("doctor", |comm, ()| {
    // Libraries take different paths for small and large messages.
    for len in [3, 1 << 18] {
        exchange(comm, len)?;
    }
    Ok(Outcome { topology: comm.topology()?, access: try_access(comm)? })
});

#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub backend: String,
    pub session: Session,
    pub ranks: usize,
    pub share_devices: bool,
    pub timeout: Duration,
}

/// The kind of worker, which displays in the plural.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "lowercase")]
pub enum Session {
    #[display("threads")]
    Thread,
    #[display("processes")]
    Process,
}

/// The facts that a successful round trip collects.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub topology: Topology,
    pub access: Access,
}

/// The access that the kernel gives every rank to every other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Access {
    /// Whether a rank can open another's files through `/proc`.
    pub files: bool,
    /// Whether a rank can read another's memory with `process_vm_readv`.
    pub memory: bool,
}

impl Plan {
    pub fn run(&self) -> Result<Outcome> {
        let launch = ccl::launch().backend(Backend::named(&self.backend)?).workers(self.ranks);
        let launch = launch.share_devices(self.share_devices).timeout(self.timeout);
        let mut outcomes = match self.session {
            Session::Thread => launch.threads(|comm| ROUND_TRIP.run(comm, ()))?,
            Session::Process => launch.processes(&ROUND_TRIP, ())?,
        };
        Ok(outcomes.swap_remove(0))
    }
}

fn exchange(comm: &Communicator, len: usize) -> Result<()> {
    let (device, rank, ranks) = (comm.device(), comm.rank(), comm.world_size());
    let value = |rank: usize, index: usize| ((rank + 1) * (index + 1) + rank) as u64;
    let values = |rank| (0..len).map(move |index| value(rank, index));
    let input = device.upload(&values(rank).collect::<Vec<_>>())?;
    let (mut output, mut gathered) = (device.zeros(len)?, device.zeros(len * ranks)?);

    comm.all_reduce_into(&input, &mut output, ReduceOp::Sum)?;
    let sums = (0..len).map(|index| (0..ranks).map(|rank| value(rank, index)).sum());
    compare("all_reduce", &output.to_vec()?, sums)?;

    comm.all_gather(&input, &mut gathered)?;
    compare("all_gather", &gathered.to_vec()?, (0..ranks).flat_map(values))?;

    let previous = (rank + ranks - 1) % ranks;
    comm.batch(|batch| {
        batch.send(&input, (rank + 1) % ranks)?;
        batch.recv(&mut output, previous)
    })?;
    compare("recv", &output.to_vec()?, values(previous))
}

fn compare(call: &str, got: &[u64], expected: impl Iterator<Item = u64>) -> Result<()> {
    let wrong = got.iter().zip(expected).enumerate().find(|(_, (got, expected))| *got != expected);
    let Some((index, (value, expected))) = wrong else { return Ok(()) };
    let element = format!("element {index} of {}", got.len());
    Err(Error::other(format!("{call} gave a wrong value: {element} is {value}, not {expected}")))
}

fn try_access(comm: &Communicator) -> Result<Access> {
    let file = File::open("/dev/null")?;
    let own = (std::process::id(), file.as_raw_fd(), (&raw const file).addr());
    let attempt = |(pid, fd, address): (u32, RawFd, usize)| Access {
        files: File::open(format!("/proc/{pid}/fd/{fd}")).is_ok(),
        memory: ccl_cpu::can_read_process(pid, address),
    };
    let attempts: Vec<_> = comm.all_gather_values(&own)?.into_iter().map(attempt).collect();
    // This also keeps every rank's file open until all have tried.
    let all = comm.all_gather_values(&attempts)?.concat();
    Ok(Access { files: all.iter().all(|a| a.files), memory: all.iter().all(|a| a.memory) })
}
