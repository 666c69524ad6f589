//! Sets samples aside, and finds those that two feeds share.

use super::Feed;
use super::content::tensor_bytes;
use crate::error::Result;
use indexmap::IndexMap;
use sha2::{Digest, Sha256};
use std::collections::HashSet;

const CHECKED_ONE_IN: usize = 5;
const LEAST_CHECKED: usize = 4;
/// With fewer, one query would be too large a part.
const LEAST_QUERIES_TO_SPLIT: usize = 5;

/// Equal for samples with equal inputs, whatever their labels and wherever they are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint([u8; 32]);

impl Feed {
    /// A random choice, as files are often sorted by class. The samples keep their order. Of a
    /// stream, it is the end. The documents of a query stay together, so the count is then not exact.
    pub fn random_part(&self, count: usize, seed: u64) -> Result<Self> {
        if self.is_stream() {
            return Ok(self.at_positions(|position| position + count >= self.sample_count()));
        }
        let mut generator = fastrand::Rng::with_seed(seed);
        let all: Vec<usize> = (0..self.sample_count()).map(|at| self.sample_at(at)).collect();
        let queries = self.samples().queries(&all)?.filter(|queries| queries.len() == all.len());
        let mut sizes = IndexMap::<i64, usize>::new();
        queries.iter().flatten().for_each(|query| *sizes.entry(*query).or_default() += 1);
        if let Some(queries) = queries.filter(|_| sizes.len() >= LEAST_QUERIES_TO_SPLIT) {
            let wanted = (count * sizes.len()).div_ceil(all.len());
            let chosen = generator.choose_multiple(sizes.into_keys(), wanted);
            return Ok(self.at_positions(|position| chosen.contains(&queries[position])));
        }
        let chosen: HashSet<usize> =
            generator.choose_multiple(0..self.sample_count(), count).into_iter().collect();
        Ok(self.at_positions(|position| chosen.contains(&position)))
    }

    /// The samples to measure on, and up to `most` others to check that on. Nothing if there are too few.
    pub fn split_for_checking(&self, most: usize) -> Option<[Self; 2]> {
        let all = self.sample_count();
        let count = most.min(all / CHECKED_ONE_IN);
        let is_checked = |position: usize| match self.is_stream() {
            true => position + count >= all,
            false => position * count % all < count,
        };
        (count >= LEAST_CHECKED).then(|| {
            [self.at_positions(|position| !is_checked(position)), self.at_positions(is_checked)]
        })
    }

    pub fn fingerprints(&self) -> Result<HashSet<Fingerprint>> {
        (0..self.sample_count()).map(|position| self.fingerprint(position)).collect()
    }

    /// The samples that have none of these fingerprints.
    pub fn without(&self, unwanted: &HashSet<Fingerprint>) -> Result<Self> {
        let is_unwanted = |position| Ok(unwanted.contains(&self.fingerprint(position)?));
        let flags: Vec<bool> = (0..self.sample_count()).map(is_unwanted).collect::<Result<_>>()?;
        Ok(self.at_positions(|position| !flags[position]))
    }

    /// Whether all samples are the same, or the only one has a single value in each tensor.
    pub fn is_constant(&self) -> Result<bool> {
        if self.sample_count() == 1 {
            let mut tensors = self.samples().tensors(&[self.sample_at(0)])?;
            tensors.retain(|(_, tensor)| tensor.numel() > 1);
            for (_, tensor) in &tensors {
                let values = tensor.f_flatten(0, -1)?;
                if !values.f_equal(&values.f_roll([1], [0])?)? {
                    return Ok(false);
                }
            }
            return Ok(!tensors.is_empty());
        }
        let first = self.fingerprint(0)?;
        for position in 1..self.sample_count() {
            if self.fingerprint(position)? != first {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn fingerprint(&self, position: usize) -> Result<Fingerprint> {
        let samples = self.samples();
        let sample = self.sample_at(position);
        // Reading a file takes a small part of the time that decoding it does.
        if let Some(path) = samples.media_file(sample) {
            let bytes = std::fs::read(path).map_err(|error| crate::Error::file(path, error))?;
            return Ok(Fingerprint(Sha256::digest(bytes).into()));
        }
        let mut hash = Sha256::new();
        for (_, tensor) in samples.tensors(&[sample])? {
            tensor.size().iter().for_each(|size| hash.update(size.to_le_bytes()));
            hash.update(tensor_bytes(&tensor)?);
        }
        Ok(Fingerprint(hash.finalize().into()))
    }
}
