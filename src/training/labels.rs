//! The loss on labels.

use crate::data::IGNORED_LABEL;
use crate::error::{Error, Result};
use crate::metrics::{are_probabilities, are_sigmoids, checked_labels, checked_multi_hot};
use tch::{Kind, Reduction, Tensor};

/// Classes lie along the last axis of `output`, or for a label per pixel, along axis 1.
pub(super) fn cross_entropy(output: &Tensor, labels: &Tensor, origin: &str) -> Result<Tensor> {
    let fail = |cause: String| Error::Data(format!("{origin}: {cause}"));
    let shape = output.size();
    let label_shape = labels.size();
    let is_per_pixel = shape.len() > 3 && label_shape == [&shape[..1], &shape[2..]].concat();
    let scores = if is_per_pixel { output.f_movedim(1, -1)? } else { output.shallow_clone() };
    let classes = scores.size().last().copied().unwrap_or(1);
    if labels.f_is_floating_point()?
        || classes < 2
        || labels.numel() * classes as usize != output.numel()
    {
        return Err(fail(format!(
            "`labels` of shape {label_shape:?} are not one class for each row of an output of shape {shape:?}; \
             with a 0 or a 1 for each class, give --metric f1, and without `labels`, training imitates the float model"
        )));
    }
    let labels = checked_labels(labels, classes, output.device())
        .map_err(|error| fail(error.to_string()))?;
    let scored = labels.f_ne(IGNORED_LABEL)?;
    let rows = scores.f_reshape([-1, classes])?;
    let logits = if are_probabilities(&rows)? { rows.f_clamp_min(1e-30)?.f_log()? } else { rows };
    let total =
        logits.f_cross_entropy_loss::<Tensor>(&labels, None, Reduction::Sum, IGNORED_LABEL, 0.0)?;
    Ok(total.f_div(&scored.f_sum(Kind::Float)?.f_clamp_min(1)?)?)
}

/// For a label of 0 or 1 for each class.
pub(super) fn binary_cross_entropy(
    output: &Tensor,
    labels: &Tensor,
    origin: &str,
) -> Result<Tensor> {
    let labels = checked_multi_hot(labels, output)
        .map_err(|cause| Error::Data(format!("{origin}: {cause}")))?;
    let is_scored = labels.f_ne(IGNORED_LABEL)?;
    let output = output.f_to_kind(Kind::Float)?;
    let logits = if are_sigmoids(&output)? { output.f_logit(1e-7)? } else { output };
    let losses = logits.f_binary_cross_entropy_with_logits::<Tensor>(
        &labels.f_clamp_min(0)?,
        None,
        None,
        Reduction::None,
    )?;
    let total = losses.f_mul(&is_scored)?.f_sum(None)?;
    Ok(total.f_div(&is_scored.f_sum(Kind::Float)?.f_clamp_min(1)?)?)
}
