//! The controller's handle on a call's results, and how later calls borrow that handle.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{Ranks, Result, bail, codec};
use serde::de::DeserializeOwned;

use super::Pending;
use super::controller::Controller;
use super::pending::Decoder;
use super::rpc::{Dependency, Rpc, RpcName, overlap};
use super::wire::{self, Command};
use crate::worker::values::{BorrowedValues, Reference};
use crate::worker::{Remotes, Worker};

/// The results of a call, one on each worker that ran the call. They stay on the workers until this
/// handle is dropped.
///
/// A remote exists as soon as its call is queued. Pass it to later calls, or fetch it. A fetch
/// waits for the call and for the calls that have since borrowed the remote mutably, and returns
/// their error.
#[derive(derive_more::Debug)]
#[debug("Remote(from {}, on ranks {:?})", slot.made.name, slot.made.ranks)]
pub struct Remote<T> {
    pub(super) slot: Slot,
    value: PhantomData<fn() -> T>,
}

/// The part of a [`Remote`] that does not depend on its type.
pub(super) struct Slot {
    pub controller: Arc<Controller>,
    /// The call that made the remote. Workers know the value by this call's id.
    pub made: Arc<Rpc>,
    /// The calls that change the value, unless they are known to have succeeded.
    writers: Mutex<Vec<Arc<Rpc>>>,
}

/// A remote that a call borrows.
pub(super) struct Borrow<'a> {
    pub slot: &'a Slot,
    pub mutably: bool,
    /// The workers on which the call uses the remote, and which must therefore hold it.
    pub ranks: Range<usize>,
}

impl<T> Remote<T> {
    /// Returns the ranks of the workers that hold the results.
    pub fn ranks(&self) -> Range<usize> {
        self.slot.made.ranks.clone()
    }

    /// Waits until the results are ready on all their workers.
    pub fn wait(&self) -> Result<()> {
        self.wait_async().wait()
    }

    /// Returns what [`wait`](Self::wait) does, as a [`Pending`].
    pub fn wait_async(&self) -> Pending<()> {
        let Slot { controller, made, .. } = &self.slot;
        let mut deps = Vec::new();
        let now = controller.with(|schedule| schedule.next_id);
        self.slot.add_deps(&made.ranks, now, &mut deps);
        Pending::new(controller, Ok(deps), |_| Ok(()))
    }

    pub(super) fn new(controller: &Arc<Controller>, made: Arc<Rpc>) -> Self {
        let slot = Slot { controller: controller.clone(), made, writers: Mutex::default() };
        Self { slot, value: PhantomData }
    }
}

impl<T: DeserializeOwned> Remote<T> {
    /// Returns a copy of the value on the worker `rank`, or the error of any worker in the call.
    pub fn fetch(&self, rank: usize) -> Result<T> {
        self.fetch_async(rank).wait()
    }

    /// Returns a copy of every worker's value, in rank order.
    pub fn fetch_all(&self) -> Result<Vec<T>> {
        self.fetch_all_async().wait()
    }

    /// Starts a [`fetch`](Self::fetch) without waiting for it. Later calls do not change its
    /// result.
    pub fn fetch_async(&self, rank: usize) -> Pending<T> {
        self.slot.ask(Command::Fetch, rank..rank.saturating_add(1), |all| codec::decode(&all[0]))
    }

    /// Starts a [`fetch_all`](Self::fetch_all) without waiting for it.
    pub fn fetch_all_async(&self) -> Pending<Vec<T>> {
        let decode = |all: &[Vec<u8>]| all.iter().map(|bytes| codec::decode(bytes)).collect();
        self.slot.ask(Command::Fetch, self.ranks(), decode)
    }
}

impl Slot {
    /// Asks `ranks` for their values.
    ///
    /// A fetch is small, and futures must not block, so this does not wait for room in the queues.
    pub fn ask<T>(
        &self,
        command: fn(u64) -> Command,
        ranks: Range<usize>,
        decode: Decoder<T>,
    ) -> Pending<T> {
        let frame = self.require(&ranks).and_then(|()| wire::frame(&command(self.made.id), &[]));
        let add = |frame| {
            self.controller.with(|schedule| {
                let mut deps = Vec::with_capacity(2);
                self.add_deps(&ranks, schedule.next_id, &mut deps);
                let fetch = schedule.add(RpcName::Other("a fetch"), ranks, frame, None);
                deps.push(Dependency::Result(fetch));
                deps
            })
        };
        Pending::new(&self.controller, frame.map(add), decode)
    }

    /// Fails unless all of `ranks` hold the value.
    pub fn require(&self, ranks: &Range<usize>) -> Result<()> {
        let Rpc { name, ranks: holders, .. } = &*self.made;
        let ends = [ranks.start, ranks.end.saturating_sub(1)];
        let Some(rank) = ends.iter().find(|rank| !holders.contains(rank)) else { return Ok(()) };
        let holders = Ranks(&Vec::from_iter(holders.clone()));
        bail!("the remote from {name} is on {holders}, not on rank {rank}")
    }

    /// Adds the dependencies of the RPC with the id `user`, which uses the value on `ranks`.
    pub fn add_deps(&self, ranks: &Range<usize>, user: u64, deps: &mut Vec<Dependency>) {
        let mut writers = lock(&self.writers);
        writers.retain(|writer| !writer.is_settled_for(user));
        deps.push(Dependency::Result(self.made.clone()));
        let relevant = writers.iter().filter(|writer| overlap(&writer.ranks, ranks));
        deps.extend(relevant.cloned().map(Dependency::Change));
    }

    /// Notes a call that changes the value. That call fails if an earlier change on its workers
    /// does, so it stands for those changes.
    pub fn changed_by(&self, call: &Arc<Rpc>, ranks: &Range<usize>) {
        let mut writers = lock(&self.writers);
        writers.retain(|old| old.ranks.start < ranks.start || ranks.end < old.ranks.end);
        writers.push(call.clone());
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.controller.with(|schedule| schedule.free(&self.made));
    }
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
                function(worker, ($($reference::of(borrowed.next().flatten())?,)+ argument))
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
