//! Timing model files side by side.

use super::LoadedMethod;
use crate::data::{Batch, Dataset, Feed};
use crate::error::{Error, Result};
use crate::libtorch::Value;
use crate::metrics::{Latency, time_in_turns};
use crate::model::Model;
use crate::summary::{Benchmark, GenerationSpeed, Progress, Reporter, Timing};
use std::time::Duration;
use tch::Device;

const BUDGET_PER_MODEL: Duration = Duration::from_millis(1500);

/// Made by [`Benchmark::builder`].
#[must_use]
pub struct BenchmarkBuilder<'a> {
    models: Vec<&'a Model>,
    data: Option<Dataset>,
    batch_sizes: Vec<usize>,
    progress: Reporter,
}

impl Benchmark {
    /// Starts to set up timing `models`, which take the same inputs. Speed-ups are over the first.
    pub fn builder<'a>(models: impl IntoIterator<Item = &'a Model>) -> BenchmarkBuilder<'a> {
        let models = models.into_iter().collect();
        BenchmarkBuilder {
            models,
            data: None,
            batch_sizes: Vec::new(),
            progress: Reporter::default(),
        }
    }
}

impl BenchmarkBuilder<'_> {
    /// The inputs to time on. Without any, their shapes are guessed from the first model.
    pub fn data(self, data: Dataset) -> Self {
        Self { data: Some(data), ..self }
    }

    /// Adds a batch size to time. Without any, it is the smallest that the models take.
    pub fn batch_size(mut self, samples: usize) -> Self {
        self.batch_sizes.push(samples);
        self
    }

    /// Calls `callback` after each batch size.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + 'static) -> Self {
        Self { progress: Reporter::new(callback), ..self }
    }

    /// Calls the models in turns, and takes each one's median.
    pub fn run(self) -> Result<Benchmark> {
        let _guard = tch::no_grad_guard();
        let first = self
            .models
            .first()
            .ok_or_else(|| Error::Config("there is no model to time".to_owned()))?;
        let feed = &self.data.map_or_else(|| first.guess_feed(), |data| first.feed(data, None))?;
        let own_size = feed.batch_of(0, 1).size;
        if let Some(size) = self
            .batch_sizes
            .iter()
            .find(|size| **size == 0 || feed.batch_of(0, **size).size != **size)
        {
            return Err(Error::Config(format!(
                "{} cannot run at batch size {size}; try {own_size}",
                first.name
            )));
        }
        let sizes = if self.batch_sizes.is_empty() { vec![own_size] } else { self.batch_sizes };
        let mut timings = Vec::new();
        self.progress.each("timing", sizes, |batch_size| -> Result<()> {
            let methods = self.models.iter().map(|model| model.loaded_method());
            let methods: Vec<LoadedMethod> = methods.collect::<Result<_>>()?;
            let times = time(&methods, feed, batch_size, BUDGET_PER_MODEL * methods.len() as u32)?;
            timings.extend(self.models.iter().enumerate().map(|(position, model)| Timing {
                model: model.name.clone(),
                position,
                file_bytes: model.file_bytes,
                batch_size,
                latency_ms: times[position].latency.median,
                latency_spread_ms: times[position].latency.spread(),
                generation: times[position].generation,
                speedup: times[0].latency.median / times[position].latency.median,
            }));
            Ok(())
        })?;
        Ok(Benchmark { threads: tch::get_num_threads(), timings })
    }
}

pub(crate) struct Timed {
    /// For a model that generates, that of one step.
    pub latency: Latency,
    pub generation: Option<GenerationSpeed>,
}

/// The call whose latency [`time`] gives.
pub(crate) fn timed_batch(feed: &Feed, batch_size: usize) -> Batch {
    feed.prefill_and_step(batch_size).map_or_else(|| feed.batch_of(0, batch_size), |[_, step]| step)
}

pub(crate) fn time(
    models: &[LoadedMethod],
    feed: &Feed,
    batch_size: usize,
    budget: Duration,
) -> Result<Vec<Timed>> {
    let batch = timed_batch(feed, batch_size);
    let calls = models.iter().map(|model| feed.call_on(batch, model.module.device));
    let calls = calls.collect::<Result<Vec<_>>>()?;
    let steps = latencies(models, budget, |at| models[at].call(feed, batch, calls[at].clone()))?;
    let Some([prefill, _]) = feed.prefill_and_step(batch_size) else {
        return Ok(steps.into_iter().map(|latency| Timed { latency, generation: None }).collect());
    };
    let prefills = latencies(models, budget, |at| models[at].run(feed, prefill))?;
    let prompt_tokens = feed.prompt_tokens(prefill);
    let per_second =
        |tokens: usize, latency: Latency| 1e3 * (tokens * batch.size) as f64 / latency.median;
    let timed = |(latency, prefill): (Latency, Latency)| {
        let generation = GenerationSpeed {
            prompt_tokens,
            prefill_ms: prefill.median,
            prefill_tokens_per_second: prompt_tokens.map(|tokens| per_second(tokens, prefill)),
            decode_tokens_per_second: per_second(batch.step.to - batch.step.from, latency),
        };
        Timed { latency, generation: Some(generation) }
    };
    Ok(steps.into_iter().zip(prefills).map(timed).collect())
}

fn latencies(
    models: &[LoadedMethod],
    budget: Duration,
    call: impl Fn(usize) -> Result<Value>,
) -> Result<Vec<Latency>> {
    time_in_turns(models.len(), budget, |index| {
        call(index)?;
        if let Device::Cuda(index) = models[index].module.device {
            tch::Cuda::synchronize(index as i64);
        }
        Ok(())
    })
}
