//! Plain data about a run. `views` turns it into text and JSON.

mod fitted_start;
mod inspection;
mod measurements;
mod outline;
mod progress;
mod repair;
mod search;
mod sweep;

pub(crate) use fitted_start::{FittedStart, Measure};
pub(crate) use inspection::Counts;
pub use inspection::Inspection;
pub use measurements::{Benchmark, Evaluation};
pub(crate) use measurements::{EpochReport, GenerationSpeed, Timing};
pub(crate) use outline::{Outline, Vertex};
pub use progress::Progress;
pub(crate) use progress::Reporter;
pub(crate) use repair::{Repair, RepairedLayer};
pub(crate) use search::{ChosenLayer, FrontPoint, SearchReport, SearchTrial};
pub(crate) use sweep::{Outcome, SweepRow, SweepTable};

use crate::data::InputSpec;
use crate::libtorch::{Signature, device_name};
use crate::metrics::{Latency, Verdict};
use crate::plan::{FloatType, Optimization, Plan, Reason};
use serde::Serialize;
use tch::Device;

/// What compressing a model did, measured on the exported file.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub(crate) model: String,
    pub(crate) export: &'static str,
    /// What its layers compute in, if it is made for a GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) float_type: Option<FloatType>,
    /// Whether it stores 16-bit weights only to compute with them in `float32`.
    #[serde(skip)]
    pub(crate) only_stores_16_bits: bool,
    pub(crate) before: Figures,
    pub(crate) after: Figures,
    pub(crate) latency_batch_size: usize,
    /// Whether the export clearly takes longer than the original.
    pub(crate) is_slower: bool,
    #[serde(flatten)]
    pub(crate) scored_on: ScoredOn,
    pub(crate) evaluation: Evaluation,
    pub(crate) optimizations: Vec<Optimization>,
    pub(crate) verification: Verification,
    pub(crate) training: Vec<EpochReport>,
    pub(crate) fitted_start: Option<FittedStart>,
    pub(crate) budget: Option<Budget>,
    pub(crate) repair: Option<Repair>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) search: Option<SearchReport>,
    pub(crate) left_float: LeftFloat,
    #[serde(serialize_with = "as_text")]
    pub(crate) signature: Signature,
    /// The shape and type of each tensor in a call, by its dotted name.
    #[serde(rename = "latency_inputs", serialize_with = "as_texts")]
    pub(crate) example: Vec<InputSpec>,
    #[serde(flatten)]
    pub(crate) plan: Plan,
    pub(crate) verdict: Verdict,
}

/// The samples that a result was scored on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum ScoredOn {
    Validation,
    /// Validation samples that are in the calibration or training data too.
    FittedValidation,
    /// A part of the calibration or training data that was kept out of both.
    HeldBack,
    Fitted,
    MadeUp,
}

impl Serialize for ScoredOn {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let data = match self {
            Self::Validation | Self::FittedValidation => "validation",
            Self::HeldBack | Self::Fitted => "calibration",
            Self::MadeUp => "example",
        };
        let is_held_out = matches!(self, Self::Validation | Self::HeldBack);
        serde_json::json!({"evaluated_on": data, "is_held_out": is_held_out}).serialize(serializer)
    }
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Figures {
    pub file_bytes: u64,
    /// Where it was timed.
    pub device: String,
    pub latency_ms: f64,
    /// Half of the range between the quartiles.
    pub latency_spread_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<GenerationSpeed>,
    pub accuracy: Option<f64>,
    #[serde(flatten)]
    pub counts: Counts,
}

impl Figures {
    pub fn new(
        file_bytes: u64,
        device: Device,
        latency: Latency,
        generation: Option<GenerationSpeed>,
        accuracy: Option<f64>,
        counts: Counts,
    ) -> Self {
        Self {
            file_bytes,
            device: device_name(device),
            latency_ms: latency.median,
            latency_spread_ms: latency.spread(),
            generation,
            accuracy,
            counts,
        }
    }
}

/// Shares of all stored numbers that are floats, and of the FLOPs that run in float.
#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct LeftFloat {
    pub weights: f64,
    pub flops: f64,
    /// The largest first.
    pub reasons: Vec<FloatReason>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct FloatReason {
    pub reason: Reason,
    pub weights: f64,
    pub flops: f64,
}

fn as_text<S: serde::Serializer>(signature: &Signature, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(signature)
}

fn as_texts<S: serde::Serializer>(inputs: &[InputSpec], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(inputs.iter().map(InputSpec::to_string))
}

/// In points of the metric.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Budget {
    pub max_drop: f64,
    pub drop: f64,
    /// The layers that got their precision back.
    pub restored: Vec<String>,
}

/// How close the export came to the simulation, for the output that was nearest its floor.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Verification {
    pub batch_sizes: Vec<usize>,
    pub snr_db: f64,
    pub floor_db: Option<f64>,
    /// What to do, if the file's sums overflow on this machine. There is no floor then.
    #[serde(skip)]
    pub overflow_advice: Option<&'static str>,
}

impl Verification {
    /// The one that is nearer its floor.
    pub fn or_worse(self, other: Self) -> Self {
        let margin = |own: &Self| own.floor_db.map(|floor| own.snr_db - floor);
        if margin(&other) < margin(&self) { other } else { self }
    }
}

impl Summary {
    /// The size of the exported file over that of the original.
    pub fn size_ratio(&self) -> f64 {
        self.after.file_bytes as f64 / self.before.file_bytes as f64
    }

    /// The exported model against the original, on the validation data if there was any, and
    /// otherwise on a part of the calibration data that was held back, if there was enough.
    pub fn evaluation(&self) -> &Evaluation {
        &self.evaluation
    }

    /// How good the exported model is, judged by all of its outputs.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }
}

/// `report` as a JSON object whose first key is the format's version.
pub(crate) fn versioned_json(report: &impl Serialize) -> String {
    #[derive(Serialize)]
    struct Versioned<T> {
        format_version: u32,
        #[serde(flatten)]
        report: T,
    }
    // Plain data whose keys are all strings cannot fail to serialize.
    serde_json::to_string_pretty(&Versioned { format_version: 1, report }).unwrap_or_default()
}
