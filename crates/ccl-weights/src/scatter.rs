//! One rank reads a checkpoint and sends the others their shards.

use std::collections::BTreeMap;
use std::path::Path;

use ccl::{Communicator, Error, Result};
use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::plan::Plan;
use crate::shard::{Shard, byte_length, zeroed};
use crate::stored_type::StoredType;

/// The most bytes that one send carries, and so the most that the root holds for another rank.
const CHUNK_BYTES: usize = 4 << 20;

/// Gives each rank what [`Checkpoint::shards`] would, though only `root` has the files.
///
/// Every rank calls it, and only the root looks at `path` and `plan`. Shards go to `receive` one at
/// a time, in order of name; beyond the current one, a rank holds at most 4 MiB of weights. If the
/// root cannot follow the plan or read a file, or any rank's `receive` fails, all ranks return that
/// error, and the communicator stays usable.
pub fn scatter(
    comm: &Communicator,
    path: impl AsRef<Path>,
    plan: &Plan,
    root: usize,
    mut receive: impl FnMut(Shard<'static>) -> Result<()>,
) -> Result<()> {
    let (rank, world_size) = (comm.rank(), comm.world_size());
    let opened =
        (rank == root).then(|| open_and_check(path.as_ref(), plan, world_size)).transpose();
    let (checkpoint, contents) = agree(comm, opened)?.unzip();
    let Contents { plan, tensors } = comm.broadcast_value(contents.as_ref(), root)?;
    let shape_of = |name: &str| tensors.get(name).map(|(_, shape)| &shape[..]);
    for (name, (dtype, shape)) in &tensors {
        let in_tensor = |error: Error| error.context(format_args!("tensor {name}"));
        let part = plan.select_among(name, shape, shape_of, rank, world_size)?;
        let shard = match (&checkpoint, part) {
            (Some(checkpoint), part) => {
                let mut read = Ok(());
                for peer in (0..world_size).filter(|&peer| peer != root) {
                    read = read.and(send(comm, checkpoint, name, &plan, peer)?);
                }
                let own = |_| checkpoint.shard(name, &plan, rank, world_size);
                read.and_then(|()| part.map(own).transpose())
            }
            (None, Some(part)) => {
                let mut bytes = zeroed(byte_length(*dtype, part.shape())?).map_err(in_tensor)?;
                bytes.chunks_mut(CHUNK_BYTES).try_for_each(|chunk| comm.recv(chunk, root))?;
                Shard::new(name, *dtype, part.shape(), bytes).map(Some)
            }
            (None, None) => Ok(None),
        };
        let received = agree(comm, shard)?.map_or(Ok(()), &mut receive);
        agree(comm, received.map_err(in_tensor))?;
    }
    Ok(())
}

/// All that a rank needs to work out what it will be sent.
#[derive(Serialize, Deserialize)]
struct Contents {
    plan: Plan,
    tensors: BTreeMap<String, (StoredType, Vec<usize>)>,
}

/// Opens the files and tries every rank's selections, so that none fails once sending has begun.
fn open_and_check(path: &Path, plan: &Plan, world_size: usize) -> Result<(Checkpoint, Contents)> {
    let checkpoint = Checkpoint::open(path)?;
    for rank in 0..world_size {
        for name in checkpoint.names_held(plan, rank, world_size)? {
            checkpoint.select(name, plan, rank, world_size)?;
        }
    }
    let describe = |name: &str| {
        Ok((name.to_owned(), (checkpoint.dtype(name)?, checkpoint.shape(name)?.to_vec())))
    };
    let tensors = checkpoint.names().map(describe).collect::<Result<_>>()?;
    Ok((checkpoint, Contents { plan: plan.clone(), tensors }))
}

/// Makes all ranks fail if one has. Returns this rank's own error if it has one, and otherwise the
/// lowest failed rank's.
fn agree<T>(comm: &Communicator, outcome: Result<T>) -> Result<T> {
    let failure = outcome.as_ref().err().map(|error| error.seen_by_peers(comm.rank()));
    let failures = comm.all_gather_values(&failure);
    let value = outcome?;
    failures?.into_iter().flatten().next().map_or(Ok(value), Err)
}

/// Sends `peer` its shard of a tensor. The inner error is the file's; the peer gets every chunk
/// that it waits for even then.
fn send(
    comm: &Communicator,
    checkpoint: &Checkpoint,
    name: &str,
    plan: &Plan,
    peer: usize,
) -> Result<Result<()>> {
    if !plan.holds(name, peer, comm.world_size())? {
        return Ok(Ok(()));
    }
    let (stored, part) = checkpoint.select(name, plan, peer, comm.world_size())?;
    let len = byte_length(stored.dtype, part.shape())?;
    let (mut reader, mut buffer) = (stored.reader(&part), vec![0u8; len.min(CHUNK_BYTES)]);
    for start in (0..len).step_by(CHUNK_BYTES) {
        let chunk = &mut buffer[..CHUNK_BYTES.min(len - start)];
        reader = reader.and_then(|mut read| read(chunk).map(|()| read));
        comm.send(chunk, peer)?;
    }
    Ok(reader.map(drop))
}
