//! One rule of a plan: the tensors that it matches, and how it divides them.

use ccl::Result;
use serde::{Deserialize, Serialize};

use crate::experts::Experts;
use crate::quantization::Quantization;
use crate::selection::Selection;
use crate::split::Split;

/// The tensor in which GPTQ gives the group of each input.
pub(crate) const GROUP_INDEX: &str = "g_idx";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Rule {
    pub pattern: String,
    pub division: Division,
}

/// How a rule divides tensors. The patterns of the last two kinds match a module, not a tensor.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Division {
    Replicate,
    Split(usize, Split),
    Quantized(usize, Split, Quantization),
    Experts(Experts),
}

/// A rule that matches a tensor.
pub(crate) struct Match<'a> {
    division: &'a Division,
    /// The module that the pattern matches, with the dot after it. It is empty if the pattern matches
    /// the tensor itself.
    pub module: &'a str,
    /// The rest of the tensor's name.
    name: &'a str,
}

impl Rule {
    pub fn find<'a>(&'a self, tensor: &'a str) -> Option<Match<'a>> {
        let start = match self.division {
            Division::Replicate | Division::Split(..) => {
                matches(&self.pattern, tensor).then_some(0)
            }
            Division::Quantized(..) | Division::Experts(_) => {
                let mut dots = tensor.match_indices('.').map(|(index, _)| index);
                dots.find(|&dot| matches(&self.pattern, &tensor[..dot])).map(|dot| dot + 1)
            }
        };
        let (module, name) = tensor.split_at(start?);
        Some(Match { division: &self.division, module, name })
    }
}

impl Match<'_> {
    /// Returns whether `rank`, of the `ranks` of a stage, gets any of the tensor.
    pub fn holds(&self, rank: usize, ranks: usize) -> Result<bool> {
        match self.division {
            Division::Experts(experts) => experts.holds(self.name, rank, ranks),
            Division::Quantized(axis, _, format) if self.name == GROUP_INDEX => {
                Ok(format.consecutive_groups(*axis).is_none())
            }
            _ => Ok(true),
        }
    }

    /// Returns the part of the tensor that `rank` [holds](Self::holds). `shape_of` gives the shapes of
    /// other tensors.
    pub fn select<'a>(
        &self,
        shape: &[usize],
        shape_of: impl Fn(&str) -> Option<&'a [usize]>,
        rank: usize,
        ranks: usize,
    ) -> Result<Selection> {
        match self.division {
            Division::Replicate => Selection::whole(shape),
            Division::Split(axis, split) => {
                Selection::part(shape, *axis, |len| split.ranges(len, rank, ranks))
            }
            Division::Quantized(axis, split, format) => format.select(
                (self.name, shape),
                |name| shape_of(&format!("{}{name}", self.module)),
                *axis,
                |len| split.ranges(len, rank, ranks),
            ),
            Division::Experts(experts) => {
                experts.select(self.module, self.name, shape, rank, ranks)
            }
        }
    }

    /// Returns the size of GPTQ's groups, if the tensor's part is right only where the module's
    /// [`GROUP_INDEX`] makes each group a run of inputs.
    pub fn consecutive_groups(&self) -> Option<usize> {
        match self.division {
            Division::Quantized(axis, _, format) if matches!(self.name, "scales" | "qzeros") => {
                format.consecutive_groups(*axis)
            }
            _ => None,
        }
    }
}

/// Returns whether `name` matches `pattern`, in which `*` stands for any text.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let find_all = |text| {
        middle.split('*').try_fold(text, |text: &str, piece| Some(text.split_once(piece)?.1))
    };
    between.and_then(find_all).is_some()
}
