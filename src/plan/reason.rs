//! Why a layer is treated as it is.

use std::fmt;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reason {
    // Any algorithm.
    InScope,
    Excluded(Exclusion),
    Computed,
    NotFloat32,
    /// The algorithm of this name.
    StoredBy(String),
    Sensitive,
    FixedTransform,

    // A target's kernels.
    HasIntegerKernel,
    NoIntegerKernel,
    SlowKernel,
    /// The kernel takes only weights whose sizes are multiples of this.
    UnevenSizes(i64),
    NoActivationQuantizers(&'static str),
    InputScaledPerChannel,

    // Quantized inputs.
    ExcludedForActivations(Exclusion),
    InputAlreadyQuantized,
    OtherMethod,
    Unreached,
    InputNotFloat32,
    NoBatchAxis,
    ModelInputsStayFloat,
    SharedWithTransposed,
    SharedWithFloat(String),

    // Integer weights.
    AlreadyNarrow,
    SharedWithOtherKind,
    HasClusters,
    UnevenGroups(i64),

    // Other forms of a weight.
    Depthwise,
    TooFewWeights,
    UnevenRuns(i64),
    AlreadyCompressed,
    CannotBeSplit,
    SharedWithOtherOperator,
    /// In the words of a user's algorithm.
    Refused(String),

    // Pruning.
    InBlock(usize),
    InClusters(Vec<usize>),
    SparedInClusters(Vec<usize>),
    /// The node at which its channels stop, and why.
    Blocked(String),
    Untracked,

    // What else is left in float.
    NotInConfig,
    OnlyWeightQuantized,
    OnlySimulated,
    BiasOrNorm,
    NoLayer,
    Constant,
    ProductOfActivations,
}

/// How a config's scopes leave a layer out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Exclusion {
    Ignored,
    NotTargeted,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InScope => "it is in scope",
            Self::Excluded(exclusion) => return write!(f, "{exclusion}"),
            Self::Computed => "its weight, bias or settings are computed as it runs",
            Self::NotFloat32 => "its weight is not float32",
            Self::StoredBy(algorithm) => return write!(f, "`{algorithm}` stores its weight"),
            Self::Sensitive => "it is among the most sensitive",
            Self::FixedTransform => "it is a fixed transform, such as a filter bank",
            Self::HasIntegerKernel => "it has an integer kernel",
            Self::NoIntegerKernel => "this operator has no integer kernel",
            Self::SlowKernel => "the integer kernel for such groups is slower than float",
            Self::UnevenSizes(multiple) => {
                return write!(
                    f,
                    "the integer kernel needs sizes that are multiples of {multiple}"
                );
            }
            Self::NoActivationQuantizers(target) => {
                return write!(f, "the {target} export has no activation quantizers");
            }
            Self::InputScaledPerChannel => {
                "it computes in float, as integer kernels take one scale per input"
            }
            Self::ExcludedForActivations(exclusion) => {
                return write!(f, "for activations, {exclusion}");
            }
            Self::InputAlreadyQuantized => "its input is already quantized",
            Self::OtherMethod => "it lies in a method that no data goes to",
            Self::Unreached => "no calibration sample reaches it",
            Self::InputNotFloat32 => "the example run gave it no float32 input",
            Self::NoBatchAxis => "its input has no batch axis",
            Self::ModelInputsStayFloat => "`quantize_inputs` is false",
            Self::SharedWithTransposed => "it shares its weight with a transposed convolution",
            Self::SharedWithFloat(layer) => {
                return write!(f, "it shares its weight with {layer}, which stays float");
            }
            Self::AlreadyNarrow => "its weight is already that narrow",
            Self::SharedWithOtherKind => {
                "it is not the weight of linear layers or convolutions alone"
            }
            Self::HasClusters => "groups would break up its clusters",
            Self::UnevenGroups(inputs) => {
                return write!(f, "its {inputs} inputs do not divide into even groups");
            }
            Self::Depthwise => "it is depthwise",
            Self::TooFewWeights => "it has no more weights than clusters",
            Self::UnevenRuns(run) => {
                return write!(f, "its input channels are not a multiple of {run}");
            }
            Self::AlreadyCompressed => "its weight is already compressed",
            Self::CannotBeSplit => "only linear layers and plain convolutions can be split in two",
            Self::SharedWithOtherOperator => "it shares its weight with another kind of operator",
            Self::Refused(words) => words,
            Self::InBlock(number) => return write!(f, "in residual block {number}"),
            Self::InClusters(numbers) => return write!(f, "in cluster {}", listed(numbers)),
            Self::SparedInClusters(numbers) => {
                return write!(
                    f,
                    "in cluster {}, from which the target takes nothing",
                    listed(numbers)
                );
            }
            Self::Blocked(cause) => cause,
            Self::Untracked => {
                "it lies in a branch, a loop or another method, or computes its weight"
            }
            Self::NotInConfig => "the config does not quantize it",
            Self::OnlyWeightQuantized => "only its weight is quantized",
            Self::OnlySimulated => "it is quantized, but the export computes it in float",
            Self::BiasOrNorm => "it is a bias, or a norm's weight",
            Self::Constant => "it is a buffer or a constant",
            Self::NoLayer => "it belongs to no layer",
            Self::ProductOfActivations => "it multiplies two activations, as attention does",
        })
    }
}

impl fmt::Display for Exclusion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ignored => "it is in `ignored_scopes`",
            Self::NotTargeted => "it is not in `target_scopes`",
        })
    }
}

fn listed(numbers: &[usize]) -> String {
    numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(" and ")
}
