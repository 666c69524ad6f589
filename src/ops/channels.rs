//! How channels pass through each operator, which is what pruning needs to know of it.

use super::Kind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ChannelFlow {
    /// A convolution or a linear layer: its inputs' channels end, and its filters start new ones.
    Layer,
    /// Its tensors broadcast against each other, which ties their channels.
    Elementwise,
    /// Multiplies matrices. Their leading axes broadcast, and the last two are mixed.
    Batched,
    Concat,
    Container,
    /// The results of a method or a block.
    Output,
    /// Each element stays where it is.
    Unchanged,
    /// Like `Unchanged`, and only the type of its second tensor is read.
    Cast,
    /// Like `Unchanged`, unless it has a scale for each channel.
    Quantizer,
    /// Its other tensors have one value for each entry of axis 1.
    PerChannel {
        /// Whether it also mixes values along the other axes.
        normalizes: bool,
    },
    /// Divides by the size of all values along the last axes, whose sizes are its second argument.
    LayerNorm,
    /// The same within each group of the entries of axis 1.
    GroupNorm,
    /// Looks up rows of its weight, whose columns are the channels.
    Embedding,
    /// Repeats a tensor to the sizes that are its second argument.
    Expand,
    /// Mixes values along this many last axes.
    Spatial(usize),
    /// Mixes values along the axis `dim`.
    AlongAxis,
    /// Removes the axes in `dim`.
    Reduce,
    Pad,
    Reshape(Option<SizesArgument>),
    Permute(Permutation),
    Slice {
        drops_axis: bool,
        /// Its last bound is a length, and not an end.
        takes_length: bool,
    },
    Split {
        drops_axis: bool,
    },
    Size(SizeQuery),
    Mixes,
    Unknown,
}

impl ChannelFlow {
    pub fn is_mixing_norm(self) -> bool {
        matches!(self, Self::LayerNorm | Self::GroupNorm)
    }
}

/// The list of sizes that a reshaping operator takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SizesArgument {
    /// Of all axes, at position 1.
    Whole,
    /// Of those that the axis `dim` is split into, at position 2.
    OfOneAxis,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Permutation {
    /// In the argument `dims`.
    Listed,
    /// Of the axes `dim0` and `dim1`.
    Swap,
    /// Of the first axis and the last.
    Matrix,
}

/// What an operator gives away of a tensor's shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SizeQuery {
    /// All sizes, or with a second argument, that axis's.
    Sizes,
    FirstAxis,
    Elements,
    NoSize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ListAccess {
    Length,
    Slice,
    Item,
}

pub(super) fn flow(name: &str, kind: Kind) -> ChannelFlow {
    use ChannelFlow as Flow;
    let name = name.strip_prefix("aten::").unwrap_or(name);
    match kind {
        Kind::Convolution | Kind::TransposedConvolution | Kind::Linear => Flow::Layer,
        Kind::Add | Kind::Subtract | Kind::Multiply | Kind::Divide | Kind::Elementwise => {
            Flow::Elementwise
        }
        Kind::MatMul | Kind::Attention => Flow::Batched,
        Kind::Concat => Flow::Concat,
        Kind::Pack => Flow::Container,
        Kind::Output => Flow::Output,
        Kind::Activation(_) | Kind::Dropout | Kind::Identity => Flow::Unchanged,
        Kind::Cast => Flow::Cast,
        Kind::FakeQuantize => Flow::Quantizer,
        Kind::PRelu => Flow::PerChannel { normalizes: false },
        Kind::BatchNorm => Flow::PerChannel { normalizes: true },
        Kind::Norm if name == "instance_norm" => Flow::PerChannel { normalizes: true },
        Kind::Norm if name == "group_norm" => Flow::GroupNorm,
        Kind::Norm => Flow::LayerNorm,
        Kind::Embedding => Flow::Embedding,
        Kind::Unknown if name == "expand" => Flow::Expand,
        Kind::Shuffle => Flow::Mixes,
        // The number is in the name, as in `max_pool2d`.
        Kind::MaxPool | Kind::AveragePool | Kind::NearestResize | Kind::Interpolate => name
            .chars()
            .find_map(|letter| letter.to_digit(10))
            .map_or(Flow::Mixes, |axes| Flow::Spatial(axes as usize)),
        Kind::Softmax => Flow::AlongAxis,
        Kind::Mean | Kind::Reduce => Flow::Reduce,
        Kind::Pad => Flow::Pad,
        Kind::Reshape => Flow::Reshape(match name {
            "reshape" | "view" => Some(SizesArgument::Whole),
            "unflatten" => Some(SizesArgument::OfOneAxis),
            _ => None,
        }),
        Kind::Permute => Flow::Permute(match name {
            "permute" => Permutation::Listed,
            "t" => Permutation::Matrix,
            _ => Permutation::Swap,
        }),
        Kind::Slice => Flow::Slice { drops_axis: name == "select", takes_length: name == "narrow" },
        Kind::Split => Flow::Split { drops_axis: name == "unbind" },
        Kind::Size => Flow::Size(match name {
            "size" => SizeQuery::Sizes,
            "len" => SizeQuery::FirstAxis,
            "numel" => SizeQuery::Elements,
            _ => SizeQuery::NoSize,
        }),
        _ => Flow::Unknown,
    }
}

pub(super) fn list_access(name: &str) -> Option<ListAccess> {
    match name {
        "aten::len" => Some(ListAccess::Length),
        "aten::slice" => Some(ListAccess::Slice),
        "aten::__getitem__" => Some(ListAccess::Item),
        _ => None,
    }
}
