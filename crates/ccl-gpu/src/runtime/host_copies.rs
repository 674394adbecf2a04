//! Queues host work on device memory, by way of copies in pinned memory.

use std::sync::Mutex;

use ccl_core::sync::lock;
use ccl_core::{RawStream, Result, Span, WorkOnCopies};

use crate::api::vendor::Vendor;
use crate::runtime::gpu::Gpu;

/// The alignment of each copy, which suits every dtype.
const ALIGNMENT: usize = 64;

/// The pinned blocks that no stream is using. Their sizes are powers of two. They are never freed,
/// since that would wait for the whole device.
#[derive(Default)]
struct SpareBlocks(Mutex<Vec<Span>>);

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
    let (bytes, spares) = (end.max(4096).next_power_of_two(), gpu.state(SpareBlocks::default));
    let spare = lock(&spares.0).extract_if(.., |block| block.bytes == bytes).next();
    let block = match spare {
        Some(block) => block,
        None => Span { ptr: gpu.enter_relaxed(|vendor| vendor.malloc_host(bytes))?, bytes },
    };
    let copies = Vec::from_iter(places.into_iter().map(|place| block.part(place)));
    let queue_copy = |from: &Span, to: &Span| {
        // SAFETY: both have that length; the caller keeps one alive, and the other is never freed.
        gpu.enter(|vendor| unsafe { vendor.copy(from.ptr, to.ptr, from.bytes, stream) })
    };
    spans.iter().zip(&copies).try_for_each(|(span, copy)| queue_copy(span, copy))?;
    let given = copies.clone();
    // SAFETY: the stream is alive.
    unsafe { gpu.run_on_host(Box::new(move || work(&given)), stream) }?;
    copies.iter().zip(&spans[..outputs]).try_for_each(|(copy, span)| queue_copy(copy, span))?;
    // SAFETY: as above.
    unsafe { gpu.run_on_host(Box::new(move || lock(&spares.0).push(block)), stream) }
}
