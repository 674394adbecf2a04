//! One rank reads a checkpoint and sends the others their shards.

use std::path::Path;

use ccl::{Communicator, Result};
use serde::{Deserialize, Serialize};

use crate::checkpoint::pieces;
use crate::shard::byte_length;
use crate::{Checkpoint, Dtype, Plan, Shard};

/// The most that one message carries, and so the most that the root holds for another rank.
const CHUNK_BYTES: usize = 4 << 20;

/// Gives each rank what [`Checkpoint::shards`] would, though only `root` has the files.
///
/// Every rank calls it, and only the root looks at `path` and `plan`. Shards go to `receive` one at
/// a time, in order of name; beyond the current one, a rank holds at most 4 MiB of weights. If the
/// root cannot follow the plan or any rank's `receive` fails, all ranks return that error, and the
/// communicator stays usable.
pub fn scatter(
    comm: &Communicator,
    root: usize,
    path: impl AsRef<Path>,
    plan: &Plan,
    mut receive: impl FnMut(Shard) -> Result<()>,
) -> Result<()> {
    let (rank, world_size) = (comm.rank(), comm.world_size());
    let opened = (rank == root).then(|| survey(path.as_ref(), plan, world_size)).transpose();
    let (checkpoint, contents) = agree(comm, opened)?.unzip();
    let Contents { plan, tensors } = comm.broadcast_value(contents.as_ref(), root)?;
    for (name, dtype, shape) in tensors {
        if let Some(checkpoint) = &checkpoint {
            for peer in (0..world_size).filter(|&peer| peer != root) {
                send(comm, checkpoint, &name, &plan, peer)?;
            }
        }
        let received = match (plan.select(&name, &shape, rank, world_size)?, &checkpoint) {
            (None, _) => Ok(()),
            (Some(_), Some(checkpoint)) => {
                receive(checkpoint.shard(&name, &plan, rank, world_size)?)
            }
            (Some(part), None) => {
                let mut bytes = vec![0u8; byte_length(dtype, part.shape())?];
                bytes.chunks_mut(CHUNK_BYTES).try_for_each(|chunk| comm.recv(chunk, root))?;
                receive(Shard::new(&name, dtype, part.shape(), bytes)?)
            }
        };
        agree(comm, received.map_err(|error| error.context(format_args!("tensor {name}"))))?;
    }
    Ok(())
}

/// All that a rank needs to work out what it will be sent.
#[derive(Serialize, Deserialize)]
struct Contents {
    plan: Plan,
    tensors: Vec<(String, Dtype, Vec<usize>)>,
}

/// Opens the files and tries every rank's selections, so that none fails once sending has begun.
fn survey(path: &Path, plan: &Plan, world_size: usize) -> Result<(Checkpoint, Contents)> {
    let checkpoint = Checkpoint::open(path)?;
    for rank in 0..world_size {
        for name in checkpoint.held(plan, rank, world_size)? {
            checkpoint.select(name, plan, rank, world_size)?;
        }
    }
    let describe = |name: &str| {
        checkpoint.tensor(name).map(|all| (name.to_owned(), all.dtype(), all.shape().to_vec()))
    };
    let tensors = checkpoint.names().map(describe).collect::<Result<_>>()?;
    Ok((checkpoint, Contents { plan: plan.clone(), tensors }))
}

/// This rank's outcome if it is an error or if no rank's is, and otherwise the first rank's error.
fn agree<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    let failure = outcome.as_ref().err().map(|error| error.seen_by_peers(comm.rank()));
    let failures = comm.all_gather_values(&failure);
    let value = outcome?;
    failures?.into_iter().flatten().next().map_or(Ok(value), Err)
}

fn send(
    comm: &Communicator,
    checkpoint: &Checkpoint,
    name: &str,
    plan: &Plan,
    peer: usize,
) -> Result<()> {
    if !plan.holds(name, peer, comm.world_size())? {
        return Ok(());
    }
    let (stored, selection) = checkpoint.select(name, plan, peer, comm.world_size())?;
    let mut chunk = Vec::with_capacity(CHUNK_BYTES.min(stored.bytes.len()));
    for mut piece in pieces(&stored, &selection)? {
        while let Some((fill, rest)) = piece.split_at_checked(CHUNK_BYTES - chunk.len()) {
            chunk.extend_from_slice(fill);
            comm.send(&chunk, peer)?;
            chunk.clear();
            piece = rest;
        }
        chunk.extend_from_slice(piece);
    }
    if chunk.is_empty() { Ok(()) } else { comm.send(&chunk, peer) }
}
