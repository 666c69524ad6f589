//! The 16-bit type that an export for GPUs computes in.

#[derive(Clone, Debug)]
pub(crate) enum FloatType {
    Float16,
    BFloat16(BFloat16Reason),
}

#[derive(Clone, Debug)]
pub(crate) enum BFloat16Reason {
    /// The kernel for 4-bit weights takes no other type.
    Int4Kernel,
    /// They are stored in it.
    Weights,
    /// The largest magnitude at this node is too large or too small for `float16`.
    OutOfRange { node: String, peak: f64 },
}

impl FloatType {
    pub fn kind(&self) -> tch::Kind {
        match self {
            Self::Float16 => tch::Kind::Half,
            Self::BFloat16(_) => tch::Kind::BFloat16,
        }
    }
}

impl std::fmt::Display for FloatType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.kind() == tch::Kind::Half { "float16" } else { "bfloat16" })
    }
}
