//! `CCL_TRACE`: calls and spans are bracketed with timed marks, which a thread turns into a file.

mod clock;
mod collector;
pub mod format;

use std::borrow::Cow;
use std::fs::{self, File};
use std::panic::Location;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex, Weak};
use std::time::Duration;

use ccl_core::sync::lock;
use ccl_core::{Call, Error, OpKind, Result, Signature};

use crate::device::stream::{Mark, Queue, Track};
use crate::{Device, sys};
use collector::Collector;
use format::{Group, Header, Preamble};

/// One rank's trace. Dropping it completes the file.
pub(crate) struct Tracer(Arc<Inbox>);

/// One communicator's way into its rank's trace.
pub(crate) struct Probe {
    pub tracer: Arc<Tracer>,
    group: Arc<Group>,
}

/// What a slice of the trace shows.
pub(crate) enum Subject {
    Call(Signature),
    /// With the number of its operations.
    Batch(usize),
    /// With whether it holds a call that [`is_joint`].
    Launch(bool),
    Span(Cow<'static, str>),
}

/// A slice whose marks may not be complete yet.
pub(crate) struct Entry {
    pub track: Track,
    pub marks: [Mark; 2],
    pub subject: Subject,
    pub site: &'static Location<'static>,
    pub place: Option<Place>,
}

/// A communicator, and a sequence number there.
type Place = (Arc<Group>, u64);

#[derive(Default)]
struct Inbox {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    /// How many more the collector holds.
    taken: usize,
    dropped: u64,
    closing: bool,
    closed: bool,
}

/// The most entries that may be unwritten. Later ones are counted and dropped.
const CAPACITY: usize = 1 << 16;
/// How long a rank's end waits for its file.
const CLOSING: Duration = Duration::from_secs(5);

static OPEN: Mutex<Vec<Weak<Inbox>>> = Mutex::new(Vec::new());
/// The process that has their collectors, which a forked child is not. It orders nothing.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Completes every trace, as the process exits. A GPU backend has this done before its driver is
/// shut down.
pub(crate) extern "C" fn close_all() {
    if PROCESS.load(Ordering::Relaxed) == std::process::id() {
        let open = lock(&OPEN).clone();
        open.iter().filter_map(Weak::upgrade).for_each(|inbox| inbox.close());
    }
}

impl Tracer {
    /// Runs `enqueue` between two timed marks, unless `queue` is being captured. A mark that cannot
    /// be made costs the slice, and never the call.
    pub fn around(
        &self,
        queue: Queue,
        (subject, site, place): (Subject, &'static Location<'static>, Option<Place>),
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let start = queue.stamp();
        let result = enqueue();
        match (start, queue.stamp()) {
            (Ok(Some(start)), Ok(Some(end))) => {
                self.add(Entry { track: queue.track(), marks: [start, end], subject, site, place });
            }
            (Ok(None), _) => {}
            _ => lock(&self.0.state).dropped += 1,
        }
        result
    }

    pub fn add(&self, entry: Entry) {
        let mut state = lock(&self.0.state);
        if state.closed || state.entries.len() + state.taken >= CAPACITY {
            state.dropped += 1;
            return;
        }
        state.entries.push(entry);
        if state.entries.len() == CAPACITY / 4 {
            self.0.changed.notify_all();
        }
    }

    fn start(folder: &Path, device: &Device, header: &Header) -> Result<Arc<Self>> {
        let name = format!("{}-rank{}.{}", header.job, header.rank, format::EXTENSION);
        let file = fs::create_dir_all(folder).and_then(|()| File::create_new(folder.join(name)));
        let file = file.map_err(|e| Error::io(format_args!("cannot write in {folder:?}"), e))?;
        let (collector, inbox) = (Collector::new(file, device, header)?, Arc::<Inbox>::default());
        let (thread, shared) = (std::thread::Builder::new(), inbox.clone());
        thread.name("ccl trace".to_owned()).spawn(move || collector.run(&shared))?;
        inbox.close_at_exit();
        let tracer = Arc::new(Self(inbox));
        device.set_tracer(&tracer);
        Ok(tracer)
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Inbox {
    /// Has the collector complete the file, and waits for that.
    fn close(&self) {
        let mut state = lock(&self.state);
        state.closing = true;
        self.changed.notify_all();
        drop(self.changed.wait_timeout_while(state, CLOSING, |state| !state.closed));
    }

    /// Completes the file even if the process exits without dropping its communicators.
    fn close_at_exit(self: &Arc<Self>) {
        let mut open = lock(&OPEN);
        if PROCESS.swap(std::process::id(), Ordering::Relaxed) != std::process::id() {
            open.clear();
            sys::at_exit(close_all);
        }
        open.retain(|inbox| inbox.strong_count() > 0);
        open.push(Arc::downgrade(self));
    }
}

impl Probe {
    /// That of a job's first communicator, if `CCL_TRACE` is set. It starts the rank's trace.
    pub fn first(
        device: &Device,
        name: &str,
        id: u64,
        (rank, world_size): (usize, usize),
    ) -> Result<Option<Self>> {
        let Some(folder) = crate::config::var("CCL_TRACE") else { return Ok(None) };
        let header = Header {
            preamble: Preamble { format: format::FORMAT.to_owned(), version: format::VERSION },
            job: format!("{id:016x}"),
            rank,
            world_size,
            host: sys::host_name(),
            device: format!("{device:?}"),
        };
        let tracer = Tracer::start(folder.as_ref(), device, &header);
        Ok(Some(Self::new(tracer.map_err(|error| error.context("CCL_TRACE"))?, name, id)))
    }

    /// As [`Tracer::around`], for `calls` whose first is on this communicator and on `queue`.
    #[cold]
    pub fn around(
        &self,
        queue: Queue,
        calls: &[Call],
        enqueue: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let subject = match calls {
            [call] => Subject::Call(call.op.signature),
            _ => Subject::Batch(calls.len()),
        };
        self.tracer.around(queue, (subject, calls[0].site, Some(self.place(calls[0].seq))), enqueue)
    }

    /// That of another communicator of this rank.
    pub fn sibling(&self, name: &str, id: u64) -> Self {
        Self::new(self.tracer.clone(), name, id)
    }

    /// The place of this communicator's call `seq`.
    pub fn place(&self, seq: u64) -> Place {
        (self.group.clone(), seq)
    }

    fn new(tracer: Arc<Tracer>, name: &str, id: u64) -> Self {
        let name = collector::clipped(name).to_owned();
        Self { tracer, group: Arc::new(Group { name, id: format!("{id:016x}") }) }
    }
}

/// Whether every rank needs something of every other, so that they all finish at about one time.
pub(crate) fn is_joint(call: &Signature) -> bool {
    use OpKind::*;
    let exchanges = matches!(call.kind, AllReduce | AllGather | ReduceScatter | AllToAll);
    call.kind == Barrier || exchanges && call.count > 0
}
