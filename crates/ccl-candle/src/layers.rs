//! Tensor-parallel layers. Weights are `[outputs, inputs]`, as checkpoints store them, and the
//! ranks' shards may differ in size.

use candle_core::{D, DType, Module, Tensor};
use ccl::{Communicator, ReduceOp};

use crate::collectives::{all_gather_v, all_reduce};
use crate::error::{Result, invalid};

/// A linear layer of which each rank computes some outputs, from the whole input.
#[derive(Clone, Debug)]
pub struct ColumnParallel {
    weight: Tensor,
    bias: Option<Tensor>,
    /// The ranks and their numbers of outputs, if the outputs are gathered.
    gather: Option<(Communicator, Vec<usize>)>,
}

impl ColumnParallel {
    /// Takes this rank's shards of the weight and the bias, both split on axis 0.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        check_shapes(&weight, bias.as_ref())?;
        Ok(Self { weight, bias, gather: None })
    }

    /// Makes the layer return all ranks' outputs, in rank order. Every rank calls it.
    #[track_caller]
    pub fn gathered(self, comm: &Communicator) -> Result<Self> {
        let counts = comm.all_gather_values(&self.weight.dim(0)?)?;
        Ok(Self { gather: Some((comm.clone(), counts)), ..self })
    }

    /// Maps `[…, inputs]` to `[…, this rank's outputs]`, or to all outputs if they are gathered.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let own = add_bias(project(x, &self.weight)?, self.bias.as_ref())?;
        match &self.gather {
            Some((comm, counts)) => all_gather_v(comm, &own, D::Minus1, counts),
            None => Ok(own),
        }
    }
}

/// A linear layer of which each rank has some inputs, such as the outputs of a [`ColumnParallel`].
///
/// ```
/// use ccl_candle::candle_core::{DType, Device, Tensor};
/// use ccl_candle::{ColumnParallel, RowParallel};
///
/// fn mlp(comm: &ccl::Communicator) -> ccl_candle::Result<Vec<f32>> {
///     let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, &Device::Cpu);
///     // Each of the two ranks has 3 of the 6 hidden units.
///     let up = ColumnParallel::new(ones(&[3, 2])?, None)?;
///     let down = RowParallel::new(comm, ones(&[2, 3])?, None)?;
///     Ok(down.forward(&up.forward(&ones(&[2])?)?.relu()?)?.to_vec1()?)
/// }
/// let launch = ccl::launch().backend(ccl::Backend::cpu()).workers(2);
/// assert_eq!(launch.threads(|comm| Ok(mlp(comm)?))?, [[12.0; 2]; 2]);
/// # Ok::<(), ccl::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RowParallel {
    comm: Communicator,
    weight: Tensor,
    bias: Option<Tensor>,
}

impl RowParallel {
    /// Takes this rank's shard of the weight, split on axis 1, and the whole bias.
    pub fn new(comm: &Communicator, weight: Tensor, bias: Option<Tensor>) -> Result<Self> {
        check_shapes(&weight, bias.as_ref())?;
        Ok(Self { comm: comm.clone(), weight, bias })
    }

    /// Maps `[…, this rank's inputs]` to `[…, outputs]`, with one all-reduce.
    #[track_caller]
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let sum = all_reduce(&self.comm, &project(x, &self.weight)?, ReduceOp::Sum)?;
        add_bias(sum, self.bias.as_ref())
    }
}

/// An embedding table or an output head, of which each rank has a run of tokens.
#[derive(Clone, Debug)]
pub struct VocabParallel {
    comm: Communicator,
    weight: Tensor,
    counts: Vec<usize>,
}

impl VocabParallel {
    /// Takes this rank's shard of `[tokens, hidden]`, split on axis 0. Every rank calls it.
    #[track_caller]
    pub fn new(comm: &Communicator, weight: Tensor) -> Result<Self> {
        let counts = comm.all_gather_values(&weight.dims2()?.0)?;
        if let Some(rank) = counts.iter().position(|&count| count == 0) {
            return Err(invalid(format!("rank {rank} has no part of the vocabulary")));
        }
        Ok(Self { comm: comm.clone(), weight, counts })
    }

    /// Maps token ids `[…]` to `[…, hidden]`, with one all-reduce. The ids are checked on the host,
    /// so pass them on the CPU to spare a GPU the wait.
    #[track_caller]
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        if !ids.dtype().is_int() {
            return Err(invalid(format!("token ids are integers, not {:?}", ids.dtype())));
        }
        let tokens = |ranks: usize| self.counts[..ranks].iter().sum::<usize>() as i64;
        let own = tokens(self.comm.rank())..tokens(self.comm.rank() + 1);
        let vocabulary = 0..tokens(self.counts.len());
        let flat = ids.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?;
        if let Some(id) = flat.iter().find(|id| !vocabulary.contains(id)) {
            return Err(invalid(format!("token {id} is not in the vocabulary, {vocabulary:?}")));
        }
        let device = self.weight.device();
        let rows = flat.iter().map(|&id| id.clamp(own.start, own.end - 1) - own.start);
        let rows = self.weight.index_select(&Tensor::from_iter(rows, device)?, 0)?;
        let is_own = Tensor::from_iter(flat.iter().map(|id| u8::from(own.contains(id))), device)?;
        let is_own = is_own.unsqueeze(1)?.broadcast_as(rows.shape())?;
        let rows = is_own.where_cond(&rows, &rows.zeros_like()?)?;
        let shape = [ids.dims(), &[rows.dim(1)?]].concat();
        all_reduce(&self.comm, &rows.reshape(shape)?, ReduceOp::Sum)
    }

    /// Maps `[…, hidden]` to the logits of all tokens, with one all-gather.
    #[track_caller]
    pub fn logits(&self, x: &Tensor) -> Result<Tensor> {
        all_gather_v(&self.comm, &project(x, &self.weight)?, D::Minus1, &self.counts)
    }
}

macro_rules! modules {
    ($($layer:ty),*) => {$(
        impl Module for $layer {
            fn forward(&self, x: &Tensor) -> candle_core::Result<Tensor> {
                Ok(<$layer>::forward(self, x)?)
            }
        }
    )*};
}
modules!(ColumnParallel, RowParallel, VocabParallel);

fn check_shapes(weight: &Tensor, bias: Option<&Tensor>) -> Result<()> {
    let (outputs, _) = weight.dims2()?;
    match bias.map(Tensor::shape) {
        Some(bias) if bias.dims() != [outputs] => {
            Err(invalid(format!("a bias {bias:?} does not fit a weight {:?}", weight.shape())))
        }
        _ => Ok(()),
    }
}

/// Multiplies `x` by the transpose of `weight`, as one matrix product whatever the leading
/// dimensions.
fn project(x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let inputs = x.dim(D::Minus1)?;
    let leading = &x.dims()[..x.rank() - 1];
    let product = x.reshape((leading.iter().product::<usize>(), inputs))?.matmul(&weight.t()?)?;
    Ok(product.reshape([leading, &[weight.dim(0)?]].concat())?)
}

fn add_bias(x: Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    Ok(match bias {
        Some(bias) => x.broadcast_add(bias)?,
        None => x,
    })
}
