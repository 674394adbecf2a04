//! Communicators: their making, their state and their end.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::{Arc, Once};
use std::thread;
use std::time::Duration;

use super::mail::{Channel, Mailbox};
use super::op::Connection;
use super::premul::PreMulSum;
use super::*;
use crate::entry::{Watched, new_handle};
use crate::hip::stream::StreamPosition;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as of 2.26; later releases only add fields.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: u32,
    pub version: u32,
    pub blocking: i32,
    pub cluster_size: i32,
    pub min_ctas: i32,
    pub max_ctas: i32,
    pub net_name: usize,
    pub split_share: i32,
    /// Before 2.26 this is padding.
    pub traffic_class: i32,
}

pub const UNSET: i32 = i32::MIN;

pub(super) struct Comm {
    pub handle: Handle,
    /// The name in its unique id.
    job: String,
    pub rank: usize,
    pub size: usize,
    pub device: i32,
    pub blocking: bool,
    /// Whether the first collective still has to connect the ranks.
    pub connects_late: bool,
    pub mail: Arc<Mailbox>,
    pub state: Watched<State>,
    /// Held by the launch that is running: a communicator runs one at a time.
    pub running: Mutex<()>,
}

#[derive(Default)]
pub(super) struct State {
    /// What `ncclCommGetAsyncError` reports.
    pub status: Status,
    /// The thread whose call or open group is using the communicator.
    pub user: Option<Handle>,
    /// The end of the latest launch outside a graph.
    pub last: StreamPosition,
    /// Launches that are queued, running or held by a graph.
    pub launches: usize,
    pub connected: HashSet<Connection>,
    pub finalized: bool,
    pub windows: Vec<Range<usize>>,
    pub operators: BTreeMap<i32, PreMulSum>,
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: Out<UniqueId>) -> Status {
    call("ncclGetUniqueId", None, |_| {
        // The name ends the id, so that one cut short is noticed.
        let name = format!("{JOB_PREFIX}{:016x}", RandomState::new().hash_one(std::process::id()));
        put(id, UniqueId(format!("{name:>128}").into_bytes().try_into().unwrap()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRank(
    comm: Out<Handle>,
    size: i32,
    id: UniqueId,
    rank: i32,
) -> Status {
    call("ncclCommInitRank", Some(rank), |fault| init(comm, size, id, rank, true, fault))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRankConfig(
    comm: Out<Handle>,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: Option<&Config>,
) -> Status {
    call("ncclCommInitRankConfig", Some(rank), |fault| {
        config.map_or(Ok(()), Config::check)?;
        init(comm, size, id, rank, config.is_none_or(|config| config.blocking != 0), fault)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(comm: Handle, status: Out<Status>) -> Status {
    call_on("ncclCommGetAsyncError", comm, |comm, _| put(status, comm.state.read(|s| s.status)))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommFinalize(comm: Handle) -> Status {
    call_on("ncclCommFinalize", comm, |comm, fault| {
        comm.check_usable()?;
        comm.state.update(|state| state.finalized = true);
        comm.perform(move |comm| {
            comm.suffer(fault)?;
            comm.state.read(|state| state.last.clone()).wait();
            Ok(())
        })
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(comm: Handle) -> Status {
    call_on("ncclCommDestroy", comm, |comm, fault| {
        comm.check_ready()?;
        comm.suffer(fault)?;
        comm.retire()?;
        comm.wait_for_launches();
        comm.mail.close();
        comm.reclaim();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(comm: Handle) -> Status {
    call_on("ncclCommAbort", comm, |comm, _| {
        comm.mail.close();
        let comm = comm.clone();
        let free = move || {
            comm.retire()?;
            comm.wait_for_launches();
            comm.reclaim();
            Ok(())
        };
        if release() >= 22200 { group::defer(free) } else { free() }
    })
}

/// Counts the communicators whose resources have not been freed. The real library has no such call.
#[unsafe(no_mangle)]
pub extern "C" fn standInCommunicators() -> usize {
    UNFREED.lock().unwrap().values().map(|ranks| ranks.devices.len()).sum()
}

/// Runs the body of an exported function that takes a communicator.
pub(super) fn call_on(
    function: &str,
    comm: Handle,
    body: impl FnOnce(&Arc<Comm>, Option<Fault>) -> Result,
) -> Status {
    let comm = COMMS.lock().unwrap().get(&comm).cloned().ok_or(NO_COMM);
    let result = comm.and_then(|comm| {
        let fault = entry::fault(function, Some(comm.rank as i32));
        if fault == Some(Fault::Hang) {
            comm.suffer(fault)?;
        }
        injected(function, fault).and_then(|()| body(&comm, fault))
    });
    report(function, result)
}

pub(super) const ABORTED: Failure = Failure::Status(INTERNAL_ERROR);

/// How long a non-blocking communicator stays in progress at least, so that not waiting shows.
pub(super) const LAG: Duration = Duration::from_millis(2);

const JOB_PREFIX: &str = "ccl-stand-in-";
const NO_COMM: Failure = Failure::Misuse(INVALID_ARGUMENT, "not a live communicator");
static COMMS: Mutex<BTreeMap<Handle, Arc<Comm>>> = Mutex::new(BTreeMap::new());
static UNFREED: Mutex<BTreeMap<String, LocalRanks>> = Mutex::new(BTreeMap::new());

/// The ranks of one job in this process.
#[derive(Default)]
struct LocalRanks {
    devices: Vec<i32>,
    /// How many of them have been destroyed or aborted.
    ended: usize,
}

fn init(
    out: Out<Handle>,
    size: i32,
    id: UniqueId,
    rank: i32,
    blocking: bool,
    fault: Option<Fault>,
) -> Result {
    require((0..size).contains(&rank), INVALID_ARGUMENT, "the rank is out of range")?;
    let job = str::from_utf8(&id.0).unwrap_or_default().trim_start();
    require(job.starts_with(JOB_PREFIX), INVALID_ARGUMENT, "not an id from ncclGetUniqueId")?;
    require(kernels::are_loaded(), UNHANDLED_HIP_ERROR, "HIP has not found the library's kernels")?;
    load_configuration();
    let handle = new_handle();
    put(out, handle)?;
    let (rank, size) = (rank as usize, size as usize);
    let mail = Mailbox::open(job, rank).map_err(|error| match error.kind() {
        std::io::ErrorKind::AddrInUse => Failure::Misuse(INVALID_USAGE, "the rank is taken"),
        _ => Failure::Status(SYSTEM_ERROR),
    })?;
    let (device, state, running) = ((HIP.current_device)(), Watched::default(), Mutex::default());
    let connects_late = release() >= 22200 && setting("NCCL_RUNTIME_CONNECT", 1) != 0;
    let comm = Arc::new(Comm {
        handle,
        job: job.to_owned(),
        rank,
        size,
        device,
        blocking,
        connects_late,
        mail,
        state,
        running,
    });
    COMMS.lock().unwrap().insert(handle, comm.clone());
    UNFREED.lock().unwrap().entry(job.to_owned()).or_default().devices.push(device);

    // Read once by each loaded copy, as in the real library.
    static HOST: LazyLock<String> = LazyLock::new(|| env::var("NCCL_HOSTID").unwrap_or_default());
    let gpu = format!("{}/{device}", *HOST);
    group::defer(move || {
        comm.perform(move |comm| comm.suffer(fault).and_then(|()| comm.meet(&gpu)))
    })
}

/// Copies the file's settings into the environment, once, where that does not have them.
fn load_configuration() {
    static LOADED: Once = Once::new();
    LOADED.call_once(|| {
        let text =
            env::var_os("NCCL_CONF_FILE").and_then(|file| std::fs::read_to_string(file).ok());
        for (name, value) in
            text.iter().flat_map(|it| it.lines()).filter_map(|it| it.split_once('='))
        {
            let [name, value] = [name, value].map(|text| CString::new(text).unwrap());
            // SAFETY: both are C strings. The real library takes the same risk with other threads.
            unsafe { libc::setenv(name.as_ptr(), value.as_ptr(), 0) };
        }
    });
}

impl Config {
    fn check(&self) -> Result {
        let initialised = self.magic == 0xcafe_beef
            && (size_of::<Self>()..=128).contains(&self.size)
            && self.version >= 21400;
        require(initialised, INVALID_ARGUMENT, "the config lacks NCCL_CONFIG_INITIALIZER")?;
        let flags = [self.blocking, self.split_share].iter().all(|f| matches!(*f, UNSET | 0 | 1));
        let ctas = [self.min_ctas, self.max_ctas].iter().all(|n| matches!(*n, UNSET | 1..));
        // Later releases ignore the field in an older config, but 2.26 hands it to the network.
        let is_stray =
            release() / 100 == 226 && self.version < 22600 && self.traffic_class != UNSET;
        require(!is_stray, INVALID_ARGUMENT, "the config's padding is taken for a traffic class")?;
        let valid = flags && ctas && matches!(self.cluster_size, UNSET | 0..);
        require(valid, INVALID_ARGUMENT, "a field of the config is out of range")
    }
}

impl Comm {
    /// Refuses to queue work on a communicator that is busy, failed or finalized.
    pub fn check_usable(&self) -> Result {
        self.check_ready()?;
        require(!self.state.read(|s| s.finalized), INVALID_ARGUMENT, "it was finalized")
    }

    /// Does nothing unless there is a fault, which lasts until the communicator is aborted.
    pub fn suffer(&self, fault: Option<Fault>) -> Result {
        let Some(fault) = fault else { return Ok(()) };
        if let Fault::Async(code) | Fault::Quit(code) = fault {
            remember("injected asynchronous fault".into());
            self.state.update(|state| state.status = code.unwrap_or(REMOTE_ERROR));
        }
        if let Fault::Quit(_) = fault {
            thread::sleep(Duration::from_millis(500));
            self.mail.close();
        }
        self.mail.wait_until_closed();
        Err(ABORTED)
    }

    pub fn window_offset(&self, address: usize) -> Option<usize> {
        let window = |state: &State| state.windows.iter().find(|it| it.contains(&address)).cloned();
        self.state.read(window).map(|window| address - window.start)
    }

    /// Ends `IN_PROGRESS`, unless an error already has.
    pub fn settle(&self, status: Status) {
        self.state.update(|state| {
            if state.status == IN_PROGRESS {
                state.status = status;
            }
        });
    }

    fn check_ready(&self) -> Result {
        if self.mail.is_closed() {
            return Err(ABORTED);
        }
        let (status, user) = self.state.read(|state| (state.status, state.user));
        let free = user.is_none_or(|user| user == group::this_thread());
        require(free, INVALID_USAGE, "another thread is using the communicator")?;
        require(status != IN_PROGRESS, INVALID_ARGUMENT, "the communicator is still in progress")?;
        if status == 0 { Ok(()) } else { Err(Failure::Status(status)) }
    }

    /// Does `job` now, or in the background if the communicator is non-blocking.
    fn perform(self: &Arc<Self>, job: impl FnOnce(&Self) -> Result + Send + 'static) -> Result {
        if self.blocking {
            return job(self);
        }
        self.state.update(|state| state.status = IN_PROGRESS);
        let comm = self.clone();
        thread::spawn(move || {
            thread::sleep(LAG);
            comm.settle(report("a non-blocking call", job(&comm)));
        });
        Err(Failure::Status(IN_PROGRESS))
    }

    /// Waits for every rank. A greeting is lost if its addressee is not there yet, so each one
    /// that arrives is answered.
    fn meet(&self, gpu: &str) -> Result {
        let hello = format!("{} {gpu}", self.size);
        (0..self.size).for_each(|peer| self.mail.post(peer, Channel::Hello, hello.as_bytes()));
        let mut greetings = HashSet::new();
        for peer in 0..self.size {
            greetings.insert(self.mail.take(peer, Channel::Hello).ok_or(ABORTED)?);
            self.mail.post(peer, Channel::Hello, hello.as_bytes());
        }
        let size = format!("{} ", self.size);
        let agreed = greetings.iter().all(|greeting| greeting.starts_with(size.as_bytes()));
        require(agreed, INVALID_USAGE, "the ranks disagree on their number")?;
        require(greetings.len() == self.size, INVALID_USAGE, "duplicate GPU detected")
    }

    fn retire(&self) -> Result {
        COMMS.lock().unwrap().remove(&self.handle).map(drop).ok_or(NO_COMM)
    }

    /// The process's last rank frees the memory of all its ranks, which waits for their devices.
    fn reclaim(&self) {
        let mut unfreed = UNFREED.lock().unwrap();
        let Some(ranks) = unfreed.get_mut(&self.job) else { return };
        ranks.ended += 1;
        if ranks.ended == ranks.devices.len() {
            let devices = ranks.devices.clone();
            drop(unfreed);
            devices.into_iter().for_each(HIP.wait_for_device);
            UNFREED.lock().unwrap().remove(&self.job);
        }
    }

    /// Like the real library, this includes waiting for graphs to be destroyed.
    fn wait_for_launches(&self) {
        self.state.wait(|state| (state.launches == 0).then_some(()));
    }
}
