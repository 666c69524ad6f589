//! Corrects each cluster's estimated costs by really removing some of its channels.
//!
//! The estimates order the channels within a cluster well. Between clusters they can be off tenfold
//! and more: they are of first order, and of the samples that the predictions were fitted on.

use super::super::analysis::Analysis;
use super::super::importance::Ranking;
use super::reading::ConsumerInput;
use crate::calibration::Context;
use crate::calibration::sensitivity::{Change, affordable_samples, output_errors};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::Graph;
use crate::runtime::InsertionPoint;
use std::collections::HashMap;

/// The shares of a cluster that are tried.
const LEVELS: [f64; 3] = [0.25, 0.5, 0.75];
const MOST_SAMPLES: usize = 32;

/// The samples to measure on, and those to check on. Nothing if checking is of no use or too dear.
pub(super) fn split(
    graph: &Graph,
    analysis: &Analysis,
    context: &Context,
    feed: &Feed,
) -> Option<[Feed; 2]> {
    let clusters = analysis.clusters.iter().filter(|cluster| cluster.blocked.is_none()).count();
    let samples = affordable_samples(graph, context, feed, LEVELS.len() * clusters);
    // Up to twice the budget is better than no check.
    let samples = if samples < 4 { 2 * samples } else { samples };
    feed.split_for_checking(samples.min(MOST_SAMPLES)).filter(|_| clusters > 0)
}

pub(super) fn correct(
    graph: &Graph,
    context: &Context,
    feed: &Feed,
    readings: &[ConsumerInput],
    rankings: &mut [Ranking],
) -> Result<()> {
    let mut trials = Vec::new();
    for (index, ranking) in rankings.iter().enumerate() {
        let consumers: Vec<_> =
            readings.iter().filter(|reading| reading.cluster == index).collect();
        let nodes = consumers.iter().map(|reading| reading.columns.layer.node);
        let start = nodes.reduce(|a, b| if graph.precedes(b, a) { b } else { a });
        let Some(start) = start.filter(|_| consumers.iter().all(|reading| reading.is_reached))
        else {
            continue;
        };
        for count in counts(ranking) {
            let mut change = Change::new(graph, context, start);
            for reading in &consumers {
                let hook = reading.predicting(&ranking.order[..count])?;
                change.hooks.add(InsertionPoint::Input(reading.columns.layer.input()), hook);
            }
            trials.push((index, change));
        }
    }
    let order: HashMap<_, _> = graph.nodes_in(context.body).zip(0..).collect();
    trials.sort_by_key(|(_, change)| order[&change.start]);
    let (clusters, changes): (Vec<usize>, Vec<Change>) = trials.into_iter().unzip();
    let errors = output_errors(graph, context, feed, "trying removals", &changes)?;
    // A model whose output is no number shows no error at all.
    if errors.iter().all(|error| *error == 0.0) {
        return Ok(());
    }
    let mut measured = vec![Vec::new(); rankings.len()];
    clusters.into_iter().zip(errors).for_each(|(index, error)| measured[index].push(error));
    let gains: Vec<Vec<f64>> =
        rankings.iter().zip(&measured).map(|(ranking, errors)| gains(ranking, errors)).collect();
    let mut all = gains.concat();
    all.sort_by(f64::total_cmp);
    let typical = all[all.len() / 2];
    for (ranking, gains) in rankings.iter_mut().zip(gains) {
        rescale(ranking, &gains, typical);
    }
    Ok(())
}

/// The numbers of channels whose removal is tried, rising.
fn counts(ranking: &Ranking) -> Vec<usize> {
    let all = ranking.order.len();
    let mut counts: Vec<usize> = LEVELS.iter().map(|level| (level * all as f64) as usize).collect();
    counts.retain(|count| *count > 0);
    counts.dedup();
    counts
}

/// For the channels from each count to the next, their real error over the estimated one.
fn gains(ranking: &Ranking, errors: &[f64]) -> Vec<f64> {
    let mut before = (0, 0.0);
    let gain = |(count, error): (usize, &f64)| {
        let (done, earlier) = before;
        // Chance aside, the error grows at least in step with the channels.
        let error = error.min(f32::MAX.into()).max(earlier * count as f64 / done.max(1) as f64);
        before = (count, error);
        (error - earlier) / ranking.costs[done..count].iter().sum::<f64>().max(1e-30)
    };
    counts(ranking).into_iter().zip(errors).map(gain).collect()
}

/// The channels that no trial removed may be the only ones that matter, so theirs is not a low gain.
fn rescale(ranking: &mut Ranking, gains: &[f64], typical: f64) {
    let Some(last) = gains.last() else { return };
    let counts = counts(ranking);
    for (at, cost) in ranking.costs.iter_mut().enumerate() {
        *cost *= gains
            .get(counts.partition_point(|count| *count <= at))
            .map_or(last.max(typical), |gain| *gain);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case::each_part(&[4.0, 10.0, 40.0], [1.0, 3.0, 3.0, 3.0, 10.0, 20.0, 50.0, 50.0])]
    #[case::an_error_that_falls(&[4.0, 3.0, 15.0], [1.0, 3.0, 2.0, 2.0, 7.0 / 3.0, 14.0 / 3.0, 20.0, 20.0])]
    fn the_costs_add_up_to_the_measured_errors(#[case] errors: &[f64], #[case] expected: [f64; 8]) {
        let costs = vec![1.0, 3.0, 4.0, 4.0, 2.0, 4.0, 10.0, 10.0];
        let mut ranking = Ranking { order: (0..8).collect(), costs };
        let gains = gains(&ranking, errors);

        rescale(&mut ranking, &gains, 2.0);

        assert!(
            ranking.costs.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-9),
            "{:?}",
            ranking.costs
        );
    }
}
