//! Which rank holds which part of each tensor.

use ccl::{Error, Result};
use ccl_core::ensure;
use serde::{Deserialize, Serialize};

use crate::experts::Experts;
use crate::quantization::Quantization;
use crate::rule::{Division, Match, Rule, matches};
use crate::selection::Selection;
use crate::split::{Split, check_rank};

/// Rules that say, by a tensor's name, how it is divided and which pipeline stages hold it.
///
/// In a pattern `*` stands for any text. Of the rules that divide or replicate, the first that matches
/// applies. A tensor that matches none is an error, so end with `replicate("*")` if that is what the
/// rest need.
///
/// A rule that applies to no tensor of a checkpoint is an error too, unless its pattern is `*` or
/// is [`optional`](Self::optional).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Plan {
    rules: Vec<Rule>,
    owners: Vec<(String, usize)>,
    stages: usize,
    /// The patterns whose rules need not apply to any tensor.
    optional: Vec<String>,
}

impl Default for Plan {
    fn default() -> Self {
        Self { rules: Vec::new(), owners: Vec::new(), stages: 1, optional: Vec::new() }
    }
}

impl Plan {
    /// Makes a plan with one stage and no rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides `axis` of the matching tensors among the ranks of a stage.
    pub fn split(self, pattern: impl Into<String>, axis: usize, split: Split) -> Self {
        self.with_rule(pattern.into(), Division::Split(axis, split))
    }

    /// Divides the quantised linear layers whose names match `layer`, such as `*.q_proj`, along their
    /// outputs (`axis` 0) or their inputs (1), however the format lays those out.
    ///
    /// The features are split once, and each of a layer's tensors follows. It is an error if a tensor
    /// does not fit `format`, or if the split cuts through a group, a block or a packed word.
    ///
    /// ```
    /// use ccl_weights::{Plan, Quantization, Split};
    ///
    /// let awq = Quantization::Awq { bits: 4, group_size: Some(128) };
    /// let plan = Plan::new().split_quantized("*.down_proj", 1, Split::blocks(128), awq);
    /// let weight = |name: &str| name.ends_with(".qweight").then_some(&[384, 8][..]);
    /// let scales = plan.select_among("mlp.down_proj.scales", &[3, 64], weight, 0, 2)?.unwrap();
    /// assert_eq!(scales.shape(), [2, 64]);
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn split_quantized(
        self,
        layer: impl Into<String>,
        axis: usize,
        split: Split,
        format: Quantization,
    ) -> Self {
        self.with_rule(layer.into(), Division::Quantized(axis, split, format))
    }

    /// Gives whole experts to the ranks of a stage, in the modules whose names match `module`, such as
    /// `*.mlp.experts`. Other rules may still split attention among the same ranks.
    ///
    /// A tensor such as `….experts.17.up_proj.weight` goes to the rank of expert 17 alone. One with no
    /// such number, such as `….experts.down_proj`, must have the experts on its first axis, and a rank
    /// gets its own in ascending order.
    pub fn experts(self, module: impl Into<String>, experts: Experts) -> Self {
        self.with_rule(module.into(), Division::Experts(experts))
    }

    /// Gives each rank of a stage the whole of the matching tensors.
    pub fn replicate(self, pattern: impl Into<String>) -> Self {
        self.with_rule(pattern.into(), Division::Replicate)
    }

    /// Divides the ranks into `count` pipeline stages, each an equal run of neighbours.
    pub fn stages(self, count: usize) -> Self {
        Self { stages: count, ..self }
    }

    /// Gives the matching tensors to `stage`. A tensor may be given to several, as tied embeddings
    /// are; one that is given to none is held by all.
    pub fn on_stage(mut self, pattern: impl Into<String>, stage: usize) -> Self {
        self.owners.push((pattern.into(), stage));
        self
    }

    /// Allows the rules with this very pattern to apply to no tensor, as for biases that only some
    /// models have.
    ///
    /// ```
    /// use ccl_weights::{Plan, Split};
    ///
    /// let plan = Plan::new().split("*.bias", 0, Split::even()).replicate("*");
    /// assert!(plan.check(["up_proj.weight"]).is_err());
    /// assert!(plan.optional("*.bias").check(["up_proj.weight"]).is_ok());
    /// ```
    pub fn optional(mut self, pattern: impl Into<String>) -> Self {
        self.optional.push(pattern.into());
        self
    }

    /// Fails if a rule applies to none of these tensors, because it matches none or only those that
    /// earlier rules take. A [`Checkpoint`](crate::Checkpoint) calls it for its own tensors.
    pub fn check(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<()> {
        let names: Vec<_> = names.into_iter().collect();
        let names = || names.iter().map(AsRef::as_ref);
        let is_required = |pattern: &String| pattern != "*" && !self.optional.contains(pattern);
        let unmatched = |pattern: &String| {
            Error::invalid(format!(
                "there is no tensor {pattern}; correct the plan's rule, or mark it with \
                 `.optional({pattern:?})`"
            ))
        };
        for (index, rule) in self.rules.iter().enumerate().filter(|it| is_required(&it.1.pattern)) {
            let mut matching = names().filter(|name| rule.find(name).is_some()).peekable();
            matching.peek().ok_or_else(|| unmatched(&rule.pattern))?;
            if matching.all(|name| self.rules[..index].iter().any(|it| it.find(name).is_some())) {
                return Err(Error::invalid(format!(
                    "the plan's rule for {} never applies, since an earlier rule takes each tensor \
                     that it matches; put it first",
                    rule.pattern
                )));
            }
        }
        for (pattern, _) in self.owners.iter().filter(|it| is_required(&it.0)) {
            names().find(|name| matches(pattern, name)).ok_or_else(|| unmatched(pattern))?;
        }
        Ok(())
    }

    /// Returns the part of a row-major tensor that `rank` holds, or `None` if it holds none, as
    /// on another stage. The rank and the world size count all stages.
    ///
    /// ```
    /// use ccl_weights::{Plan, Split};
    ///
    /// let plan = Plan::new().split("*.down_proj.weight", 1, Split::even());
    /// let part = plan.select("mlp.down_proj.weight", &[2, 6], 1, 2)?.unwrap();
    /// assert_eq!(part.shape(), [2, 3]);
    /// assert!(part.byte_ranges(1, 4)?.eq([12..24, 36..48]));
    /// # Ok::<(), ccl::Error>(())
    /// ```
    pub fn select(
        &self,
        name: &str,
        shape: &[usize],
        rank: usize,
        world_size: usize,
    ) -> Result<Option<Selection>> {
        self.select_among(name, shape, |other| (other == name).then_some(shape), rank, world_size)
    }

    /// Does what [`select`](Self::select) does, where `shape_of` gives the shapes of the model's other
    /// tensors. [`split_quantized`](Self::split_quantized) needs the shape of the layer's weight.
    pub fn select_among<'a>(
        &self,
        name: &str,
        shape: &[usize],
        shape_of: impl Fn(&str) -> Option<&'a [usize]>,
        rank: usize,
        world_size: usize,
    ) -> Result<Option<Selection>> {
        if !self.holds(name, rank, world_size)? {
            return Ok(None);
        }
        let ranks = world_size / self.stages;
        let selection = match self.rule_for(name) {
            None => Err(Error::invalid("the plan neither splits nor replicates it")),
            Some(rule) => rule.select(shape, shape_of, rank % ranks, ranks),
        };
        selection.map(Some).map_err(|error| error.context(format_args!("tensor {name} {shape:?}")))
    }

    /// Returns whether `rank` holds any of the tensor.
    pub(crate) fn holds(&self, name: &str, rank: usize, world_size: usize) -> Result<bool> {
        if !self.is_on_stage_of(name, rank, world_size)? {
            return Ok(false);
        }
        let ranks = world_size / self.stages;
        let holds = self.rule_for(name).map_or(Ok(true), |rule| rule.holds(rank % ranks, ranks));
        holds.map_err(|error| error.context(format_args!("tensor {name}")))
    }

    pub(crate) fn rule_for<'a>(&'a self, name: &'a str) -> Option<Match<'a>> {
        self.rules.iter().find_map(|rule| rule.find(name))
    }

    pub(crate) fn is_on_stage_of(
        &self,
        name: &str,
        rank: usize,
        world_size: usize,
    ) -> Result<bool> {
        check_rank(rank, world_size)?;
        let stages = self.stages;
        ensure!(
            world_size.is_multiple_of(stages),
            "{world_size} ranks are not {stages} equal stages"
        );
        for &(ref pattern, stage) in &self.owners {
            ensure!(
                stage < stages,
                "{pattern} is on stage {stage}, but the plan has only {stages}"
            );
        }
        let mut owners = self.owners.iter().filter(|rule| matches(&rule.0, name)).peekable();
        Ok(owners.peek().is_none() || owners.any(|rule| rule.1 == rank / (world_size / stages)))
    }

    fn with_rule(mut self, pattern: String, division: Division) -> Self {
        self.rules.push(Rule { pattern, division });
        self
    }
}
