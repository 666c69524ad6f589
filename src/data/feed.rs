//! A dataset fitted to one method of one model, and cut into batches.

use super::example::InputSpec;
use super::samples::{Conversion, Layout, Samples};
use crate::error::{Error, Result};
use crate::libtorch::{Signature, Value};
use indexmap::IndexMap;
use std::any::Any;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tch::{Device, Tensor};

/// Clones share the data.
#[derive(Clone)]
pub(crate) struct Feed {
    origin: String,
    samples: Arc<Mutex<Samples>>,
    device: Device,
    /// The samples with their groups, in the order that they are served in.
    order: Vec<(usize, usize)>,
    batch_size: usize,
    is_dynamic: bool,
    /// Present if each sample is a sequence of calls.
    pub(super) sequences: Option<Arc<dyn Sequencing>>,
    /// It gives the calls of the sequences' encoder.
    pub(super) serves_encoder: bool,
}

/// `size` samples from `start`, of which the first `samples` count; the rest fill a fixed batch. In a
/// sequence, all are copies of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Batch {
    pub start: usize,
    pub size: usize,
    pub samples: usize,
    pub step: Step,
}

/// The tokens of one call, or in a stream, its one sample. All are counted from the sequence's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub from: usize,
    pub to: usize,
}

/// Makes each of a feed's samples a sequence of calls.
pub(super) trait Sequencing: Any + Send + Sync {
    fn is_stream(&self) -> bool;
    fn generates(&self) -> bool;
    /// Of the method that `feed` has calls of.
    fn signature(&self, feed: &Feed) -> &Signature;
    fn batches(&self, feed: &Feed, purpose: Calls) -> Vec<Batch>;
    fn example_step(&self, feed: &Feed, position: usize) -> Step;
    fn trained_on(&self, feed: &Feed, position: usize) -> Batch;
    fn call(&self, feed: &Feed, batch: Batch, device: Device) -> Result<Vec<Value>>;
    fn labels(&self, feed: &Feed, batch: Batch) -> Result<Option<Tensor>>;
}

pub(super) enum Calls {
    /// For this many samples.
    Calibrated(usize),
    Scored,
}

impl Feed {
    pub const DEFAULT_BATCH_SIZE: usize = 8;

    pub(super) fn of_one_sample_at_a_time(
        origin: String,
        samples: Samples,
        device: Device,
    ) -> Self {
        Self {
            origin,
            samples: Arc::new(Mutex::new(samples)),
            device,
            order: Vec::new(),
            batch_size: 1,
            is_dynamic: false,
            sequences: None,
            serves_encoder: false,
        }
    }

    pub fn on(self, device: Device) -> Self {
        Self { device, ..self }
    }

    pub(super) fn arrange(
        &mut self,
        layout: Layout,
        conversion: Conversion,
        batch_size: usize,
        is_dynamic: bool,
    ) {
        let mut samples = self.samples();
        samples.lay_out(layout);
        samples.conversion = conversion;
        let order = samples.index.iter().map(|sample| sample.group).enumerate().collect();
        drop(samples);
        (self.order, self.batch_size, self.is_dynamic) = (order, batch_size, is_dynamic);
        self.regroup();
    }

    /// Each call has one sample, in as many copies as the model needs.
    pub(super) fn arrange_sequences(
        &mut self,
        layout: Layout,
        conversion: Conversion,
        rows: usize,
    ) {
        self.arrange(layout, conversion, 1, false);
        self.order.iter_mut().for_each(|(_, group)| *group = 0);
        self.batch_size = rows;
    }

    pub(super) fn set_dynamic(&mut self, is_dynamic: bool) {
        self.is_dynamic = is_dynamic;
    }

    /// A stream keeps its order.
    pub fn shuffled(&self, seed: u64) -> Self {
        let mut shuffled = self.clone();
        if self.is_stream() {
            return shuffled;
        }
        fastrand::Rng::with_seed(seed).shuffle(&mut shuffled.order);
        shuffled.regroup();
        shuffled
    }

    /// Brings the samples of each group together in whole batches, with the leftovers last.
    fn regroup(&mut self) {
        let mut filling = IndexMap::<usize, Vec<_>>::new();
        let mut whole = Vec::new();
        for &(sample, group) in &self.order {
            let batch = filling.entry(group).or_default();
            batch.push((sample, group));
            if batch.len() == self.batch_size {
                whole.append(batch);
            }
        }
        self.order = whole.into_iter().chain(filling.into_values().flatten()).collect();
    }

    pub fn first(mut self, samples: usize) -> Self {
        self.order.truncate(samples);
        self
    }

    /// The samples whose places in the order `keeps` accepts.
    pub(super) fn at_positions(&self, keeps: impl Fn(usize) -> bool) -> Self {
        let kept = self.order.iter().enumerate().filter(|(position, _)| keeps(*position));
        let mut feed = Self { order: kept.map(|(_, sample)| *sample).collect(), ..self.clone() };
        feed.regroup();
        feed
    }

    /// Has no effect if the model takes only one batch size, or sequences.
    pub fn in_batches_of(self, size: usize) -> Self {
        if self.sequences.is_some() {
            return self;
        }
        let mut feed = Self { batch_size: self.batch_of(0, size).size, ..self };
        feed.regroup();
        feed
    }

    pub fn origin(&self) -> &str {
        &self.origin
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn sample_count(&self) -> usize {
        self.order.len()
    }

    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    /// Whether each sample is a sequence of calls.
    pub fn has_sequences(&self) -> bool {
        self.sequences.is_some()
    }

    /// Whether its samples are consecutive parts of one stream, and so must keep their order.
    pub fn is_stream(&self) -> bool {
        self.sequences.as_ref().is_some_and(|sequences| sequences.is_stream())
    }

    /// Whether the model scores next tokens, which are then the labels.
    pub fn generates(&self) -> bool {
        self.sequences
            .as_ref()
            .is_some_and(|sequences| sequences.generates() && !self.serves_encoder)
    }

    /// Whether the model takes any batch size.
    pub fn is_dynamic(&self) -> bool {
        self.is_dynamic
    }

    /// All samples. Sequences have more single steps than in calibration.
    pub fn scored_batches(&self) -> Vec<Batch> {
        match &self.sequences {
            Some(sequences) => sequences.batches(self, Calls::Scored),
            None => self.batches(usize::MAX),
        }
    }

    /// The first `limit` samples.
    pub fn batches(&self, limit: usize) -> Vec<Batch> {
        if let Some(sequences) = &self.sequences {
            return sequences.batches(self, Calls::Calibrated(self.sample_count().min(limit)));
        }
        let runs = self.order[..self.sample_count().min(limit)]
            .chunk_by(|a, b| a.1 == b.1)
            .flat_map(|run| run.chunks(self.batch_size));
        let batch = |next: &mut usize, run: &[(usize, usize)]| {
            let start = std::mem::replace(next, *next + run.len());
            Some(Batch {
                start,
                size: if self.is_dynamic { run.len() } else { self.batch_size },
                samples: run.len(),
                step: Step::default(),
            })
        };
        runs.scan(0, batch).collect()
    }

    /// Calls of one and of two samples, for the branches that go by the size of a batch.
    pub fn small_batches(&self) -> Vec<Batch> {
        let all =
            [1, 2].into_iter().flat_map(|size| self.clone().in_batches_of(size).batches(4 * size));
        all.filter(|_| self.is_dynamic).collect()
    }

    /// A batch of `size` from `start` if the model takes one, or else of its own size.
    pub fn batch_of(&self, start: usize, size: usize) -> Batch {
        let size = if self.is_dynamic { size } else { self.batch_size };
        let step = self.sequences.as_ref().map(|sequences| sequences.example_step(self, start));
        Batch { start, size, samples: size, step: step.unwrap_or_default() }
    }

    /// The arguments of one call: fresh tensors, which the model may overwrite.
    pub fn call(&self, batch: Batch) -> Result<Vec<Value>> {
        self.call_on(batch, self.device)
    }

    pub fn call_on(&self, batch: Batch, device: Device) -> Result<Vec<Value>> {
        match &self.sequences {
            Some(sequences) => sequences.call(self, batch, device),
            None => self.samples().call(&self.members(batch), device),
        }
    }

    pub fn has_labels(&self) -> bool {
        match self.sequences.is_some() && !self.is_stream() {
            true => self.generates(),
            false => self.samples().has_labels(),
        }
    }

    pub fn labels(&self, batch: Batch) -> Result<Option<Tensor>> {
        match &self.sequences {
            Some(sequences) => sequences.labels(self, batch),
            None => self.samples().labels(&self.members(batch)),
        }
    }

    /// The query that each sample of the batch belongs to, if the data tells.
    pub fn queries(&self, batch: Batch) -> Result<Option<Vec<i64>>> {
        self.samples().queries(&self.members(batch)[..batch.samples.min(batch.size)])
    }

    pub fn specs(&self, batch: Batch) -> Result<Vec<InputSpec>> {
        let spec = |(name, tensor): (String, Tensor)| {
            Ok(InputSpec::new(Some(name), tensor.size(), tensor.f_kind()?))
        };
        let tensors = match &self.sequences {
            Some(sequences) => sequences.signature(self).tensors(&self.call(batch)?)?,
            None => self.samples().tensors(&self.members(batch))?,
        };
        tensors.into_iter().map(spec).collect()
    }

    /// The tensors of a call, as `--input` spells them.
    pub fn describe(&self, batch: Batch) -> Result<Vec<String>> {
        Ok(self.specs(batch)?.iter().map(InputSpec::to_string).collect())
    }

    /// The error for a model that fails on `batch`.
    pub fn misfit(&self, batch: Batch, cause: &Error) -> Error {
        const SHOWN_TENSORS: usize = 12;
        let mut inputs = self.describe(batch).unwrap_or_default();
        if inputs.len() > SHOWN_TENSORS {
            inputs.splice(SHOWN_TENSORS.., ["etc.".to_owned()]);
        }
        let inputs = if inputs.is_empty() { "a sample".to_owned() } else { inputs.join(", ") };
        let samples = self.samples();
        let origin = samples.origin(self.sample_at(batch.start)).unwrap_or(&self.origin);
        Error::Data(format!("{origin}: the model cannot run on {inputs}: {cause}"))
    }

    pub(super) fn samples(&self) -> MutexGuard<'_, Samples> {
        self.samples.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn sample_at(&self, position: usize) -> usize {
        self.order[position % self.order.len()].0
    }

    /// A batch that runs past the end of its group starts over.
    pub(super) fn members(&self, batch: Batch) -> Vec<usize> {
        let (before, from) = self.order.split_at(batch.start % self.order.len());
        let alike = from.iter().chain(before).cycle().filter(|(_, group)| *group == from[0].1);
        alike.take(batch.size).map(|(sample, _)| *sample).collect()
    }
}
