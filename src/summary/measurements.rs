//! Scores and timings.

use crate::error::{Error, Result};
use crate::metrics::{
    AccuracyChange, Evidence, MIN_SCORED_SAMPLES, OutputScore, Quality, Score, Verdict,
};
use serde::Serialize;

/// A model's scores. The figures are for the chosen output, and the verdict for all. A figure is absent where it has no meaning: without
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
    /// Every output against the reference's.
    pub(crate) outputs: Vec<OutputScore>,
    pub(crate) verdict: Option<Verdict>,
}

impl Evaluation {
    /// How good the model is beside its reference, if it has one.
    pub fn verdict(&self) -> Option<&Verdict> {
        self.verdict.as_ref()
    }

    /// The verdict that these scores give if they are fair ones.
    pub(crate) fn judge(&self) -> Verdict {
        let accuracies = self.reference_accuracy.zip(self.accuracy);
        let verdict = Verdict::of(&Evidence {
            samples: self.samples,
            outputs: &self.outputs,
            metric: self.metric.as_ref(),
            accuracy: accuracies
                .zip(self.agreement)
                .map(|((was, is), agreement)| AccuracyChange { drop: was - is, agreement }),
        });
        match self.samples {
            MIN_SCORED_SAMPLES.. => verdict,
            _ => verdict.doubted(format!("it takes at least {MIN_SCORED_SAMPLES} samples to tell")),
        }
    }

    /// For choosing between trials: too few samples count as what they show, and NaN as ruin.
    pub(crate) fn level(&self) -> Quality {
        match self.judge().level() {
            _ if self.non_finite_output().is_some() => Quality::Ruined,
            Quality::Unmeasured => Quality::Good,
            level => level,
        }
    }

    /// The points of the metric that the model loses, for a budget.
    pub(crate) fn points_lost(&self) -> Result<f64> {
        let drop = self.metric.as_ref().and_then(Score::drop).ok_or_else(|| {
            Error::Data("no metric fits the validation data; choose one with --metric".to_owned())
        })?;
        // NaN is past any budget, in whichever output it turns up.
        Ok(if self.non_finite_output().is_some() { f64::INFINITY } else { drop })
    }

    /// Says which output is NaN or infinite where the reference's is finite, if one is.
    pub(crate) fn non_finite_output(&self) -> Option<String> {
        let output = self.outputs.iter().find(|output| output.turned_non_finite)?;
        Some(format!("`{}` has NaN or infinity where the original is finite", output.name))
    }

    /// The name of the metric that was chosen, or that fits the output.
    pub fn metric(&self) -> Option<&str> {
        self.metric.as_ref().map(|metric| metric.name.as_str())
    }

    /// The model's score by that metric: in percent, in decibels, or a perplexity.
    pub fn score(&self) -> Option<f64> {
        self.metric.as_ref().map(|metric| metric.score)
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
    /// Half of the range between the quartiles.
    pub latency_spread_ms: f64,
    /// The first model's latency over this one's.
    pub speedup: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<GenerationSpeed>,
}

/// How fast a model with a cache generates. The tokens of all samples in a batch count.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct GenerationSpeed {
    /// In each sample. Sound has none.
    pub prompt_tokens: Option<usize>,
    /// Until the first token, with any encoder.
    pub prefill_ms: f64,
    pub prefill_tokens_per_second: Option<f64>,
    pub decode_tokens_per_second: f64,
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
