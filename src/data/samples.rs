//! A dataset's tensors as numbered samples, each of which can join others of its group in a call.

use super::binding::Binding;
use super::column::{Column, Storage, is_float, is_signed_integer};
use super::media::Media;
use super::packing::{self, Packing};
use super::part::Part;
use super::positions::Roles;
use super::tokens::{Field, Tokens};
use crate::error::{Error, Result};
use crate::libtorch::{GivenCall, Module, Signature, Value};
use crate::weights::fresh_copy;
use indexmap::IndexMap;
use tch::{Device, Kind, Tensor};

/// What a file holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// Samples along the first axis.
    Rows,
    /// One sample, without an axis for the batch.
    Sample,
    /// The tensors of one call, as they are.
    Call,
}

/// What is done to each tensor on its way to the model.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Conversion {
    pub floats: Option<Kind>,
    pub integers: Option<Kind>,
    /// From which axis to which the channels of images move.
    pub channels: Option<[i64; 2]>,
    /// Text is padded to its full length, for a model that takes no other.
    pub pads_fully: bool,
    /// Sound gets an axis for its one channel.
    pub adds_channel_axis: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    part: usize,
    pub row: usize,
    pub group: usize,
}

pub(super) struct Samples {
    pub parts: Vec<Part>,
    calls: Vec<GivenCall>,
    signature: Signature,
    /// For each part, one for each argument.
    bindings: Vec<Vec<Binding>>,
    layout: Layout,
    pub conversion: Conversion,
    pub index: Vec<Sample>,
}

impl Samples {
    /// There are parts or calls, not both.
    pub fn new(parts: Vec<Part>, calls: Vec<GivenCall>, signature: &Signature) -> Result<Self> {
        let bind = |part: &Part| {
            Binding::all(signature, &part.columns)
                .map_err(|reason| Error::Data(format!("{}: {reason}", part.origin)))
        };
        let bindings: Vec<Vec<Binding>> = parts.iter().map(bind).collect::<Result<_>>()?;
        for (part, bindings) in parts.iter().zip(&bindings) {
            let columns = part.columns.iter().enumerate();
            columns
                .filter(|(at, _)| is_used(part, bindings, *at))
                .try_for_each(|(_, column)| column.check_range())
                .map_err(|cause| Error::Data(format!("{}: {cause}", part.origin)))?;
        }
        let index = (0..calls.len()).map(|row| Sample { part: 0, row, group: row }).collect();
        Ok(Self {
            parts,
            calls,
            signature: signature.clone(),
            bindings,
            layout: Layout::Call,
            conversion: Conversion::default(),
            index,
        })
    }

    /// In any of the model's inputs.
    pub fn has_nan(&self) -> Result<bool> {
        for (part, bindings) in self.parts.iter().zip(&self.bindings) {
            for (at, column) in part.columns.iter().enumerate() {
                if bindings.iter().any(|binding| binding.uses(at)) && column.has_nan()? {
                    return Ok(true);
                }
            }
        }
        for at in 0..self.calls.len() {
            if first_with_nan(self.tensors(&[at])?)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn columns(&self) -> impl Iterator<Item = &Column> {
        self.parts.first().into_iter().flat_map(|part| &part.columns)
    }

    /// Nothing unless the data is text.
    pub fn tokens(&self) -> Option<&Tokens> {
        self.columns().find_map(|column| match &column.storage {
            Storage::Tokens(tokens, _) => Some(&**tokens),
            _ => None,
        })
    }

    /// Nothing unless the data is images or sound.
    pub fn media(&self) -> Option<&Media> {
        self.columns().find_map(|column| match &column.storage {
            Storage::Media(media) => Some(&**media),
            _ => None,
        })
    }

    pub fn unused_columns(&self) -> impl Iterator<Item = &Column> {
        let is_unused = |at: usize| !is_used(&self.parts[0], &self.bindings[0], at);
        self.columns().enumerate().filter(move |(at, _)| is_unused(*at)).map(|(_, column)| column)
    }

    /// The input that makes the files whole calls, if there is one. Invalid offsets are an error.
    pub fn packing(&self, module: &Module) -> Result<Option<Packing>> {
        // Reading the model's code takes time, and most data has nothing that could be positions.
        let roles = std::cell::LazyCell::new(|| Roles::of(module, &self.signature));
        let find = |origin: &str, inputs: &[(String, &Column)]| {
            let has_integers = inputs.iter().any(|(_, column)| is_signed_integer(column.kind));
            if inputs.len() > 1 && has_integers {
                packing::find(origin, inputs, &roles)
            } else {
                Ok(None)
            }
        };
        for at in 0..self.calls.len() {
            let columns: Vec<Column> = (self.tensors(&[at])?.into_iter())
                .filter_map(|(name, tensor)| Column::in_memory(name, tensor).ok())
                .collect();
            let inputs: Vec<_> =
                columns.iter().map(|column| (column.name.clone(), column)).collect();
            find(&format!("call {at} of the dataset"), &inputs)?;
        }
        let mut found = Vec::new();
        for (part, bindings) in self.parts.iter().zip(&self.bindings) {
            let inputs: Vec<_> = (self.signature.arguments.iter().zip(bindings))
                .flat_map(|(argument, binding)| binding.tensors(&argument.name))
                .map(|(name, at)| (name, &part.columns[at]))
                .collect();
            found.extend(find(&part.origin, &inputs)?);
        }
        Ok(found.into_iter().min_by_key(|packing| packing.may_stack))
    }

    pub fn lay_out(&mut self, layout: Layout) {
        if self.parts.is_empty() || self.layout == layout && !self.index.is_empty() {
            return;
        }
        // Padding would change the answers of a model that takes no mask.
        let tokens = |wanted: Field| {
            self.columns().find_map(|column| match &column.storage {
                Storage::Tokens(tokens, field) if *field == wanted => Some(tokens),
                _ => None,
            })
        };
        let unpadded = tokens(Field::Ids).filter(|_| tokens(Field::Mask).is_none());
        let mut groups = IndexMap::new();
        let mut index = Vec::new();
        for (part, file) in self.parts.iter().enumerate() {
            let is_alone = layout == Layout::Call
                || layout == Layout::Rows
                    && file.columns.iter().any(|column| column.shape.is_empty());
            let outline = file.columns.iter().map(|column| {
                (
                    &column.name,
                    column.kind,
                    if layout == Layout::Rows { column.row_shape() } else { &column.shape },
                )
            });
            let (group, _) =
                groups.insert_full((outline.collect::<Vec<_>>(), is_alone.then_some(part)), ());
            let rows = file.rows().filter(|_| layout == Layout::Rows).unwrap_or(1);
            index.extend((0..rows).map(|row| Sample {
                part,
                row,
                group: match (unpadded, self.media()) {
                    (Some(tokens), _) => tokens.length(row),
                    (_, Some(media)) => media.batch_groups[row],
                    _ => group,
                },
            }));
        }
        (self.layout, self.index) = (layout, index);
    }

    pub fn origin(&self, sample: usize) -> Option<&str> {
        self.parts.get(self.index[sample].part).map(|part| part.origin.as_str())
    }

    /// The file that the sample is decoded from, if it is an image or a sound.
    pub fn media_file(&self, sample: usize) -> Option<&std::path::Path> {
        Some(&self.media()?.files.paths[self.index[sample].row])
    }

    /// Fresh tensors, which the model may overwrite. The samples are of one group.
    pub fn call(&self, samples: &[usize], device: Device) -> Result<Vec<Value>> {
        let Sample { part, row, .. } = self.index[samples[0]];
        if let Some(call) = self.calls.get(row) {
            return self.signature.bind(&call.0, &|tensor| fresh_copy(tensor, device));
        }
        let read =
            |column: usize| Ok(self.convert(self.read(samples, column)?)?.f_to_device(device)?);
        self.bindings[part].iter().map(|binding| binding.value(&read)).collect()
    }

    /// Those of a call, by their dotted names.
    pub fn tensors(&self, samples: &[usize]) -> Result<Vec<(String, Tensor)>> {
        self.signature.tensors(&self.call(samples, Device::Cpu)?)
    }

    pub fn has_labels(&self) -> bool {
        !self.parts.is_empty() && self.parts.iter().all(|part| part.labels().is_some())
    }

    pub fn labels(&self, samples: &[usize]) -> Result<Option<Tensor>> {
        let column = self.parts.get(self.index[samples[0]].part).and_then(Part::labels);
        column.map(|column| self.read(samples, column)).transpose()
    }

    /// The query that each sample belongs to, if the data tells.
    pub fn queries(&self, samples: &[usize]) -> Result<Option<Vec<i64>>> {
        let mut queries = Vec::new();
        for sample in samples {
            let part = self.parts.get(self.index[*sample].part);
            let Some(column) = part.and_then(Part::groups) else { return Ok(None) };
            let found = self.read(&[*sample], column)?.f_to_kind(Kind::Int64)?.f_flatten(0, -1)?;
            queries.extend(Vec::<i64>::try_from(found)?);
        }
        Ok(Some(queries))
    }

    fn read(&self, samples: &[usize], at: usize) -> Result<Tensor> {
        let mut pieces = Vec::new();
        for run in samples.chunk_by(|a, b| {
            self.layout == Layout::Rows && self.index[*a].part == self.index[*b].part
        }) {
            let column = &self.parts[self.index[run[0]].part].columns[at];
            let rows: Vec<usize> = run.iter().map(|sample| self.index[*sample].row).collect();
            pieces.push(match (self.layout, &column.storage) {
                (Layout::Rows, Storage::Tokens(tokens, field)) if self.conversion.pads_fully => {
                    tokens.read_padded(*field, &rows, tokens.full_length)?
                }
                (Layout::Rows, _) if !column.shape.is_empty() => column.pick(&rows)?,
                (Layout::Sample, _) => column.whole()?.f_unsqueeze(0)?,
                _ => return column.whole(),
            });
        }
        Ok(if pieces.len() == 1 { pieces.remove(0) } else { Tensor::f_cat(&pieces, 0)? })
    }

    fn convert(&self, mut tensor: Tensor) -> Result<Tensor> {
        let Conversion { floats, integers, channels, adds_channel_axis, .. } = self.conversion;
        let kind = match tensor.f_kind()? {
            kind if is_signed_integer(kind) => integers,
            kind => floats.filter(|_| is_float(kind)),
        };
        if let Some([from, to]) =
            channels.filter(|[from, _]| tensor.dim() == 4 && tensor.size()[*from as usize] <= 4)
        {
            tensor = tensor.f_movedim(from, to)?.f_contiguous()?;
        }
        if adds_channel_axis && tensor.f_is_floating_point()? {
            tensor = tensor.f_unsqueeze(1)?;
        }
        Ok(kind.map_or(Ok(tensor.shallow_clone()), |kind| tensor.f_to_kind(kind))?)
    }
}

/// The name of the first tensor that has NaN.
pub(super) fn first_with_nan(tensors: Vec<(String, Tensor)>) -> Result<Option<String>> {
    for (name, tensor) in tensors {
        if tensor.f_isnan()?.f_any()?.f_int64_value(&[])? != 0 {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

fn is_used(part: &Part, bindings: &[Binding], column: usize) -> bool {
    !part.columns[column].is_input() || bindings.iter().any(|binding| binding.uses(column))
}
