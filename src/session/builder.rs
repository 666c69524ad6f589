//! The options of a session.

use crate::auto::{Goal, SizeTarget};
use crate::config::Config;
use crate::data::Dataset;
use crate::metrics::Metric;
use crate::model::Model;
use crate::prepared::Setup;
use crate::ranks::Ranks;
use crate::rewrite::{Metadata, Transform};
use crate::scratch::Scratch;
use crate::summary::{Progress, Reporter};
use crate::targets::Export;
use crate::training::TrainingRequest;
use std::path::PathBuf;

/// Made by [`Session::builder`].
#[must_use]
pub struct SessionBuilder<'a> {
    pub(super) model: &'a Model,
    pub(super) config: Config,
    pub(super) setup: Setup,
    pub(super) training: TrainingRequest,
    pub(super) goal: Goal,
    pub(super) export: Export,

    pub(super) transforms: Vec<Box<dyn Transform>>,
    pub(super) metadata: Metadata,
}

impl<'a> SessionBuilder<'a> {
    pub(super) fn new(model: &'a Model, config: &Config) -> Self {
        Self {
            model,
            config: config.clone(),
            setup: Setup::default(),
            training: TrainingRequest::NONE,
            export: Export::default(),
            goal: Goal::default(),
            transforms: Vec::new(),
            metadata: Metadata::new(),
        }
    }

    /// Typical inputs, from which ranges and weights are fitted. They need no labels. Without
    /// validation data, a part of them is held back to score on.
    pub fn calibration(self, data: Dataset) -> Self {
        self.changed(|builder| builder.setup.datasets.calibration = Some(data))
    }

    /// The data on which the summary scores the result.
    pub fn validation(self, data: Dataset) -> Self {
        self.changed(|builder| builder.setup.datasets.validation = Some(data))
    }

    /// Shows the inputs' shapes where there is no calibration data; see [`Dataset::example`].
    pub fn example(self, data: Dataset) -> Self {
        self.changed(|builder| builder.setup.datasets.example = Some(data))
    }

    /// Prepares the session for the caller's own training loop, whose epochs have this many steps.
    pub fn training(self, steps_per_epoch: usize) -> Self {
        self.changed(|builder| builder.training.steps_per_epoch = Some(steps_per_epoch))
    }

    /// Has [`Self::build`] train on `data`: on its labels, or else to imitate the float model.
    /// If that does harm, [`Session::finish`] exports the model that no training would have given.
    /// Training reseeds libtorch's random generator at every step, and has glibc's allocator keep
    /// freed memory until it ends.
    pub fn training_data(self, data: Dataset) -> Self {
        self.changed(|builder| builder.setup.datasets.training = Some(data))
    }

    /// How long to train on the training data; by default the config's `epochs`, or 3.
    pub fn epochs(self, epochs: usize) -> Self {
        self.changed(|builder| builder.training.epochs = Some(epochs))
    }

    /// Keeps a checkpoint of that training in `folder`, and resumes from one that is there.
    pub fn checkpoint(self, folder: impl Into<PathBuf>) -> Self {
        self.changed(|builder| builder.training.checkpoints = Some(folder.into()))
    }

    /// Shares each batch of that training out among `ranks`. Only the first may finish the session.
    pub(crate) fn ranks(self, ranks: Ranks) -> Self {
        self.changed(|builder| builder.training.ranks = ranks)
    }

    /// The number of samples in a call; by default 8, or 64 in training.
    pub fn batch_size(self, samples: usize) -> Self {
        self.changed(|builder| builder.setup.datasets.batch_size = Some(samples))
    }

    /// What the result computes with; [`Export::Cpu`] by default.
    pub fn export(self, export: Export) -> Self {
        Self { export, ..self }
    }

    /// Has the result give zeros at the padded positions of each output that has a row for each token,
    /// so that it need not compute them. Where no output depends on padding, it is always skipped.
    pub fn skip_padding(self) -> Self {
        self.changed(|builder| builder.setup.zeroes_padding = true)
    }

    /// What to score by; by default what fits the output and the labels.
    pub fn metric(mut self, metric: Metric) -> Self {
        self.setup.evaluator.metric = Some(metric);
        self
    }

    /// Which output the metric and the labels are for, by its key or position; by default the first.
    pub fn output(mut self, name: &str) -> Self {
        self.setup.evaluator.output = Some(name.to_owned());
        self
    }

    /// Has [`Session::finish`] give the most sensitive layers their precision back, until the export
    /// loses at most this many points of the metric on the validation data. With the recipe `auto`,
    /// [`Self::build`] searches for the fastest model within that budget.
    pub fn max_drop(self, points: f64) -> Self {
        self.changed(|builder| builder.goal.max_drop = Some(points))
    }

    /// The same inputs and seed give the same model; 0 by default.
    pub fn seed(self, seed: u64) -> Self {
        self.changed(|builder| builder.setup.seed = seed)
    }

    /// Rewrites the graph before any algorithm runs. All transforms are applied until none matches.
    pub fn transform(mut self, transform: impl Transform + 'static) -> Self {
        self.transforms.push(Box::new(transform));
        self
    }

    /// Attaches values to nodes, for transforms to read and [`Session::metadata`] to give back.
    pub fn metadata(self, metadata: Metadata) -> Self {
        Self { metadata, ..self }
    }

    /// Calls `callback` as long steps advance.
    pub fn on_progress(self, callback: impl Fn(Progress) + Send + 'static) -> Self {
        self.changed(|builder| builder.setup.progress = Reporter::new(callback))
    }
}

/// Targets have [`Self::build`] search for the most accurate model that meets them, from the config and
/// the calibration data. One that is out of reach is an [`Error::Target`](crate::Error::Target).
impl SessionBuilder<'_> {
    /// The largest file that will do.
    pub fn target_bytes(self, bytes: u64) -> Self {
        self.changed(|builder| builder.goal.size = Some(SizeTarget::Bytes(bytes)))
    }

    /// The same as a share of the original's file, such as 0.12.
    pub fn target_size_ratio(self, ratio: f64) -> Self {
        self.changed(|builder| builder.goal.size = Some(SizeTarget::Ratio(ratio)))
    }

    /// How many times as fast as the original the result must be, to within a tenth.
    pub fn target_speedup(self, speedup: f64) -> Self {
        self.changed(|builder| builder.goal.speedup = Some(speedup))
    }

    /// The batch size that a search times; 1 by default.
    pub fn target_batch(self, samples: usize) -> Self {
        self.changed(|builder| builder.goal.batch_size = Some(samples))
    }

    /// Keeps a search's timings in this file, and goes by those that it already has.
    pub fn costs(self, path: impl Into<PathBuf>) -> Self {
        self.changed(|builder| builder.goal.costs = Some(path.into()))
    }
}

impl SessionBuilder<'_> {
    /// The bytes that calibration may hold in activations and statistics. What does not fit goes to a
    /// temporary file, so the same samples are used under any budget. By default it is a quarter of the
    /// free memory, and at most 512 MiB plus a quarter of the model's file.
    pub fn memory(mut self, bytes: u64) -> Self {
        self.setup.memory = Some(bytes);
        self
    }

    /// Where temporary files go, instead of the system's folder for them.
    pub(crate) fn scratch(mut self, scratch: Scratch) -> Self {
        self.setup.scratch = scratch;
        self
    }

    fn changed(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}
