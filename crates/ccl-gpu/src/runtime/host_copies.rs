//! Queues host work on device memory, by way of copies in pinned memory.

use std::sync::{Arc, Mutex};

use ccl_core::sync::lock;
use ccl_core::{RawStream, Result, Span, WorkOnCopies};

use crate::api::vendor::Vendor;
use crate::runtime::gpu::Gpu;
use crate::runtime::{StreamKey, stream_key};

/// The alignment of each copy, which suits every dtype.
const ALIGNMENT: usize = 64;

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
    let mut end = 0;
    let place = |span: &Span| {
        let start = usize::next_multiple_of(end, ALIGNMENT);
        end = start + span.bytes;
        start..end
    };
    let places = Vec::from_iter(spans.iter().map(place));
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
    let copies = Vec::from_iter(places.into_iter().map(|place| memory.part(place)));
    let queue_copy = |from: &Span, to: &Span| {
        // SAFETY: both have that length; the caller keeps one alive, and the other is never freed.
        gpu.enter(|vendor| unsafe { vendor.copy(from.ptr, to.ptr, from.bytes, stream) })
    };
    spans.iter().zip(&copies).try_for_each(|(span, copy)| queue_copy(span, copy))?;
    let given = copies.clone();
    // SAFETY: the stream is alive.
    unsafe { gpu.run_on_host(Box::new(move || work(&given)), stream) }?;
    copies.iter().zip(&spans[..outputs]).try_for_each(|(copy, span)| queue_copy(copy, span))?;
    let user = users.clone();
    // SAFETY: as above.
    unsafe { gpu.run_on_host(Box::new(move || drop(user)), stream) }?;
    lock(&blocks.0).push(Block { memory, stream: key, users });
    Ok(())
}
