//! One named tensor of a dataset, with samples along its first axis.

use crate::error::{Error, Result};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::sync::{Arc, Mutex, PoisonError};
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
    File {
        file: Arc<Mutex<File>>,
        offset: u64,
    },
}

impl Column {
    pub fn in_memory(name: String, tensor: Tensor) -> Result<Self> {
        let (shape, kind) = (tensor.size(), tensor.f_kind()?);
        Ok(Self { name, shape, kind, storage: Storage::Memory(tensor.f_detach()?) })
    }

    pub fn len(&self) -> usize {
        self.shape.first().map_or(0, |samples| *samples as usize)
    }

    /// A new tensor of these samples.
    pub fn rows(&self, samples: &[usize]) -> Result<Tensor> {
        let runs = samples.chunk_by(|before, next| before + 1 == *next);
        let parts: Vec<Tensor> =
            runs.map(|run| self.read(run[0], run.len())).collect::<Result<_>>()?;
        Ok(Tensor::f_cat(&parts, 0)?.f_contiguous()?)
    }

    fn read(&self, start: usize, count: usize) -> Result<Tensor> {
        let (file, offset) = match &self.storage {
            Storage::Memory(tensor) => {
                return Ok(tensor.f_narrow(0, start as i64, count as i64)?);
            }
            Storage::File { file, offset } => (file, offset),
        };
        let row_bytes =
            self.shape[1..].iter().product::<i64>() as usize * self.kind.elt_size_in_bytes();
        let mut bytes = vec![0; count * row_bytes];
        let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset + (start * row_bytes) as u64))
            .and_then(|_| file.read_exact(&mut bytes))
            .map_err(|error| Error::Data(format!("`{}` cannot be read: {error}", self.name)))?;
        let shape = [&[count as i64], &self.shape[1..]].concat();
        Ok(Tensor::f_from_data_size(&bytes, &shape, self.kind)?)
    }
}
