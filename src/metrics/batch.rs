//! What a metric is given of each batch.

use crate::error::{Error, Result};
use tch::Tensor;

/// Adds up a score over batches, for [`Metric::custom`](crate::Metric::custom).
pub trait Scorer {
    /// One batch on the CPU: the model's `output`, the original model's if there is one, and the
    /// data's `labels` if it has any.
    fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        labels: Option<&Tensor>,
    ) -> Result<()>;

    /// The score of all batches, in points. Higher is better.
    fn score(&self) -> Result<f64>;
}

/// A [`Scorer`] that needs more of a batch than one output and its labels.
pub(super) trait BatchScorer {
    fn add_batch(&mut self, batch: &ScoredBatch) -> Result<()>;

    fn total(&self) -> Result<f64>;
}

impl<S: Scorer> BatchScorer for S {
    fn add_batch(&mut self, batch: &ScoredBatch) -> Result<()> {
        self.add(&batch.model.chosen, batch.reference.map(|outputs| &outputs.chosen), batch.labels)
    }

    fn total(&self) -> Result<f64> {
        self.score()
    }
}

/// What one model gave for a batch.
pub(crate) struct Outputs {
    /// The name of the output that the labels are for.
    pub name: String,
    /// That output on the CPU, without the rows that only fill up a batch.
    pub chosen: Tensor,
    /// Every tensor as it came, by its name.
    pub all: Vec<(String, Tensor)>,
}

#[derive(Clone, Copy)]
pub(crate) struct ScoredBatch<'a> {
    pub model: &'a Outputs,
    pub reference: Option<&'a Outputs>,
    /// On the CPU.
    pub labels: Option<&'a Tensor>,
    /// The query that each sample belongs to.
    pub queries: Option<&'a [i64]>,
    pub samples: usize,
}

pub(super) fn nothing_to_score() -> Error {
    Error::Data(
        "there is nothing to score; give the data fitting `labels`, or use --against".to_owned(),
    )
}
