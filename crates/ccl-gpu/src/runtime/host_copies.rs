//! Queues host work on device memory, by way of copies in pinned memory.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{RawStream, Result, Span, WorkOnCopies};

use crate::api::vendor::Vendor;
use crate::runtime::gpu::Gpu;
use crate::runtime::{StreamKey, stream_key};

/// The alignment of each copy, which suits every dtype.
const ALIGNMENT: usize = 64;

/// Work on copies that a graph does at each launch. It does not unwind.
pub(crate) type RepeatedWork = dyn Fn(&[Span]) + Send + Sync;

/// The pinned blocks that no thread is queueing work on. They are never freed, since that would wait
/// for the whole device.
#[derive(Default)]
struct Blocks(Mutex<Vec<Block>>);

struct Block {
    /// Its size is a power of two.
    memory: Span,
    /// The stream that used the block last. Later work on the same stream can use it at once.
    stream: StreamKey,
    /// Each piece of queued work holds a clone until its last copy is done.
    users: Arc<()>,
}

/// Does what [`Device::run_on_copies`](ccl_core::Device::run_on_copies) promises. After an error the
/// pinned block is leaked, since part of the work may be queued.
///
/// # Safety
///
/// `spans` and `stream` are of `gpu`, and stay alive and otherwise unused until the work is done.
pub(crate) unsafe fn run<V: Vendor>(
    gpu: &'static Gpu<V>,
    spans: &[Span],
    outputs: usize,
    work: WorkOnCopies,
    stream: RawStream,
) -> Result<()> {
    let end = places(spans).last().map_or(0, |place| place.end);
    let (bytes, blocks) = (end.max(4096).next_power_of_two(), gpu.state(Blocks::default));
    let key = stream_key(stream);
    let is_usable = |block: &mut Block| {
        block.memory.bytes >= bytes
            && (block.stream == key || Arc::get_mut(&mut block.users).is_some())
    };
    let found = lock(&blocks.0).extract_if(.., is_usable).next();
    let new_memory = || gpu.enter_relaxed(|it| Ok(Span { ptr: it.malloc_host(bytes)?, bytes }));
    let (memory, users) = match found {
        Some(block) => (block.memory, block.users),
        None => (new_memory()?, Arc::default()),
    };
    // SAFETY: the caller's promise, and the block is never freed.
    unsafe {
        between_copies(gpu, memory, spans, outputs, stream, |copies| {
            gpu.run_on_host(Box::new(move || work(&copies)), stream)
        })
    }?;
    let user = users.clone();
    // SAFETY: the stream is alive.
    unsafe { gpu.run_on_host(Box::new(move || drop(user)), stream) }?;
    lock(&blocks.0).push(Block { memory, stream: key, users });
    Ok(())
}

/// Does what [`run`] does on a stream that is being captured, with the copies in `memory`. The graph may
/// be launched at any time, so `work` is leaked.
///
/// # Safety
///
/// As for [`run`]. `memory` is pinned and never freed, has [room](room_for) for the copies, and is not used
/// by other work meanwhile.
pub(crate) unsafe fn capture<V: Vendor>(
    gpu: &Gpu<V>,
    memory: Span,
    spans: &[Span],
    outputs: usize,
    work: Box<RepeatedWork>,
    stream: RawStream,
) -> Result<()> {
    unsafe extern "C" fn run(data: *mut c_void) {
        // SAFETY: `data` is the pair that is leaked below.
        let (work, copies) = unsafe { &*data.cast::<(Box<RepeatedWork>, Vec<Span>)>() };
        work(copies);
    }
    // SAFETY: the caller's promise.
    unsafe {
        between_copies(gpu, memory, spans, outputs, stream, |copies| {
            let data = Box::into_raw(Box::new((work, copies)));
            gpu.enter(|vendor| vendor.call_host(run, data.cast(), stream))
        })
    }
}

/// Returns how many bytes hold the copies of so many `spans` of at most `bytes` each.
pub(crate) fn room_for(spans: usize, bytes: usize) -> usize {
    spans * bytes.next_multiple_of(ALIGNMENT)
}

/// Queues a copy of each of `spans` into `memory`, lets `queue_work` queue work on those copies, and
/// queues the copies back of the first `outputs`.
unsafe fn between_copies<V: Vendor>(
    gpu: &Gpu<V>,
    memory: Span,
    spans: &[Span],
    outputs: usize,
    stream: RawStream,
    queue_work: impl FnOnce(Vec<Span>) -> Result<()>,
) -> Result<()> {
    let copies = Vec::from_iter(places(spans).map(|place| memory.part(place)));
    let queue_copy = |from: &Span, to: &Span| {
        // SAFETY: both have that length; the caller keeps one alive, and the other is never freed.
        gpu.enter(|vendor| unsafe { vendor.copy(from.ptr, to.ptr, from.bytes, stream) })
    };
    spans.iter().zip(&copies).try_for_each(|(span, copy)| queue_copy(span, copy))?;
    queue_work(copies.clone())?;
    copies.iter().zip(&spans[..outputs]).try_for_each(|(copy, span)| queue_copy(copy, span))
}

/// Returns where in a block the copy of each span lies.
fn places(spans: &[Span]) -> impl Iterator<Item = Range<usize>> {
    spans.iter().scan(0, |end: &mut usize, span| {
        let start = end.next_multiple_of(ALIGNMENT);
        *end = start + span.bytes;
        Some(start..*end)
    })
}
