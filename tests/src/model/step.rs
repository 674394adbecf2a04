//! One operation as all ranks see it, and where each element of its output comes from.

use std::ops::Range;

use ccl::{DType, ReduceOp};

use super::{Memory, reference};

/// Which operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "named after the methods of `Communicator`")]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    ReduceScatterV,
    Broadcast,
    AllGather,
    AllGatherV,
    Scatter,
    Gather,
    AllToAll,
    AllToAllV,
    /// A batch in which each rank sends to the rank `root` places on, and receives likewise.
    Ring,
}

/// An operation and its arguments.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// Which operation.
    pub kind: Kind,
    /// Whether it is the form with one buffer.
    pub in_place: bool,
    /// The type of the elements.
    pub dtype: DType,
    /// The operator, if it reduces.
    pub op: ReduceOp,
    /// The root, if it has one.
    pub root: usize,
    /// The elements that one rank sends another. In the uneven forms a third of the counts are
    /// zero and the rest lie from here to two more.
    pub count: usize,
    /// What holds the elements.
    pub memory: Memory,
    /// How many elements the buffers start past an aligned address.
    pub offset: usize,
    /// Chooses the values, the uneven counts and the factors.
    pub seed: u64,
}

/// Part of an output: elements of one rank's input or, without a rank, the reduction of all.
pub(super) type Source = (Option<usize>, Range<usize>);

use Kind::*;

impl Step {
    /// A sum of f32 in `ccl` buffers, out of place, with root 0.
    pub fn new(kind: Kind, count: usize) -> Self {
        let (dtype, op, memory) = (DType::F32, ReduceOp::Sum, Memory::Buffer);
        Self { kind, in_place: false, dtype, op, root: 0, count, memory, offset: 0, seed: 0 }
    }

    /// Every operation in each of its forms.
    pub fn every_form(count: usize) -> impl Iterator<Item = Self> + Clone {
        let reducing = [AllReduce, Reduce, ReduceScatter, ReduceScatterV];
        let moving = [Broadcast, AllGather, AllGatherV, Scatter, Gather, AllToAll, AllToAllV, Ring];
        let steps = reducing.into_iter().chain(moving).map(move |kind| Self::new(kind, count));
        let steps = steps.flat_map(|step| [step, Self { in_place: true, ..step }]);
        steps.filter(|step| !(step.in_place && matches!(step.kind, AllToAllV | Ring)))
    }

    /// Whether `op` matters.
    pub fn reduces(&self) -> bool {
        matches!(self.kind, AllReduce | Reduce | ReduceScatter | ReduceScatterV)
    }

    /// Whether `root` matters.
    pub fn is_rooted(&self) -> bool {
        matches!(self.kind, Reduce | Broadcast | Scatter | Gather | Ring)
    }

    /// Whether the contract allows it.
    pub fn is_defined(&self) -> bool {
        !self.reduces() || reference::is_defined(self.dtype, self.op)
    }

    /// Whether the input has a part for each rank.
    pub fn scatters(&self) -> bool {
        matches!(self.kind, ReduceScatter | ReduceScatterV | Scatter | AllToAll | AllToAllV)
    }

    /// Whether the output has a part from each rank.
    pub fn gathers(&self) -> bool {
        matches!(self.kind, AllGather | AllGatherV | Gather | AllToAll | AllToAllV)
    }

    /// Whether `rank` gives the factor of a pre-multiplied sum as an element in memory, and not as a number.
    pub(super) fn has_factor_in_memory(&self, rank: usize) -> bool {
        (self.seed >> (16 + rank % 32)) & 1 == 1
    }

    /// The factor of `rank`, as [`reference::reduce_with`] takes it. A number has more digits than most
    /// dtypes hold.
    pub(super) fn factor(&self, rank: usize) -> u64 {
        let sample = |dtype| reference::sample(dtype, !self.seed, rank, 0);
        if !reference::is_float(self.dtype) {
            return sample(self.dtype);
        } else if !self.has_factor_in_memory(rank) {
            return sample(DType::F64);
        }
        let element = reference::encode(self.dtype, f64::from_bits(sample(DType::F64)));
        reference::decode(self.dtype, element).to_bits()
    }

    /// How many elements rank `from` has for rank `to`.
    pub(super) fn count_between(&self, from: usize, to: usize) -> usize {
        let pair = match self.kind {
            AllGatherV => from,
            ReduceScatterV => to,
            AllToAllV => from + 2 * to + from * to,
            _ => return self.count,
        };
        let turn = pair + (self.seed % 9) as usize;
        if turn.is_multiple_of(3) || self.count == 0 { 0 } else { self.count + turn / 2 % 3 }
    }

    /// What makes up the output of `rank`, in order; nothing if it receives nothing.
    pub(super) fn sources(&self, rank: usize, world: usize) -> Vec<Source> {
        let part_of = |from: usize| {
            let before = (0..rank).filter(|_| self.scatters());
            let start: usize = before.map(|to| self.count_between(from, to)).sum();
            start..start + self.count_between(from, rank)
        };
        let from = |from: usize| (Some(from), part_of(from));
        match self.kind {
            Reduce | Gather if rank != self.root => Vec::new(),
            Ring => vec![from((rank + world - self.root) % world)],
            Broadcast | Scatter => vec![from(self.root)],
            _ if self.reduces() => vec![(None, part_of(rank))],
            _ => (0..world).map(from).collect(),
        }
    }
}
