//! Training batches, read ahead of their use.

use super::feed::Feed;
use crate::error::Result;
use crate::libtorch::Value;
use crate::ranks::Ranks;
use std::ops::Range;
use tch::Tensor;

const BATCHES_AHEAD: usize = 2;

pub(crate) struct TrainingBatch {
    pub arguments: Vec<Value>,
    pub labels: Option<Tensor>,
    /// Of the whole batch.
    pub share: f64,
}

impl Feed {
    /// A last, smaller batch is left out, as BatchNorm cannot learn from a single sample.
    pub fn full_batches(&self) -> usize {
        let size = if self.has_sequences() { 1 } else { self.batch_size() };
        (self.sample_count() / size).max(1)
    }

    /// Calls `consume` on this rank's part of the full batches at `positions`, while another thread reads the next.
    pub fn read_ahead(
        &self,
        positions: Range<usize>,
        ranks: Ranks,
        mut consume: impl FnMut(usize, TrainingBatch) -> Result<()>,
    ) -> Result<()> {
        let size = self.batch_size().min(self.sample_count());
        let read = |position: usize| -> Result<TrainingBatch> {
            let part = ranks.part_of(size);
            let batch = match &self.sequences {
                Some(sequences) => sequences.trained_on(self, position),
                None => self.batch_of(position * size + part.start, part.len()),
            };
            Ok(TrainingBatch {
                arguments: self.call(batch)?,
                labels: self.labels(batch)?,
                share: part.len() as f64 / size as f64,
            })
        };
        let (sender, receiver) = std::sync::mpsc::sync_channel(BATCHES_AHEAD);
        std::thread::scope(|scope| {
            // It ends early once the receiver is gone.
            scope.spawn(move || {
                positions
                    .map(|position| (position, read(position)))
                    .try_for_each(|step| sender.send(step).ok())
            });
            receiver.into_iter().try_for_each(|(position, step)| consume(position, step?))
        })
    }
}
