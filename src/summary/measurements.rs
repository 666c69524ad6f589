//! Scores and timings.

use crate::metrics::Score;
use serde::Serialize;

/// A model's scores on one output. A figure is absent where it has no meaning: without
/// labels, without a reference model, or for an output that is not a row of class scores.
#[derive(Clone, Debug, Serialize)]
pub struct Evaluation {
    pub(crate) samples: usize,
    pub(crate) output: String,
    pub(crate) metric: Option<Score>,
    pub(crate) accuracy: Option<f64>,
    pub(crate) reference_accuracy: Option<f64>,
    pub(crate) agreement: Option<f64>,
    pub(crate) kl_divergence: Option<f64>,
    pub(crate) snr_db: Option<f64>,
}

impl Evaluation {
    /// The name of the metric that was chosen, or that fits the output.
    pub fn metric(&self) -> Option<&str> {
        self.metric.as_ref().map(|own| own.name.as_str())
    }

    /// The model's score by that metric: in percent, in decibels, or a perplexity.
    pub fn score(&self) -> Option<f64> {
        self.metric.as_ref().map(|own| own.score)
    }

    /// The reference model's score by that metric.
    pub fn reference_score(&self) -> Option<f64> {
        self.metric.as_ref()?.reference_score
    }

    /// Top-1 accuracy, from 0 to 1.
    pub fn accuracy(&self) -> Option<f64> {
        self.accuracy
    }

    /// The reference model's top-1 accuracy.
    pub fn reference_accuracy(&self) -> Option<f64> {
        self.reference_accuracy
    }

    /// The share of predictions that equal the reference model's.
    pub fn agreement(&self) -> Option<f64> {
        self.agreement
    }

    /// The mean of KL(reference ‖ model), in nats.
    pub fn kl_divergence(&self) -> Option<f64> {
        self.kl_divergence
    }

    /// The reference's output over the difference from it, in decibels; 300 for no difference.
    pub fn snr_db(&self) -> Option<f64> {
        self.snr_db
    }
}

/// The latencies of several models, taken in turns in one run.
#[derive(Clone, Debug, Serialize)]
pub struct Benchmark {
    pub(crate) threads: i32,
    pub(crate) timings: Vec<Timing>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Timing {
    pub model: String,
    #[serde(skip)]
    pub position: usize,
    pub file_bytes: u64,
    pub batch_size: usize,
    pub latency_ms: f64,
    /// The first model's latency over this one's.
    pub speedup: f64,
}

impl Benchmark {
    /// The median latency of the model at `position` in the list that was timed.
    pub fn latency_ms(&self, position: usize, batch_size: usize) -> Option<f64> {
        let found =
            self.timings.iter().find(|t| (t.position, t.batch_size) == (position, batch_size));
        found.map(|timing| timing.latency_ms)
    }
}

/// One epoch of training. Its scores are the simulation's, on the validation data.
#[derive(Clone, Debug, Serialize, serde::Deserialize)]
pub(crate) struct EpochReport {
    pub epoch: u64,
    pub loss: f64,
    pub learning_rate: f64,
    /// Of pruning, or else of sparsity.
    pub level: Option<f64>,
    pub accuracy: Option<f64>,
    pub agreement: Option<f64>,
    pub snr_db: Option<f64>,
}
