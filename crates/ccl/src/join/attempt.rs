//! Finds keys that no earlier attempt has used, in a store that outlives restarts.
//!
//! torchrun's agents each count their own restarts, so over several nodes the counts can differ.
//! Instead rank 0 names the attempt, and answers each rank at a key that the rank has just made up.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Ranks, Result, Store, codec};
use ccl_store::link::Backoff;

/// A number that all ranks of this attempt get, and none of another.
pub(super) fn agree(store: &dyn Store, rank: usize, world_size: usize, by: Instant) -> Result<u64> {
    let fresh = getrandom::u64().map_err(Error::other)?;
    if rank == 0 {
        return announce(store, fresh, world_size, by).map(|()| fresh);
    }
    store.set(&format!("ask/{rank}"), &codec::encode(&fresh)?, by)?;
    let answer = store.get(&format!("answer/{fresh}"), by).map_err(|error| match error.kind() {
        ErrorKind::Timeout => timed_out(&[0]),
        _ => error,
    })?;
    store.delete(&format!("ask/{rank}"), by)?;
    let attempt = codec::decode(&answer)?;
    store.set(&format!("heard/{attempt}/{rank}"), b"", by)?;
    Ok(attempt)
}

/// Answers questions, those that dead ranks have left too, until every rank has heard.
fn announce(store: &dyn Store, attempt: u64, world_size: usize, by: Instant) -> Result<()> {
    let (mut pending, mut answers) = (Vec::from_iter(1..world_size), BTreeSet::new());
    let mut backoff = Backoff::up_to(Duration::from_millis(50));
    loop {
        for rank in std::mem::take(&mut pending) {
            if store.delete(&format!("heard/{attempt}/{rank}"), by)? {
                continue;
            }
            pending.push(rank);
            match store.get(&format!("ask/{rank}"), Instant::now()) {
                Ok(question) => {
                    let key = format!("answer/{}", codec::decode::<u64>(&question)?);
                    store.set(&key, &codec::encode(&attempt)?, by)?;
                    answers.insert(key);
                }
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                Err(error) => return Err(error),
            }
        }
        if pending.is_empty() {
            return answers.iter().try_for_each(|key| store.delete(key, by).map(drop));
        } else if !backoff.sleep(by) {
            return Err(timed_out(&pending));
        }
    }
}

fn timed_out(missing: &[usize]) -> Error {
    let message = format!("set-up timed out waiting for {}", Ranks(missing));
    Error::new(ErrorKind::Timeout, message).with_ranks(missing.iter().copied())
}
