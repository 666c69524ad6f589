//! Ranks channels by the error in the model's output that removing them leaves after refitting.
//!
//! At each consumer, a channel's cost is the variance that the remaining channels cannot predict,
//! times the effect that the channel has on the model's output through that consumer. This is the
//! optimal brain surgeon's saliency, with one row and column per channel.

use super::analysis::{Analysis, Cluster, TrackedLayer};
use super::importance::{Ranking, cheapest, values};
use super::sensitivity::{self, Reading};
use crate::algorithms::Context;
use crate::algorithms::fitting::damping;
use crate::data::Feed;
use crate::error::Result;
use crate::graph::Graph;
use tch::{Kind, Tensor};

/// Wide clusters lose several channels between two updates, to stay within this many.
const MAX_UPDATES: usize = 96;

pub(super) fn rank(
    graph: &Graph,
    analysis: &Analysis,
    context: &Context,
    feed: &Feed,
    samples: usize,
) -> Result<Vec<Ranking>> {
    let mut measurements = sensitivity::measure(graph, analysis, context, feed, samples)?;
    let mut rankings = Vec::new();
    let readings = std::mem::take(&mut measurements.readings);
    context.progress.each(
        "ranking channels",
        analysis.clusters.iter().zip(readings),
        |(cluster, readings)| -> Result<()> {
            let consumer = |reading: Reading| {
                let gradients = measurements.gradients.get(&reading.layer);
                Consumer::new(graph, &analysis.layers[reading.layer], &reading, gradients)
            };
            let consumers = readings.into_iter().map(consumer).collect::<Result<_>>()?;
            rankings.push(if cluster.blocked.is_none() {
                eliminate(cluster, consumers)?
            } else {
                Ranking::default()
            });
            Ok(())
        },
    )?;
    Ok(rankings)
}

fn eliminate(cluster: &Cluster, mut consumers: Vec<Consumer>) -> Result<Ranking> {
    let count = cluster.channels.len();
    let (mut ranking, mut gone) = (Ranking::default(), vec![false; count]);
    while ranking.order.len() < count {
        let mut scores = vec![0.0; count];
        for consumer in &consumers {
            scores.iter_mut().zip(consumer.costs()?).for_each(|(score, cost)| *score += cost);
        }
        let chosen =
            cheapest(cluster, &scores, &gone, cluster.groups[0].len().div_ceil(MAX_UPDATES));
        let total =
            consumers.iter_mut().map(|consumer| consumer.remove(&chosen)).sum::<Result<f64>>()?;
        chosen.iter().for_each(|at| gone[*at] = true);
        ranking.costs.extend(chosen.iter().map(|_| total / chosen.len() as f64));
        ranking.order.extend(chosen);
    }
    Ok(ranking)
}

/// Both matrices are for channels scaled to a variance of 1, which keeps `f32` accurate.
struct Consumer {
    /// The inverse of the channels' covariance.
    precision: Tensor,
    /// An error `e` in the channels gives a squared output error of `eᵀ effect e`.
    effect: Tensor,
}

impl Consumer {
    fn new(
        graph: &Graph,
        tracked: &TrackedLayer,
        reading: &Reading,
        gradients: Option<&Tensor>,
    ) -> Result<Self> {
        let layer = &tracked.layer;
        let filters = layer.filters_first(&graph.weight(layer.weight).encoding.decode()?)?;
        let (filter_count, width) = (layer.filters(), filters.size()[1]);
        let device = filters.device();
        let group_of = |positions: Tensor, size: i64| positions.f_floor_divide_scalar(size);
        let column_groups = group_of(reading.columns.shallow_clone(), width)?;
        let filter_groups = group_of(
            Tensor::f_arange(filter_count, (Kind::Int64, device))?,
            filter_count / layer.groups(),
        )?;
        let reads = filter_groups.f_unsqueeze(1)?.f_eq_tensor(&column_groups.f_flatten(0, -1)?)?;
        // `[filters, columns, taps]`, and then one column per channel.
        let columns = reading.columns.f_flatten(0, -1)?.f_remainder(width)?;
        let weights = filters.f_reshape([filter_count, width, -1])?.f_index_select(1, &columns)?;
        let weights = weights
            .f_mul(&reads.f_unsqueeze(2)?)?
            .f_transpose(1, 2)?
            .f_reshape([filter_count, -1])?;
        let weighted =
            gradients.map_or(Ok(weights.shallow_clone()), |gradients| gradients.f_mm(&weights))?;
        let count = reading.columns.size()[1];
        let effect =
            weights.f_reshape([-1, count])?.f_tr()?.f_mm(&weighted.f_reshape([-1, count])?)?;

        // A filter can make up for a channel only with others of its own group.
        let first_groups = column_groups.f_narrow(0, 0, 1)?;
        let covariance =
            reading.covariance()?.f_mul(&first_groups.f_tr()?.f_eq_tensor(&first_groups)?)?;
        let mut variances = covariance.f_diagonal(0, 0, 1)?;
        let damping =
            damping(&variances.f_unsqueeze(0)?, reading.rows(), 1e-3)?.f_squeeze_dim(0)?;
        let deviations = variances.f_add_(&damping)?.f_sqrt()?;
        let scales = deviations.f_outer(&deviations)?;
        let factor =
            covariance.f_div(&scales)?.f_to_kind(Kind::Double)?.f_linalg_cholesky(false)?;
        let precision = factor.f_cholesky_inverse(false)?.f_to_kind(Kind::Float)?.f_contiguous()?;
        Ok(Self { precision, effect: effect.f_mul(&scales)? })
    }

    /// Meaningless for channels that are gone.
    fn costs(&self) -> Result<Vec<f64>> {
        values(&self.effect.f_diagonal(0, 0, 1)?.f_div(&self.precision.f_diagonal(0, 0, 1)?)?)
    }

    /// Moves the channels' work onto those that predict them, and returns the error that is left.
    fn remove(&mut self, channels: &[usize]) -> Result<f64> {
        let channels: Vec<i64> = channels.iter().map(|at| *at as i64).collect();
        let channels = Tensor::f_from_slice(&channels)?.f_to_device(self.effect.device())?;
        let (precision, effect) = (
            self.precision.f_index_select(0, &channels)?,
            self.effect.f_index_select(0, &channels)?,
        );
        let (unpredicted, own_effect) = (
            precision.f_index_select(1, &channels)?.f_inverse()?,
            effect.f_index_select(1, &channels)?,
        );
        let shift = unpredicted.f_mm(&precision)?.f_neg()?;
        let half_change = effect.f_add(&own_effect.f_mm(&shift)?.f_mul_scalar(0.5)?)?;
        let both = [
            Tensor::f_cat(&[&shift, &half_change], 0)?,
            Tensor::f_cat(&[&half_change, &shift], 0)?,
        ];
        drop(self.effect.f_addmm_(&both[0].f_tr()?, &both[1])?);
        drop(self.precision.f_addmm_(&precision.f_tr()?, &shift)?);
        Ok(unpredicted.f_mul(&own_effect)?.f_sum(Kind::Double)?.f_double_value(&[])?.max(0.0))
    }
}
