//! The results that a worker holds, and how tasks borrow them.

use std::any::{Any, type_name};
use std::collections::BTreeMap;

use ccl_core::{Error, Result, codec};
use serde::Serialize;

use super::Worker;

/// The results of earlier calls that a [`Task`](crate::Task) borrows: `()`, `&T`, `&mut T`, or a
/// tuple of up to six such references.
///
/// The remotes come before the task's serde argument `A`, in the call and in the function alike:
///
/// | Remotes | The call takes | The function gets `&Worker`, and |
/// |---|---|---|
/// | `()` | `A` | `A` |
/// | `&mut T` | `(&Remote<T>, A)` | `(&mut T, A)` |
/// | `(&T, &mut U)` | `(&Remote<T>, &Remote<U>, A)` | `(&T, &mut U, A)` |
pub trait Remotes: 'static {
    /// The arguments that a call takes.
    type Arguments<'a, A>;
    /// The task's function, which returns `R`.
    type Function<A, R>: Sync;

    /// Separates the controller's handles on the remotes, each with whether it is borrowed mutably,
    /// from the serde argument.
    #[doc(hidden)]
    fn split<A>(arguments: Self::Arguments<'_, A>) -> (Vec<(&dyn Any, bool)>, A);

    /// Calls `function` on a worker.
    #[doc(hidden)]
    fn run<A, R>(
        function: &Self::Function<A, R>,
        worker: &Worker,
        borrowed: BorrowedValues<'_>,
        argument: A,
    ) -> Result<R>;
}

/// The values that a call borrows, on the worker.
#[derive(Default)]
pub struct BorrowedValues<'a>(std::vec::IntoIter<Borrowed<'a>>);

/// One value that a call borrows.
pub enum Borrowed<'a> {
    Shared(&'a dyn Any),
    Exclusive(&'a mut dyn Any),
    /// The value is only on other workers.
    Absent,
}

/// Serialises a value whose type has been erased.
pub(crate) type Encoder = fn(&dyn Any) -> Result<Vec<u8>>;

/// A call's result.
pub struct Value {
    pub(crate) any: Box<dyn Any>,
    encoder: Option<Encoder>,
}

/// A worker's values, by the ids of the calls that made them.
#[derive(Default)]
pub(crate) struct Values(pub BTreeMap<u64, Value>);

pub(crate) const fn encoder<T: Serialize + 'static>() -> Encoder {
    |any| codec::encode(any.downcast_ref::<T>().ok_or_else(no_such::<T>)?)
}

impl Value {
    pub(crate) fn new(any: Box<dyn Any>, encoder: Option<Encoder>) -> Self {
        Self { any, encoder }
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let refusal = "a result of Task::keeping stays on its worker; use Task::with_worker";
        self.encoder.ok_or_else(|| Error::invalid(refusal))?(&*self.any)
    }
}

impl Values {
    /// Lends `work`, which must not unwind, the values with these ids, each mutably or not.
    pub fn lend<T>(
        &mut self,
        ids: &[(u64, bool)],
        work: impl FnOnce(BorrowedValues<'_>) -> T,
    ) -> T {
        let take = |&(id, mutably): &(u64, bool)| mutably.then(|| self.0.remove(&id)).flatten();
        let mut taken: Vec<_> = ids.iter().map(take).collect();
        let borrowed = taken.iter_mut().zip(ids).map(|(taken, (id, _))| match taken {
            Some(value) => Borrowed::Exclusive(&mut *value.any),
            None => self.0.get(id).map_or(Borrowed::Absent, |value| Borrowed::Shared(&*value.any)),
        });
        let result = work(BorrowedValues(borrowed.collect::<Vec<_>>().into_iter()));
        self.0.extend(ids.iter().zip(taken).filter_map(|(&(id, _), value)| Some((id, value?))));
        result
    }
}

impl<'a> BorrowedValues<'a> {
    pub(crate) fn next(&mut self) -> Borrowed<'a> {
        self.0.next().unwrap_or(Borrowed::Absent)
    }
}

fn no_such<T>() -> Error {
    Error::invalid(format!("the worker holds no {} for this remote", type_name::<T>()))
}

/// The way in which a task borrows one value: `&T` or `&mut T`.
pub trait Reference: 'static {
    type Target;
    type For<'a>;
    const MUTABLE: bool;

    fn of(value: Borrowed<'_>) -> Result<Self::For<'_>>;
}

impl<T: 'static> Reference for &'static T {
    type Target = T;
    type For<'a> = &'a T;
    const MUTABLE: bool = false;

    fn of(value: Borrowed<'_>) -> Result<&T> {
        let Borrowed::Shared(any) = value else { return Err(no_such::<T>()) };
        any.downcast_ref().ok_or_else(no_such::<T>)
    }
}

impl<T: 'static> Reference for &'static mut T {
    type Target = T;
    type For<'a> = &'a mut T;
    const MUTABLE: bool = true;

    fn of(value: Borrowed<'_>) -> Result<&mut T> {
        let Borrowed::Exclusive(any) = value else { return Err(no_such::<T>()) };
        any.downcast_mut().ok_or_else(no_such::<T>)
    }
}

impl Remotes for () {
    type Arguments<'a, A> = A;
    type Function<A, R> = fn(&Worker, A) -> Result<R>;

    fn split<A>(argument: Self::Arguments<'_, A>) -> (Vec<(&dyn Any, bool)>, A) {
        (Vec::new(), argument)
    }

    fn run<A, R>(
        function: &Self::Function<A, R>,
        worker: &Worker,
        _: BorrowedValues<'_>,
        argument: A,
    ) -> Result<R> {
        function(worker, argument)
    }
}
