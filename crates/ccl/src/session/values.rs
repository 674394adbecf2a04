//! The results that a worker holds, and how tasks borrow them.

use std::any::{Any, type_name};
use std::collections::BTreeMap;

use ccl_core::{Error, Result, codec};
use serde::Serialize;

use super::remote::Slot;
use super::{Remote, Worker};

/// The results of earlier calls that a [`Task`](crate::Task) borrows: `()`, `&T`, `&mut T`, or a
/// tuple of up to six such references.
///
/// They come before the task's serde argument `A`, in the call and in the function alike:
///
/// | Remotes | The call takes | The function gets `&Worker`, and |
/// |---|---|---|
/// | `()` | `A` | `A` |
/// | `&mut T` | `(&Remote<T>, A)` | `(&mut T, A)` |
/// | `(&T, &mut U)` | `(&Remote<T>, &Remote<U>, A)` | `(&T, &mut U, A)` |
pub trait Remotes: 'static {
    /// What a call takes.
    type Arguments<'a, A>;
    /// The task's function, which returns `R`.
    type Function<A, R>: Sync;

    #[doc(hidden)]
    fn split<A>(arguments: Self::Arguments<'_, A>) -> (Vec<Borrow<'_>>, A);
    #[doc(hidden)]
    fn run<A, R>(
        function: &Self::Function<A, R>,
        worker: &Worker,
        loans: Loans<'_>,
        argument: A,
    ) -> Result<R>;
}

/// A remote that a call borrows.
pub struct Borrow<'a> {
    pub(super) slot: &'a Slot,
    pub(super) mutably: bool,
}

/// The values that a call borrows, on the worker.
#[derive(Default)]
pub struct Loans<'a>(std::vec::IntoIter<Loan<'a>>);

pub enum Loan<'a> {
    Shared(&'a dyn Any),
    Exclusive(&'a mut dyn Any),
    /// It is on other workers.
    Absent,
}

pub(crate) type Encoder = fn(&dyn Any) -> Result<Vec<u8>>;

/// A call's result.
pub struct Value {
    pub(super) any: Box<dyn Any>,
    encoder: Option<Encoder>,
}

/// A worker's values, by the calls that made them.
#[derive(Default)]
pub(super) struct Values(pub BTreeMap<u64, Value>);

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
    pub fn lend<T>(&mut self, ids: &[(u64, bool)], work: impl FnOnce(Loans<'_>) -> T) -> T {
        let take = |&(id, mutably): &(u64, bool)| mutably.then(|| self.0.remove(&id)).flatten();
        let mut taken: Vec<_> = ids.iter().map(take).collect();
        let loans = taken.iter_mut().zip(ids).map(|(taken, (id, _))| match taken {
            Some(value) => Loan::Exclusive(&mut *value.any),
            None => self.0.get(id).map_or(Loan::Absent, |value| Loan::Shared(&*value.any)),
        });
        let result = work(Loans(loans.collect::<Vec<_>>().into_iter()));
        self.0.extend(ids.iter().zip(taken).filter_map(|(&(id, _), value)| Some((id, value?))));
        result
    }
}

impl<'a> Loans<'a> {
    pub(super) fn next(&mut self) -> Loan<'a> {
        self.0.next().unwrap_or(Loan::Absent)
    }
}

fn no_such<T>() -> Error {
    Error::invalid(format!("the worker holds no {} for this remote", type_name::<T>()))
}

/// `&T` or `&mut T`.
pub trait Reference: 'static {
    type Target;
    type For<'a>;
    const MUTABLE: bool;

    fn of(loan: Loan<'_>) -> Result<Self::For<'_>>;
}

impl<T: 'static> Reference for &'static T {
    type Target = T;
    type For<'a> = &'a T;
    const MUTABLE: bool = false;

    fn of(loan: Loan<'_>) -> Result<&T> {
        let Loan::Shared(any) = loan else { return Err(no_such::<T>()) };
        any.downcast_ref().ok_or_else(no_such::<T>)
    }
}

impl<T: 'static> Reference for &'static mut T {
    type Target = T;
    type For<'a> = &'a mut T;
    const MUTABLE: bool = true;

    fn of(loan: Loan<'_>) -> Result<&mut T> {
        let Loan::Exclusive(any) = loan else { return Err(no_such::<T>()) };
        any.downcast_mut().ok_or_else(no_such::<T>)
    }
}

impl Remotes for () {
    type Arguments<'a, A> = A;
    type Function<A, R> = fn(&Worker, A) -> Result<R>;

    fn split<A>(argument: Self::Arguments<'_, A>) -> (Vec<Borrow<'_>>, A) {
        (Vec::new(), argument)
    }

    fn run<A, R>(
        function: &Self::Function<A, R>,
        worker: &Worker,
        _: Loans<'_>,
        argument: A,
    ) -> Result<R> {
        function(worker, argument)
    }
}

macro_rules! remotes {
    ($($type:ty: $($reference:ident $remote:ident),+;)*) => {$(
        impl<$($reference: Reference),+> Remotes for $type {
            type Arguments<'a, A> = ($(&'a Remote<$reference::Target>,)+ A);
            type Function<A, R> = fn(&Worker, ($($reference::For<'_>,)+ A)) -> Result<R>;

            fn split<A>(($($remote,)+ argument): Self::Arguments<'_, A>) -> (Vec<Borrow<'_>>, A) {
                (vec![$(Borrow { slot: &$remote.slot, mutably: $reference::MUTABLE }),+], argument)
            }

            fn run<A, R>(
                function: &Self::Function<A, R>,
                worker: &Worker,
                mut loans: Loans<'_>,
                argument: A,
            ) -> Result<R> {
                function(worker, ($($reference::of(loans.next())?,)+ argument))
            }
        }
    )*};
}
remotes! {
    T: T t;
    (T, U): T t, U u;
    (T, U, V): T t, U u, V v;
    (T, U, V, W): T t, U u, V v, W w;
    (T, U, V, W, X): T t, U u, V v, W w, X x;
    (T, U, V, W, X, Y): T t, U u, V v, W w, X x, Y y;
}
