//! Scoring a model file on data.

use super::Model;
use crate::data::{Batch, Dataset, Feed};
use crate::error::{Error, Result};
use crate::libtorch::{Module, Value};
use crate::metrics::Scores;
use crate::summary::{Evaluation, Progress, Reporter};
use tch::{Device, Tensor};

/// Made by [`Model::evaluate`].
#[must_use]
pub struct EvaluationBuilder<'a> {
    model: &'a Model,
    data: Dataset,
    reference: Option<&'a Model>,
    batch_size: Option<usize>,
    progress: Reporter,
}

impl Model {
    /// Starts to set up scoring this model on `data`.
    pub fn evaluate(&self, data: Dataset) -> EvaluationBuilder<'_> {
        EvaluationBuilder {
            model: self,
            data,
            reference: None,
            batch_size: None,
            progress: Reporter::default(),
        }
    }

    pub(super) fn scored(&self) -> Result<Scored<'_>> {
        Ok(Scored { module: &self.module, method: &self.signature()?.name, device: self.device })
    }
}

impl<'a> EvaluationBuilder<'a> {
    /// Also measures how close the outputs are to those of `reference`.
    pub fn against(self, reference: &'a Model) -> Self {
        Self { reference: Some(reference), ..self }
    }

    /// The number of samples in a call; 8 by default.
    pub fn batch_size(self, samples: usize) -> Self {
        Self { batch_size: Some(samples), ..self }
    }

    /// Calls `callback` after each batch.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + 'static) -> Self {
        Self { progress: Reporter::new(callback), ..self }
    }

    /// Runs the model on all of the data.
    pub fn run(self) -> Result<Evaluation> {
        let _guard = tch::no_grad_guard();
        let feed = self.model.feed(self.data, self.batch_size)?;
        let reference = self.reference.map(Model::scored).transpose()?;
        let evaluation = self.model.scored()?.score(reference, &feed, &self.progress)?;
        if reference.is_some() && evaluation.snr_db.is_none() {
            return Err(Error::Model("the two models' outputs differ in shape".to_owned()));
        }
        if evaluation.accuracy.is_none() && reference.is_none() {
            return Err(Error::Data(format!(
                "{}: there is nothing to score; give it integer `labels`, one per row of the output, or use --against",
                feed.origin()
            )));
        }
        Ok(evaluation)
    }
}

/// One method of a loaded file.
#[derive(Clone, Copy)]
pub(super) struct Scored<'a> {
    pub module: &'a Module,
    pub method: &'a str,
    pub device: Device,
}

impl Scored<'_> {
    pub fn call(&self, feed: &Feed, batch: Batch, arguments: Vec<Value>) -> Result<Value> {
        self.module.call(self.method, arguments).map_err(|cause| feed.misfit(batch, &cause))
    }

    fn run(&self, feed: &Feed, batch: Batch) -> Result<Value> {
        self.call(feed, batch, feed.call_on(batch, self.device)?)
    }

    pub fn score(
        self,
        reference: Option<Self>,
        feed: &Feed,
        progress: &Reporter,
    ) -> Result<Evaluation> {
        let reference = reference.map(|reference| move |batch| reference.run(feed, batch));
        score(
            &|batch| self.run(feed, batch),
            reference.as_ref().map(|run| run as _),
            feed,
            progress,
        )
    }
}

/// Gives a model's result for a batch.
type Runner<'a> = &'a dyn Fn(Batch) -> Result<Value>;

fn first_output(model: Runner, batch: Batch) -> Result<(String, Tensor)> {
    let first = model(batch)?.tensors("output")?.into_iter().next();
    let (name, tensor) =
        first.ok_or_else(|| Error::Model("the model returns no tensor".to_owned()))?;
    Ok((name, without_filling(tensor, batch)?))
}

pub(super) fn score(
    model: Runner,
    reference: Option<Runner>,
    feed: &Feed,
    progress: &Reporter,
) -> Result<Evaluation> {
    let (mut scores, mut samples, mut output) = (Scores::default(), 0, String::new());
    progress.each("evaluating", feed.batches(usize::MAX), |batch| {
        let (name, own) = first_output(model, batch)?;
        let theirs = reference.map(|reference| first_output(reference, batch)).transpose()?;
        let labels =
            feed.labels(batch)?.map(|labels| without_filling(labels, batch)).transpose()?;
        (samples, output) = (samples + batch.samples, name);
        scores.add(&own, theirs.as_ref().map(|(_, tensor)| tensor), labels.as_ref())
    })?;
    Ok(Evaluation {
        samples,
        output,
        accuracy: scores.accuracy(),
        reference_accuracy: scores.reference_accuracy(),
        agreement: scores.agreement(),
        kl_divergence: scores.kl_divergence(),
        snr_db: scores.snr_db(),
    })
}

/// Drops the rows that only fill up a batch of fixed size.
fn without_filling(tensor: Tensor, batch: Batch) -> Result<Tensor> {
    let has_filling =
        batch.samples < batch.size && tensor.size().first() == Some(&(batch.size as i64));
    Ok(if has_filling { tensor.f_narrow(0, 0, batch.samples as i64)? } else { tensor })
}
