//! A launch whose workers outlive each other's failures.

use ccl_core::{Result, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Launch;
use crate::comm::Communicator;
use crate::worker::Task;

/// A launch that returns each worker's own result; see [`Launch::keep_going`].
#[derive(Clone, Debug)]
#[must_use]
pub struct KeepGoing(Launch);

impl Launch {
    /// Lets the other workers go on when one fails or dies, so that they can
    /// [`shrink`](Communicator::shrink). Their calls that need the failed worker return an error
    /// that names it. The launch ends when every worker has ended.
    pub fn keep_going(self) -> KeepGoing {
        KeepGoing(Self { keep_going: true, ..self })
    }
}

impl KeepGoing {
    /// Runs as [`Launch::threads`] does, and returns a result for each rank.
    pub fn threads<T: Send>(
        self,
        work: impl Fn(&Communicator) -> Result<T> + Sync,
    ) -> Result<Vec<Result<T>>> {
        Ok(self.0.run_threads(work)?.into_each())
    }

    /// Runs as [`Launch::processes`] does, and returns a result for each rank.
    pub fn processes<A, R>(self, task: &Task<A, R>, argument: A) -> Result<Vec<Result<R>>>
    where
        A: Serialize,
        R: DeserializeOwned,
    {
        let results = self.0.run_processes(task, codec::encode(&argument)?)?.into_each();
        Ok(results.into_iter().map(|bytes| codec::decode(&bytes?)).collect())
    }
}
