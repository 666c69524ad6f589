//! Scoring and timing model files.

mod benchmark;
mod evaluator;

pub use benchmark::BenchmarkBuilder;
pub(crate) use benchmark::{time, timed_batch};
pub(crate) use evaluator::Evaluator;

use crate::data::{Batch, Caller, Carried, Dataset, Feed};
use crate::error::{Error, Result};
use crate::libtorch::{Module, Value};
use crate::metrics::{Metric, OutputTraits, VERDICT_TARGET};
use crate::model::{FeedOptions, Model};
use crate::summary::{Evaluation, Progress, Reporter};

/// Made by [`Model::evaluate`].
#[must_use]
pub struct EvaluationBuilder<'a> {
    model: &'a Model,
    data: Dataset,
    reference: Option<&'a Model>,
    skips_padding: bool,
    batch_size: Option<usize>,
    evaluator: Evaluator,
    progress: Reporter,
}

impl Model {
    /// Starts to set up scoring this model on `data`.
    pub fn evaluate(&self, data: Dataset) -> EvaluationBuilder<'_> {
        EvaluationBuilder {
            model: self,
            data,
            reference: None,
            skips_padding: false,
            batch_size: None,
            evaluator: Evaluator::default(),
            progress: Reporter::default(),
        }
    }

    fn with_zeroed_padding(&self, feed: &Feed) -> Result<Option<Module>> {
        let mut graph = self.graph()?.clone();
        let body = graph.method(&self.signature()?.name)?.body;
        let feed = feed.clone().on(self.device);
        crate::import::normalize(&mut graph, Some((body, &feed)), false)?;
        crate::optimize::with_zeroed_padding(&mut graph, body, &feed)
    }

    pub(crate) fn loaded_method(&self) -> Result<LoadedMethod<'_>> {
        Ok(LoadedMethod { module: &self.module, method: &self.signature()?.name })
    }
}

impl<'a> EvaluationBuilder<'a> {
    /// Also measures how close the outputs are to those of `reference`, and gives a verdict.
    pub fn against(self, reference: &'a Model) -> Self {
        Self { reference: Some(reference), ..self }
    }

    /// Sets the reference's outputs to zero at padded positions, as in a model that was compressed with
    /// [`SessionBuilder::skip_padding`](crate::SessionBuilder::skip_padding).
    pub fn skip_padding(self) -> Self {
        Self { skips_padding: true, ..self }
    }

    /// What to score by; by default what fits the output and the labels.
    pub fn metric(mut self, metric: Metric) -> Self {
        self.evaluator.metric = Some(metric);
        self
    }

    /// Which output the metric and the labels are for, by its key or position; by default the first.
    pub fn output(mut self, name: &str) -> Self {
        self.evaluator.output = Some(name.to_owned());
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

    /// Runs the model on all of the data. NaN or infinity where the reference is finite is an error.
    pub fn run(mut self) -> Result<Evaluation> {
        let _guard = tch::no_grad_guard();
        let options = FeedOptions {
            batch_size: self.batch_size,
            original: self.reference,
            ..FeedOptions::default()
        };
        let feed = self.model.feed_with(self.data, options)?;
        let mut reference = self.reference.map(Model::loaded_method).transpose()?;
        let zeroed = match (self.skips_padding, self.reference) {
            (false, _) => None,
            (true, Some(original)) => original.with_zeroed_padding(&feed)?,
            (true, None) => {
                return Err(Error::Config(
                    "skipping padding needs a model to compare with".to_owned(),
                ));
            }
        };
        if let Some((reference, module)) = reference.as_mut().zip(zeroed.as_ref()) {
            reference.module = module;
        }
        let graph = self.reference.unwrap_or(self.model).graph();
        self.evaluator.traits = graph.map(OutputTraits::of).unwrap_or_default();
        let mut evaluation =
            self.model.loaded_method()?.score(reference, &feed, &self.evaluator, &self.progress)?;
        if reference.is_some() {
            if evaluation.snr_db.is_none() && !self.evaluator.traits.selects {
                return Err(Error::Model("the two models' outputs differ in shape".to_owned()));
            }
            if let Some(fault) = evaluation.non_finite_output() {
                return Err(Error::Model(format!("{}: {fault}", self.model.name)));
            }
            let verdict = evaluation.judge();
            verdict
                .warning()
                .iter()
                .for_each(|line| tracing::warn!(target: VERDICT_TARGET, "{line}"));
            evaluation.verdict = Some(verdict);
        }
        if evaluation.metric.is_none() && reference.is_none() {
            return Err(Error::Data(format!(
                "{}: there is nothing to score; give it integer `labels`, one per row of the output, or a --metric such as f1 that fits its labels, or use --against",
                feed.origin()
            )));
        }
        Ok(evaluation)
    }
}

/// One method of a loaded file.
#[derive(Clone, Copy)]
pub(crate) struct LoadedMethod<'a> {
    pub module: &'a Module,
    pub method: &'a str,
}

impl LoadedMethod<'_> {
    pub fn call(&self, feed: &Feed, batch: Batch, arguments: Vec<Value>) -> Result<Value> {
        self.module.call(self.method, arguments).map_err(|cause| feed.misfit(batch, &cause))
    }

    pub fn run(&self, feed: &Feed, batch: Batch) -> Result<Value> {
        self.run_on(feed, batch, &mut Carried::default())
    }

    /// Like [`Self::run`], for a caller that goes through a sequence's steps in order.
    pub fn run_on(&self, feed: &Feed, batch: Batch, carried: &mut Carried) -> Result<Value> {
        let call = |method: &str, arguments| self.module.call(method, arguments);
        feed.run(self.method, batch, Caller { call: &call, device: self.module.device }, carried)
    }

    pub fn score(
        self,
        reference: Option<Self>,
        feed: &Feed,
        evaluator: &Evaluator,
        progress: &Reporter,
    ) -> Result<Evaluation> {
        let reference = reference.map(|reference| {
            move |batch, carried: &mut Carried| reference.run_on(feed, batch, carried)
        });
        evaluator.score(
            &|batch, carried| self.run_on(feed, batch, carried),
            reference.as_ref().map(|run| run as _),
            feed,
            progress,
        )
    }
}
