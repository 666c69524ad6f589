//! How much each token matters to the model's output. Padding does not, and in a classifier's last
//! block only one token does, so a fit that counted all alike would spend itself on the wrong ones.

use super::{Refit, RefitLayer};
use crate::calibration::sensitivity::Prober;
use crate::error::Result;
use crate::graph::OutPort;
use crate::ops::Kind as OperatorKind;
use crate::runtime::InsertionPoint;
use std::collections::{BTreeSet, HashMap};
use tch::{Kind, Tensor};

/// With several draws for each token that matters, few of those are left out by chance.
const DRAWS_PER_TOKEN: i64 = 3;

/// By value and batch, the size of the output's gradient at each token, as `[samples, tokens]`.
#[derive(Default)]
pub(super) struct TokenWeights(HashMap<(OutPort, usize), Tensor>);

impl TokenWeights {
    /// At the outputs of those `layers` that are linear and take rows of tokens.
    pub fn measure(refit: &Refit, layers: &[RefitLayer]) -> Result<Self> {
        let Refit { reference, context, feed, samples } = *refit;
        let outputs = layers
            .iter()
            .filter(|refit| refit.layer.kind == OperatorKind::Linear)
            .map(|refit| refit.layer.output());
        let has_tokens =
            |port: &OutPort| reference.shape(&(*port).into()).is_some_and(|shape| shape.len() == 3);
        let points: BTreeSet<_> = outputs.filter(has_tokens).map(InsertionPoint::Output).collect();
        if points.is_empty() {
            return Ok(Self::default());
        }
        let mut prober = Prober::new(reference, context, feed)?;
        let mut weights = HashMap::new();
        let batches = feed.batches(samples).into_iter().enumerate();
        let measured = context.progress.each("weighing tokens", batches, |(index, batch)| {
            prober.run(&points, &[], feed, batch, &mut |probed| {
                for (point, probed) in probed {
                    if let InsertionPoint::Output(port) = point {
                        weights.insert(
                            (port, index),
                            probed.gradient.f_norm_scalaropt_dim(2, [-1], false)?,
                        );
                    }
                }
                Ok(())
            })
        });
        // Without gradients, all tokens count alike.
        Ok(measured.map_or_else(|_| Self::default(), |()| Self(weights)))
    }

    /// The same rows of a linear layer's input and target, each about as often as it matters.
    pub fn resample(
        &self,
        output: OutPort,
        batch: usize,
        tensors: [Tensor; 2],
    ) -> Result<[Tensor; 2]> {
        let Some(weights) = self.0.get(&(output, batch)) else { return Ok(tensors) };
        let rows = draw(&weights.f_flatten(0, -1)?)?;
        if rows.numel() == 0 {
            return Ok(tensors);
        }
        let [input, target] =
            tensors.map(|tensor| tensor.f_flatten(0, -2)?.f_index_select(0, &rows));
        Ok([input?, target?])
    }
}

/// Systematic sampling: equal steps along the running sum of the weights.
fn draw(weights: &Tensor) -> Result<Tensor> {
    let count = DRAWS_PER_TOKEN * weights.f_count_nonzero(None)?.f_int64_value(&[])?;
    let sums = weights.f_cumsum(0, Kind::Double)?;
    let steps = Tensor::f_arange(count, (Kind::Double, weights.device()))?.f_add_scalar(0.5)?;
    let places = steps.f_mul(&weights.f_sum(Kind::Double)?)?.f_div_scalar(count)?;
    Ok(places.f_bucketize(&sums, false, false)?.f_clamp_max(weights.numel() as i64 - 1)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case(&[0.0, 2.0, 0.0, 1.0], &[1, 1, 1, 1, 3, 3])]
    #[case(&[5.0], &[0, 0, 0])]
    #[case(&[0.0, 0.0], &[])]
    fn rows_are_drawn_by_their_weights(#[case] weights: &[f32], #[case] rows: &[i64]) {
        assert_eq!(
            Vec::<i64>::try_from(draw(&Tensor::from_slice(weights)).unwrap()).unwrap(),
            rows
        );
    }
}
