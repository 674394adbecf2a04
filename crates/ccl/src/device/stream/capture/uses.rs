//! The memory that the calling thread's open captures have used.
//!
//! Captured work runs only at a launch. Work that the same thread does outside the capture would run
//! before it, against the order of the program, so it is refused if the two conflict.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicUsize, Ordering};

use ccl_core::{Result, bail};

use crate::device::{Access, RawBuffer, Region, RegionSet, Stream, StreamId, StreamMode};

/// The memory that one stream has used in a capture.
pub(crate) struct CapturedUses {
    stream: StreamId,
    /// In an engine's capture, an empty stream of ours that has joined it, and so captures until it
    /// ends. Nobody tells us of that end, and the engine's stream may be destroyed after it.
    probe: Option<Stream>,
    regions: RegionSet<()>,
}

/// How many [`CapturedUses`] all threads have. It orders nothing: a thread needs to see only its
/// own.
static COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The thread's uses. They have no destructor, since the driver may be gone when a thread ends.
    static ALL: RefCell<ManuallyDrop<Vec<CapturedUses>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

impl CapturedUses {
    /// Returns whether the calling thread may have captured uses. It is one load while no thread
    /// has.
    #[inline]
    pub fn exist() -> bool {
        COUNT.load(Ordering::Relaxed) > 0 && ALL.with_borrow(|all| !all.is_empty())
    }

    /// Begins to keep the uses of `stream`, which is being captured, unless that has been done.
    pub fn begin(stream: &Stream) -> Result<()> {
        Self::remove_if(Self::has_ended);
        let key = stream.id();
        if ALL.with_borrow(|all| all.iter().any(|it| it.stream == key)) {
            return Ok(());
        }
        let mut probe = None;
        if StreamMode::Captured(stream).is_engine_capture() {
            let probe = probe.insert(stream.device().new_stream()?);
            stream.fork(probe, || Ok(()))?.join()?;
        }
        let regions = RegionSet::default();
        ALL.with_borrow_mut(|all| all.push(Self { stream: key, probe, regions }));
        COUNT.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }

    /// Notes that work on `buffer` has been captured on `stream`.
    pub fn add(stream: &Stream, buffer: &RawBuffer, access: Access) {
        ALL.with_borrow_mut(|all| {
            if let Some(uses) = all.iter_mut().find(|it| it.stream == stream.id()) {
                uses.regions.add(Region::of(buffer.span, access), (), |_, _| true);
            }
        });
    }

    /// Forgets the uses of `stream`, which is leaving a capture of ours.
    pub(crate) fn end(stream: &Stream) {
        Self::remove_if(|uses| uses.stream == stream.id());
    }

    /// Fails if work on `buffer` outside the capture conflicts with a captured use.
    #[inline]
    pub fn refuse_conflict(buffer: &RawBuffer, access: Access) -> Result<()> {
        if Self::exist() && !buffer.is_empty() { Self::search(buffer, access) } else { Ok(()) }
    }

    #[cold]
    fn search(buffer: &RawBuffer, access: Access) -> Result<()> {
        Self::remove_if(Self::has_ended);
        let region = Region::of(buffer.span, access);
        let conflict = ALL.with_borrow(|all| {
            all.iter().flat_map(|it| it.regions.conflicts(region)).map(|it| it.1).max()
        });
        let Some(writes) = conflict else { return Ok(()) };
        let verb = if writes { "writes" } else { "reads" };
        bail!(
            "this thread is capturing work that {verb} the buffer, {buffer}, and that has not run; \
             use the buffer before the capture or after a launch, or make this part of the graph \
             with a call, a copy or, on the CPU, run_with on the captured stream"
        )
    }

    fn has_ended(&self) -> bool {
        self.probe.as_ref().is_some_and(|it| !matches!(it.mode(), Ok(StreamMode::Captured(_))))
    }

    fn remove_if(remove: impl Fn(&Self) -> bool) {
        ALL.with_borrow_mut(|all| {
            COUNT.fetch_sub(all.extract_if(.., |uses| remove(uses)).count(), Ordering::Relaxed);
            all.shrink_to_fit();
        });
    }
}
