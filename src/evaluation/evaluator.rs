//! Scores a model's answers, batch by batch, on labels and against a reference.

use crate::data::{Batch, Carried, Feed};
use crate::error::Result;
use crate::libtorch::Value;
use crate::metrics::{
    Answers, Fidelity, Metric, OutputScore, OutputTraits, Outputs, ScoredBatch, Scoring,
    are_multi_hot, choose_output,
};
use crate::summary::{Evaluation, Reporter};
use indexmap::IndexMap;
use tch::{Device, Tensor};

/// Gives a model's result for a batch, given what it has carried from the one before.
pub(crate) type Runner<'a> = &'a dyn Fn(Batch, &mut Carried) -> Result<Value>;

/// What is scored, and by what.
#[derive(Clone, Default)]
pub(crate) struct Evaluator {
    pub metric: Option<Metric>,
    /// The output that the metric and the labels are for.
    pub output: Option<String>,
    pub traits: OutputTraits,
}

impl Evaluator {
    pub fn score(
        &self,
        model: Runner,
        reference: Option<Runner>,
        feed: &Feed,
        progress: &Reporter,
    ) -> Result<Evaluation> {
        let mut outputs: IndexMap<String, Fidelity> = IndexMap::new();
        let mut scoring: Option<Result<Scoring>> = None;
        let mut chosen_name = String::new();
        let [mut of_model, mut of_reference] = <[Carried; 2]>::default();
        let perplexity = feed.generates().then(|| "perplexity".parse()).transpose()?;
        let metric = self.metric.as_ref().or(perplexity.as_ref());
        progress.each("evaluating", feed.scored_batches(), |batch| -> Result<()> {
            let result = self.outputs(&model(batch, &mut of_model)?, feed, batch)?;
            let wanted = reference.map(|run| run(batch, &mut of_reference)).transpose()?;
            let wanted = wanted.map(|wanted| self.outputs(&wanted, feed, batch)).transpose()?;
            let truth = GroundTruth::read(feed, batch)?;
            let scored = truth.beside(&result, wanted.as_ref());
            self.add_to_metric(metric, &mut scoring, &scored)?;
            let chosen_answers = Answers {
                output: &result.chosen,
                reference: wanted.as_ref().map(|wanted| &wanted.chosen),
                labels: scored.labels,
                follows_inputs: true,
                may_have_classes: true,
            };
            let is_for_vectors = matches!(&scoring, Some(Ok(scoring)) if scoring.is_for_vectors());

            let mut references = tensors_of(wanted.as_ref(), feed, batch)?;
            for (output_name, output) in tensors_of(Some(&result), feed, batch)? {
                let reference = references.swap_remove(&output_name);
                let answers = match output_name == result.name {
                    true => Answers { may_have_classes: !is_for_vectors, ..chosen_answers },
                    false => Answers {
                        output: &output,
                        reference: reference.as_ref(),
                        labels: None,
                        ..chosen_answers
                    },
                };
                let follows_inputs = self.follows_inputs(&answers, feed, batch)?;
                let fidelity = outputs.entry(output_name).or_default();
                fidelity.add(&Answers { follows_inputs, ..answers }, &self.traits)?;
            }
            // An output that only the reference gives has lost all of its elements.
            for (lost_name, reference) in references
                .iter()
                .filter(|(lost, _)| wanted.as_ref().is_some_and(|wanted| wanted.name != **lost))
            {
                outputs.entry(lost_name.clone()).or_default().add_missing(reference);
            }
            chosen_name = result.name;
            Ok(())
        })?;
        // A metric that nobody asked for is left out if it turns out not to fit.
        let metric = match scoring.map(|scoring| scoring?.finish()).transpose() {
            Err(_) if self.metric.is_none() => None,
            other => other?,
        };
        let scores = outputs.get(&chosen_name).map(|fidelity| &fidelity.scores);
        let compared = outputs.iter().filter(|_| reference.is_some());
        let compared: Vec<OutputScore> =
            compared.flat_map(|(name, fidelity)| fidelity.finish(name)).collect();
        Ok(Evaluation {
            samples: feed.sample_count(),
            metric,
            accuracy: scores.and_then(|scores| scores.accuracy()),
            reference_accuracy: scores.and_then(|scores| scores.reference_accuracy()),
            agreement: scores.and_then(|scores| scores.agreement()),
            kl_divergence: scores.and_then(|scores| scores.kl_divergence()),
            snr_db: scores.and_then(|scores| scores.snr_db()),
            output: chosen_name,
            outputs: compared,
            verdict: None,
        })
    }

    /// Finds on one batch what would otherwise fail only after the model is compressed.
    pub fn check(&self, model: Runner, feed: &Feed) -> Result<()> {
        let batch = feed.batch_of(0, 1);
        let outputs = self.outputs(&model(batch, &mut Carried::default())?, feed, batch)?;
        let truth = GroundTruth::read(feed, batch)?;
        let scored = truth.beside(&outputs, Some(&outputs));
        (self.metric.as_ref())
            .map_or(Ok(()), |metric| Scoring::new(Some(metric), &scored)?.add(&scored))
    }

    /// Whether some sample has several of the output's classes, or none.
    pub fn has_multi_hot_labels(&self, model: Runner, feed: &Feed) -> Result<bool> {
        let first = feed.batch_of(0, 1);
        if feed.labels(first)?.is_none_or(|labels| labels.dim() != 2) || feed.generates() {
            return Ok(false);
        }
        let output = self.outputs(&model(first, &mut Carried::default())?, feed, first)?.chosen;
        let [_, classes] = output.size()[..] else { return Ok(false) };
        for batch in feed.batches(usize::MAX) {
            if let Some(labels) = feed.labels(batch)?
                && are_multi_hot(&labels, classes)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Starts the metric at the first batch. Only one that was asked for fails the evaluation.
    fn add_to_metric(
        &self,
        metric: Option<&Metric>,
        scoring: &mut Option<Result<Scoring>>,
        batch: &ScoredBatch,
    ) -> Result<()> {
        let start = || Scoring::new(metric, batch);
        let updated = scoring
            .take()
            .unwrap_or_else(start)
            .and_then(|mut scoring| scoring.add(batch).map(|()| scoring));
        match updated {
            Err(error) if self.metric.is_some() => Err(error),
            other => {
                *scoring = Some(other);
                Ok(())
            }
        }
    }

    /// Whether the output has a row for each row of an input, and so keeps their order.
    fn follows_inputs(&self, answers: &Answers, feed: &Feed, batch: Batch) -> Result<bool> {
        let Some(rows) = answers.reference.and_then(|tensor| tensor.size().first().copied()) else {
            return Ok(true);
        };
        Ok(!self.traits.selects
            || rows == batch.samples as i64
            || feed.specs(batch)?.iter().any(|input| input.shape.first() == Some(&rows)))
    }

    fn outputs(&self, result: &Value, feed: &Feed, batch: Batch) -> Result<Outputs> {
        let (name, tensor) =
            choose_output(result, self.output.as_deref().or(feed.answer_output()))?;
        let chosen = without_filling(tensor, batch)?.f_to_device(Device::Cpu)?;
        Ok(Outputs { name, chosen, all: result.tensors("output")? })
    }
}

/// What the data says of a batch's samples.
struct GroundTruth {
    labels: Option<Tensor>,
    queries: Option<Vec<i64>>,
    samples: usize,
}

impl GroundTruth {
    fn read(feed: &Feed, batch: Batch) -> Result<Self> {
        let on_cpu = |labels| -> Result<Tensor> {
            Ok(without_filling(labels, batch)?.f_to_device(Device::Cpu)?)
        };
        let labels = feed.labels(batch)?.map(on_cpu).transpose()?;
        Ok(Self { labels, queries: feed.queries(batch)?, samples: batch.samples })
    }

    fn beside<'a>(&'a self, model: &'a Outputs, reference: Option<&'a Outputs>) -> ScoredBatch<'a> {
        let (labels, queries) = (self.labels.as_ref(), self.queries.as_deref());
        ScoredBatch { model, reference, labels, queries, samples: self.samples }
    }
}

/// State is judged by what it does to later outputs.
fn tensors_of(
    outputs: Option<&Outputs>,
    feed: &Feed,
    batch: Batch,
) -> Result<IndexMap<String, Tensor>> {
    let all = outputs.into_iter().flat_map(|outputs| &outputs.all);
    all.filter(|(name, _)| !feed.is_state(name))
        .map(|(name, tensor)| Ok((name.clone(), without_filling(tensor.shallow_clone(), batch)?)))
        .collect()
}

/// Drops the rows that only fill up a batch of fixed size.
fn without_filling(tensor: Tensor, batch: Batch) -> Result<Tensor> {
    let has_filling =
        batch.samples < batch.size && tensor.size().first() == Some(&(batch.size as i64));
    Ok(if has_filling { tensor.f_narrow(0, 0, batch.samples as i64)? } else { tensor })
}
