//! Regions of memory, and which uses of them conflict.

use std::collections::BTreeMap;
use std::ops::Range;

use ccl_core::Span;
use smallvec::SmallVec;

/// How work uses memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// The work replaces every byte, and reads none.
    Write,
    /// The work reads and writes.
    Update,
}

/// A range of addresses that some work reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Region {
    pub start: usize,
    pub end: usize,
    pub writes: bool,
}

/// For each address, the last work that wrote it and the work that has read it since. A `T` stands
/// for one piece of work.
///
/// The set is exact: it never joins two regions into a larger one. A query or an update takes time in
/// proportion to the number of regions that it touches, and the logarithm of the others.
pub(crate) struct RegionSet<T> {
    /// The segments do not overlap. The key is a segment's first address.
    segments: BTreeMap<usize, Segment<T>>,
}

#[derive(Clone)]
struct Segment<T> {
    end: usize,
    writer: Option<T>,
    readers: SmallVec<[T; 1]>,
}

impl Region {
    #[inline]
    pub fn new(addresses: Range<usize>, writes: bool) -> Self {
        Self { start: addresses.start, end: addresses.end, writes }
    }

    #[inline]
    pub fn of(span: Span, access: Access) -> Self {
        Self::new(span.addresses(), access != Access::Read)
    }

    /// Returns whether the two have an address in common, and at least one writes.
    #[inline]
    pub fn conflicts_with(self, other: Self) -> bool {
        (self.writes || other.writes) && self.start.max(other.start) < self.end.min(other.end)
    }

    /// Sorts `regions`, and returns the label of one that conflicts with another. It allocates nothing.
    pub fn find_conflict<T: Copy + Ord>(regions: &mut [(Self, T)]) -> Option<T> {
        regions.sort_unstable();
        // These are the earlier reader and the earlier writer that reach furthest.
        let mut furthest = [Self::new(0..0, false); 2];
        for &(region, label) in &*regions {
            if furthest.iter().any(|earlier| earlier.conflicts_with(region)) {
                return Some(label);
            }
            let earlier = &mut furthest[usize::from(region.writes)];
            if region.end > earlier.end {
                *earlier = region;
            }
        }
        None
    }
}

impl<T> Default for RegionSet<T> {
    fn default() -> Self {
        Self { segments: BTreeMap::new() }
    }
}

impl<T: Clone> RegionSet<T> {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// Returns the work that conflicts with `region`, each with whether it writes. Work that covers
    /// several segments is returned once for each.
    #[inline]
    pub fn conflicts(&self, region: Region) -> impl Iterator<Item = (&T, bool)> {
        let before_end = self.segments.range(..region.end).rev().map(|(_, segment)| segment);
        let overlapping =
            before_end.take_while(move |segment| region.start < segment.end.min(region.end));
        overlapping.flat_map(move |segment| {
            let readers = if region.writes { &segment.readers[..] } else { &[] };
            let writer = segment.writer.iter().map(|writer| (writer, true));
            writer.chain(readers.iter().map(|reader| (reader, false)))
        })
    }

    /// Returns all work in the set.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.segments.values().flat_map(|segment| segment.writer.iter().chain(&segment.readers))
    }

    /// Returns how many separate ranges of addresses have work.
    pub fn regions(&self) -> usize {
        self.segments.len()
    }

    /// Adds `work` on `region`, and returns in how many places it has joined other readers.
    ///
    /// A writer replaces all earlier work on its addresses, so it must be ordered after that work. A
    /// reader is added only if `absorb` returns false for each earlier reader.
    #[inline]
    pub fn add(&mut self, region: Region, work: T, absorb: impl Fn(&mut T, &T) -> bool) -> usize {
        match self.segments.get_mut(&region.start).filter(|segment| segment.end == region.end) {
            Some(segment) => segment.add(region.writes, work, &absorb).into(),
            None => self.add_across_segments(region, work, &absorb),
        }
    }

    /// Forgets all work on `addresses`.
    pub fn clear(&mut self, addresses: Range<usize>) {
        self.split_at(addresses.start);
        self.split_at(addresses.end);
        while let Some((&start, _)) = self.segments.range(addresses.clone()).next() {
            self.segments.remove(&start);
        }
    }

    /// Keeps only the work for which `keep`, given the work and whether it writes, returns true.
    pub fn retain(&mut self, mut keep: impl FnMut(&T, bool) -> bool) {
        self.segments.retain(|_, segment| {
            segment.writer.take_if(|writer| !keep(writer, true));
            segment.readers.retain(|reader| keep(reader, false));
            segment.writer.is_some() || !segment.readers.is_empty()
        });
    }

    #[inline(never)]
    fn add_across_segments(
        &mut self,
        region: Region,
        work: T,
        absorb: &impl Fn(&mut T, &T) -> bool,
    ) -> usize {
        let Region { mut start, end, writes } = region;
        if start == end {
            return 0;
        } else if writes {
            self.clear(start..end);
        } else {
            self.split_at(start);
            self.split_at(end);
        }
        let mut joined = 0;
        while start < end {
            let gap_end = self.segments.range(start..end).next().map_or(end, |(&next, _)| next);
            let empty = || Segment { end: gap_end, writer: None, readers: SmallVec::new() };
            let segment = self.segments.entry(start).or_insert_with(empty);
            joined += usize::from(segment.add(writes, work.clone(), absorb));
            start = segment.end;
        }
        joined
    }

    /// Divides the segment that has addresses on both sides of `address`, if there is one.
    fn split_at(&mut self, address: usize) {
        let before = self.segments.range_mut(..address).next_back();
        if let Some((_, segment)) = before.filter(|(_, segment)| segment.end > address) {
            let rest = segment.clone();
            segment.end = address;
            self.segments.insert(address, rest);
        }
    }
}

impl<T> Segment<T> {
    /// Returns whether the segment has gained a reader beside another.
    #[inline]
    fn add(&mut self, writes: bool, work: T, absorb: &impl Fn(&mut T, &T) -> bool) -> bool {
        if writes {
            self.writer = Some(work);
            self.readers.clear();
            return false;
        }
        let is_new = !self.readers.iter_mut().any(|reader| absorb(reader, &work));
        if is_new {
            self.readers.push(work);
        }
        is_new && self.readers.len() > 1
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn random_region(random: &mut fastrand::Rng, size: usize) -> Region {
        let start = random.usize(..size);
        Region::new(start..random.usize(start..=size.min(start + 12)), random.bool())
    }

    #[test]
    fn a_set_agrees_with_a_record_of_each_address() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut set = RegionSet::default();
            let mut addresses = vec![BTreeSet::<(u32, bool)>::new(); 40];
            for work in 0..60 {
                let region = random_region(&mut random, addresses.len());
                let touched = &mut addresses[region.start..region.end];
                let expected = touched.iter().flatten().filter(|it| it.1 || region.writes);
                let found = set.conflicts(region).map(|(&work, writes)| (work, writes));
                assert_eq!(BTreeSet::from_iter(found), expected.copied().collect(), "seed {seed}");
                match random.u8(..10) {
                    0 => {
                        set.clear(region.start..region.end);
                        touched.iter_mut().for_each(BTreeSet::clear);
                    }
                    1 => {
                        set.retain(|work, _| work % 3 != 0);
                        addresses.iter_mut().for_each(|all| all.retain(|it| it.0 % 3 != 0));
                    }
                    _ => {
                        set.add(region, work, |_, _| false);
                        for all in touched {
                            all.retain(|_| !region.writes);
                            all.insert((work, region.writes));
                        }
                    }
                }
                assert_eq!(set.is_empty(), addresses.iter().all(BTreeSet::is_empty));
            }
        }
    }

    #[test]
    fn repeated_work_on_the_same_regions_does_not_grow_a_set() {
        let mut set = RegionSet::default();
        let regions = [Region::new(0..8, true), Region::new(0..8, false), Region::new(8..9, false)];
        for region in regions.repeat(3) {
            assert_eq!(set.add(region, (), |_, _| true), 0);
        }
        assert_eq!((set.regions(), set.values().count()), (2, 3));
        assert_eq!(set.add(Region::new(4..9, false), (), |_, _| false), 2);
    }

    #[test]
    fn a_conflict_is_found_exactly_if_some_pair_has_one() {
        let mut random = fastrand::Rng::with_seed(0);
        let mut outcomes = BTreeSet::new();
        for _ in 0..2000 {
            let regions = Vec::from_iter((0..4).map(|at| (random_region(&mut random, 50), at)));
            let has_conflict = |&(region, at): &(Region, usize)| {
                regions.iter().any(|&(other, its)| at != its && region.conflicts_with(other))
            };
            let found = Region::find_conflict(&mut regions.clone());
            assert_eq!(found.is_some(), regions.iter().any(has_conflict), "{regions:?}");
            assert!(found.is_none_or(|at| has_conflict(&regions[at])));
            outcomes.insert(found.is_some());
        }
        assert_eq!(outcomes.len(), 2);
    }
}
