//! Which rank holds which part of each tensor.

use ccl::{Error, Result};
use ccl_core::ensure;
use serde::{Deserialize, Serialize};

use crate::selection::Selection;
use crate::split::{Split, check_rank};

/// Rules that say, by a tensor's name, how it is divided and which pipeline stages hold it.
///
/// In a pattern `*` stands for any text. Of [`split`](Self::split) and
/// [`replicate`](Self::replicate), the first rule that matches applies. A tensor that matches none
/// is an error, so end with `replicate("*")` if that is what the rest need.
///
/// A rule that applies to no tensor of a checkpoint is an error too, unless its pattern is `*` or
/// is [`optional`](Self::optional).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Plan {
    /// The rules of division: each is a pattern, and the axis with its split unless the tensor is
    /// replicated.
    divisions: Vec<(String, Option<(usize, Split)>)>,
    owners: Vec<(String, usize)>,
    stages: usize,
    /// The patterns whose rules need not apply to any tensor.
    #[serde(default)]
    optional: Vec<String>,
}

impl Default for Plan {
    fn default() -> Self {
        Self { divisions: Vec::new(), owners: Vec::new(), stages: 1, optional: Vec::new() }
    }
}

impl Plan {
    /// Makes a plan with one stage and no rules.
    pub fn new() -> Self {
        Self::default()
    }

    /// Divides `axis` of the matching tensors among the ranks of a stage.
    pub fn split(mut self, pattern: impl Into<String>, axis: usize, split: Split) -> Self {
        self.divisions.push((pattern.into(), Some((axis, split))));
        self
    }

    /// Gives each rank of a stage the whole of the matching tensors.
    pub fn replicate(mut self, pattern: impl Into<String>) -> Self {
        self.divisions.push((pattern.into(), None));
        self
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
        let matching =
            |pattern| names.iter().map(AsRef::as_ref).filter(move |it| matches(pattern, it));
        let is_required = |pattern: &String| pattern != "*" && !self.optional.contains(pattern);
        let divided = self.divisions.iter().map(|rule| &rule.0);
        let owned = self.owners.iter().map(|rule| &rule.0);
        for pattern in divided.clone().chain(owned).filter(|pattern| is_required(pattern)) {
            if matching(pattern).next().is_none() {
                return Err(Error::invalid(format!(
                    "there is no tensor {pattern}; correct the plan's rule, or mark it with \
                     `.optional({pattern:?})`"
                )));
            }
        }
        for (index, pattern) in divided.enumerate().filter(|(_, pattern)| is_required(pattern)) {
            let is_taken = |name| self.divisions[..index].iter().any(|rule| matches(&rule.0, name));
            if matching(pattern).all(is_taken) {
                return Err(Error::invalid(format!(
                    "the plan's rule for {pattern} never applies, since an earlier rule takes each \
                     tensor that it matches; put it first"
                )));
            }
        }
        Ok(())
    }

    /// Returns the part of a row-major tensor that `rank` holds, or `None` if its stage does not
    /// hold the tensor. The rank and the world size count all stages.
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
        if !self.holds(name, rank, world_size)? {
            return Ok(None);
        }
        let ranks = world_size / self.stages;
        let selection = match self.divisions.iter().find(|rule| matches(&rule.0, name)) {
            None => Err(Error::invalid("the plan neither splits nor replicates it")),
            Some((_, None)) => Selection::whole(shape),
            Some((_, Some((axis, split)))) => {
                Selection::part(shape, *axis, |len| split.ranges(len, rank % ranks, ranks))
            }
        };
        selection.map(Some).map_err(|error| error.context(format_args!("tensor {name} {shape:?}")))
    }

    /// Returns whether the stage of `rank` holds the tensor.
    pub(crate) fn holds(&self, name: &str, rank: usize, world_size: usize) -> Result<bool> {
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
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let find_all = |text| {
        middle.split('*').try_fold(text, |text: &str, piece| Some(text.split_once(piece)?.1))
    };
    between.and_then(find_all).is_some()
}
