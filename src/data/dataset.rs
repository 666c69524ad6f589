//! The public dataset type.

use super::column::Column;
use super::{InputSpec, safetensors_file};
use crate::error::{Error, Result};
use crate::libtorch::GivenCall;
use std::path::Path;
use tch::{IValue, Tensor};

/// A sequence of calls of a model, to calibrate it or to score it.
#[derive(Debug)]
pub struct Dataset {
    /// What messages call it.
    pub(super) origin: String,
    pub(super) source: Source,
}

#[derive(Debug)]
pub(super) enum Source {
    /// Samples, which are cut into batches.
    Columns(Vec<Column>),
    /// Tensors that make one call, and have no axis of samples in common.
    OneCall(Vec<Column>),
    Calls(Vec<GivenCall>),
}

impl Source {
    pub fn columns(&self) -> &[Column] {
        match self {
            Self::Columns(columns) | Self::OneCall(columns) => columns,
            Self::Calls(_) => &[],
        }
    }
}

impl Dataset {
    /// Opens a safetensors file laid out as for [`Self::from_tensors`]. Samples are read as they
    /// are needed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_columns(path.display().to_string(), safetensors_file::read_columns(path)?)
    }

    /// One tensor per argument of the model, by name, with samples along axis 0, and optionally
    /// `labels`. A lone tensor fits the only required argument whatever its name. The items of
    /// lists, tuples and dicts have dotted names: `past.0`, `features.input_ids`.
    pub fn from_tensors<S: Into<String>>(
        tensors: impl IntoIterator<Item = (S, Tensor)>,
    ) -> Result<Self> {
        let columns =
            tensors.into_iter().map(|(name, tensor)| Column::in_memory(name.into(), tensor));
        Self::from_columns("the dataset".to_owned(), columns.collect::<Result<_>>()?)
    }

    /// The arguments of each call in order. Calls are made as they are, so they may differ in shape.
    pub fn from_calls(calls: impl IntoIterator<Item = Vec<IValue>>) -> Result<Self> {
        let calls: Vec<_> = calls.into_iter().map(GivenCall).collect();
        if calls.is_empty() {
            return Err(Error::Data("the dataset has no calls".to_owned()));
        }
        Ok(Self { origin: "the dataset".to_owned(), source: Source::Calls(calls) })
    }

    /// Made-up values, to show a model's input shapes where there is no data. Each input is
    /// written `[NAME=]1x3x224x224[:f32]`; those without a name take the arguments in order.
    pub fn example<S: AsRef<str>>(inputs: impl IntoIterator<Item = S>) -> Result<Self> {
        let specs: Result<Vec<InputSpec>> =
            inputs.into_iter().map(|s| s.as_ref().parse()).collect();
        Self::from_specs(&specs?)
    }

    pub(crate) fn from_specs(specs: &[InputSpec]) -> Result<Self> {
        let origin = "the example input".to_owned();
        let columns: Vec<Column> = specs
            .iter()
            .enumerate()
            .map(|(position, spec)| spec.fill(position))
            .collect::<Result<_>>()?;
        if columns.windows(2).any(|pair| pair[0].len() != pair[1].len()) {
            return Ok(Self { origin, source: Source::OneCall(columns) });
        }
        Self::from_columns(origin, columns)
    }

    fn from_columns(origin: String, columns: Vec<Column>) -> Result<Self> {
        let fail = |reason: String| Err(Error::Data(format!("{origin}: {reason}")));
        let Some(first) = columns.first() else { return fail("it holds no tensors".to_owned()) };
        for column in &columns {
            let Column { name, shape, .. } = column;
            if shape.is_empty() {
                return fail(format!("`{name}` is a scalar, but samples must lie along axis 0"));
            }
            if shape.contains(&0) {
                return fail(format!("`{name}` is empty: its shape is {shape:?}"));
            }
            if column.len() != first.len() {
                let (other, here, there) = (&first.name, column.len(), first.len());
                return fail(format!("`{name}` has {here} samples, but `{other}` has {there}"));
            }
        }
        Ok(Self { origin, source: Source::Columns(columns) })
    }

    /// The number of samples, or of calls for a dataset made of calls.
    pub fn sample_count(&self) -> usize {
        match &self.source {
            Source::Columns(columns) => columns.first().map_or(0, Column::len),
            Source::OneCall(_) => 1,
            Source::Calls(calls) => calls.len(),
        }
    }
}
