//! Combines what happened to the workers into one result, which reports the cause rather than a
//! secondary failure.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ccl_core::{Error, ErrorKind, Health, Result};

use crate::bootstrap::is_secondary;
use crate::panic::panic_error;

/// The results of a launch's workers, each with its rank, in the order in which they came.
pub(crate) type RankResults<T> = Vec<(usize, Result<T>)>;

/// Returns the first failure among `results`, or a later one that is its cause.
pub(crate) fn first_cause<T>(results: &RankResults<T>) -> Option<&Error> {
    let errors = results.iter().filter_map(|(_, result)| result.as_ref().err());
    errors.reduce(|first, later| if is_cause_of(later, first) { later } else { first })
}

/// Runs `work`, and puts the name of `rank` on its error or panic.
pub(crate) fn run_as_rank<T>(rank: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(work).map_err(|error| blame(rank, error))
}

/// Runs `work`, and turns its panic into an error.
pub(crate) fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(panic_error(&*panic)))
}

/// Says that `error` happened on `rank`, which is at fault unless the error names others.
pub(crate) fn blame(rank: usize, error: Error) -> Error {
    let error = error.context(format_args!("rank {rank}")).numbered_for(None);
    if error.rank().is_some() { error } else { error.with_ranks([rank]).numbered_for(None) }
}

/// Does what [`blame`] does, for the program's work on a worker of `job`. That work may have joined
/// another job, whose ranks are not the workers'.
pub(crate) fn blame_in(job: &Health, rank: usize, error: Error) -> Error {
    let is_known = job.knows_ranks_of(&error);
    let error = blame(rank, error);
    if is_known { error } else { error.with_ranks([]) }
}

/// Returns the secondary error that the other workers' calls get once a worker has failed with
/// `error`.
pub(crate) fn secondary(error: &Error) -> Error {
    let text = error.to_string();
    let blamed = text.split_once(": ").filter(|(who, _)| {
        who.strip_prefix("rank ").is_some_and(|rank| rank.parse::<usize>().is_ok())
    });
    let message = blamed.map_or(text.clone(), |(who, cause)| format!("{who} failed: {cause}"));
    Error::new(ErrorKind::PeerFailed, message).with_ranks(error.ranks().iter().copied())
}

/// Returns whether the cause of `error` may be another rank's to report.
pub(crate) fn may_be_secondary(error: &Error) -> bool {
    is_secondary(error) || error.kind() == ErrorKind::Vendor
}

/// Returns whether `later` is the cause of `first`. A vendor's library may notice a dying peer
/// before we do.
pub(crate) fn is_cause_of(later: &Error, first: &Error) -> bool {
    match first.kind() {
        ErrorKind::Vendor => later.kind() == ErrorKind::Exit,
        _ => is_secondary(first) && !is_secondary(later),
    }
}

/// Returns the error of a session or a worker that has been shut down.
pub(crate) fn shut_down() -> Error {
    Error::new(ErrorKind::Aborted, "it has been shut down")
}
