//! Workers as processes that each run one task.

use std::net::Ipv4Addr;
use std::sync::Arc;

use ccl_core::{Result, codec};
use ccl_store::Secret;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Kind, Launch};
use crate::worker::failure::RankResults;
use crate::worker::protocol::{WorkerMode, WorkerSpec};
use crate::worker::{Task, WorkerGroup};

impl Launch {
    /// Runs `task` in a process for each worker, and returns their results in rank order. The
    /// program must call [`worker_main`](crate::worker_main).
    ///
    /// The first error, panic or early exit is returned with its rank. The other workers' calls
    /// fail, and any worker still running half a second later is killed. Workers also end with this
    /// process, but a signal to its process group, such as Ctrl-C, does not reach them.
    pub fn processes<A, R>(self, task: &Task<A, R>, argument: A) -> Result<Vec<R>>
    where
        A: Serialize,
        R: DeserializeOwned,
    {
        let values = self.run_processes(task, codec::encode(&argument)?)?.into_values()?;
        values.iter().map(|bytes| codec::decode(bytes)).collect()
    }

    pub(super) fn run_processes<A, R>(
        &self,
        task: &Task<A, R>,
        argument: Vec<u8>,
    ) -> Result<RankResults<Vec<u8>>> {
        self.program.check()?;
        let (backend, ranks) = self.plan_once(Kind::Process)?;
        backend.require_registered()?;
        let (mut workers, secret) = (WorkerGroup::new(ranks.len(), None), Secret::generate()?);
        let store = workers.start_store(Ipv4Addr::LOCALHOST.into(), Some(&secret))?;
        let mode = WorkerMode::Task {
            name: task.name().to_owned(),
            fingerprint: task.fingerprint(),
            argument: Arc::new(argument),
        };
        for &rank in &ranks {
            let spec = WorkerSpec::new(rank, mode.clone(), &backend, store, Some(&secret));
            workers.start_process(&self.program, spec)?;
        }
        Ok(workers.wait_for_results(ranks[0].options.timeout(), self.keep_going))
    }
}
