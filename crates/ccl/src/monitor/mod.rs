//! The monitor: one rank's connections to all others, and its watch over its communicators.
//!
//! The vendors' libraries do not say who has died, who is late or who called something else, so
//! that is found out here, for every backend. Each rank enters its calls in [`Ledger`]s. Peers ask
//! about those through the [`Post`], and are answered without the rank's own threads or its device.

mod call_exchange;
mod compare;
mod detour;
mod diagnose;
mod entry;
mod exit;
mod farewell;
mod followers;
mod hold;
mod ledger;
mod mailbox;
mod message;
mod post;
mod report;
mod shared_words;
mod socket;
mod tally;
mod watch;
mod watchdog;

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::Thread;

use ccl_core::sync::lock;
use ccl_core::{Error, Rendezvous, Result, Setup};

pub(crate) use call_exchange::Backlog;
pub(crate) use entry::{Entry, Line};
pub(crate) use ledger::Ledger;
pub(crate) use mailbox::Mailbox;
use message::{Answer, Meeting, Notice, Question, Wait};
pub(crate) use post::Post;
pub(crate) use report::{Scope, polling, unreported};
pub(crate) use tally::Tally;
pub(crate) use watch::Watch;

/// Keeps a rank's monitor running. Once it is dropped, the other ranks find this one gone.
pub(crate) struct Monitor(Arc<Hub>);

/// What the monitor's threads and the rank's communicators share. Ranks are the job's.
pub(crate) struct Hub {
    post: OnceLock<Post>,
    pub mailbox: Mailbox,
    watches: Mutex<Watches>,
    /// The ranks that each [detour](Self::detour) needs.
    detours: Mutex<Vec<Weak<[usize]>>>,
    watchdog: OnceLock<Thread>,
    /// The latest failure of any of the rank's communicators, as its peers would report it.
    last_failure: Mutex<Option<Error>>,
    reporters: Mutex<report::Reporters>,
    keeps_read_times: Mutex<bool>,
    /// It orders nothing.
    stopped: AtomicBool,
}

#[derive(Default)]
struct Watches {
    by_id: HashMap<u64, Weak<Watch>>,
    /// Failures of communicators that are not here, perhaps because their set-up is yet to begin.
    early: VecDeque<(usize, Notice)>,
    /// The [balance](Watch::balance) of the communicators that the rank has left.
    closed_balance: u64,
    has_foreign_graphs: bool,
}

/// How many of those are kept. Nearly all are about communicators that have been dropped.
const MAX_EARLY: usize = 64;

impl Monitor {
    /// Connects the ranks of a job's first communicator, all of which call it.
    pub fn start(setup: &Setup, rendezvous: &mut Rendezvous) -> Result<Arc<Self>> {
        let (post, mailbox, watches, detours, watchdog, last_failure, stopped) = Default::default();
        let monitor = Self(Arc::new(Hub {
            post,
            mailbox,
            watches,
            detours,
            watchdog,
            last_failure,
            reporters: Mutex::default(),
            keeps_read_times: Mutex::new(false),
            stopped,
        }));
        let hub = &monitor.0;
        Post::connect(hub, setup, rendezvous)?;
        if hub.post().has_sockets() {
            hub.spawn("ccl peers", |hub| hub.post().serve(hub))?;
        }
        let _ = hub.watchdog.set(hub.spawn("ccl watchdog", watchdog::run)?);
        // A rank that has failed up to here has said why in the store, where this step looks.
        let met = rendezvous.meet(|rank| hub.post().is_lost(rank));
        // Peers that see the connections close look for the cause.
        met.map_err(|it| rendezvous.health().fail(it)).inspect_err(|it| rendezvous.report(it))?;
        Ok(Arc::new(monitor))
    }

    /// Begins to watch the communicator `id`, whose ranks are these `members` of the job.
    pub fn watch(
        &self,
        id: u64,
        name: &str,
        members: &[usize],
        rendezvous: &Rendezvous,
    ) -> Arc<Watch> {
        let watch = Watch::new(self.0.clone(), id, name, members, rendezvous);
        let mut watches = lock(&self.0.watches);
        watches.by_id.insert(id, Arc::downgrade(&watch));
        let early;
        (early, watches.early) =
            watches.early.drain(..).partition(|(_, notice)| notice.comm() == id);
        drop(watches);
        VecDeque::into_iter(early).for_each(|(from, notice)| watch.hear(from, notice));
        watch.note_losses();
        watch
    }

    pub fn hub(&self) -> &Hub {
        &self.0
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.0.stopped.store(true, Ordering::Relaxed);
        self.0.wake_watchdog();
        self.0.post.get().inspect(|post| post.close());
    }
}

impl Hub {
    pub fn post(&self) -> &Post {
        self.post.get().expect("the ranks are connected before anything is watched")
    }

    /// Those of `ranks` that are not lost, and yet do not answer. A connection that is about to end
    /// has done so when this returns.
    pub fn silent(&self, ranks: &[usize]) -> Vec<usize> {
        let answers = self.awaited_by(ranks).into_iter().zip(ranks.iter().copied());
        answers
            .filter(|(it, rank)| it.is_none() && !self.post().is_lost(*rank))
            .map(|it| it.1)
            .collect()
    }

    /// For each of `ranks` that answers, the calls that it is stuck in.
    fn awaited_by(&self, ranks: &[usize]) -> Vec<Option<Vec<Wait>>> {
        let answers =
            self.post().ask(0, ranks.iter().map(|&r| (r, Question::Awaited)), watch::PATIENCE);
        answers
            .into_iter()
            .map(|it| if let Answer::Awaited(them) = it? { Some(them) } else { None })
            .collect()
    }

    /// Those of `ranks` that have not come to `call`.
    fn missing_from(&self, call: Meeting, mut ranks: Vec<usize>) -> Vec<usize> {
        let question = Question::Standing { line: call.line, seq: call.seq };
        let questions = ranks.iter().map(|&rank| (rank, question));
        let mut answers = self.post().ask(call.comm, questions, watch::PATIENCE).into_iter();
        ranks.retain(|_| match answers.next().flatten() {
            Some(Answer::Standing(it)) => !if call.replayed { it.replaying } else { it.issued },
            _ => true,
        });
        ranks
    }

    fn spawn(self: &Arc<Self>, name: &str, work: fn(&Self)) -> Result<Thread> {
        let hub = self.clone();
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || work(&hub));
        Ok(thread.map_err(|error| Error::io("starting a thread", error))?.thread().clone())
    }

    fn wake_watchdog(&self) {
        self.watchdog.get().inspect(|thread| thread.unpark());
    }

    fn watches(&self) -> Vec<Arc<Watch>> {
        lock(&self.watches).by_id.values().filter_map(Weak::upgrade).collect()
    }

    fn hear(&self, from: usize, notice: Notice) {
        if let Notice::Step { topic, step, value } = notice {
            return self.mailbox.deliver(topic, step, from, value);
        }
        let mut watches = lock(&self.watches);
        if let Some(watch) = watches.by_id.get(&notice.comm()).and_then(Weak::upgrade) {
            drop(watches);
            watch.hear(from, notice);
        } else if matches!(notice, Notice::Failed { relayed: false, .. }) {
            watches.early.truncate(MAX_EARLY - 1);
            watches.early.push_front((from, notice));
        }
    }

    fn answer(&self, from: usize, comm: u64, question: Question) -> Answer {
        if let Question::Awaited = question {
            return Answer::Awaited(self.watches().iter().flat_map(|it| it.awaited()).collect());
        } else if let Question::Needed = question {
            return Answer::Needed(self.needed());
        }
        let watch = lock(&self.watches).by_id.get(&comm).and_then(Weak::upgrade);
        watch.map_or(Answer::Unknown, |watch| watch.answer(from, question))
    }

    /// Acts on the end of a rank's connection.
    fn note_loss(&self) {
        self.watches().iter().for_each(|watch| watch.note_losses());
        self.mailbox.wake();
        self.wake_watchdog();
    }
}

/// An id that follows from `id` alike on all ranks, and differs with each of `parts`.
pub(crate) fn derive_id(id: u64, parts: [u64; 2]) -> u64 {
    parts.into_iter().fold(id, entry::mix)
}
