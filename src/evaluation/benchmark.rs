//! Timing model files side by side.

use super::LoadedMethod;
use crate::data::{Batch, Dataset, Feed};
use crate::error::{Error, Result};
use crate::metrics::{Latency, time_in_turns};
use crate::model::Model;
use crate::summary::{Benchmark, Progress, Reporter, Timing};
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
            let batch = feed.batch_of(0, batch_size);
            let contenders = self
                .models
                .iter()
                .map(|model| Ok(Contender { model: model.loaded_method()?, feed, batch }));
            let contenders: Vec<Contender> = contenders.collect::<Result<_>>()?;
            let times = latencies(&contenders, BUDGET_PER_MODEL * contenders.len() as u32)?;
            timings.extend(self.models.iter().enumerate().map(|(position, model)| Timing {
                model: model.name.clone(),
                position,
                file_bytes: model.file_bytes,
                batch_size,
                latency_ms: times[position].median,
                latency_spread_ms: times[position].spread(),
                speedup: times[0].median / times[position].median,
            }));
            Ok(())
        })?;
        Ok(Benchmark { threads: tch::get_num_threads(), timings })
    }
}

pub(crate) struct Contender<'a> {
    pub model: LoadedMethod<'a>,
    pub feed: &'a Feed,
    pub batch: Batch,
}

pub(crate) fn latencies(contenders: &[Contender], budget: Duration) -> Result<Vec<Latency>> {
    let calls = contenders.iter().map(|c| c.feed.call_on(c.batch, c.model.module.device));
    let calls = calls.collect::<Result<Vec<_>>>()?;
    time_in_turns(contenders.len(), budget, |index| {
        let Contender { model, feed, batch } = &contenders[index];
        model.call(feed, *batch, calls[index].clone())?;
        if let Device::Cuda(index) = model.module.device {
            tch::Cuda::synchronize(index as i64);
        }
        Ok(())
    })
}
