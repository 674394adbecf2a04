//! The ordered reduction, which passes through the workspace a chunk at a time. The library moves one
//! chunk from each rank, and then the [`Reducer`] reduces the chunks in rank order.

use std::ops::Range;

use ccl_core::{Op, OpKind, RawFactor, Result, Span};

use crate::api::vendor::Vendor;
use crate::comm::handle::Handle;
use crate::comm::library_calls::{CommInfo, LibraryCalls, piece};
use crate::comm::reducer::{FactorRecord, Reducer, Shards};
use crate::kernels::PACK;

/// While all ranks' inputs together are within this size, every rank reduces the whole of an
/// all-reduce, which saves a second exchange.
const MAX_UNSHARDED_BYTES: usize = 64 << 10;

/// One rank's part in a reduction that is being queued.
pub(crate) struct OrderedReduce<'a, V: Vendor> {
    pub calls: LibraryCalls<'a, V>,
    pub reducer: &'a Reducer<V>,
    /// The part of the workspace that has a slot for each rank. With one rank it is empty.
    pub staging: Span,
    pub op: &'a Op<'a>,
    pub is_captured: bool,
}

/// Queues one reduction for all the `ranks` of a communicator that this thread drives, which is mostly
/// one. They take each step together, since the library may wait for all of them before it returns.
///
/// # Safety
///
/// As for `Collectives::enqueue`. `handles` are the communicators of the batch.
pub(crate) unsafe fn queue<V: Vendor>(
    ranks: &[OrderedReduce<V>],
    handles: &[&Handle],
) -> Result<()> {
    let group = |calls: &dyn Fn(&OrderedReduce<V>) -> Result<()>| {
        let all = || ranks.iter().try_for_each(calls).map(|()| false);
        Handle::call(handles, || handles[0].library.group(all))
    };
    // SAFETY: the caller's promise, and `group` runs within `Handle::call`.
    unsafe {
        for step in 0..ranks.iter().map(OrderedReduce::steps).max().unwrap_or(0) {
            if step == 0 {
                ranks.iter().try_for_each(|rank| rank.write_factor())?;
            }
            group(&|rank| rank.exchange_terms(step))?;
            ranks.iter().try_for_each(|rank| rank.reduce(step))?;
        }
        if ranks.iter().any(OrderedReduce::is_sharded) {
            group(&|rank| rank.exchange_results())?;
        }
    }
    Ok(())
}

impl<V: Vendor> OrderedReduce<'_, V> {
    /// Queues the writing of this rank's factor into its own slot, from where it is sent.
    unsafe fn write_factor(&self) -> Result<()> {
        let LibraryCalls { gpu, info, stream, .. } = self.calls;
        let Some(factor) = self.op.factor.filter(|_| info.world_size > 1) else { return Ok(()) };
        let record = self.record(info.rank).ptr;
        // SAFETY: the words are those of the record, and the caller vouches for the element.
        gpu.enter(|vendor| unsafe {
            let write = |at: usize, word: u32| vendor.fill(record.add(at), word, 1, stream);
            match factor {
                RawFactor::Bits(bits) => {
                    write(0, bits as u32)?;
                    write(4, (bits >> 32) as u32)?;
                }
                RawFactor::Element(element) => {
                    vendor.copy(element, record, self.op.signature.dtype.size(), stream)?;
                }
            }
            let is_element = matches!(factor, RawFactor::Element(_));
            write(std::mem::offset_of!(FactorRecord, is_element), is_element.into())
        })
    }

    /// Within a group, sends each peer a chunk of the shard that it reduces. The factor goes before the
    /// first chunk, and stays in the peer's workspace for the others.
    unsafe fn exchange_terms(&self, step: usize) -> Result<()> {
        let rank = self.calls.info.rank;
        let (records, bytes) =
            (|peer| (self.record(rank), self.record(peer)), self.chunk(rank, step).len());
        let terms = |peer| {
            let start = self.record_bytes();
            (self.op.input.part(self.chunk(peer, step)), self.slot(peer).part(start..start + bytes))
        };
        // SAFETY: the caller's promise, for parts of the operation and of the workspace.
        unsafe {
            if step == 0 && self.op.factor.is_some() {
                self.calls.exchange_with_peers(records)?;
            }
            self.calls.exchange_with_peers(terms)
        }
    }

    /// Queues the reduction of the chunks that have arrived.
    unsafe fn reduce(&self, step: usize) -> Result<()> {
        let LibraryCalls { info, stream, .. } = self.calls;
        let (op, chunk) = (self.op, self.chunk(info.rank, step));
        let Some(reduce) = op.signature.reduce.filter(|_| !chunk.is_empty()) else { return Ok(()) };
        // The output of an all-reduce is laid out as its input, and any other holds this rank's shard.
        let skipped = if self.is_sharded() { 0 } else { self.shard(info.rank).start };
        let shards = Shards {
            dtype: op.signature.dtype,
            op: reduce,
            factor: op.factor,
            input: op.input.part(chunk.clone()),
            output: op.output.part(chunk.start - skipped..chunk.end - skipped),
            staging: self.staging,
            info,
        };
        // SAFETY: the caller's promise, for parts of the operation and of the workspace.
        unsafe { self.reducer.queue(shards, stream, self.is_captured) }
    }

    /// Within a group, sends each peer the shard that this rank has reduced, and receives the peer's.
    unsafe fn exchange_results(&self) -> Result<()> {
        if !self.is_sharded() {
            return Ok(());
        }
        let result = |rank| self.op.output.part(self.shard(rank));
        // SAFETY: the caller's promise, for parts of the output.
        unsafe {
            self.calls.exchange_with_peers(|peer| (result(self.calls.info.rank), result(peer)))
        }
    }

    /// Returns whether this is an all-reduce of which each rank reduces only a shard.
    fn is_sharded(&self) -> bool {
        self.op.signature.kind == OpKind::AllReduce
            && self.op.input.bytes * self.calls.info.world_size > MAX_UNSHARDED_BYTES
    }

    /// Returns the range of every rank's input that the rank `reducer` reduces.
    fn shard(&self, reducer: usize) -> Range<usize> {
        let (bytes, CommInfo { rank, world_size, .. }) = (self.op.input.bytes, self.calls.info);
        let share = bytes.div_ceil(world_size).next_multiple_of(PACK);
        match self.is_sharded() {
            true => piece(0..bytes, reducer * share, share),
            false => self.op.sent_to(rank, reducer),
        }
    }

    /// Returns the part of that shard that is reduced in `step`.
    fn chunk(&self, reducer: usize, step: usize) -> Range<usize> {
        piece(self.shard(reducer), step * self.chunk_bytes(), self.chunk_bytes())
    }

    fn steps(&self) -> usize {
        let lengths = (0..self.calls.info.world_size).map(|reducer| self.shard(reducer).len());
        lengths.max().unwrap_or(0).div_ceil(self.chunk_bytes())
    }

    fn chunk_bytes(&self) -> usize {
        self.calls.info.chunk - self.record_bytes()
    }

    fn record_bytes(&self) -> usize {
        FactorRecord::bytes_for(self.op.factor)
    }

    fn record(&self, rank: usize) -> Span {
        self.slot(rank).part(0..self.record_bytes())
    }

    fn slot(&self, rank: usize) -> Span {
        self.staging.part(rank * self.calls.info.chunk..(rank + 1) * self.calls.info.chunk)
    }
}
