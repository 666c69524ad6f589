//! Operators as Python code spells them, which is how NNCF names nodes.

/// `name` is such as `aten::add_`.
pub(crate) fn python_spelling(name: &str) -> &str {
    let name = name.rsplit("::").next().unwrap_or(name);
    match name {
        "add" => "__add__",
        "add_" => "__iadd__",
        "sub" => "__sub__",
        "sub_" => "__isub__",
        "rsub" => "__rsub__",
        "mul" => "__mul__",
        "mul_" => "__imul__",
        "div" => "__truediv__",
        "div_" => "__itruediv__",
        "relu6" | "relu6_" | "hardtanh_" => "hardtanh",
        "constant_pad_nd" => "pad",
        "feature_dropout" | "feature_dropout_" => "dropout2d",
        // These take `inplace=True` in Python.
        "silu_" | "hardswish_" | "hardsigmoid_" | "leaky_relu_" | "elu_" | "selu_" | "mish_"
        | "dropout_" => name.trim_end_matches('_'),
        _ if name.starts_with("upsample_") => "interpolate",
        _ => name,
    }
}
