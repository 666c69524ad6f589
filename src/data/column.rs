//! One named tensor of a dataset, read a few rows at a time.

use super::media::Media;
use super::tokens::{Field, Tokens};
use crate::error::{Error, Result};
use std::fs::File;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use tch::{Kind, TchError, Tensor};

pub(super) const LABELS: &str = "labels";
/// Samples with the same number in this column are the documents of one query.
pub(super) const GROUPS: &str = "groups";
/// libtorch's numbers for `uint16`, `uint32` and `uint64`, which tch has no names for.
const WIDE_UNSIGNED_TYPES: RangeInclusive<i32> = 27..=29;

#[derive(Debug)]
pub(super) struct Column {
    pub name: String,
    pub shape: Vec<i64>,
    pub kind: Kind,
    pub storage: Storage,
}

#[derive(Debug)]
pub(super) enum Storage {
    Memory(Tensor),
    /// Read on demand, so that memory does not grow with the file.
    File(FileRegion),
    /// Rows are padded to the largest of those that are read together.
    Media(Arc<Media>),
    /// Ones where those have no padding.
    MediaMask(Arc<Media>),
    /// Rows are padded to the longest of those that are read together.
    Tokens(Arc<Tokens>, Field),
}

#[derive(Debug)]
pub(super) struct FileRegion {
    pub place: Backing,
    pub offset: u64,
    pub is_big_endian: bool,
    pub element: Element,
}

/// The type of a file's numbers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Element {
    Plain(Kind),
    /// Unsigned, and as wide as this signed type. Few operators take those, so they become `int64`.
    Unsigned(Kind),
}

impl Element {
    pub fn bytes(self) -> usize {
        let (Self::Plain(kind) | Self::Unsigned(kind)) = self;
        kind.elt_size_in_bytes()
    }

    /// The type that it is read as.
    pub fn kind(self) -> Kind {
        if let Self::Plain(kind) = self { kind } else { Kind::Int64 }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Backing {
    /// Opened for each read, as a folder can have more files than a process may keep open.
    Path(Arc<PathBuf>),
    Unpacked(Arc<File>),
}

impl Backing {
    pub fn read_at(&self, bytes: &mut [u8], offset: u64) -> std::io::Result<()> {
        match self {
            Self::Path(path) => File::open(path.as_path())?.read_exact_at(bytes, offset),
            Self::Unpacked(file) => file.read_exact_at(bytes, offset),
        }
    }
}

impl Column {
    pub fn in_memory(name: String, tensor: Tensor) -> Result<Self> {
        let tensor = match tensor.f_kind() {
            Err(TchError::UnknownKind(number)) if WIDE_UNSIGNED_TYPES.contains(&number) => {
                checked_unsigned(&name, tensor.f_to_kind(Kind::Int64)?)?
            }
            _ => tensor.f_detach()?,
        };
        let kind = tensor
            .f_kind()
            .map_err(|_| Error::Data(format!("`{name}` has a type that cannot be read")))?;
        Ok(Self { name, shape: tensor.size(), kind, storage: Storage::Memory(tensor) })
    }

    pub fn in_file(name: String, shape: Vec<i64>, extent: FileRegion) -> Self {
        Self { name, shape, kind: extent.element.kind(), storage: Storage::File(extent) }
    }

    pub fn of_tokens(name: String, tokens: &Arc<Tokens>, field: Field) -> Self {
        let shape = vec![tokens.count() as i64, tokens.full_length as i64];
        Self { name, shape, kind: Kind::Int64, storage: Storage::Tokens(tokens.clone(), field) }
    }

    /// The samples, any mask that the model needs, and any labels.
    pub fn of_media(media: Media) -> Result<Vec<Self>> {
        let media = Arc::new(media);
        let shape = |axes: &[i64]| [&[media.extents.len() as i64], axes].concat();
        let first = &media.extents[0];
        let mut columns = vec![Self {
            name: media.input.name.clone(),
            shape: shape(&first.shape),
            kind: media.kind,
            storage: Storage::Media(media.clone()),
        }];
        if let Some((name, kind)) = media.input.mask.clone() {
            let storage = Storage::MediaMask(media.clone());
            columns.push(Self { name, shape: shape(&first.filled), kind, storage });
        }
        if let Some(labels) = &media.files.labels {
            columns.push(Self::in_memory(LABELS.to_owned(), Tensor::f_from_slice(labels)?)?);
        }
        Ok(columns)
    }

    /// Whether it is for the model, and not for scoring it.
    pub fn is_input(&self) -> bool {
        self.name != LABELS && !self.holds_groups()
    }

    pub fn holds_groups(&self) -> bool {
        self.name == GROUPS && self.shape.len() == 1 && is_signed_integer(self.kind)
    }

    /// Nothing for a scalar.
    pub fn rows(&self) -> Option<usize> {
        self.shape.first().map(|rows| *rows as usize)
    }

    pub fn row_shape(&self) -> &[i64] {
        self.shape.get(1..).unwrap_or_default()
    }

    /// A new tensor of these rows.
    pub fn pick(&self, rows: &[usize]) -> Result<Tensor> {
        if self.shape.contains(&0) {
            let shape = self.shape_of(rows.len() as i64);
            return Ok(Tensor::f_empty(shape, (self.kind, tch::Device::Cpu))?);
        }
        let runs = rows.chunk_by(|before, next| before + 1 == *next);
        let parts: Result<Vec<Tensor>> = match &self.storage {
            Storage::Media(media) => return media.read(rows),
            Storage::MediaMask(media) => return media.mask(rows, self.kind),
            Storage::Tokens(tokens, field) => return tokens.read(*field, rows),
            Storage::Memory(all) => runs
                .map(|run| {
                    Ok(all.f_reshape(self.shape_of(-1))?.f_narrow(
                        0,
                        run[0] as i64,
                        run.len() as i64,
                    )?)
                })
                .collect(),
            Storage::File(extent) => runs.map(|run| self.read(extent, run[0], run.len())).collect(),
        };
        Ok(Tensor::f_cat(&parts?, 0)?.f_contiguous()?)
    }

    pub fn whole(&self) -> Result<Tensor> {
        let all = self.pick(&(0..self.rows().unwrap_or(1)).collect::<Vec<_>>())?;
        Ok(if self.shape.is_empty() { all.f_squeeze()? } else { all })
    }

    fn shape_of(&self, rows: i64) -> Vec<i64> {
        [&[rows], self.row_shape()].concat()
    }

    fn read(&self, extent: &FileRegion, start: usize, count: usize) -> Result<Tensor> {
        let width = extent.element.bytes();
        let row_bytes = self.row_shape().iter().product::<i64>() as usize * width;
        let mut bytes = vec![0; count * row_bytes];
        let outcome = extent.place.read_at(&mut bytes, extent.offset + (start * row_bytes) as u64);
        outcome.map_err(|error| Error::Data(format!("`{}` cannot be read: {error}", self.name)))?;
        if extent.is_big_endian {
            bytes.chunks_mut(width).for_each(<[u8]>::reverse);
        }
        let (Element::Plain(stored) | Element::Unsigned(stored)) = extent.element;
        let values = Tensor::f_from_data_size(&bytes, &self.shape_of(count as i64), stored)?;
        match extent.element {
            Element::Plain(_) => Ok(values),
            Element::Unsigned(Kind::Int64) => checked_unsigned(&self.name, values),
            Element::Unsigned(_) => {
                Ok(values.f_to_kind(Kind::Int64)?.f_bitwise_and((1i64 << (8 * width)) - 1)?)
            }
        }
    }

    /// Reads all of a column whose values may not fit in `int64`, so that it fails now or never.
    pub fn check_range(&self) -> Result<()> {
        if let Storage::File(FileRegion { element: Element::Unsigned(Kind::Int64), .. }) =
            self.storage
        {
            self.runs().try_for_each(|run| self.pick(&run).map(drop))?;
        }
        Ok(())
    }

    pub fn has_nan(&self) -> Result<bool> {
        if !is_float(self.kind) || matches!(self.storage, Storage::Media(_) | Storage::MediaMask(_))
        {
            return Ok(false);
        }
        for run in self.runs() {
            if self.pick(&run)?.f_isnan()?.f_any()?.f_int64_value(&[])? != 0 {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// All rows, in runs that are small enough to read at once.
    fn runs(&self) -> impl Iterator<Item = Vec<usize>> {
        const ELEMENTS_AT_ONCE: i64 = 1 << 22;
        let count = self.rows().unwrap_or(1);
        let step =
            (ELEMENTS_AT_ONCE / self.row_shape().iter().product::<i64>().max(1)).max(1) as usize;
        (0..count).step_by(step).map(move |start| (start..count.min(start + step)).collect())
    }
}

/// `values` are unsigned numbers as `int64`, where those that do not fit have turned negative.
fn checked_unsigned(name: &str, values: Tensor) -> Result<Tensor> {
    let wrapped = values.f_masked_select(&values.f_lt(0)?)?;
    if wrapped.numel() > 0 {
        let value = wrapped.f_int64_value(&[0])? as u64;
        return Err(Error::Data(format!("`{name}` holds {value}, which does not fit in int64")));
    }
    Ok(values)
}

pub(super) fn is_signed_integer(kind: Kind) -> bool {
    matches!(kind, Kind::Int8 | Kind::Int16 | Kind::Int | Kind::Int64)
}

pub(super) fn is_float(kind: Kind) -> bool {
    matches!(kind, Kind::Float | Kind::Double | Kind::Half | Kind::BFloat16)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::libtorch::{Literal, Value};
    use crate::ops::Op;

    /// tch cannot ask for such a type, but a model or a file that it loads can give one.
    fn unsigned(values: &[i64], type_number: i64) -> Tensor {
        let tensor = Value::from(&Tensor::from_slice(values));
        let rest =
            [Literal::Int(type_number), Literal::Bool(false), Literal::Bool(false), Literal::None];
        let arguments = [tensor].into_iter().chain(rest.map(|literal| literal.to_value().unwrap()));
        Op::find("aten::to.dtype").unwrap().call(arguments.collect()).unwrap().tensor().unwrap()
    }

    #[test]
    fn unsigned_tensors_in_memory_become_int64() {
        let column = Column::in_memory("x".to_owned(), unsigned(&[1, 65535], 27)).unwrap();
        assert_eq!(Vec::<i64>::try_from(column.whole().unwrap()).unwrap(), [1, 65535]);
        let error = Column::in_memory("x".to_owned(), unsigned(&[-1], 29)).unwrap_err();
        assert!(error.to_string().contains("18446744073709551615"), "{error}");
    }
}
