//! Workers as threads of this process.

use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Error, Health, Result};
use ccl_store::{HashStore, Secret};

use super::{Kind, Launch};
use crate::comm::{Communicator, Job};
use crate::worker::failure::{RankResults, blame, secondary};

impl Launch {
    /// Runs `work` on a thread for each worker, and returns their values in rank order.
    ///
    /// The first error or panic is returned with its rank, and fails the other workers'
    /// communicators, so that their calls return. A thread cannot be killed, so the launch waits
    /// for a worker that is blocked in something else.
    pub fn threads<T: Send>(
        self,
        work: impl Fn(&Communicator) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        self.run_threads(work)?.into_values()
    }

    pub(super) fn run_threads<T: Send>(
        self,
        work: impl Fn(&Communicator) -> Result<T> + Sync,
    ) -> Result<RankResults<T>> {
        let (backend, specs) = self.plan_once(Kind::Thread)?;
        let health = Health::new(specs[0].options.timeout());
        let job = Job::new(
            Arc::new(HashStore::new()),
            health,
            Some(Secret::generate()?),
            specs[0].options,
        );
        let results = Mutex::new(RankResults::new(specs.len()));
        let report = |rank, result: Result<T>| {
            let failure = result.as_ref().err().filter(|_| !self.keep_going).map(secondary);
            lock(&results).add(rank, result);
            if let Some(failure) = failure {
                job.health.fail(failure);
            }
        };
        std::thread::scope(|scope| {
            for spec in &specs {
                let worker =
                    || spec.run(&backend, job.clone(), None, &work, |r| report(spec.rank, r));
                let thread = std::thread::Builder::new().name(format!("ccl rank {}", spec.rank));
                if let Err(error) = thread.spawn_scoped(scope, worker) {
                    let error = blame(spec.rank, Error::io("starting a thread", error));
                    job.health.fail(secondary(&error));
                    return Err(error);
                }
            }
            Ok(())
        })?;
        Ok(std::mem::replace(&mut *lock(&results), RankResults::new(0)))
    }
}
