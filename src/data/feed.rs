//! A dataset fitted to one method of one model.

use super::binding::{Binding, LABELS};
use super::dataset::Source;
use super::{Dataset, InputSpec};
use crate::encoding::fresh_copy;
use crate::error::{Error, Result};
use crate::libtorch::{Module, Signature, Value};
use tch::{Device, Tensor};

const DEFAULT_BATCH_SIZE: usize = 8;
/// Tried in turn on a model whose batch size was baked in by tracing.
const FIXED_BATCH_SIZES: [usize; 10] = [1, 2, 3, 4, 5, 6, 8, 16, 32, 64];

pub(crate) struct Feed {
    dataset: Dataset,
    signature: Signature,
    bindings: Vec<Binding>,
    device: Device,
    batch_size: usize,
    is_dynamic: bool,
}

/// `size` samples from `start`, of which the first `samples` count; the rest fill a fixed batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Batch {
    start: usize,
    pub size: usize,
    pub samples: usize,
}

impl Feed {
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
        let bindings = match &dataset.source {
            Source::Columns(columns) | Source::OneCall(columns) => Binding::all(signature, columns)
                .map_err(|reason| Error::Data(format!("{}: {reason}", dataset.origin)))?,
            Source::Calls(_) => Vec::new(),
        };
        let signature = signature.clone();
        let mut feed =
            Self { dataset, signature, bindings, device, batch_size: 1, is_dynamic: false };
        feed.refuse_nan()?;
        feed.choose_batch_size(module, batch_size)?;
        feed.warn_of_unused_columns();
        Ok(feed)
    }

    pub fn origin(&self) -> &str {
        &self.dataset.origin
    }

    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether the model takes any batch size.
    pub fn is_dynamic(&self) -> bool {
        self.is_dynamic
    }

    /// The first `limit` samples.
    pub fn batches(&self, limit: usize) -> Vec<Batch> {
        let end = self.dataset.sample_count().min(limit);
        let batch = |start: usize| {
            let samples = self.batch_size.min(end - start);
            Batch { start, size: if self.is_dynamic { samples } else { self.batch_size }, samples }
        };
        (0..end).step_by(self.batch_size).map(batch).collect()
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
        let (columns, is_whole) = match &self.dataset.source {
            Source::Columns(columns) => (columns, false),
            Source::OneCall(columns) => (columns, true),
            Source::Calls(calls) => {
                let given = &calls[batch.start % calls.len()].0;
                return self.signature.bind(given, &|tensor| fresh_copy(tensor, device));
            }
        };
        let read = |at: usize| {
            let (start, size) =
                if is_whole { (0, columns[at].len()) } else { (batch.start, batch.size) };
            Ok(columns[at].rows(start, size)?.f_to_device(device)?)
        };
        self.bindings.iter().map(|binding| binding.value(&read)).collect()
    }

    pub fn labels(&self, batch: Batch) -> Result<Option<Tensor>> {
        let Source::Columns(columns) = &self.dataset.source else { return Ok(None) };
        let labels = columns.iter().find(|column| column.name == LABELS);
        labels.map(|labels| labels.rows(batch.start, batch.size)).transpose()
    }

    /// The tensors of a call, as `--input` spells them.
    pub fn describe(&self, batch: Batch) -> Result<Vec<String>> {
        let mut specs = Vec::new();
        for (name, tensor) in self.named_tensors(&self.call(batch)?)? {
            specs.push(InputSpec::new(Some(name), tensor.size(), tensor.f_kind()?).to_string());
        }
        Ok(specs)
    }

    /// The error for a model that fails on `batch`.
    pub fn misfit(&self, batch: Batch, cause: &Error) -> Error {
        let inputs = self.describe(batch).unwrap_or_default().join(", ");
        Error::Data(format!("{}: the model cannot run on {inputs}: {cause}", self.origin()))
    }

    fn named_tensors(&self, call: &[Value]) -> Result<Vec<(String, Tensor)>> {
        let mut tensors = Vec::new();
        for (argument, value) in self.signature.arguments.iter().zip(call) {
            tensors.extend(value.tensors(&argument.name)?);
        }
        Ok(tensors)
    }

    fn refuse_nan(&self) -> Result<()> {
        for batch in self.batches(usize::MAX) {
            for (name, tensor) in self.named_tensors(&self.call_on(batch, Device::Cpu)?)? {
                if tensor.f_isnan()?.f_any()?.f_int64_value(&[])? != 0 {
                    let (origin, sample) = (self.origin(), batch.start);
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
        if !matches!(self.dataset.source, Source::Columns(_)) {
            return attempt(1);
        }
        let single = attempt(1);
        if single.is_ok() && attempt(2).is_ok() {
            (self.batch_size, self.is_dynamic) = (wanted.unwrap_or(DEFAULT_BATCH_SIZE), true);
            return Ok(());
        }
        let whole = Some(self.dataset.sample_count()).filter(|count| *count <= 256);
        let mut sizes = wanted.into_iter().chain(FIXED_BATCH_SIZES).chain(whole);
        let Some(size) = sizes.find(|size| attempt(*size).is_ok()) else { return single };
        if wanted.is_some_and(|wanted| wanted != size) {
            tracing::warn!("the model does not take the batch size asked for, so {size} is used");
        }
        self.batch_size = size;
        Ok(())
    }

    fn warn_of_unused_columns(&self) {
        let (Source::Columns(columns) | Source::OneCall(columns)) = &self.dataset.source else {
            return;
        };
        for (at, column) in columns.iter().enumerate() {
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
