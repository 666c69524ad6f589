//! NaN in the data, which is a fault unless the model itself replaces it.

use super::Feed;
use super::callee::Callee;
use super::feed::Batch;
use super::samples::first_with_nan;
use crate::error::{Error, Result};

impl Feed {
    pub(super) fn refuse_harmful_nan(&self, callee: &Callee) -> Result<()> {
        let run = |call| tch::no_grad(|| callee.module.call(&callee.signature.name, call));
        if !self.samples().has_nan()? {
            return Ok(());
        }
        let alone = self.clone().in_batches_of(1);
        for batch in alone.batches(usize::MAX) {
            let Some(place) = alone.place_of_nan(batch)? else { continue };
            let result = run(alone.call(batch)?).map_err(|cause| alone.misfit(batch, &cause))?;
            if first_with_nan(result.tensors("output")?)?.is_some() {
                return Err(Error::Data(format!("{place}, and the model does not replace it")));
            }
        }
        Ok(())
    }

    fn place_of_nan(&self, batch: Batch) -> Result<Option<String>> {
        // In a stream, a batch starts where its sequence does.
        let offset = if self.is_stream() { batch.step.from } else { 0 };
        for sample in self.members(Batch { start: batch.start + offset, ..batch }) {
            let samples = self.samples();
            if let Some(name) = first_with_nan(samples.tensors(&[sample])?)? {
                let origin = samples.origin(sample).unwrap_or(self.origin());
                let row = samples.index[sample].row;
                return Ok(Some(format!("{origin}: `{name}` holds NaN in sample {row}")));
            }
        }
        Ok(None)
    }
}
