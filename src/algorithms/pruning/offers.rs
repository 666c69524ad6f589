//! The widths that a search may give each cluster.

use super::analysis::{Analysis, Cluster};
use super::options::Options;
use super::widths::kept_at_level;
use super::{Pruning, output_error};
use crate::algorithms::offers::{ChannelOffer, Narrowing, ROUND_CHANNELS, Width};
use crate::calibration::Context;
use crate::data::Feed;
use crate::error::Result;
use crate::graph::Graph;
use indexmap::IndexMap;

/// A cluster is offered in about this many widths.
const WIDTHS: usize = 16;

pub(in crate::algorithms) fn offers(
    options: Options,
    graph: &Graph,
    context: &Context,
    feed: &Feed,
) -> Result<Vec<ChannelOffer>> {
    let samples = options.params.num_init_samples;
    let mut graph = graph.clone();
    graph.unshare(context.body)?;
    let analysis = Pruning::new(options).analyse(&mut graph, context)?;
    let rankings = output_error::rank(&graph, &analysis, context, feed, samples, true)?;

    // An override names a layer, so the clusters that start at one layer share a level.
    let mut by_layer: IndexMap<usize, Vec<usize>> = IndexMap::new();
    for (index, cluster) in analysis.clusters.iter().enumerate() {
        if cluster.blocked.is_none() {
            by_layer.entry(cluster.producers[0].0).or_default().push(index);
        }
    }
    let offer = |members: Vec<usize>| {
        let first = &analysis.clusters[members[0]];
        let width = |level: f64| {
            let mut width = Width { level, error: 0.0, layers: Vec::new() };
            for &index in &members {
                let cluster = &analysis.clusters[index];
                let lost = cluster.channels.len() - kept_at_level(cluster, level);
                width.error += rankings[index].costs[..lost].iter().sum::<f64>();
                width.layers.extend(narrowings(&analysis, cluster, lost));
            }
            width
        };
        ChannelOffer {
            producers: first
                .producers
                .iter()
                .map(|(at, _)| analysis.layers[*at].layer.node)
                .collect(),
            widths: levels(first).into_iter().map(width).collect(),
        }
    };
    Ok(by_layer.into_values().map(offer).collect())
}

/// The shares of the cluster that can go, rising.
fn levels(cluster: &Cluster) -> Vec<f64> {
    let count = cluster.channels.len();
    let times = cluster.producers.iter().map(|(_, times)| *times).min().unwrap_or(1);
    let is_round =
        |step: &usize| (step * times).is_multiple_of(ROUND_CHANNELS) && step * WIDTHS >= count;
    let mut steps = (cluster.step()..=count / 2).step_by(cluster.step());
    let step = steps.find(is_round).unwrap_or(cluster.step());
    // Rounded up, a level is short and still keeps the same multiple of the step.
    let level = |kept: usize| (1e4 * (count - kept) as f64 / count as f64).ceil() / 1e4;
    (step..count).step_by(step).rev().map(level).collect()
}

fn narrowings(analysis: &Analysis, cluster: &Cluster, lost: usize) -> Vec<Narrowing> {
    let share = |times: usize, all: usize| (lost * times) as f64 / all as f64;
    let producers = cluster.producers.iter().map(|&(at, times)| {
        let tracked = &analysis.layers[at];
        Narrowing {
            layer: tracked.layer.node,
            inputs: 0.0,
            filters: share(times, tracked.outputs.len()),
        }
    });
    let consumers = cluster.consumers.iter().map(|&(at, times)| {
        let tracked = &analysis.layers[at];
        Narrowing {
            layer: tracked.layer.node,
            inputs: share(times, tracked.inputs.len()),
            filters: 0.0,
        }
    });
    producers.chain(consumers).collect()
}
