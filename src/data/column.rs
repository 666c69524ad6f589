//! One named tensor of a dataset, read a few rows at a time.

use super::images::Pictures;
use super::text::{Field, Tokens};
use crate::error::{Error, Result};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use tch::{Kind, Tensor};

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
    File(Extent),
    Pictures(Pictures),
    /// Rows are padded to the longest of those that are read together.
    Tokens(Arc<Tokens>, Field),
}

#[derive(Debug)]
pub(super) struct Extent {
    pub place: Place,
    pub offset: u64,
    pub is_big_endian: bool,
    /// The bits that count, for an unsigned type that libtorch reads as a signed one.
    pub unsigned_mask: Option<i64>,
}

#[derive(Clone, Debug)]
pub(super) enum Place {
    /// Opened for each read, as a folder can have more files than a process may keep open.
    Path(Arc<PathBuf>),
    Unpacked(Arc<File>),
}

impl Place {
    pub fn read_at(&self, bytes: &mut [u8], offset: u64) -> std::io::Result<()> {
        match self {
            Self::Path(path) => File::open(path.as_path())?.read_exact_at(bytes, offset),
            Self::Unpacked(file) => file.read_exact_at(bytes, offset),
        }
    }
}

impl Column {
    pub fn in_memory(name: String, tensor: Tensor) -> Result<Self> {
        let (shape, kind) = (tensor.size(), tensor.f_kind()?);
        Ok(Self { name, shape, kind, storage: Storage::Memory(tensor.f_detach()?) })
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
        let runs = rows.chunk_by(|before, next| before + 1 == *next);
        let parts: Result<Vec<Tensor>> = match &self.storage {
            Storage::Pictures(pictures) => return pictures.read(rows),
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

    fn read(&self, extent: &Extent, start: usize, count: usize) -> Result<Tensor> {
        let width = self.kind.elt_size_in_bytes();
        let row_bytes = self.row_shape().iter().product::<i64>() as usize * width;
        let mut bytes = vec![0; count * row_bytes];
        let outcome = extent.place.read_at(&mut bytes, extent.offset + (start * row_bytes) as u64);
        outcome.map_err(|error| Error::Data(format!("`{}` cannot be read: {error}", self.name)))?;
        if extent.is_big_endian {
            bytes.chunks_mut(width).for_each(<[u8]>::reverse);
        }
        let values = Tensor::f_from_data_size(&bytes, &self.shape_of(count as i64), self.kind)?;
        extent.unsigned_mask.map_or(Ok(values.shallow_clone()), |mask| {
            Ok(values.f_to_kind(Kind::Int64)?.f_bitwise_and(mask)?)
        })
    }

    /// The first row that holds NaN.
    pub fn first_nan(&self) -> Result<Option<usize>> {
        const CHECKED_AT_ONCE: i64 = 1 << 22;
        if !is_float(self.kind) || matches!(self.storage, Storage::Pictures(_)) {
            return Ok(None);
        }
        let rows: Vec<usize> = (0..self.rows().unwrap_or(1)).collect();
        for run in rows
            .chunks((CHECKED_AT_ONCE / self.row_shape().iter().product::<i64>()).max(1) as usize)
        {
            let places = self
                .pick(run)?
                .f_isnan()?
                .f_reshape([run.len() as i64, -1])?
                .f_any_dim(1, false)?;
            if let Some(at) = Vec::<bool>::try_from(places.f_to_device(tch::Device::Cpu)?)?
                .iter()
                .position(|is_nan| *is_nan)
            {
                return Ok(Some(run[at]));
            }
        }
        Ok(None)
    }
}

pub(super) fn is_float(kind: Kind) -> bool {
    matches!(kind, Kind::Float | Kind::Double | Kind::Half | Kind::BFloat16)
}
