//! Tasks: named functions that a worker can be asked to run.

use std::fmt;

use ccl_core::{Result, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::session::{Encoder, Loans, Value, encoder};
use crate::{Communicator, Remotes, Worker};

/// A function from a serde argument `A` to a result `R` that workers find by its name. Keep it in
/// a `static`, and for process workers list it in [`worker_main`](crate::worker_main).
///
/// In a [`Session`](crate::Session) it may also borrow the results of earlier calls. `S` lists
/// them, as in `&Model` or `(&Model, &mut Cache)`; see [`Remotes`].
pub struct Task<A, R, S: Remotes = ()> {
    name: &'static str,
    function: Function<A, R, S>,
    encoder: Option<Encoder>,
}

enum Function<A, R, S: Remotes> {
    OfWorld(fn(&Communicator, S::Lent<'_, A>) -> Result<R>),
    OfWorker(fn(&Worker, S::Lent<'_, A>) -> Result<R>),
}

/// A [`Task`] of any argument and result, as the list of tasks holds it.
pub trait AnyTask: Sync + private::Erased {}

impl<A, R: Serialize + 'static> Task<A, R> {
    /// A task that gets the communicator of all workers. No other task of the program has its name.
    pub const fn new(name: &'static str, function: fn(&Communicator, A) -> Result<R>) -> Self {
        Self {
            name,
            function: Function::<A, R, ()>::OfWorld(function),
            encoder: Some(encoder::<R>()),
        }
    }
}

impl<A, R, S: Remotes> Task<A, R, S> {
    /// A task that gets the [`Worker`], and the remotes `S` before its argument.
    pub const fn with_worker(
        name: &'static str,
        function: fn(&Worker, S::Lent<'_, A>) -> Result<R>,
    ) -> Self
    where
        R: Serialize + 'static,
    {
        Self {
            name,
            function: Function::<A, R, S>::OfWorker(function),
            encoder: Some(encoder::<R>()),
        }
    }

    /// As [`with_worker`](Self::with_worker), for a result that never leaves its worker, such as a
    /// model. It need not be serialisable, `Send` or `Sync`.
    pub const fn keeping(
        name: &'static str,
        function: fn(&Worker, S::Lent<'_, A>) -> Result<R>,
    ) -> Self {
        Self { name, function: Function::<A, R, S>::OfWorker(function), encoder: None }
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    fn run_on(&self, worker: &Worker, arguments: S::Lent<'_, A>) -> Result<R> {
        match self.function {
            Function::OfWorld(function) => function(worker.world(), arguments),
            Function::OfWorker(function) => function(worker, arguments),
        }
    }
}

impl<A, R> Task<A, R> {
    /// Calls the function here, as thread workers would. The ranks of `comm` are one group.
    pub fn run(&self, comm: &Communicator, argument: A) -> Result<R> {
        self.run_on(&Worker::new(comm, 1)?, argument)
    }
}

impl<A, R, S: Remotes> fmt::Debug for Task<A, R, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Task({:?})", self.name)
    }
}

impl<A: DeserializeOwned, R: 'static, S: Remotes> AnyTask for Task<A, R, S> {}

impl<A: DeserializeOwned, R: 'static, S: Remotes> private::Erased for Task<A, R, S> {
    fn task_name(&self) -> &'static str {
        self.name
    }

    fn run_erased(&self, worker: &Worker, loans: Loans<'_>, argument: &[u8]) -> Result<Value> {
        let result = self.run_on(worker, S::lend(loans, codec::decode::<A>(argument)?)?)?;
        Ok(Value::new(Box::new(result), self.encoder))
    }
}

mod private {
    use super::{Loans, Result, Value, Worker};

    pub trait Erased {
        fn task_name(&self) -> &'static str;
        fn run_erased(&self, worker: &Worker, loans: Loans<'_>, argument: &[u8]) -> Result<Value>;
    }
}
