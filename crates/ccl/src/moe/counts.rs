//! The host's part in a dispatch without a capacity: learning the counts, and making room for them.

use std::time::Duration;

use ccl_core::Result;
use ccl_core::steps::{BadId, SUMMARY_HEAD, Traffic};

use super::arguments::MAX_TOKENS;
use super::slabs::KnownTraffic;
use super::{Dispatched, Handle, Moe};
use crate::comm::{Communicator, MoeCallId};
use crate::device::Event;

/// How long the host polls for the counts without sleeping. A GPU needs them for its next round.
const SPIN_TIMEOUT: Duration = Duration::from_millis(3);

/// All ranks' summaries, on the host. A summary says how many tokens a rank has for each expert.
pub(super) struct Counts<'a>(&'a Moe, Vec<u32>);

impl<'a> Counts<'a> {
    /// Waits for the summaries, which are there once `gathered` is complete.
    pub fn fetch(moe: &'a Moe, gathered: &Event) -> Result<Self> {
        if !moe.summaries.device().info().host_memory {
            gathered.spin(SPIN_TIMEOUT);
        }
        moe.summaries.to_vec().map(|words| Self(moe, words))
    }

    /// Refuses the dispatch, in the same way on all ranks, if any rank has a bad id.
    pub fn check(&self) -> Result<()> {
        let mut summaries = self.summaries().enumerate();
        summaries.try_for_each(|(rank, it)| BadId([it[1], it[2], it[3]]).check(rank))
    }

    /// Gives `output` the exact sizes. Returns whether that took new memory.
    pub fn apply(
        &self,
        comm: &Communicator,
        call_id: MoeCallId,
        output: &mut Dispatched,
    ) -> Result<bool> {
        let (moe, handle) = (self.0, &mut output.handle);
        let (mut counts, mut most) = (vec![0; moe.local_experts.len()], handle.tokens);
        for summary in self.summaries() {
            let theirs = &summary[SUMMARY_HEAD + moe.shape.first as usize..];
            counts.iter_mut().zip(theirs).for_each(|(count, &more)| *count += more as usize);
            most = most.max(MAX_TOKENS.min(summary[0] as usize));
        }
        let (chunk, alignment) = (moe.shape.chunk as usize, moe.shape.alignment as usize);
        handle.rounds = most.div_ceil(chunk);
        if moe.inbox.is_none() {
            handle.chunk = chunk.min(most);
            handle.known = Some(KnownTraffic::new(exchange_traffic(moe, comm, call_id, handle)?));
        }
        let rows = counts.iter().map(|count| count.next_multiple_of(alignment)).sum();
        output.host_counts = Some(counts);
        output.resize(moe, rows)
    }

    fn summaries(&self) -> impl Iterator<Item = &[u32]> {
        self.1.chunks(SUMMARY_HEAD + self.0.placement.len())
    }
}

/// Tells each rank what it is to get in each round. Returns the traffic that goes out, and the
/// traffic that comes in.
fn exchange_traffic(
    moe: &Moe,
    comm: &Communicator,
    call_id: MoeCallId,
    handle: &Handle,
) -> Result<[Vec<Traffic>; 2]> {
    let (world, rounds) = (comm.world_size(), handle.rounds);
    let mut sent = handle.sent_traffic(moe, 0, rounds).download::<u32>()?;
    sent.resize(2 * rounds * world, 0);
    let transposed = |words: &[u32], rows: usize, columns: usize| -> Vec<u32> {
        let pair = |index: usize| words.as_chunks::<2>().0[index % rows * columns + index / rows];
        (0..rows * columns).flat_map(pair).collect()
    };
    let received = comm.exchange_words(call_id, &transposed(&sent, rounds, world))?;
    Ok([sent, transposed(&received, world, rounds)].map(|words| {
        words.as_chunks().0.iter().map(|&[tokens, rows]| Traffic { tokens, rows }).collect()
    }))
}
