//! Scoring a model file on data.

use super::Model;
use crate::data::{Batch, Dataset, Feed};
use crate::error::{Error, Result};
use crate::libtorch::{Module, Value};
use crate::metrics::{Metric, Scores, Scoring, choose_output};
use crate::summary::{Evaluation, Progress, Reporter};
use tch::{Device, Tensor};

/// Made by [`Model::evaluate`].
#[must_use]
pub struct EvaluationBuilder<'a> {
    model: &'a Model,
    data: Dataset,
    reference: Option<&'a Model>,
    batch_size: Option<usize>,
    judge: Judge,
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
            judge: Judge::default(),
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

    /// What to score by; by default what fits the output and the labels.
    pub fn metric(mut self, metric: Metric) -> Self {
        self.judge.metric = Some(metric);
        self
    }

    /// Which output to score, by its key or position; by default the first.
    pub fn output(mut self, name: &str) -> Self {
        self.judge.output = Some(name.to_owned());
        self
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
        let evaluation =
            self.model.scored()?.score(reference, &feed, &self.judge, &self.progress)?;
        if reference.is_some() && evaluation.snr_db.is_none() {
            return Err(Error::Model("the two models' outputs differ in shape".to_owned()));
        }
        if evaluation.metric.is_none() && reference.is_none() {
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

    pub fn run(&self, feed: &Feed, batch: Batch) -> Result<Value> {
        self.call(feed, batch, feed.call_on(batch, self.device)?)
    }

    pub fn score(
        self,
        reference: Option<Self>,
        feed: &Feed,
        judge: &Judge,
        progress: &Reporter,
    ) -> Result<Evaluation> {
        let reference = reference.map(|reference| move |batch| reference.run(feed, batch));
        judge.score(
            &|batch| self.run(feed, batch),
            reference.as_ref().map(|run| run as _),
            feed,
            progress,
        )
    }
}

/// Gives a model's result for a batch.
pub(super) type Runner<'a> = &'a dyn Fn(Batch) -> Result<Value>;

/// What is scored, and by what.
#[derive(Clone, Default)]
pub(super) struct Judge {
    pub metric: Option<Metric>,
    pub output: Option<String>,
}

impl Judge {
    pub fn score(
        &self,
        model: Runner,
        reference: Option<Runner>,
        feed: &Feed,
        progress: &Reporter,
    ) -> Result<Evaluation> {
        let (mut scores, mut samples, mut output) = (Scores::default(), 0, String::new());
        let mut scoring: Option<Result<Scoring>> = None;
        progress.each("evaluating", feed.batches(usize::MAX), |batch| {
            let (name, own) = self.output_of(model, batch)?;
            let theirs = reference
                .map(|reference| self.output_of(reference, batch))
                .transpose()?
                .map(|(_, tensor)| tensor);
            let labels =
                feed.labels(batch)?.map(|labels| without_filling(labels, batch)).transpose()?;
            let (theirs, labels) = (theirs.as_ref(), labels.as_ref());
            (samples, output) = (samples + batch.samples, name);
            let under_way = scoring.take().unwrap_or_else(|| {
                Scoring::new(self.metric.as_ref(), theirs.unwrap_or(&own), labels)
            });
            match under_way.and_then(|mut own_scoring| {
                own_scoring.add(&own, theirs, labels).map(|()| own_scoring)
            }) {
                Err(error) if self.metric.is_some() => return Err(error),
                other => scoring = Some(other),
            }
            let has_classes = !matches!(&scoring, Some(Ok(scoring)) if scoring.is_for_vectors());
            scores.add(&own, theirs, labels, has_classes)
        })?;
        // A metric that nobody asked for is left out if it turns out not to fit.
        let metric = match scoring.map(|scoring| scoring?.finish()).transpose() {
            Err(_) if self.metric.is_none() => None,
            other => other?,
        };
        Ok(Evaluation {
            samples,
            output,
            metric,
            accuracy: scores.accuracy(),
            reference_accuracy: scores.reference_accuracy(),
            agreement: scores.agreement(),
            kl_divergence: scores.kl_divergence(),
            snr_db: scores.snr_db(),
        })
    }

    /// Finds on one batch what would otherwise fail only after the model is compressed.
    pub fn check(&self, model: Runner, feed: &Feed) -> Result<()> {
        let batch = feed.batch_of(0, 1);
        let ((_, output), labels) = (self.output_of(model, batch)?, feed.labels(batch)?);
        self.metric.as_ref().map_or(Ok(()), |metric| {
            Scoring::new(Some(metric), &output, labels.as_ref())?.add(
                &output,
                Some(&output),
                labels.as_ref(),
            )
        })
    }

    fn output_of(&self, model: Runner, batch: Batch) -> Result<(String, Tensor)> {
        let (name, tensor) = choose_output(&model(batch)?, self.output.as_deref())?;
        Ok((name, without_filling(tensor, batch)?))
    }
}

/// Drops the rows that only fill up a batch of fixed size.
fn without_filling(tensor: Tensor, batch: Batch) -> Result<Tensor> {
    let has_filling =
        batch.samples < batch.size && tensor.size().first() == Some(&(batch.size as i64));
    Ok(if has_filling { tensor.f_narrow(0, 0, batch.samples as i64)? } else { tensor })
}
