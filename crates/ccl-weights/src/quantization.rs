//! The tensors of a quantised linear layer, and how each follows a split of the layer's features.

use std::ops::Range;

use ccl::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::selection::{Selection, too_large};

/// The axis of a layer's output features, as in an unquantised weight of `[outputs, inputs]`.
const OUTPUTS: usize = 0;
/// The axis of a layer's input features.
const INPUTS: usize = 1;

/// How a checkpoint stores a linear layer, as its `quantization_config` says.
///
/// In every format a layer may have a `bias`, which a split of the inputs leaves whole, or may be an
/// unquantised `weight`. A tensor of one element, such as an `input_scale`, goes to every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Quantization {
    /// GPTQ: `qweight`, packed along the inputs, with `qzeros`, `scales` and `g_idx`.
    ///
    /// The values of `g_idx` number the groups of the whole layer. So a split of the inputs with
    /// `desc_act` leaves `qzeros` and `scales` whole. Without `desc_act` it splits them, and leaves
    /// out `g_idx`: a shard's input `i` is in the shard's group `i / group_size`.
    Gptq {
        /// The bits of a weight: 2, 3, 4 or 8.
        bits: usize,
        /// How many inputs share a scale, or `None` if all do, which a config writes as -1.
        group_size: Option<usize>,
        /// Whether a group's inputs may be scattered, which is also called activation order.
        desc_act: bool,
    },
    /// AWQ in its GEMM layout: `qweight`, packed along the outputs, with `qzeros` and `scales`.
    Awq {
        /// The bits of a weight: 2, 3, 4 or 8.
        bits: usize,
        /// How many inputs share a scale, or `None` if all do.
        group_size: Option<usize>,
    },
    /// FP8: `weight`, with `weight_scale` or `weight_scale_inv`.
    Fp8 {
        /// How many outputs and inputs share a scale. With `None` there is one scale for each output,
        /// or one for the layer.
        block: Option<[usize; 2]>,
    },
}

/// One axis of a stored tensor, in which each run of `features` takes `entries`.
#[derive(Clone, Copy)]
struct Axis {
    /// [`OUTPUTS`] or [`INPUTS`].
    of: usize,
    features: usize,
    entries: usize,
    /// Whether every rank needs all the entries.
    is_replicated: bool,
}

impl Quantization {
    /// Returns the rank's part of the layer's tensor `name`. `choose` picks ranges of the features on
    /// `axis`, given their number, and `shape_of` gives the shape of any tensor of the layer.
    pub(crate) fn select<'a>(
        self,
        (name, shape): (&str, &[usize]),
        shape_of: impl Fn(&str) -> Option<&'a [usize]>,
        axis: usize,
        choose: impl FnOnce(usize) -> Result<Vec<Range<usize>>>,
    ) -> Result<Selection> {
        if axis > INPUTS {
            return Err(Error::invalid(format!("a linear layer has no axis {axis}")));
        } else if shape.iter().all(|&len| len == 1) {
            return Selection::whole(shape);
        }
        let (layer, axes) = (self.layer_shape(shape_of)?, self.axes(name, shape.len())?);
        let expected: Vec<_> = axes.iter().map(|it| it.entry(layer[it.of])).collect();
        if expected != shape {
            return Err(Error::invalid(format!(
                "{self:?} stores a layer of {layer:?} with {expected:?} here; compare it with the \
                 model's quantization_config"
            )));
        }
        let ranges = choose(layer[axis])?;
        let mut edges = ranges.iter().flat_map(|range| [range.start, range.end]);
        let Some(index) = axes.iter().position(|it| it.of == axis && !it.is_replicated) else {
            return Selection::whole(shape);
        };
        let unit = axes[index].features;
        if let Some(edge) = edges.find(|&edge| edge != layer[axis] && !edge.is_multiple_of(unit)) {
            return Err(Error::invalid(format!(
                "a split at feature {edge} cuts through {unit} that are stored together; use \
                 Split::blocks({unit}) for this layer and for those that share its features, or \
                 fewer ranks"
            )));
        }
        let entries =
            |range: Range<usize>| axes[index].entry(range.start)..axes[index].entry(range.end);
        Selection::part(shape, index, |_| Ok(ranges.into_iter().map(entries).collect()))
    }

    /// Returns the size of the groups, if a split of `axis` relies on each being a run of inputs.
    pub(crate) fn consecutive_groups(self, axis: usize) -> Option<usize> {
        match self {
            Self::Gptq { group_size, desc_act: false, .. } if axis == INPUTS => {
                group_size.filter(|&size| size > 0)
            }
            _ => None,
        }
    }

    /// Returns the numbers of outputs and inputs, which the layer's weight gives.
    fn layer_shape<'a>(self, shape_of: impl Fn(&str) -> Option<&'a [usize]>) -> Result<[usize; 2]> {
        let found =
            ["qweight", "weight"].into_iter().find_map(|name| Some((name, shape_of(name)?)));
        let Some((name, shape @ [_, _])) = found else {
            return Err(Error::invalid(
                "its part follows from the layer's weight or qweight, and no such matrix is known",
            ));
        };
        let mut layer = [0; 2];
        for (axis, len) in self.axes(name, 2)?.into_iter().zip(shape) {
            layer[axis.of] =
                (len / axis.entries).checked_mul(axis.features).ok_or_else(too_large)?;
        }
        Ok(layer)
    }

    /// Returns the axes of the layer's tensor `name`, which has so many `dimensions`.
    fn axes(self, name: &str, dimensions: usize) -> Result<Vec<Axis>> {
        use Quantization::*;
        let [outputs, inputs] = [OUTPUTS, INPUTS].map(Axis::plain);
        Ok(match (self, name) {
            (_, "weight") => vec![outputs, inputs],
            (_, "bias") => vec![outputs],
            (Gptq { .. }, "g_idx") => vec![inputs],
            (Gptq { bits, .. }, "qweight") => vec![inputs.packed(bits)?, outputs],
            (Awq { bits, .. }, "qweight") => vec![inputs, outputs.packed(bits)?],
            (Gptq { bits, group_size, .. } | Awq { bits, group_size }, "qzeros" | "scales") => {
                let mut groups = inputs.grouped(group_size)?;
                groups.is_replicated |= matches!(self, Gptq { desc_act: true, .. });
                vec![groups, if name == "qzeros" { outputs.packed(bits)? } else { outputs }]
            }
            (Fp8 { block }, "weight_scale" | "weight_scale_inv") => match block {
                Some([rows, columns]) => {
                    vec![outputs.grouped(Some(rows))?, inputs.grouped(Some(columns))?]
                }
                None if dimensions == 1 => vec![outputs],
                None => vec![outputs, inputs.grouped(None)?],
            },
            _ => return Err(Error::invalid(format!("a layer in {self:?} has no {name}"))),
        })
    }
}

impl Axis {
    fn plain(of: usize) -> Self {
        Self { of, features: 1, entries: 1, is_replicated: false }
    }

    /// Returns this axis with its values packed into 32-bit words.
    fn packed(self, bits: usize) -> Result<Self> {
        match bits {
            2 | 4 | 8 => Ok(Self { features: 32 / bits, ..self }),
            3 => Ok(Self { features: 32, entries: 3, ..self }),
            _ => Err(Error::invalid(format!("weights have 2, 3, 4 or 8 bits, not {bits}"))),
        }
    }

    /// Returns this axis with one entry for each group of `size`, or one for all.
    fn grouped(self, size: Option<usize>) -> Result<Self> {
        if size == Some(0) {
            return Err(Error::invalid("a group cannot have the size 0"));
        }
        Ok(Self { features: size.unwrap_or(usize::MAX), is_replicated: size.is_none(), ..self })
    }

    /// Returns how many entries the features before `feature` take.
    fn entry(self, feature: usize) -> usize {
        feature.div_ceil(self.features).saturating_mul(self.entries)
    }
}
