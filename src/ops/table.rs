//! The one table of operators. One that is not listed still imports, runs and exports: it stays
//! float, and channel masks stop at it.

use super::{Activation, Kind, ROUND_TOKENS, extension};
use crate::libtorch::{Operator, Type};

/// Parts of the language, and tchpress's own operators, which no file's code holds.
pub(super) fn without_schema(name: &str) -> Option<Kind> {
    Some(match name {
        "prim::Param" => Kind::Input,
        "prim::Return" => Kind::Output,
        "prim::If" => Kind::If,
        "prim::Loop" => Kind::Loop,
        "prim::ListConstruct" | "prim::TupleConstruct" | "prim::DictConstruct" => Kind::Pack,
        "prim::ListUnpack" | "prim::TupleUnpack" => Kind::Unpack,
        "prim::tolist" => Kind::ToList,
        ROUND_TOKENS => Kind::FakeQuantize,
        "tchpress::quantize" => Kind::Quantize,
        "tchpress::dequantize" => Kind::Dequantize,
        _ => return None,
    })
}

pub(super) fn kind_of(name: &str, overload: &str, schema: &Operator) -> Kind {
    if let Some(kind) = extension::kind_of(name) {
        return kind;
    }
    let takes_tensors = schema.arguments.first().is_some_and(|first| match &first.ty {
        Type::List(item) => **item == Type::Tensor && name.contains("cat"),
        ty => *ty == Type::Tensor,
    });
    if !takes_tensors || schema.arguments.iter().any(|argument| argument.written) {
        return Kind::Unknown;
    }
    if name == "prim::device" {
        return Kind::Size;
    }
    match name.strip_prefix("aten::").unwrap_or_default() {
        "size" | "dim" | "numel" | "len" => Kind::Size,

        "conv1d" | "conv2d" | "conv3d" if overload.is_empty() => Kind::Convolution,
        "conv_transpose1d" | "conv_transpose2d" | "conv_transpose3d" => Kind::TransposedConvolution,
        "linear" => Kind::Linear,
        "embedding" => Kind::Embedding,
        "matmul" | "mm" | "bmm" | "addmm" => Kind::MatMul,
        "scaled_dot_product_attention" => Kind::Attention,
        "lstm" | "gru" | "rnn_tanh" | "rnn_relu" | "lstm_cell" | "gru_cell" | "rnn_tanh_cell"
        | "rnn_relu_cell" => Kind::Recurrent,
        "batch_norm" => Kind::BatchNorm,
        "layer_norm" | "group_norm" | "instance_norm" | "rms_norm" => Kind::Norm,
        "softmax" | "log_softmax" => Kind::Softmax,
        "dropout" | "feature_dropout" | "alpha_dropout" | "feature_alpha_dropout" => Kind::Dropout,

        "relu" => Kind::Activation(Activation::Relu),
        "relu6" => Kind::Activation(Activation::Relu6),
        "hardtanh" => Kind::Activation(Activation::Hardtanh),
        "hardswish" => Kind::Activation(Activation::Hardswish),
        "silu" => Kind::Activation(Activation::Silu),
        "gelu" => Kind::Activation(Activation::Gelu),
        "sigmoid" | "hardsigmoid" | "tanh" | "leaky_relu" | "elu" | "selu" | "celu" | "mish"
        | "softplus" | "log_sigmoid" | "threshold" | "abs" | "neg" | "exp" | "erf" | "square"
        | "sin" | "cos" => Kind::Activation(Activation::Other),
        "clamp" | "clamp_min" | "clamp_max" if overload.is_empty() => {
            Kind::Activation(Activation::Other)
        }
        "pow" if overload == "Tensor_Scalar" => Kind::Activation(Activation::Other),
        "prelu" => Kind::PRelu,
        "add" => Kind::Add,
        "sub" | "rsub" => Kind::Subtract,
        "mul" => Kind::Multiply,
        "div" => Kind::Divide,
        "maximum" | "minimum" | "expand_as" | "masked_fill" => Kind::Elementwise,
        "where" if !overload.is_empty() => Kind::Elementwise,

        "max_pool1d" | "max_pool2d" | "max_pool3d" => Kind::MaxPool,
        "avg_pool1d"
        | "avg_pool2d"
        | "avg_pool3d"
        | "adaptive_avg_pool1d"
        | "adaptive_avg_pool2d"
        | "adaptive_avg_pool3d" => Kind::AveragePool,
        "mean" if overload == "dim" => Kind::Mean,
        "amax" | "amin" => Kind::Reduce,
        "sum" if overload == "dim_IntList" => Kind::Reduce,
        "upsample_nearest1d" | "upsample_nearest2d" | "upsample_nearest3d" => Kind::NearestResize,
        "upsample_linear1d"
        | "upsample_bilinear2d"
        | "upsample_bicubic2d"
        | "upsample_trilinear3d" => Kind::Interpolate,
        "pad" | "constant_pad_nd" => Kind::Pad,

        "contiguous" | "clone" | "detach" | "alias" => Kind::Identity,
        "to" | "type_as" => Kind::Cast,
        "view" if overload.is_empty() => Kind::Reshape,
        "reshape" | "flatten" | "unflatten" | "squeeze" | "unsqueeze" => Kind::Reshape,
        "permute" | "transpose" | "t" => Kind::Permute,
        "pixel_shuffle" | "pixel_unshuffle" | "channel_shuffle" => Kind::Shuffle,
        "slice" | "select" | "narrow" => Kind::Slice,
        "chunk" | "split" | "split_with_sizes" | "unbind" => Kind::Split,
        "cat" | "concat" | "concatenate" => Kind::Concat,

        "fake_quantize_per_tensor_affine" if overload.is_empty() => Kind::FakeQuantize,
        "fake_quantize_per_channel_affine" => Kind::FakeQuantize,
        _ => Kind::Unknown,
    }
}

/// Operators that can return an input although their schema does not say so.
pub(super) fn aliases_undeclared(name: &str, kind: Kind, schema: &Operator) -> bool {
    let generic = |ty: &Type| matches!(ty, Type::Any | Type::Other(_));
    matches!(kind, Kind::Dropout | Kind::Cast)
        || schema.results.iter().any(|result| generic(&result.ty))
        || matches!(
            name,
            "aten::einsum"
                | "aten::broadcast_tensors"
                | "aten::meshgrid"
                | "aten::atleast_1d"
                | "aten::atleast_2d"
                | "aten::atleast_3d"
                | "aten::unsafe_chunk"
                | "aten::unsafe_split"
                | "aten::_unsafe_view"
                | "aten::sum_to_size"
        )
}

/// Operators outside `aten` and `prim` count too, since nothing is known of them.
pub(super) fn reads_strides(name: &str) -> bool {
    let is_known = name.starts_with("aten::")
        || name.starts_with("prim::")
        || extension::kind_of(name).is_some();
    !is_known
        || matches!(
            name,
            "aten::view"
                | "aten::view_as"
                | "aten::view_as_complex"
                | "aten::as_strided"
                | "aten::stride"
                | "aten::is_contiguous"
                | "aten::rand_like"
                | "aten::randn_like"
                | "aten::bernoulli"
        )
}

pub(super) fn may_select(name: &str) -> bool {
    let name = name.rsplit("::").next().unwrap_or(name);
    name.contains("unique")
        || name.contains("nonzero")
        || matches!(
            name,
            "index" | "masked_select" | "where" | "argwhere" | "nms" | "repeat_interleave" | "item"
        )
}

/// The in-place operators that change a list or a dict, and none of the tensors in it.
pub(super) fn rearranges(name: &str, written: &Type) -> bool {
    matches!(written, Type::List(_) | Type::Dict(..))
        && matches!(
            name.strip_prefix("aten::").unwrap_or_default(),
            "append"
                | "extend"
                | "insert"
                | "pop"
                | "popitem"
                | "remove"
                | "clear"
                | "reverse"
                | "sort"
                | "_set_item"
                | "Delete"
                | "update"
                | "setdefault"
                | "add_"
                | "mul_"
        )
}

pub(super) fn takes_on_cpu(name: &str, argument: &str) -> bool {
    matches!(
        (name, argument),
        ("aten::_pack_padded_sequence", "lengths")
            | ("aten::tensor_split", "tensor_indices_or_sections")
            | (_, "batch_sizes")
    )
}

pub(super) fn gives_on_cpu(name: &str, port: usize) -> bool {
    matches!(name, "aten::_pack_padded_sequence" | "aten::_pad_packed_sequence") && port == 1
}

pub(super) fn is_logarithm(name: &str) -> bool {
    matches!(name, "aten::log" | "aten::log2" | "aten::log10" | "aten::log1p")
}

pub(super) fn gives_magnitude(name: &str) -> bool {
    matches!(name, "aten::abs" | "aten::square" | "aten::pow" | "aten::clamp" | "aten::clamp_min")
}

pub(super) fn left_matrix(name: &str) -> usize {
    usize::from(name == "aten::addmm")
}

pub(super) fn is_image_convolution(name: &str) -> bool {
    name == "aten::conv2d"
}
