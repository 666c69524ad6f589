//! The tensors of one file.

use super::archive::Fault;
use super::column::{Column, LABELS};
use super::folder;
use super::numpy::{self, Unpacked};
use super::safetensors_file;
use crate::error::{Error, Result};
use std::io::Read;
use std::path::Path;

#[derive(Debug)]
pub(super) struct Part {
    /// What messages call it.
    pub origin: String,
    pub columns: Vec<Column>,
}

impl Part {
    /// A file is told by its content.
    pub fn open(path: &Path, unpacked: &mut Unpacked) -> Result<Self> {
        let mut read = || -> Result<Vec<Column>, Fault> {
            let mut start = Vec::new();
            std::fs::File::open(path)?.take(32).read_to_end(&mut start)?;
            match &start[..] {
                [] => Err("the file is empty".into()),
                [b'P', b'K', 3 | 5, ..] => numpy::read_npz(path, unpacked),
                _ if start.starts_with(numpy::MAGIC) => numpy::read_npy(path),
                _ if start.starts_with(b"version https://git-lfs") => {
                    Err("this is a Git LFS pointer; run `git lfs pull`".into())
                }
                _ if image::guess_format(&start).is_ok() && start.get(8) != Some(&b'{') => {
                    Err("this is one image; give its folder".into())
                }
                _ if folder::holds_sound(path) => Err("this is one sound; give its folder".into()),
                _ => safetensors_file::read(path),
            }
        };
        Self::new(path.display().to_string(), read().map_err(|cause| Error::file(path, cause))?)
    }

    pub fn new(origin: String, columns: Vec<Column>) -> Result<Self> {
        let part = Self { origin, columns };
        let fault = |reason: String| Error::Data(format!("{}: {reason}", part.origin));
        if part.columns.is_empty() {
            return Err(fault("it holds no tensors".to_owned()));
        }
        // An input can be empty beside others, as a cache is at the first step.
        let has_input = part.columns.iter().any(|Column { name, shape, .. }| {
            name != LABELS && !shape.is_empty() && !shape.contains(&0)
        });
        let is_missing =
            |column: &&Column| column.shape.contains(&0) && (column.name == LABELS || !has_input);
        if let Some(Column { name, shape, .. }) = part.columns.iter().find(is_missing) {
            return Err(fault(format!("`{name}` is empty: its shape is {shape:?}")));
        }
        let mut counts =
            part.columns.iter().filter(|column| column.name != LABELS).filter_map(Column::rows);
        let inputs_agree = counts.next().is_some_and(|first| counts.all(|count| count == first));
        let has_many_labels = part.labels().is_some_and(|at| part.columns[at].rows() > Some(1));
        part.unevenness()
            .filter(|_| inputs_agree && has_many_labels)
            .map_or(Ok(()), |reason| Err(fault(reason)))?;
        Ok(part)
    }

    pub fn labels(&self) -> Option<usize> {
        self.columns.iter().position(|column| column.name == LABELS)
    }

    pub fn groups(&self) -> Option<usize> {
        self.columns.iter().position(Column::holds_groups)
    }

    /// The length of the first axis, if all tensors agree on it. A scalar holds for every row.
    pub fn rows(&self) -> Option<usize> {
        let has_one_label = self.labels().is_some_and(|at| self.columns[at].shape.is_empty());
        self.columns
            .iter()
            .find_map(Column::rows)
            .filter(|_| self.unevenness().is_none() && !has_one_label)
    }

    pub fn unevenness(&self) -> Option<String> {
        let mut counts =
            self.columns.iter().filter_map(|column| Some((&column.name, column.rows()?)));
        let (first, there) = counts.next()?;
        counts
            .find(|(_, here)| *here != there)
            .map(|(name, here)| format!("`{first}` has {there} samples, but `{name}` has {here}"))
    }
}
