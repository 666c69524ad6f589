//! Comparing outputs, giving the verdict, and timing calls.

mod batch;
mod channels;
mod detection;
mod fidelity;
mod latency;
mod metric;
mod multi_label;
mod noise;
mod output;
mod parts;
mod ranking;
mod scorers;
mod scores;
mod verdict;

pub use batch::Scorer;
pub(crate) use batch::{Outputs, ScoredBatch};
pub(crate) use channels::{ChannelProfile, OutputPart};
pub(crate) use fidelity::{Answers, Fidelity, OutputKind, OutputScore};
pub(crate) use latency::{Latency, time_in_turns};
pub use metric::Metric;
pub(crate) use metric::{Score, Scoring, Unit};
pub(crate) use multi_label::{are_multi_hot, are_sigmoids, checked_multi_hot};
pub(crate) use noise::{EXACT_DB, Noise};
pub(crate) use output::{OutputTraits, choose_output, is_vocabulary};
pub(crate) use scores::are_logits_of_many_classes;
pub(crate) use scores::{are_probabilities, checked_labels};
pub(crate) use verdict::{AccuracyChange, Evidence, MIN_SCORED_SAMPLES, VERDICT_TARGET};
pub use verdict::{Quality, Verdict};
