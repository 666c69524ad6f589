//! Ranks channels by the error in the model's output that removing them leaves after refitting.
//!
//! At each consumer, a channel's cost is the variance that the remaining channels cannot predict,
//! times the effect that the channel has on the model's output through that consumer. This is the
//! optimal brain surgeon's saliency, with one row and column per channel.

mod check;
mod effect;
mod reading;

use super::analysis::{Analysis, Cluster};
use super::importance::{Ranking, cheapest};
use crate::calibration::Context;
use crate::data::Feed;
use crate::error::Result;
use crate::graph::Graph;
use crate::libtorch::to_f64s;
use tch::{Kind, Tensor};

/// Wide clusters lose several channels between two updates, to stay within this many.
const MAX_UPDATES: usize = 96;

/// With `checks`, each cluster's costs are scaled to the errors of real removals, on other samples.
pub(super) fn rank(
    graph: &Graph,
    analysis: &Analysis,
    context: &Context,
    feed: &Feed,
    samples: usize,
    checks: bool,
) -> Result<Vec<Ranking>> {
    let clusters: Vec<_> = analysis
        .clusters
        .iter()
        .map(|cluster| (&cluster.channels, cluster.blocked.is_some()))
        .collect();
    context.measured_on(graph)?.get_or_measure(&(clusters, samples, checks), || {
        let parts = checks.then(|| check::split(graph, analysis, context, feed)).flatten();
        let feed = parts.as_ref().map_or(feed, |[measured, _]| measured);
        let readings = reading::measure(graph, analysis, context, feed, samples)?;
        let effects = effect::measure(graph, &readings, context, feed, samples)?;
        let mut rankings = order(analysis, context, &readings, effects)?;
        if checks {
            // From here on, costs are for one sample.
            let count = feed.sample_count().min(samples).min(effect::MAX_SAMPLES) as f64;
            rankings
                .iter_mut()
                .flat_map(|ranking| &mut ranking.costs)
                .for_each(|cost| *cost /= count);
        }
        if let Some([_, checked]) = &parts {
            check::correct(graph, context, checked, &readings, &mut rankings)?;
        }
        Ok(rankings)
    })
}

fn order(
    analysis: &Analysis,
    context: &Context,
    readings: &[reading::ConsumerInput],
    effects: Vec<Tensor>,
) -> Result<Vec<Ranking>> {
    let mut consumers: Vec<Vec<Consumer>> = analysis.clusters.iter().map(|_| Vec::new()).collect();
    for (reading, effect) in readings.iter().zip(effects) {
        consumers[reading.cluster].push(Consumer {
            precision: reading.precision.f_alias_copy()?,
            effect,
            is_reached: reading.is_reached,
        });
    }
    let mut rankings = Vec::new();
    context.progress.each(
        "ranking channels",
        analysis.clusters.iter().zip(consumers),
        |(cluster, consumers)| -> Result<()> {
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
    let mut ranking = Ranking::default();
    let mut gone = vec![false; count];
    while ranking.order.len() < count {
        let mut scores = vec![0.0; count];
        for consumer in &consumers {
            scores.iter_mut().zip(consumer.costs()?).for_each(|(score, cost)| *score += cost);
        }
        let chosen =
            cheapest(cluster, &scores, &gone, cluster.groups[0].len().div_ceil(MAX_UPDATES));
        let total =
            consumers.iter_mut().map(|consumer| consumer.remove(&chosen)).sum::<Result<f64>>()?;
        // What no sample reaches cannot be judged or repaired, so it goes last.
        let is_known = consumers.iter().all(|consumer| consumer.is_reached);
        let total = if is_known { total } else { f32::MAX.into() };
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
    is_reached: bool,
}

impl Consumer {
    /// Meaningless for channels that are gone.
    fn costs(&self) -> Result<Vec<f64>> {
        to_f64s(&self.effect.f_diagonal(0, 0, 1)?.f_div(&self.precision.f_diagonal(0, 0, 1)?)?)
    }

    /// Moves the channels' work onto those that predict them, and returns the error that is left.
    fn remove(&mut self, channels: &[usize]) -> Result<f64> {
        let channels: Vec<i64> = channels.iter().map(|at| *at as i64).collect();
        let channels = Tensor::f_from_slice(&channels)?.f_to_device(self.effect.device())?;
        let precision = self.precision.f_index_select(0, &channels)?;
        let effect = self.effect.f_index_select(0, &channels)?;
        let unpredicted = precision.f_index_select(1, &channels)?.f_inverse()?;
        let own_effect = effect.f_index_select(1, &channels)?;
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
