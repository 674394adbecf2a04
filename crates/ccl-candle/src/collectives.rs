//! The collectives. Along a dimension, the ranks' parts travel end to end in one flat tensor.

use candle_core::shape::Dim;
use candle_core::{DType, Device, Shape, Tensor};
use ccl::{Communicator, ReduceOp};

use crate::error::{Result, invalid};
use crate::memory::{Input, Output, ordered};

/// Returns the reduction of all ranks' tensors.
#[track_caller]
pub fn all_reduce(comm: &Communicator, x: &Tensor, op: ReduceOp) -> Result<Tensor> {
    let (comm, x) = (ordered(comm, x.device())?, x.contiguous()?);
    let mut output = Output::like(&x, x.shape())?;
    comm.all_reduce_into(&Input::new(&x).raw()?, &mut output.raw()?, op)?;
    Ok(output.finish())
}

/// Returns the reduction of all ranks' tensors on `root`, and `None` on the other ranks.
#[track_caller]
pub fn reduce(
    comm: &Communicator,
    x: &Tensor,
    op: ReduceOp,
    root: usize,
) -> Result<Option<Tensor>> {
    let (comm, x) = (ordered(comm, x.device())?, x.contiguous()?);
    let is_root = comm.rank() == root;
    let mut output = Output::like(&x, if is_root { x.dims() } else { &[0] })?;
    comm.reduce_into(&Input::new(&x).raw()?, &mut output.raw()?, op, root)?;
    Ok(is_root.then(|| output.finish()))
}

/// Returns the tensor of `root`. On the other ranks only the shape and the dtype of `x` matter.
#[track_caller]
pub fn broadcast(comm: &Communicator, x: &Tensor, root: usize) -> Result<Tensor> {
    let (comm, x) = (ordered(comm, x.device())?, x.contiguous()?);
    let mut output = Output::like(&x, x.shape())?;
    comm.broadcast_into(&Input::new(&x).raw()?, &mut output.raw()?, root)?;
    Ok(output.finish())
}

/// Returns all ranks' tensors, concatenated along `dim` in rank order.
#[track_caller]
pub fn all_gather(comm: &Communicator, x: &Tensor, dim: impl Dim) -> Result<Tensor> {
    let dim = dim.to_index(x.shape(), "all_gather")?;
    all_gather_v(comm, x, dim, &vec![x.dims()[dim]; comm.world_size()])
}

/// Does a variable-count [`all_gather`], in which the tensor of rank `r` has the length `counts[r]`
/// along `dim`.
#[track_caller]
pub fn all_gather_v(
    comm: &Communicator,
    x: &Tensor,
    dim: impl Dim,
    counts: &[usize],
) -> Result<Tensor> {
    let (comm, x) = (ordered(comm, x.device())?, x.contiguous()?);
    let parts = Parts::new(&comm, x.shape(), dim, counts)?;
    parts.require(&x, counts[comm.rank()])?;
    let (input, mut output) = (Input::new(&x), Output::like(&x, parts.whole())?);
    match parts.variable_counts() {
        None => comm.all_gather(&input.raw()?, &mut output.raw()?)?,
        Some(elements) => comm.all_gather_v(&input.raw()?, &mut output.raw()?, &elements)?,
    }
    parts.join(output.finish())
}

/// Returns all ranks' tensors on `root`, concatenated along `dim` in rank order, and `None` on the
/// other ranks.
#[track_caller]
pub fn gather(
    comm: &Communicator,
    x: &Tensor,
    dim: impl Dim,
    root: usize,
) -> Result<Option<Tensor>> {
    let (comm, x) = (ordered(comm, x.device())?, x.contiguous()?);
    let (parts, is_root) = (Parts::copies(&comm, x.shape(), dim)?, comm.rank() == root);
    let mut output = Output::like(&x, if is_root { parts.whole() } else { 0.into() })?;
    comm.gather(&Input::new(&x).raw()?, &mut output.raw()?, root)?;
    is_root.then(|| parts.join(output.finish())).transpose()
}

/// Reduces all ranks' tensors, splits the result into equal parts along `dim`, and returns this
/// rank's part.
#[track_caller]
pub fn reduce_scatter(
    comm: &Communicator,
    x: &Tensor,
    dim: impl Dim,
    op: ReduceOp,
) -> Result<Tensor> {
    let parts = Parts::equal(comm, x.shape(), dim)?;
    reduce_scatter_v(comm, x, parts.dim, &parts.counts, op)
}

/// Does a variable-count [`reduce_scatter`], in which the part of rank `r` has the length
/// `counts[r]`.
#[track_caller]
pub fn reduce_scatter_v(
    comm: &Communicator,
    x: &Tensor,
    dim: impl Dim,
    counts: &[usize],
    op: ReduceOp,
) -> Result<Tensor> {
    let (comm, parts) = (ordered(comm, x.device())?, Parts::new(comm, x.shape(), dim, counts)?);
    let cut = parts.cut(x)?;
    let (input, mut output) = (Input::new(&cut), Output::like(x, parts.of(comm.rank()))?);
    match parts.variable_counts() {
        None => comm.reduce_scatter(&input.raw()?, &mut output.raw()?, op)?,
        Some(elements) => {
            comm.reduce_scatter_v(&input.raw()?, &mut output.raw()?, &elements, op)?
        }
    }
    Ok(output.finish())
}

/// Splits the tensor of `root` into equal parts along `dim`, and returns this rank's part. On the
/// other ranks only the shape and the dtype of `x` matter, so a broadcast scalar will do.
#[track_caller]
pub fn scatter(comm: &Communicator, x: &Tensor, dim: impl Dim, root: usize) -> Result<Tensor> {
    let (comm, parts) = (ordered(comm, x.device())?, Parts::equal(comm, x.shape(), dim)?);
    let cut = if comm.rank() == root { parts.cut(x)? } else { Output::like(x, 0)?.finish() };
    let mut output = Output::like(x, parts.of(comm.rank()))?;
    comm.scatter(&Input::new(&cut).raw()?, &mut output.raw()?, root)?;
    Ok(output.finish())
}

/// Sends rank `r` the `r`th of equal parts along `split_dim`, and joins what arrives along
/// `join_dim` in rank order.
#[track_caller]
pub fn all_to_all(
    comm: &Communicator,
    x: &Tensor,
    split_dim: impl Dim,
    join_dim: impl Dim,
) -> Result<Tensor> {
    let (comm, sent) = (ordered(comm, x.device())?, Parts::equal(comm, x.shape(), split_dim)?);
    let received = Parts::copies(&comm, &sent.of(comm.rank()), join_dim)?;
    let mut output = Output::like(x, received.whole())?;
    comm.all_to_all(&Input::new(&sent.cut(x)?).raw()?, &mut output.raw()?)?;
    received.join(output.finish())
}

/// Sends `x` to `peer`. It may wait for the peer's [`recv`].
#[track_caller]
pub fn send(comm: &Communicator, x: &Tensor, peer: usize) -> Result<()> {
    Ok(ordered(comm, x.device())?.send(&Input::new(&x.contiguous()?).raw()?, peer)?)
}

/// Receives the next tensor from `peer`.
#[track_caller]
pub fn recv(
    comm: &Communicator,
    shape: impl Into<Shape>,
    dtype: DType,
    device: &Device,
    peer: usize,
) -> Result<Tensor> {
    let mut output = Output::new(shape, dtype, device)?;
    ordered(comm, device)?.recv(&mut output.raw()?, peer)?;
    Ok(output.finish())
}

/// A tensor cut along `dim` into one part for each rank.
struct Parts {
    /// The dimensions of every part, except that the entry for `dim` is ignored.
    dims: Vec<usize>,
    dim: usize,
    counts: Vec<usize>,
}

impl Parts {
    fn new(comm: &Communicator, shape: &Shape, dim: impl Dim, counts: &[usize]) -> Result<Self> {
        let (dim, ranks) = (dim.to_index(shape, "a collective")?, comm.world_size());
        if counts.len() != ranks {
            return Err(invalid(format!("the counts {counts:?} are not for {ranks} ranks")));
        }
        let mut factors = shape.dims().iter().enumerate().filter(|(index, _)| *index != dim);
        let total = counts.iter().try_fold(0usize, |sum, &count| sum.checked_add(count));
        total
            .and_then(|total| factors.try_fold(total, |n, (_, &len)| n.checked_mul(len)))
            .ok_or_else(|| invalid(format!("the counts {counts:?} are more than memory holds")))?;
        Ok(Self { dims: shape.dims().to_vec(), dim, counts: counts.to_vec() })
    }

    /// Splits a tensor of this shape into equal parts.
    fn equal(comm: &Communicator, shape: &Shape, dim: impl Dim) -> Result<Self> {
        let (dim, ranks) = (dim.to_index(shape, "a collective")?, comm.world_size());
        let len = shape.dims()[dim];
        if !len.is_multiple_of(ranks) {
            let message = format!("dimension {dim} of {shape:?} is not {ranks} equal parts");
            return Err(invalid(message));
        }
        Self::new(comm, shape, dim, &vec![len / ranks; ranks])
    }

    /// Describes parts that all have this shape.
    fn copies(comm: &Communicator, shape: &Shape, dim: impl Dim) -> Result<Self> {
        let dim = dim.to_index(shape, "a collective")?;
        Self::new(comm, shape, dim, &vec![shape.dims()[dim]; comm.world_size()])
    }

    fn with_length(&self, len: usize) -> Shape {
        let mut dims = self.dims.clone();
        dims[self.dim] = len;
        dims.into()
    }

    fn of(&self, rank: usize) -> Shape {
        self.with_length(self.counts[rank])
    }

    fn whole(&self) -> Shape {
        self.with_length(self.counts.iter().sum())
    }

    /// Returns the number of elements in each part, unless all parts have the same size.
    fn variable_counts(&self) -> Option<Vec<usize>> {
        let differ = self.counts.iter().any(|&count| count != self.counts[0]);
        differ.then(|| (0..self.counts.len()).map(|rank| self.of(rank).elem_count()).collect())
    }

    fn require(&self, x: &Tensor, len: usize) -> Result<()> {
        let Self { dim, counts, .. } = self;
        if x.dims()[*dim] != len {
            let shape = x.shape();
            let message =
                format!("the counts {counts:?} need {len} in dimension {dim} of {shape:?}");
            return Err(invalid(message));
        }
        Ok(())
    }

    /// Returns whether the parts already lie end to end in the whole tensor.
    fn are_in_order(&self) -> bool {
        let outer: usize = self.dims[..self.dim].iter().product();
        outer == 1 || self.counts.len() == 1 || self.whole().elem_count() == 0
    }

    /// Returns the rank and the start along `dim` of each part that is not empty.
    fn starts(&self) -> impl Iterator<Item = (usize, usize)> {
        let starts =
            self.counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)));
        starts.enumerate().filter(|&(rank, _)| self.counts[rank] > 0)
    }

    /// Lays the parts of `whole` end to end.
    fn cut(&self, whole: &Tensor) -> Result<Tensor> {
        self.require(whole, self.counts.iter().sum())?;
        if self.are_in_order() {
            return Ok(whole.contiguous()?);
        }
        let part = |(rank, start)| whole.narrow(self.dim, start, self.counts[rank])?.flatten_all();
        Ok(Tensor::cat(&self.starts().map(part).collect::<Result<Vec<_>, _>>()?, 0)?
            .contiguous()?)
    }

    /// Undoes [`cut`](Self::cut), for a tensor that already has the shape of the whole.
    fn join(&self, cut: Tensor) -> Result<Tensor> {
        if self.are_in_order() {
            return Ok(cut);
        }
        let (flat, slice) = (cut.flatten_all()?, self.with_length(1).elem_count());
        let part = |(rank, start): (usize, usize)| {
            flat.narrow(0, start * slice, self.counts[rank] * slice)?.reshape(self.of(rank))
        };
        Ok(Tensor::cat(&self.starts().map(part).collect::<Result<Vec<_>, _>>()?, self.dim)?)
    }
}
