//! Files of images or of sound, one for each sample, which are decoded a few at a time.

use super::archive::Fault;
use super::media_input::MediaInput;
use crate::error::{Error, Result};
use indexmap::IndexSet;
use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use tch::{Device, Kind, Tensor};

/// Makes one sample of a file.
pub(super) trait Decoder: Debug + Send + Sync {
    fn decode(&self, path: &Path) -> Result<Tensor, Fault>;

    /// What to tell the user if the model fails on the samples.
    fn advice(&self) -> &'static str;

    /// Whether the model may want an axis of one channel that the samples lack.
    fn lacks_channel_axis(&self) -> bool {
        false
    }
}

#[derive(Debug)]
pub(super) struct MediaFiles {
    pub paths: Vec<PathBuf>,
    pub labels: Option<Vec<i64>>,
}

/// The size of one sample.
#[derive(Clone, Debug)]
pub(super) struct Extent {
    pub shape: Vec<i64>,
    /// How much of each of its last axes is no padding. A mask has these axes.
    pub filled: Vec<i64>,
}

#[derive(Debug)]
pub(super) struct Media {
    pub files: MediaFiles,
    pub extents: Vec<Extent>,
    pub kind: Kind,
    pub decoder: Box<dyn Decoder>,
    pub input: MediaInput,
    /// For each sample, a number. Those with the same one can share a batch.
    pub batch_groups: Vec<usize>,
}

impl MediaFiles {
    pub fn new(folder: &Path, paths: Vec<PathBuf>) -> Self {
        Self { labels: labels(folder, &paths), paths }
    }
}

impl Media {
    pub fn new(
        files: MediaFiles,
        extents: Vec<Extent>,
        kind: Kind,
        decoder: impl Decoder + 'static,
        input: MediaInput,
        will_train: bool,
    ) -> Self {
        // Padding changes the outputs of a model that takes no mask, but training needs full batches.
        let may_pad = input.mask.is_some() || will_train;
        let mut shapes = IndexSet::new();
        let batch_groups = (extents.iter())
            .map(|extent| if may_pad { 0 } else { shapes.insert_full(&extent.shape).0 })
            .collect();
        Self { files, extents, kind, decoder: Box::new(decoder), input, batch_groups }
    }

    /// These samples, padded with zeros at the end of each axis to the largest of them.
    pub fn read(&self, rows: &[usize]) -> Result<Tensor> {
        let shape = [&[rows.len() as i64], &self.largest(rows)[..]].concat();
        let batch = Tensor::f_zeros(shape, (self.kind, Device::Cpu))?;
        for (at, row) in rows.iter().enumerate() {
            let path = &self.files.paths[*row];
            let sample = self.decoder.decode(path).map_err(|cause| Error::file(path, cause))?;
            if sample.size() != self.extents[*row].shape {
                return Err(Error::file(path, "its size is not what it was when it was opened"));
            }
            corner(batch.f_get(at as i64)?, &sample.size())?.f_copy_(&sample)?;
        }
        Ok(batch)
    }

    /// Ones where [`Self::read`] gives no padding.
    pub fn mask(&self, rows: &[usize], kind: Kind) -> Result<Tensor> {
        let largest = self.largest(rows);
        let axes = &largest[largest.len() - self.extents[0].filled.len()..];
        let mask = Tensor::f_zeros([&[rows.len() as i64], axes].concat(), (kind, Device::Cpu))?;
        for (at, row) in rows.iter().enumerate() {
            drop(corner(mask.f_get(at as i64)?, &self.extents[*row].filled)?.f_fill_(1)?);
        }
        Ok(mask)
    }

    fn largest(&self, rows: &[usize]) -> Vec<i64> {
        let sizes = |axis: usize| rows.iter().map(move |row| self.extents[*row].shape[axis]);
        (0..self.extents[0].shape.len()).map(|axis| sizes(axis).max().unwrap_or(0)).collect()
    }
}

/// A view of the start of each axis.
fn corner(tensor: Tensor, sizes: &[i64]) -> Result<Tensor> {
    Ok((0..).zip(sizes).try_fold(tensor, |view, (axis, size)| view.f_narrow(axis, 0, *size))?)
}

/// Each file's class, if all lie in subfolders: its folder's number, or that folder's place by name.
fn labels(folder: &Path, files: &[PathBuf]) -> Option<Vec<i64>> {
    let class = |path: &PathBuf| {
        Some(
            path.strip_prefix(folder).ok()?.parent()?.iter().next()?.to_string_lossy().into_owned(),
        )
    };
    let classes: Vec<String> = files.iter().map(class).collect::<Option<_>>()?;
    let names: Vec<&String> = classes.iter().collect::<BTreeSet<_>>().into_iter().collect();
    let numbers: Option<Vec<i64>> =
        classes.iter().map(|name| name.parse::<u32>().ok().map(i64::from)).collect();
    if numbers.is_some() || names.len() < 2 {
        return numbers;
    }
    tracing::info!(
        "{}: its {} subfolders are the classes, in the order of their names",
        folder.display(),
        names.len()
    );
    classes.iter().map(|name| Some(names.binary_search(&name).ok()? as i64)).collect()
}
