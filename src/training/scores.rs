//! How good the simulated model is at some point of training.

use super::labels::{binary_cross_entropy, cross_entropy};
use crate::algorithms::distillation::Distillation;
use crate::candidate::Candidate;
use crate::data::{Carried, Feed};
use crate::error::Result;
use crate::libtorch::Value;
use crate::metrics::{Metric, choose_output};
use crate::summary::Evaluation;
use tch::Tensor;

impl Candidate {
    /// The float model runs too if asked, or if there are no labels to score on.
    pub(super) fn score_simulation(&self, feed: &Feed, with_reference: bool) -> Result<Evaluation> {
        let simulated = |batch, _: &mut Carried| self.simulate(feed.call(batch)?);
        let float = |batch, _: &mut Carried| self.prepared.run_reference(feed.call(batch)?);
        let reference =
            (with_reference || !feed.has_labels() || self.prepared.evaluator.metric.is_some())
                .then_some(&float as _);
        self.prepared.evaluator.score(&simulated, reference, feed, &self.prepared.progress)
    }

    /// Of the model and of the float one: by the metric if one was chosen, and otherwise accuracy, or
    /// without labels, agreement.
    pub(super) fn merits(&self, evaluation: &Evaluation) -> Option<[f64; 2]> {
        if let Some(metric) =
            evaluation.metric.as_ref().filter(|_| self.prepared.evaluator.metric.is_some())
        {
            return Some([metric.score, metric.reference_score?].map(|score| metric.merit(score)));
        }
        let share = evaluation.accuracy.or(evaluation.agreement)?;
        Some([share, evaluation.reference_accuracy.unwrap_or(1.0)].map(|share| 100.0 * share))
    }

    pub(super) fn label_loss(
        &self,
        result: &Value,
        labels: &Tensor,
        feed: &Feed,
    ) -> Result<Tensor> {
        let (_, output) = choose_output(
            result,
            self.prepared.evaluator.output.as_deref().or(feed.answer_output()),
        )?;
        match self.prepared.evaluator.metric.as_ref().is_some_and(Metric::is_multi_label) {
            true => binary_cross_entropy(&output, labels, feed.origin()),
            false => cross_entropy(&output, labels, feed.origin()),
        }
    }

    /// The mean loss in eval mode: on the labels if `on_labels`, and otherwise against the float model.
    pub(super) fn mean_loss(
        &self,
        feed: &Feed,
        on_labels: bool,
        distillation: Distillation,
    ) -> Result<f64> {
        let mut total = 0.0;
        let mut samples = 0;
        self.prepared.progress.each(
            "evaluating",
            feed.batches(usize::MAX),
            |batch| -> Result<()> {
                let result = self.simulate(feed.call(batch)?)?;
                let loss = match feed.labels(batch)?.filter(|_| on_labels) {
                    Some(labels) => self.label_loss(&result, &labels, feed)?,
                    None => distillation
                        .loss(&result, &self.prepared.run_reference(feed.call(batch)?)?)?,
                };
                total += loss.f_double_value(&[])? * batch.samples as f64;
                samples += batch.samples;
                Ok(())
            },
        )?;
        Ok(total / samples as f64)
    }
}
