//! Tasks: named functions that a process worker can be asked to run.

use std::fmt;

use ccl_core::{Result, codec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Communicator;

/// A function from an argument `A` to a result `R` that workers find by its name. Keep it in a
/// `static`, and list it in [`worker_main`](crate::worker_main).
pub struct Task<A, R> {
    name: &'static str,
    function: fn(&Communicator, A) -> Result<R>,
}

/// A [`Task`] of any argument and result, as the list of tasks holds it.
pub trait AnyTask: Sync + private::Erased {}

impl<A, R> Task<A, R> {
    /// A task, whose name no other task of the program has.
    pub const fn new(name: &'static str, function: fn(&Communicator, A) -> Result<R>) -> Self {
        Self { name, function }
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Calls the function here, as thread workers would.
    pub fn run(&self, comm: &Communicator, argument: A) -> Result<R> {
        (self.function)(comm, argument)
    }
}

impl<A, R> fmt::Debug for Task<A, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Task({:?})", self.name)
    }
}

impl<A: DeserializeOwned, R: Serialize> AnyTask for Task<A, R> {}

impl<A: DeserializeOwned, R: Serialize> private::Erased for Task<A, R> {
    fn task_name(&self) -> &'static str {
        self.name
    }

    fn run_encoded(&self, comm: &Communicator, argument: &[u8]) -> Result<Vec<u8>> {
        codec::encode(&self.run(comm, codec::decode(argument)?)?)
    }
}

mod private {
    pub trait Erased {
        fn task_name(&self) -> &'static str;
        fn run_encoded(
            &self,
            comm: &crate::Communicator,
            argument: &[u8],
        ) -> crate::Result<Vec<u8>>;
    }
}
