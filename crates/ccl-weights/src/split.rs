//! How one axis is divided among ranks.

use std::ops::Range;

use ccl::Result;
use ccl_core::ensure;
use serde::{Deserialize, Serialize};

/// A division of an axis into units, of which each rank gets a run.
///
/// If the ranks do not divide the units, the first ranks get one more. Fewer units than ranks is an
/// error, except for KV heads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Split(Units);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Units {
    Blocks(usize),
    QueryHeads { heads: usize, kv_heads: usize },
    KvHeads(usize),
    Fused(Vec<(usize, Split)>),
}

impl Split {
    /// Splits into single rows or columns.
    pub fn even() -> Self {
        Self::blocks(1)
    }

    /// Splits into blocks of `size`, of which the last may be short. Scales with one entry for each
    /// block follow their blocks under [`even`](Self::even).
    pub fn blocks(size: usize) -> Self {
        Self(Units::Blocks(size))
    }

    /// Splits into `count` heads, or other units that are all the same size.
    pub fn heads(count: usize) -> Self {
        Self::query_heads(count, count)
    }

    /// Splits the query heads of grouped-query attention. Each goes to a rank that has its KV head
    /// under [`kv_heads`](Self::kv_heads), and a rank's KV heads all serve equally many of its
    /// query heads.
    pub fn query_heads(heads: usize, kv_heads: usize) -> Self {
        Self(Units::QueryHeads { heads, kv_heads })
    }

    /// Splits into `count` KV heads. Where ranks outnumber them, each is replicated on a run of
    /// ranks.
    pub fn kv_heads(count: usize) -> Self {
        Self(Units::KvHeads(count))
    }

    /// Splits segments that lie end to end, such as Q, K and V, each with its length and its own
    /// split. A rank gets its part of each, in the same order.
    pub fn fused(segments: impl IntoIterator<Item = (usize, Split)>) -> Self {
        Self(Units::Fused(segments.into_iter().collect()))
    }

    /// Returns what `rank` gets of an axis of `len`: one range, or one for each fused segment.
    ///
    /// ```
    /// use ccl_weights::Split;
    ///
    /// let gate_and_up = Split::fused([(10, Split::even()), (10, Split::even())]);
    /// assert_eq!(gate_and_up.ranges(20, 1, 4)?, [3..6, 13..16]);
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn ranges(&self, len: usize, rank: usize, world_size: usize) -> Result<Vec<Range<usize>>> {
        check_rank(rank, world_size)?;
        let too_few = format_args!("cannot be split over {world_size} ranks; use fewer");
        let (units, size) = match self.0 {
            Units::Blocks(size) => {
                ensure!(size > 0, "a block cannot have the size 0");
                let count = len.div_ceil(size);
                ensure!(count >= world_size, "a length of {len} in units of {size} {too_few}");
                (share(count, rank, world_size), size)
            }
            Units::KvHeads(count) => {
                let size = head_size(len, count)?;
                (kv_share(count, rank, world_size), size)
            }
            Units::QueryHeads { heads, kv_heads } => {
                let (size, is_even) = (head_size(len, heads)?, heads.is_multiple_of(kv_heads));
                ensure!(is_even, "{kv_heads} KV heads do not divide {heads} query heads");
                ensure!(heads >= world_size, "{heads} heads {too_few}");
                (query_share(heads, kv_heads, rank, world_size), size)
            }
            Units::Fused(ref segments) => return fused(segments, len, rank, world_size),
        };
        let range = units.start * size..units.end.saturating_mul(size).min(len);
        Ok(vec![range])
    }

    /// Returns how much each rank gets of an axis of `len`, as the variable-count collectives take
    /// it.
    pub fn counts(&self, len: usize, world_size: usize) -> Result<Vec<usize>> {
        let count = |rank| Ok(self.ranges(len, rank, world_size)?.iter().map(Range::len).sum());
        (0..world_size).map(count).collect()
    }
}

pub(crate) fn check_rank(rank: usize, world_size: usize) -> Result<()> {
    ensure!(rank < world_size, "there is no rank {rank} among {world_size}");
    Ok(())
}

/// Divides `count` things into `parts` runs, the longer runs first, and returns the `part`th.
fn share(count: usize, part: usize, parts: usize) -> Range<usize> {
    let start = |part: usize| part * (count / parts) + part.min(count % parts);
    start(part)..start(part + 1)
}

fn kv_share(kv_heads: usize, rank: usize, world_size: usize) -> Range<usize> {
    if world_size <= kv_heads {
        return share(kv_heads, rank, world_size);
    }
    let head = (0..kv_heads).take_while(|&h| share(world_size, h, kv_heads).end <= rank).count();
    head..head + 1
}

fn query_share(heads: usize, kv_heads: usize, rank: usize, world_size: usize) -> Range<usize> {
    let (kv, group) = (kv_share(kv_heads, rank, world_size), heads / kv_heads);
    if world_size <= kv_heads {
        return kv.start * group..kv.end * group;
    }
    let holders = share(world_size, kv.start, kv_heads);
    let own = share(group, rank - holders.start, holders.len());
    kv.start * group + own.start..kv.start * group + own.end
}

fn head_size(len: usize, heads: usize) -> Result<usize> {
    ensure!(heads > 0 && len.is_multiple_of(heads), "a length of {len} is not {heads} equal heads");
    Ok(len / heads)
}

fn fused(
    segments: &[(usize, Split)],
    len: usize,
    rank: usize,
    world_size: usize,
) -> Result<Vec<Range<usize>>> {
    let lengths: Vec<_> = segments.iter().map(|segment| segment.0).collect();
    let total = lengths.iter().try_fold(0usize, |sum, &length| sum.checked_add(length));
    ensure!(total == Some(len), "the segments {lengths:?} do not add up to {len}");
    let (mut all, mut start) = (Vec::new(), 0);
    for (length, split) in segments {
        let ranges = split.ranges(*length, rank, world_size)?;
        all.extend(ranges.iter().map(|range| start + range.start..start + range.end));
        start += length;
    }
    Ok(all)
}
