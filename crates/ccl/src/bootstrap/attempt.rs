//! Finds keys that no earlier attempt has used, in a store that outlives a failed set-up.
//!
//! Nothing counts attempts alike for all ranks, not even torchrun's agents over several nodes. So
//! rank 0 names the attempt, and answers each rank at a key that the rank has just made up.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use ccl_core::{Error, ErrorKind, Overtime, Ranks, Result, Store, codec};
use ccl_store::link::Backoff;

/// The attempt of the latest rank 0, for as long as it answers.
const LATEST_KEY: &str = "latest";
/// How much sooner rank 0 gives up than the ranks that wait for it, so that they find its verdict.
const HEAD_START: Duration = Duration::from_millis(500);

/// A number that all ranks of this attempt get, and none of another.
pub(super) fn agree(store: &dyn Store, rank: usize, world_size: usize, by: Instant) -> Result<u64> {
    let fresh = getrandom::u64().map_err(Error::other)?;
    if rank == 0 {
        return announce(store, fresh, world_size, by);
    }
    store.set(&format!("ask/{rank}"), &codec::encode(&fresh)?, by)?;
    let (key, mut overtime) = (format!("answer/{fresh}"), Overtime::after(by));
    // The check tells a store that does not answer from a rank 0 that does not.
    while !store.check(&[&key], by)? {
        let _ = store.wait(&[&key], overtime.until().ok_or_else(|| timed_out(&[0]))?);
    }
    let answer = store.get(&key, by)?;
    let (attempt, theirs): (u64, usize) = codec::decode(&answer)?;
    if theirs != world_size {
        store.set(&dispute_key(attempt), b"", by)?;
    }
    store.set(&heard_key(attempt, rank), b"", by)?;
    store.delete(&format!("ask/{rank}"), by)?;
    Ok(attempt)
}

/// If rank 0 has not got past naming `attempt`: the timeout for those who have kept it. A rank that
/// has heard goes on, and would take rank 0 and those that it is yet to answer for late.
pub(super) fn holdup(store: &dyn Store, attempt: u64, world_size: usize) -> Result<Option<Error>> {
    let now = Instant::now();
    if store.check(&[&late_key(attempt)], now)? {
        return Ok(Some(timed_out(&codec::decode::<Vec<_>>(
            &store.get(&late_key(attempt), now)?,
        )?)));
    } else if peek(store, LATEST_KEY)? != Some(attempt) {
        return Ok(None);
    }
    let mut late = Vec::new();
    for rank in 1..world_size {
        let is_unanswered = match peek(store, &format!("ask/{rank}"))? {
            Some(question) => !store.check(&[&format!("answer/{question}")], now)?,
            None => false,
        };
        if !is_unanswered && !store.check(&[&heard_key(attempt, rank)], now)? {
            late.push(rank);
        }
    }
    Ok(Some(timed_out(if late.is_empty() { &[0] } else { &late })))
}

/// Answers questions, those that dead ranks have left too, until every rank has heard. A dispute
/// ends that early, and leaves those who disagree in one attempt, whose set-up says what is wrong.
fn announce(store: &dyn Store, attempt: u64, world_size: usize, by: Instant) -> Result<u64> {
    let (mut pending, mut answers) = (Vec::from_iter(1..world_size), BTreeSet::new());
    let mut backoff = Backoff::up_to(Duration::from_millis(50));
    let mut overtime = Overtime::after(by.checked_sub(HEAD_START).unwrap_or(by));
    store.set(LATEST_KEY, &codec::encode(&attempt)?, by)?;
    loop {
        for rank in std::mem::take(&mut pending) {
            if store.check(&[&heard_key(attempt, rank)], by)? {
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
            let heard = (1..world_size).map(|rank| heard_key(attempt, rank));
            let mut keys = [LATEST_KEY.to_owned()].into_iter().chain(answers).chain(heard);
            keys.try_for_each(|key| store.delete(&key, by).map(drop))?;
            return Ok(attempt);
        } else if store.delete(&dispute_key(attempt), by)? {
            return Ok(attempt);
        } else if let Some(rival) = peek(store, LATEST_KEY)?.filter(|&latest| latest != attempt) {
            return store.set(&dispute_key(rival), b"", by).map(|()| rival);
        }
        let Some(end) = overtime.until() else {
            store.set(&late_key(attempt), &codec::encode(&pending)?, by)?;
            return Err(timed_out(&pending));
        };
        backoff.sleep(end);
    }
}

/// The number at `key`, if there is one now.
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

fn dispute_key(attempt: u64) -> String {
    format!("dispute/{attempt}")
}

fn timed_out(missing: &[usize]) -> Error {
    let message = format!("set-up timed out waiting for {}", Ranks(missing));
    Error::new(ErrorKind::Timeout, message).with_ranks(missing.iter().copied())
}
