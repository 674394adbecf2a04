//! Workers as threads of this process.

use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Error, Health, Result};
use ccl_store::{HashStore, Secret};

use super::Launch;
use super::outcome::{self, Outcomes};
use crate::comm::Job;
use crate::{Communicator, Kind};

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
        self.run_threads(work)?.finish()
    }

    pub(super) fn run_threads<T: Send>(
        self,
        work: impl Fn(&Communicator) -> Result<T> + Sync,
    ) -> Result<Outcomes<T>> {
        let (backend, seats) = self.plan_once(Kind::Thread)?;
        let health = Health::new(seats[0].options.timeout());
        let job = Job::new(
            Arc::new(HashStore::new()),
            health,
            Some(Secret::generate()?),
            seats[0].options,
        );
        let outcomes = Mutex::new(Outcomes::new(seats.len()));
        let report = |rank, result: Result<T>| {
            let failure = result.as_ref().err().filter(|_| !self.keep_going).map(outcome::echo);
            lock(&outcomes).add(rank, result);
            failure.into_iter().for_each(|failure| drop(job.health.fail(failure)));
        };
        std::thread::scope(|scope| {
            for seat in &seats {
                let worker =
                    || seat.run(&backend, job.clone(), None, &work, |r| report(seat.rank, r));
                let thread = std::thread::Builder::new().name(format!("ccl rank {}", seat.rank));
                if let Err(error) = thread.spawn_scoped(scope, worker) {
                    let error = outcome::blame(seat.rank, Error::io("starting a thread", error));
                    job.health.fail(outcome::echo(&error));
                    return Err(error);
                }
            }
            Ok(())
        })?;
        Ok(std::mem::replace(&mut *lock(&outcomes), Outcomes::new(0)))
    }
}
