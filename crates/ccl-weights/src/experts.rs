//! Which experts of a layer each rank holds.

use std::ops::Range;

use ccl::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::selection::Selection;
use crate::split::share;

/// The ranks that hold a layer's experts. It must agree with the layer's [`Moe`](ccl::moe::Moe).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[must_use]
pub struct Experts {
    count: usize,
    /// The rank of each expert, unless each rank holds consecutive experts.
    placement: Option<Vec<usize>>,
}

impl Experts {
    /// Gives each rank a run of the `count` experts, as a `Moe` does by default.
    pub fn consecutive(count: usize) -> Self {
        Self { count, placement: None }
    }

    /// Gives each expert to the rank that `placement` lists for it, as
    /// [`Moe::placement`](ccl::moe::Moe::placement) does. A rank may get none.
    pub fn placed(placement: &[usize]) -> Self {
        Self { count: placement.len(), placement: Some(placement.to_vec()) }
    }

    /// Returns whether `rank` holds any of a tensor, given the rest of its name after the module's.
    pub(crate) fn holds(&self, name: &str, rank: usize, ranks: usize) -> Result<bool> {
        let own = self.ranges(rank, ranks)?;
        match expert_number(name) {
            Some(expert) if expert >= self.count => Err(Error::invalid(format!(
                "it is of expert {expert}, but the plan has {} experts",
                self.count
            ))),
            Some(expert) => Ok(own.iter().any(|run| run.contains(&expert))),
            None => Ok(true),
        }
    }

    /// Returns the part of a tensor that `rank` [holds](Self::holds).
    pub(crate) fn select(
        &self,
        module: &str,
        name: &str,
        shape: &[usize],
        rank: usize,
        ranks: usize,
    ) -> Result<Selection> {
        // The module ends with a dot. Its last part is a number if the pattern has taken the expert's.
        let mut parts = module.rsplit('.').skip(1).take(1).chain(name.split('.'));
        if expert_number(name).is_some() {
            return Selection::whole(shape);
        } else if parts.any(|part| expert_number(part).is_some()) {
            return Err(Error::invalid(
                "the plan's pattern must end just before the expert's number",
            ));
        } else if shape.first() != Some(&self.count) {
            return Err(Error::invalid(format!(
                "it has neither an expert's number in its name, nor the {} experts on its first axis",
                self.count
            )));
        }
        Selection::part(shape, 0, |_| self.ranges(rank, ranks))
    }

    /// Returns the experts of `rank`, in ascending order.
    fn ranges(&self, rank: usize, ranks: usize) -> Result<Vec<Range<usize>>> {
        let Some(placement) = &self.placement else {
            return Ok(vec![share(self.count, rank, ranks)]);
        };
        if let Some(expert) = placement.iter().position(|&it| it >= ranks) {
            let rank = placement[expert];
            return Err(Error::invalid(format!(
                "expert {expert} is placed on rank {rank}, of {ranks} ranks"
            )));
        }
        Ok((0..self.count).filter(|&it| placement[it] == rank).map(|it| it..it + 1).collect())
    }
}

/// Returns the number with which a name such as `17.up_proj.weight` begins.
fn expert_number(name: &str) -> Option<usize> {
    name.split('.').next()?.parse().ok()
}
