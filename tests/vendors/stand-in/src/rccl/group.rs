//! Groups, and the launch of their operations. A call outside a group is a group of one.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;

use super::comm::{ABORTED, Comm, LAG};
use super::op::{Kind, Op};
use super::*;

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> Status {
    call("ncclGroupStart", None, |_| {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> Status {
    const FUNCTION: &str = "ncclGroupEnd";
    let result = GROUP.with_borrow_mut(|group| {
        require(group.depth > 0, INVALID_USAGE, "no group is open")?;
        group.depth -= 1;
        let fault = entry::fault(FUNCTION, group.ops.first().map(|op| op.comm.rank as i32));
        let result = match (fault, group.ops.first_mut()) {
            (None | Some(Fault::Error(_)), _) => injected(FUNCTION, fault),
            (Some(Fault::Hang), Some(op)) => op.comm.suffer(fault),
            (Some(Fault::Hang), None) => entry::hang(),
            (_, op) => {
                op.into_iter().for_each(|op| op.fault = fault);
                Ok(())
            }
        };
        group.proceed(result)
    });
    report(FUNCTION, result)
}

/// Adds an operation to this thread's group. A refused one fails the group, and a non-blocking
/// communicator too.
pub(super) fn add(comm: &Comm, op: Result<Op>) -> Result {
    let op = comm.check_usable().and_then(|()| {
        if let (false, Err(Failure::Misuse(status, _))) = (comm.blocking, &op) {
            comm.state.update(|state| state.status = *status);
        }
        let op = op?;
        let user = comm.state.update(|state| *state.user.get_or_insert(this_thread()));
        require(user == this_thread(), INVALID_USAGE, "another thread is using the communicator")?;
        Ok(op)
    });
    GROUP.with_borrow_mut(|group| {
        let added = op.map(|op| group.ops.push(op));
        group.proceed(added)
    })
}

/// Does `job` when this thread's group ends, or now if none is open.
pub(super) fn defer(job: impl FnOnce() -> Result + 'static) -> Result {
    GROUP.with_borrow_mut(|group| {
        group.jobs.push(Box::new(job));
        group.proceed(Ok(()))
    })
}

pub(super) fn this_thread() -> Handle {
    thread_local!(static THREAD: Handle = entry::new_handle());
    THREAD.with(|thread| *thread)
}

#[derive(Default)]
struct Group {
    depth: usize,
    ops: Vec<Op>,
    jobs: Vec<Box<dyn FnOnce() -> Result>>,
    failed: Option<Status>,
}

thread_local!(static GROUP: RefCell<Group> = RefCell::default());

impl Group {
    /// Notes the outcome of a call, and launches the operations if no group is open any more.
    fn proceed(&mut self, outcome: Result) -> Result {
        if self.depth > 0 {
            if let Err(Failure::Status(status) | Failure::Misuse(status, _)) = outcome {
                self.failed = Some(status);
            }
            return outcome;
        }
        let Self { ops, jobs, failed, .. } = std::mem::take(self);
        let launch = Launch::new(ops);
        let comms = launch.comms.clone();
        let result = outcome
            .and(failed.map_or(Ok(()), |status| Err(Failure::Status(status))))
            .and_then(|()| jobs.into_iter().map(|job| job()).fold(Ok(()), Result::and))
            .and_then(|()| launch.start());
        comms.iter().for_each(|comm| comm.state.update(|state| state.user = None));
        result
    }
}

/// Operations that make progress together.
struct Launch {
    ops: Vec<Op>,
    /// In the order in which they are locked.
    comms: Vec<Arc<Comm>>,
}

impl Launch {
    fn new(ops: Vec<Op>) -> Self {
        let mut comms: Vec<_> = ops.iter().map(|op| op.comm.clone()).collect();
        comms.sort_by_key(|comm| comm.handle);
        comms.dedup_by_key(|comm| comm.handle);
        comms.iter().for_each(|comm| comm.state.update(|state| state.launches += 1));
        Self { ops, comms }
    }

    /// A first call waits for its peers to make theirs: in the background if it may not block.
    fn start(self) -> Result {
        let Some(first) = self.ops.first() else { return Ok(()) };
        let blocking = first.comm.blocking;
        let alike = self.comms.iter().all(|comm| comm.blocking == blocking);
        require(alike, INVALID_ARGUMENT, "blocking and non-blocking communicators in one group")?;
        let alike = self.ops.iter().all(|op| op.captured == first.captured);
        require(alike, INVALID_USAGE, "captured and uncaptured streams in one group")?;
        for comm in &self.comms {
            let to_self = |kind| {
                let ops = self.ops.iter().filter(move |op| op.comm.handle == comm.handle);
                ops.filter(move |op| op.kind == kind && op.peer == comm.rank).map(|op| op.bytes)
            };
            let matched = to_self(Kind::Send).eq(to_self(Kind::Recv));
            require(matched, INVALID_USAGE, "a send to self and its receive must share a group")?;
        }

        let new = |op: &Op| (op.comm.clone(), op.new_connections());
        let new: Vec<_> = self.ops.iter().map(new).filter(|(_, new)| !new.is_empty()).collect();
        if new.is_empty() {
            return self.enqueue();
        }
        let comms = self.comms.clone();
        let connect_and_enqueue = move || {
            let all = || new.iter().flat_map(|(comm, new)| new.iter().map(|to| (&comm.mail, *to)));
            all().for_each(|(mail, (peer, channel, _))| mail.post(peer, channel, &[]));
            let answered =
                all().all(|(mail, (peer, _, channel))| mail.take(peer, channel).is_some());
            if answered { self.enqueue() } else { Err(ABORTED) }
        };
        if blocking {
            return connect_and_enqueue();
        }
        comms.iter().for_each(|comm| comm.state.update(|state| state.status = IN_PROGRESS));
        thread::spawn(move || {
            thread::sleep(LAG);
            let status = report("a non-blocking call", connect_and_enqueue());
            comms.iter().for_each(|comm| comm.settle(status));
        });
        Err(Failure::Status(IN_PROGRESS))
    }

    /// As in the real library, a communicator's launches run in order, whatever their streams.
    fn enqueue(self) -> Result {
        let mut streams: Vec<_> = self.ops.iter().map(|op| op.stream).collect();
        streams.sort_unstable();
        streams.dedup();
        let comms = self.comms.clone();
        let earlier: Vec<_> = comms.iter().map(|c| c.state.read(|s| s.last.clone())).collect();
        let work = Arc::new(move || {
            earlier.iter().for_each(|position| position.wait());
            self.run();
        });
        if let Some(end) = from_hip((HIP.launch)(&streams, work), UNHANDLED_HIP_ERROR)? {
            comms.iter().for_each(|comm| comm.state.update(|state| state.last = end.clone()));
        }
        Ok(())
    }

    /// Posting never waits for a peer, so the operations of one pass cannot deadlock.
    fn run(&self) {
        let _running: Vec<_> = self.comms.iter().map(|comm| comm.running.lock()).collect();
        for pass in self.passes().values() {
            let live = pass.iter().filter(|op| op.comm.suffer(op.fault).is_ok());
            live.for_each(|op| op.post());
            for op in pass {
                op.complete();
            }
        }
    }

    /// As in the real library, a second send to a peer waits for the first receive, and so on.
    fn passes(&self) -> BTreeMap<usize, Vec<&Op>> {
        let (mut passes, mut counts) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for op in &self.ops {
            let mut pass = 0;
            if matches!(op.kind, Kind::Send | Kind::Recv) {
                let count = counts.entry((op.comm.handle, op.kind == Kind::Send, op.peer));
                pass = *count.and_modify(|it| *it += 1).or_default();
            }
            passes.entry(pass).or_default().push(op);
        }
        passes
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        self.comms.iter().for_each(|comm| comm.state.update(|state| state.launches -= 1));
    }
}
