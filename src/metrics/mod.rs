//! Comparing outputs, and timing calls.

mod latency;
mod noise;
mod scores;

pub(crate) use latency::interleaved_medians;
pub(crate) use noise::{EXACT_DB, Noise};
pub(crate) use scores::{IGNORED_LABEL, Scores, are_probabilities, checked_labels};
