//! Comparing outputs, and timing calls.

mod latency;
mod metric;
mod noise;
mod output;
mod scorers;
mod scores;

pub(crate) use latency::interleaved_medians;
pub use metric::{Metric, Scorer};
pub(crate) use metric::{Score, Scoring, Unit};
pub(crate) use noise::{EXACT_DB, Noise};
pub(crate) use output::{choose_output, is_vocabulary};
pub(crate) use scores::{Scores, are_probabilities, checked_labels};
