//! Choosing each token's experts by their scores.

use ccl_core::steps::{Kind, MAX_TOP_K, Shape};
use ccl_core::{DType, Result, ensure};

use super::arguments::{Argument, FLOATS, IDS, check_range, routing_shape, run_step, step};
use crate::device::{AsBuffer, AsBufferMut, RawBuffer, RawBufferMut, Stream};

/// Gives each token the ids of its best experts, best first, and their weights.
///
/// Of equal scores the lower id wins, and so does the lower of equal groups. A NaN is below every
/// number.
///
/// ```
/// let stream = ccl::Device::open("cpu")?.new_stream()?;
/// let (mut ids, mut weights) = ([0; 2], [0.0f32; 2]);
/// let router = ccl::moe::Router::new(4, 2).normalize(true);
/// router.route(&stream, &[1.0f32, 0.5, 3.0, 1.0], &mut ids, &mut weights)?;
/// assert_eq!((ids, weights), ([2, 0], [0.75, 0.25]));
/// # Ok::<(), ccl::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Router {
    experts: usize,
    top_k: usize,
    groups: usize,
    kept_groups: usize,
    group_top: usize,
    normalize: bool,
    scale: f32,
}

impl Router {
    /// Makes a router that takes the best `top_k` of `experts`. Their weights are their scores.
    pub fn new(experts: usize, top_k: usize) -> Self {
        let (groups, kept_groups, group_top) = (1, 1, 2);
        Self { experts, top_k, groups, kept_groups, group_top, normalize: false, scale: 1.0 }
    }

    /// Divides the experts into up to 32 equal `groups` of consecutive experts, and chooses only
    /// among the best `kept` groups.
    pub fn groups(self, groups: usize, kept: usize) -> Self {
        Self { groups, kept_groups: kept, ..self }
    }

    /// Sets how many of a group's best scores add up to the group's score: 2 as in DeepSeek-V3,
    /// which is the default, or 1 as in DeepSeek-V2.
    pub fn group_top(self, group_top: usize) -> Self {
        Self { group_top, ..self }
    }

    /// Divides a token's weights by their sum, unless that is 0.
    pub fn normalize(self, normalize: bool) -> Self {
        Self { normalize, ..self }
    }

    /// Multiplies the weights by `scale` at the end.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Takes a score for each token and expert, in f32, f16 or bf16 and after any softmax or
    /// sigmoid. Fills `top_k` ids, i32 or i64, and as many f32 weights for each token.
    pub fn route(
        &self,
        stream: &Stream,
        scores: &(impl AsBuffer + ?Sized),
        ids: &mut (impl AsBufferMut + ?Sized),
        weights: &mut (impl AsBufferMut + ?Sized),
    ) -> Result<()> {
        self.run(stream, scores.as_raw(), None, ids.as_raw_mut(), weights.as_raw_mut())
            .map_err(|error| error.context("route"))
    }

    /// Does a [`route`](Self::route) with an f32 `bias` for each expert. The bias is added to the
    /// scores for choosing, and is no part of the weights.
    pub fn route_biased(
        &self,
        stream: &Stream,
        scores: &(impl AsBuffer + ?Sized),
        bias: &(impl AsBuffer + ?Sized),
        ids: &mut (impl AsBufferMut + ?Sized),
        weights: &mut (impl AsBufferMut + ?Sized),
    ) -> Result<()> {
        let (scores, bias) = (scores.as_raw(), Some(bias.as_raw()));
        self.run(stream, scores, bias, ids.as_raw_mut(), weights.as_raw_mut())
            .map_err(|error| error.context("route"))
    }

    fn run(
        &self,
        stream: &Stream,
        scores: RawBuffer,
        bias: Option<RawBuffer>,
        ids: RawBufferMut,
        weights: RawBufferMut,
    ) -> Result<()> {
        let (shape, scores) = (self.shape()?, Argument::input("buffer of scores", scores));
        let ids = Argument::output("buffer of ids", ids);
        let weights = Argument::output("buffer of weights", weights);
        let tokens = scores.tokens(self.experts, FLOATS)?;
        ids.require(tokens, self.top_k, IDS)?;
        weights.require(tokens, self.top_k, &[DType::F32])?;
        let biases = Argument::input("bias", bias.unwrap_or(RawBuffer::EMPTY));
        bias.map(|_| biases.require(1, self.experts, &[DType::F32])).transpose()?;
        let id_bytes = ids.buffer.dtype().size() as u32;
        let shape = Shape { tokens: tokens as u32, id_bytes, ..shape };
        let step = step(Kind::Route, scores.buffer.dtype(), shape);
        // SAFETY: the arguments were checked, and are in the step's order.
        unsafe { run_step(stream, step, [scores, biases, ids, weights]) }
    }

    fn shape(&self) -> Result<Shape> {
        let Self { experts, top_k, groups, kept_groups, group_top, normalize, scale } = *self;
        let mut shape = routing_shape(experts, top_k)?;
        shape.groups = check_range("the number of groups", groups, 1..=MAX_TOP_K)?;
        shape.kept_groups = check_range("the number of groups to keep", kept_groups, 1..=groups)?;
        let width = experts / groups;
        ensure!(width * groups == experts, "{experts} experts do not divide into {groups} groups");
        ensure!(
            top_k <= width * kept_groups,
            "top_k is {top_k}, of {} experts",
            width * kept_groups
        );
        shape.group_top = check_range("group_top", group_top, 1..=2)?.min(width as u32);
        Ok(Shape { normalize: normalize.into(), scale, ..shape })
    }
}
