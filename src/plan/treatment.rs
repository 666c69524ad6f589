//! What an algorithm does to a layer.

use super::Reason;
use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Treatment {
    /// By an algorithm that changes weights in some other way than by rounding them to integers.
    LeftAlone,
    /// By one that would have made only its weight integers.
    WeightLeftFloat,
    /// By one that would have made its input integers too.
    NotQuantized,
    /// Its input stays float, though others' do not.
    WeightQuantized,
    WeightAndInputQuantized,
    /// Integer weights under float inputs, as was asked for.
    Groups {
        bits: u32,
        size: i64,
    },
    /// The same with 8 bits and one scale for each filter, instead of what was asked for.
    EightBits(Reason),
    /// It has precision back, for an accuracy budget or a good verdict.
    Restored(Restored),
    Clustered {
        count: i64,
        per_filter: bool,
    },
    Sparse,
    ZerosKept,
    Factorised,
    /// A user's algorithm stores its weight.
    Custom,
    /// With its residual block.
    Removed,
    Kept,
    MayBeRemoved,
    NotPruned,
    /// That depends on a ranking which has not been made.
    MayBePruned,
    Pruned {
        kept: usize,
        filters: usize,
    },
}

/// How much precision a rounded layer gets back. Its input is float either way.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Restored {
    EightBitWeight,
    Float,
}

impl Treatment {
    /// Whether the algorithm left the layer alone, wholly or in part.
    pub fn falls_short(&self) -> bool {
        matches!(
            self,
            Self::LeftAlone
                | Self::WeightLeftFloat
                | Self::NotQuantized
                | Self::WeightQuantized
                | Self::Restored(_)
                | Self::NotPruned
        )
    }

    pub fn keeps_zeros(&self) -> bool {
        matches!(self, Self::Sparse | Self::ZerosKept)
    }
}

impl fmt::Display for Treatment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LeftAlone | Self::WeightLeftFloat => "left alone",
            Self::NotQuantized => "not quantized",
            Self::WeightQuantized => "weight quantized",
            Self::WeightAndInputQuantized => "weight and input quantized",
            Self::Groups { bits, size } => return write!(f, "{bits} bits in groups of {size}"),
            Self::EightBits(reason) => return write!(f, "8 bits, as {reason}"),
            Self::Restored(Restored::Float) => "restored to float",
            Self::Restored(Restored::EightBitWeight) => {
                "restored to an 8-bit weight and a float input"
            }
            Self::Clustered { count, per_filter: false } => return write!(f, "{count} clusters"),
            Self::Clustered { count, .. } => return write!(f, "{count} clusters for each filter"),
            Self::Sparse => "made sparse",
            Self::ZerosKept => "zeros kept",
            Self::Factorised => "split in two",
            Self::Custom => "compressed",
            Self::Removed => "removed",
            Self::Kept => "kept",
            Self::MayBeRemoved => "may be removed",
            Self::NotPruned => "not pruned",
            Self::MayBePruned => "may be pruned",
            Self::Pruned { kept, filters } => {
                return write!(f, "keeps {kept} of {filters} filters");
            }
        })
    }
}
