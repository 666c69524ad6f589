//! The rewrites that gave an export less work to do.

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Optimization {
    FusedGelu,
    FusedAttention,
    /// Its last layers run only on the tokens that are read.
    MovedSelection,
    SkippedPadding,
    /// A step of decoding has fewer operators.
    ShortenedStep,
    /// The only one that changes an output, and only on request.
    ZeroedPadding,
}
