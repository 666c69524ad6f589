//! A dataset fitted to one method of one model.

use super::binding::{Binding, LABELS};
use super::column::Column;
use super::dataset::Source;
use super::{Dataset, InputSpec};
use crate::encoding::fresh_copy;
use crate::error::{Error, Result};
use crate::libtorch::{Module, Signature, Value};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tch::{Device, Tensor};

/// Tried in turn on a model whose batch size was baked in by tracing.
const FIXED_BATCH_SIZES: [usize; 10] = [1, 2, 3, 4, 5, 6, 8, 16, 32, 64];
/// The data is checked in parts of about this many values.
const CHECKED_AT_ONCE: i64 = 1 << 22;

/// Clones share the data.
#[derive(Clone)]
pub(crate) struct Feed {
    origin: String,
    source: Arc<Mutex<Source>>,
    signature: Signature,
    bindings: Arc<[Binding]>,
    device: Device,
    /// The samples, in the order that they are served in.
    order: Vec<usize>,
    batch_size: usize,
    is_dynamic: bool,
}

/// `size` samples from `start`, of which the first `samples` count; the rest fill a fixed batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Batch {
    start: usize,
    pub size: usize,
    pub samples: usize,
}

impl Feed {
    pub const DEFAULT_BATCH_SIZE: usize = 8;

    /// Checks the data, and that the model runs on it.
    pub fn new(
        dataset: Dataset,
        module: &Module,
        signature: &Signature,
        device: Device,
        batch_size: Option<usize>,
    ) -> Result<Self> {
        if batch_size == Some(0) {
            return Err(Error::Config("the batch size must be at least 1".to_owned()));
        }
        let (order, Dataset { origin, source }) = ((0..dataset.sample_count()).collect(), dataset);
        let bindings = match &source {
            Source::Calls(_) => Vec::new(),
            _ => Binding::all(signature, source.columns())
                .map_err(|reason| Error::Data(format!("{origin}: {reason}")))?,
        };
        let (source, signature, bindings) =
            (Arc::new(Mutex::new(source)), signature.clone(), bindings.into());
        let mut feed = Self {
            origin,
            source,
            signature,
            bindings,
            device,
            order,
            batch_size: 1,
            is_dynamic: false,
        };
        feed.refuse_nan()?;
        feed.choose_batch_size(module, batch_size)?;
        feed.warn_of_unused_columns();
        Ok(feed)
    }

    pub fn shuffled(&self, seed: u64) -> Self {
        let mut shuffled = self.clone();
        fastrand::Rng::with_seed(seed).shuffle(&mut shuffled.order);
        shuffled
    }

    pub fn first(mut self, samples: usize) -> Self {
        self.order.truncate(samples);
        self
    }

    /// Has no effect if the model takes only one batch size.
    pub fn in_batches_of(self, size: usize) -> Self {
        Self { batch_size: self.batch_of(0, size).size, ..self }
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

    /// Whether the model takes any batch size.
    pub fn is_dynamic(&self) -> bool {
        self.is_dynamic
    }

    /// The first `limit` samples.
    pub fn batches(&self, limit: usize) -> Vec<Batch> {
        let end = self.sample_count().min(limit);
        let batch = |start: usize| {
            let samples = self.batch_size.min(end - start);
            Batch { start, size: if self.is_dynamic { samples } else { self.batch_size }, samples }
        };
        (0..end).step_by(self.batch_size).map(batch).collect()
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
        Batch { start, size, samples: size }
    }

    /// The arguments of one call: fresh tensors, which the model may overwrite.
    pub fn call(&self, batch: Batch) -> Result<Vec<Value>> {
        self.call_on(batch, self.device)
    }

    pub fn call_on(&self, batch: Batch, device: Device) -> Result<Vec<Value>> {
        let (source, samples) = (self.source(), self.samples(batch));
        if let Source::Calls(calls) = &*source {
            return self.signature.bind(&calls[samples[0]].0, &|tensor| fresh_copy(tensor, device));
        }
        let read = |at: usize| {
            let column = &source.columns()[at];
            let all = matches!(*source, Source::OneCall(_))
                .then(|| (0..column.len()).collect::<Vec<_>>());
            Ok(column.rows(all.as_ref().unwrap_or(&samples))?.f_to_device(device)?)
        };
        self.bindings.iter().map(|binding| binding.value(&read)).collect()
    }

    pub fn has_labels(&self) -> bool {
        labels_of(&self.source()).is_some()
    }

    pub fn labels(&self, batch: Batch) -> Result<Option<Tensor>> {
        labels_of(&self.source()).map(|labels| labels.rows(&self.samples(batch))).transpose()
    }

    pub fn specs(&self, batch: Batch) -> Result<Vec<InputSpec>> {
        let spec = |(name, tensor): (String, Tensor)| {
            Ok(InputSpec::new(Some(name), tensor.size(), tensor.f_kind()?))
        };
        self.named_tensors(batch)?.into_iter().map(spec).collect()
    }

    /// The tensors of a call, as `--input` spells them.
    pub fn describe(&self, batch: Batch) -> Result<Vec<String>> {
        Ok(self.specs(batch)?.iter().map(InputSpec::to_string).collect())
    }

    /// The error for a model that fails on `batch`.
    pub fn misfit(&self, batch: Batch, cause: &Error) -> Error {
        let inputs = self.describe(batch).unwrap_or_default().join(", ");
        Error::Data(format!("{}: the model cannot run on {inputs}: {cause}", self.origin()))
    }

    fn source(&self) -> MutexGuard<'_, Source> {
        self.source.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A batch that runs past the end starts over.
    fn samples(&self, batch: Batch) -> Vec<usize> {
        (batch.start..batch.start + batch.size)
            .map(|at| self.order[at % self.order.len()])
            .collect()
    }

    fn named_tensors(&self, batch: Batch) -> Result<Vec<(String, Tensor)>> {
        let mut tensors = Vec::new();
        for (argument, value) in
            self.signature.arguments.iter().zip(self.call_on(batch, Device::Cpu)?)
        {
            tensors.extend(value.tensors(&argument.name)?);
        }
        Ok(tensors)
    }

    fn refuse_nan(&self) -> Result<()> {
        let sample: i64 = self
            .source()
            .columns()
            .iter()
            .map(|column| column.shape[1..].iter().product::<i64>())
            .sum();
        let step = if sample == 0 { 1 } else { (CHECKED_AT_ONCE / sample).max(1) as usize };
        for start in (0..self.sample_count()).step_by(step) {
            let size = step.min(self.sample_count() - start);
            for (name, tensor) in self.named_tensors(Batch { start, size, samples: size })? {
                let places = tensor.f_isnan()?.f_flatten(0, -1)?;
                if places.f_any()?.f_int64_value(&[])? != 0 {
                    let first =
                        places.f_to_kind(tch::Kind::Uint8)?.f_argmax(0, false)?.f_int64_value(&[])?
                            as usize;
                    let (origin, sample) = (self.origin(), start + first * size / tensor.numel());
                    return Err(Error::Data(format!(
                        "{origin}: `{name}` holds NaN in sample {sample}"
                    )));
                }
            }
        }
        Ok(())
    }

    fn choose_batch_size(&mut self, module: &Module, wanted: Option<usize>) -> Result<()> {
        let attempt = |size: usize| {
            let batch = Batch { start: 0, size, samples: size };
            let arguments = self.call(batch)?;
            let result = tch::no_grad(|| module.call(&self.signature.name, arguments));
            result.map(drop).map_err(|cause| self.misfit(batch, &cause))
        };
        if !matches!(*self.source(), Source::Columns(_)) {
            return attempt(1);
        }
        let single = attempt(1);
        if single.is_ok() && attempt(2).is_ok() {
            (self.batch_size, self.is_dynamic) = (wanted.unwrap_or(Self::DEFAULT_BATCH_SIZE), true);
            return Ok(());
        }
        let whole = Some(self.sample_count()).filter(|count| *count <= 256);
        let mut sizes = wanted.into_iter().chain(FIXED_BATCH_SIZES).chain(whole);
        let Some(size) = sizes.find(|size| attempt(*size).is_ok()) else { return single };
        if wanted.is_some_and(|wanted| wanted != size) {
            tracing::warn!("the model does not take the batch size asked for, so {size} is used");
        }
        self.batch_size = size;
        Ok(())
    }

    fn warn_of_unused_columns(&self) {
        for (at, column) in self.source().columns().iter().enumerate() {
            if column.name != LABELS && !self.bindings.iter().any(|binding| binding.uses(at)) {
                tracing::warn!(
                    "{}: the model has no argument for `{}`",
                    self.origin(),
                    column.name
                );
            }
        }
    }
}

fn labels_of(source: &Source) -> Option<&Column> {
    let Source::Columns(columns) = source else { return None };
    columns.iter().find(|column| column.name == LABELS)
}
