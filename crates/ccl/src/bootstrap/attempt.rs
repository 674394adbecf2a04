//! Finds keys that no earlier attempt has used, in a store that outlives a failed set-up.
//!
//! Nothing numbers the attempts alike for all ranks, not even torchrun's agents over several nodes.
//! So rank 0 picks a random number for the attempt, and gives it to each rank at a key that the
//! rank has just made up.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, ExtendedDeadline, Ranks, Result, Store, codec};
use ccl_net::Backoff;

/// This key holds the attempt of the latest rank 0, for as long as that rank answers requests.
const LATEST_KEY: &str = "latest";
/// Rank 0 times out this much sooner than the ranks that wait for it, so that they find its list of
/// the late ranks.
const TIMEOUT_MARGIN: Duration = Duration::from_millis(500);

/// Returns a number that all ranks of this attempt get, and no rank of another attempt.
pub(super) fn agree(
    store: &dyn Store,
    rank: usize,
    world_size: usize,
    deadline: Instant,
) -> Result<u64> {
    let fresh = getrandom::u64().map_err(Error::other)?;
    if rank == 0 {
        return announce(store, fresh, world_size, deadline);
    }
    store.set(&format!("ask/{rank}"), &codec::encode(&fresh)?, deadline)?;
    let key = format!("answer/{fresh}");
    let mut extended_deadline = ExtendedDeadline::after(deadline);
    // The check distinguishes a store that does not answer from a rank 0 that does not.
    while !store.check(&[&key], deadline)? {
        let _ = store.wait(&[&key], extended_deadline.until().ok_or_else(|| timed_out(&[0]))?);
    }
    let (attempt, theirs): (u64, usize) = codec::decode(&store.get(&key, deadline)?)?;
    if theirs != world_size {
        store.set(&conflict_key(attempt), b"", deadline)?;
    }
    store.set(&heard_key(attempt, rank), b"", deadline)?;
    store.delete(&format!("ask/{rank}"), deadline)?;
    Ok(attempt)
}

/// Returns a timeout that names the late ranks, if rank 0 is still announcing `attempt`.
///
/// A rank that has its answer goes on to set-up, where it would otherwise blame rank 0 and the
/// ranks that rank 0 has yet to answer.
pub(super) fn late_ranks_error(
    store: &dyn Store,
    attempt: u64,
    world_size: usize,
) -> Result<Option<Error>> {
    let now = Instant::now();
    if store.check(&[&late_key(attempt)], now)? {
        let late: Vec<_> = codec::decode(&store.get(&late_key(attempt), now)?)?;
        return Ok(Some(timed_out(&late)));
    } else if peek(store, LATEST_KEY)? != Some(attempt) {
        return Ok(None);
    }
    let mut late = Vec::new();
    for rank in 1..world_size {
        let is_unanswered = match peek(store, &format!("ask/{rank}"))? {
            Some(request) => !store.check(&[&format!("answer/{request}")], now)?,
            None => false,
        };
        if !is_unanswered && !store.check(&[&heard_key(attempt, rank)], now)? {
            late.push(rank);
        }
    }
    Ok(Some(timed_out(if late.is_empty() { &[0] } else { &late })))
}

/// Answers the ranks' requests, including any that dead ranks have left, until every rank has the
/// attempt's number.
///
/// A conflict, over the world size or with another rank 0, ends this early. The ranks that disagree
/// then share one attempt, whose set-up says what is wrong.
fn announce(store: &dyn Store, attempt: u64, world_size: usize, deadline: Instant) -> Result<u64> {
    let (mut pending, mut answers) = (Vec::from_iter(1..world_size), BTreeSet::new());
    let mut backoff = Backoff::up_to(Duration::from_millis(50));
    let mut extended_deadline =
        ExtendedDeadline::after(deadline.checked_sub(TIMEOUT_MARGIN).unwrap_or(deadline));
    store.set(LATEST_KEY, &codec::encode(&attempt)?, deadline)?;
    loop {
        for rank in std::mem::take(&mut pending) {
            if store.check(&[&heard_key(attempt, rank)], deadline)? {
                continue;
            }
            pending.push(rank);
            if let Some(request) = peek(store, &format!("ask/{rank}"))? {
                let key = format!("answer/{request}");
                store.set(&key, &codec::encode(&(attempt, world_size))?, deadline)?;
                answers.insert(key);
            }
        }
        if pending.is_empty() {
            let heard = (1..world_size).map(|rank| heard_key(attempt, rank));
            let mut keys = [LATEST_KEY.to_owned()].into_iter().chain(answers).chain(heard);
            keys.try_for_each(|key| store.delete(&key, deadline).map(drop))?;
            return Ok(attempt);
        } else if store.delete(&conflict_key(attempt), deadline)? {
            return Ok(attempt);
        } else if let Some(other) = peek(store, LATEST_KEY)?.filter(|&latest| latest != attempt) {
            return store.set(&conflict_key(other), b"", deadline).map(|()| other);
        }
        let Some(end) = extended_deadline.until() else {
            store.set(&late_key(attempt), &codec::encode(&pending)?, deadline)?;
            return Err(timed_out(&pending));
        };
        backoff.sleep(end);
    }
}

/// Returns the number at `key`, if there is one now.
fn peek(store: &dyn Store, key: &str) -> Result<Option<u64>> {
    match store.get(key, Instant::now()) {
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
        bytes => codec::decode(&bytes?).map(Some),
    }
}

fn heard_key(attempt: u64, rank: usize) -> String {
    format!("heard/{attempt}/{rank}")
}

fn late_key(attempt: u64) -> String {
    format!("late/{attempt}")
}

fn conflict_key(attempt: u64) -> String {
    format!("dispute/{attempt}")
}

fn timed_out(missing: &[usize]) -> Error {
    let message = format!("set-up timed out waiting for {}", Ranks(missing));
    Error::new(ErrorKind::Timeout, message).with_ranks(missing.iter().copied())
}
