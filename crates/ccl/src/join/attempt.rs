//! Finds keys that no earlier attempt has used, in a store that outlives a failed set-up.
//!
//! Nothing counts attempts alike for all ranks, not even torchrun's agents over several nodes. So
//! rank 0 names the attempt, and answers each rank at a key that the rank has just made up.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Ranks, Result, Store, codec};
use ccl_store::link::Backoff;

/// The attempt of the latest rank 0, for as long as it answers.
const LATEST_KEY: &str = "latest";

/// A number that all ranks of this attempt get, and none of another.
pub(super) fn agree(store: &dyn Store, rank: usize, world_size: usize, by: Instant) -> Result<u64> {
    let fresh = getrandom::u64().map_err(Error::other)?;
    if rank == 0 {
        return announce(store, fresh, world_size, by);
    }
    store.set(&format!("ask/{rank}"), &codec::encode(&fresh)?, by)?;
    let answer = store.get(&format!("answer/{fresh}"), by).map_err(|error| match error.kind() {
        ErrorKind::Timeout => timed_out(&[0]),
        _ => error,
    })?;
    store.delete(&format!("ask/{rank}"), by)?;
    let (attempt, theirs): (u64, usize) = codec::decode(&answer)?;
    if theirs != world_size {
        store.set(&dispute_key(attempt), b"", by)?;
    }
    store.set(&format!("heard/{attempt}/{rank}"), b"", by)?;
    Ok(attempt)
}

/// Answers questions, those that dead ranks have left too, until every rank has heard. A dispute
/// ends that early, and leaves those who disagree in one attempt, whose set-up says what is wrong.
fn announce(store: &dyn Store, attempt: u64, world_size: usize, by: Instant) -> Result<u64> {
    let (mut pending, mut answers) = (Vec::from_iter(1..world_size), BTreeSet::new());
    let mut backoff = Backoff::up_to(Duration::from_millis(50));
    store.set(LATEST_KEY, &codec::encode(&attempt)?, by)?;
    loop {
        for rank in std::mem::take(&mut pending) {
            if store.delete(&format!("heard/{attempt}/{rank}"), by)? {
                continue;
            }
            pending.push(rank);
            if let Some(question) = peek(store, &format!("ask/{rank}"))? {
                let key = format!("answer/{question}");
                store.set(&key, &codec::encode(&(attempt, world_size))?, by)?;
                answers.insert(key);
            }
        }
        if pending.is_empty() {
            answers.insert(LATEST_KEY.to_owned());
            answers.iter().try_for_each(|key| store.delete(key, by).map(drop))?;
            return Ok(attempt);
        } else if store.delete(&dispute_key(attempt), by)? {
            return Ok(attempt);
        } else if let Some(rival) = peek(store, LATEST_KEY)?.filter(|&latest| latest != attempt) {
            return store.set(&dispute_key(rival), b"", by).map(|()| rival);
        } else if !backoff.sleep(by) {
            return Err(timed_out(&pending));
        }
    }
}

/// The number at `key`, if there is one now.
fn peek(store: &dyn Store, key: &str) -> Result<Option<u64>> {
    match store.get(key, Instant::now()) {
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
        bytes => codec::decode(&bytes?).map(Some),
    }
}

fn dispute_key(attempt: u64) -> String {
    format!("dispute/{attempt}")
}

fn timed_out(missing: &[usize]) -> Error {
    let message = format!("set-up timed out waiting for {}", Ranks(missing));
    Error::new(ErrorKind::Timeout, message).with_ranks(missing.iter().copied())
}
