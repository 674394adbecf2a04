//! How the arguments of a call borrow remotes.

use std::any::Any;

use ccl_core::Result;

use super::remote::{Remote, Slot};
use crate::worker::values::{BorrowedValues, Reference};
use crate::worker::{Remotes, Worker};

/// A remote that a call borrows.
pub(super) struct Borrow<'a> {
    pub slot: &'a Slot,
    pub mutably: bool,
}

/// Separates the remotes that a call borrows from its serde argument.
pub(super) fn split<S: Remotes, A>(arguments: S::Arguments<'_, A>) -> (Vec<Borrow<'_>>, A) {
    let (slots, argument) = S::split::<A>(arguments);
    // `Remotes` is defined below this module, and so cannot name `Slot`.
    let borrows = slots.into_iter().map(|(slot, mutably)| Borrow {
        slot: slot.downcast_ref().expect("only the tuples below have remotes"),
        mutably,
    });
    (borrows.collect(), argument)
}

macro_rules! remotes {
    ($($type:ty: $($reference:ident $remote:ident),+;)*) => {$(
        impl<$($reference: Reference),+> Remotes for $type {
            type Arguments<'a, A> = ($(&'a Remote<$reference::Target>,)+ A);
            type Function<A, R> = fn(&Worker, ($($reference::For<'_>,)+ A)) -> Result<R>;

            fn split<A>(
                ($($remote,)+ argument): Self::Arguments<'_, A>,
            ) -> (Vec<(&dyn Any, bool)>, A) {
                (vec![$((&$remote.slot, $reference::MUTABLE)),+], argument)
            }

            fn run<A, R>(
                function: &Self::Function<A, R>,
                worker: &Worker,
                mut borrowed: BorrowedValues<'_>,
                argument: A,
            ) -> Result<R> {
                function(worker, ($($reference::of(borrowed.next())?,)+ argument))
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
