//! How much an error in a consumer's input channels changes the model's output.

use super::reading::ConsumerInput;
use crate::calibration::Context;
use crate::calibration::sensitivity::{Probed, Prober};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::Graph;
use crate::runtime::InsertionPoint;
use std::collections::BTreeSet;
use tch::{Kind, Tensor};

/// A backward pass costs two forward ones, and gradients settle on fewer samples than covariances.
pub(super) const MAX_SAMPLES: usize = 64;
const MAX_ROWS: i64 = 4096;
/// A channel's own measurement is noisy, so it may differ from its layer's by only this factor.
const MAX_SPREAD: f64 = 2.0;

/// For each reading, the matrix `A` such that an error `e` in its channels, in deviations, gives a
/// squared output error of `eᵀ A e`.
pub(super) fn measure(
    graph: &Graph,
    readings: &[ConsumerInput],
    context: &Context,
    feed: &Feed,
    samples: usize,
) -> Result<Vec<Tensor>> {
    let points: BTreeSet<InsertionPoint> =
        readings.iter().map(|r| InsertionPoint::Input(r.columns.layer.input())).collect();
    let mut prober = Prober::new(graph, context, feed)?;
    let mut sums: Vec<Option<GradientSums>> = readings.iter().map(|_| None).collect();
    let measured = context.progress.each(
        "measuring gradients",
        feed.batches(samples.min(MAX_SAMPLES)),
        |batch| {
            prober.run(&points, &[], feed, batch, &mut |probed| {
                for (reading, total) in readings.iter().zip(&mut sums) {
                    let point = InsertionPoint::Input(reading.columns.layer.input());
                    let probed = probed.get(&point).filter(|probed| probed.value.numel() > 0);
                    let Some(probed) = probed else { continue };
                    let latest = GradientSums::of(reading, probed)?;
                    *total = Some(match total.take() {
                        Some(earlier) => earlier.plus(&latest)?,
                        None => latest,
                    });
                }
                Ok(())
            })
        },
    );
    if let (Err(cause), false) = (&measured, readings.is_empty()) {
        tracing::warn!(
            "channels are ranked by the error at their consumers, as no gradient could be taken: {cause}"
        );
    }
    let effect = |(reading, sums): (&ConsumerInput, Option<GradientSums>)| match sums
        .filter(|_| measured.is_ok())
    {
        Some(sums) => sums.effect(),
        None => local_effect(graph, reading),
    };
    readings.iter().zip(sums).map(effect).collect()
}

struct GradientSums {
    /// The gradients' second moments, as if each position had an error of its own.
    moments: Tensor,
    /// By channel: the squared output error of losing its unpredicted part.
    actual: Tensor,
    /// By channel: the sum of squares of that part, and the number of its positions.
    energy: Tensor,
    positions: i64,
}

impl GradientSums {
    fn of(reading: &ConsumerInput, probed: &Probed) -> Result<Self> {
        let gradient = reading.columns.pick(&probed.gradient)?.f_mul(&reading.deviations)?;
        let rows = gradient.f_flatten(0, 1)?;
        let unpredicted = reading.unpredicted(&probed.value)?;
        // An odd stride does not keep meeting the same column of an image.
        let stride = (rows.size()[0] / MAX_ROWS) | 1;
        let sampled = rows.f_slice(0, None, None, stride)?;
        let per_sample = gradient.f_mul(&unpredicted)?.f_sum_dim_intlist(1, false, None)?;
        Ok(Self {
            moments: sampled.f_tr()?.f_mm(&sampled)?.f_mul_scalar(stride)?,
            actual: per_sample.f_square()?.f_sum_dim_intlist(0, false, None)?,
            energy: unpredicted.f_square()?.f_sum_dim_intlist([0, 1].as_slice(), false, None)?,
            positions: rows.size()[0],
        })
    }

    fn plus(self, other: &Self) -> Result<Self> {
        Ok(Self {
            moments: self.moments.f_add(&other.moments)?,
            actual: self.actual.f_add(&other.actual)?,
            energy: self.energy.f_add(&other.energy)?,
            positions: self.positions + other.positions,
        })
    }

    /// Errors at neighbouring positions add up, far more in some layers than in others. So the
    /// moments are scaled to give the errors that were measured.
    fn effect(self) -> Result<Tensor> {
        let diagonal = self.moments.f_diag(0)?;
        let predicted =
            diagonal.f_mul(&self.energy)?.f_div_scalar(self.positions)?.f_add_scalar(1e-30)?;
        let actual = self.actual.f_add_scalar(1e-30)?;
        let overall = actual.f_sum(Kind::Double)?.f_double_value(&[])?
            / predicted.f_sum(Kind::Double)?.f_double_value(&[])?;
        let gains = actual
            .f_div(&predicted)?
            .f_clamp(overall / MAX_SPREAD, overall * MAX_SPREAD)?
            .f_sqrt()?;
        // Few samples leave directions that only seem not to matter, so half goes to the diagonal.
        let steady = self.moments.f_add(&diagonal.f_diag(0)?)?.f_div_scalar(2)?;
        Ok(steady.f_mul(&gains.f_outer(&gains)?)?)
    }
}

/// The squared error in the consumer's own output, channel by channel.
fn local_effect(
    graph: &Graph,
    ConsumerInput { columns, deviations, .. }: &ConsumerInput,
) -> Result<Tensor> {
    let layer = columns.layer;
    let filters = layer.filters_first(&graph.weight(layer.weight).encoding.decode()?)?;
    let by_group = filters.f_reshape([
        layer.groups(),
        layer.filters() / layer.groups(),
        filters.size()[1],
        -1,
    ])?;
    let energies = by_group.f_square()?.f_sum_dim_intlist([1, 3].as_slice(), false, None)?;
    let by_channel = energies.f_take(&columns.positions)?.f_sum_dim_intlist(0, false, None)?;
    Ok(by_channel.f_mul(&deviations.f_square()?)?.f_diag(0)?)
}
