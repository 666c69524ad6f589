//! Outputs in which each class is there or not, whatever the others are.

use super::Scorer;
use super::batch::nothing_to_score;
use crate::data::IGNORED_LABEL;
use crate::error::{Error, Result};
use tch::{Kind, Tensor};

/// Whether the model ends in a sigmoid. Otherwise its outputs are logits.
pub(crate) fn are_sigmoids(output: &Tensor) -> Result<bool> {
    Ok(output.f_clamp(0, 1)?.f_equal(output)?)
}

/// The labels as floats in the shape of `output`, if each is 0, 1 or ignored.
pub(crate) fn checked_multi_hot(labels: &Tensor, output: &Tensor) -> Result<Tensor> {
    if labels.numel() != output.numel() {
        return Err(Error::Data(format!(
            "`labels` of shape {:?} are not a 0 or a 1 for each class in an output of shape {:?}",
            labels.size(),
            output.size()
        )));
    }
    let labels = labels.f_to_kind(Kind::Float)?.f_reshape(output.size())?;
    let allowed = Tensor::f_from_slice(&[0.0, 1.0, IGNORED_LABEL as f32])?;
    let is_stray = Tensor::f_isin(&labels, &allowed.f_to_device(labels.device())?, false, true)?;
    let stray = labels.f_masked_select(&is_stray)?;
    if stray.numel() > 0 {
        let label = stray.f_double_value(&[0])?;
        return Err(Error::Data(format!("a label is {label}, but each class needs a 0 or a 1")));
    }
    Ok(labels.f_to_device(output.device())?)
}

/// Whether some row of 0s and 1s has several classes or none, which no softmax could give.
pub(crate) fn are_multi_hot(labels: &Tensor, classes: i64) -> Result<bool> {
    let has_rows = classes > 1 && labels.size().get(1..) == Some(&[classes]);
    if !has_rows || checked_multi_hot(labels, labels).is_err() {
        return Ok(false);
    }
    let counts = labels.f_eq(1)?.f_sum_dim_intlist(1, false, None)?;
    Ok(counts.f_ne(1)?.f_any()?.f_int64_value(&[])? != 0)
}

/// Micro-averaged, at a probability of one half.
#[derive(Default)]
pub(super) struct F1 {
    /// Some value was outside 0 to 1. One batch cannot settle that, as few logits may all lie within.
    has_logits: bool,
    /// For the outputs read as logits, and as probabilities.
    counts: [Counts; 2],
}

#[derive(Clone, Copy, Default)]
struct Counts {
    found: i64,
    wanted: i64,
    both: i64,
}

impl Scorer for F1 {
    fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        labels: Option<&Tensor>,
    ) -> Result<()> {
        // A quantized sigmoid may overshoot, so the reference tells.
        self.has_logits |= !are_sigmoids(reference.unwrap_or(output))?;
        let labels = labels.map(|labels| checked_multi_hot(labels, output)).transpose()?;
        for (counts, threshold) in self.counts.iter_mut().zip([0.0, 0.5]) {
            let mut found = output.f_gt(threshold)?;
            let wanted = match &labels {
                Some(labels) => {
                    found = found.f_logical_and(&labels.f_ne(IGNORED_LABEL)?)?;
                    labels.f_eq(1)?
                }
                None => reference.ok_or_else(nothing_to_score)?.f_gt(threshold)?,
            };
            let count = |flags: &Tensor| flags.f_sum(Kind::Int64)?.f_int64_value(&[]);
            counts.found += count(&found)?;
            counts.wanted += count(&wanted)?;
            counts.both += count(&found.f_logical_and(&wanted)?)?;
        }
        Ok(())
    }

    fn score(&self) -> Result<f64> {
        let Counts { found, wanted, both } = self.counts[usize::from(!self.has_logits)];
        if wanted == 0 {
            return Err(Error::Data("no sample has any class to be found".to_owned()));
        }
        Ok(200.0 * both as f64 / (found + wanted) as f64)
    }
}
