//! The order in which a cluster's channels go, judged by their filters.

use super::analysis::{Analysis, Cluster};
use super::options::Importance;
use crate::error::Result;
use crate::graph::Graph;
use crate::libtorch::to_f64s;
use std::collections::HashMap;
use tch::{Kind, Tensor};

/// Empty for a blocked cluster.
#[derive(Clone, Default)]
pub(super) struct Ranking {
    /// Positions among the cluster's channels, first to go first, taking from each group in turn.
    pub order: Vec<usize>,
    /// What removing each of those costs, once the earlier ones are gone.
    pub costs: Vec<f64>,
}

/// For each group, up to `count` of its positions that are not `gone`, cheapest first; and those
/// interleaved.
pub(super) fn cheapest(
    cluster: &Cluster,
    scores: &[f64],
    gone: &[bool],
    count: usize,
) -> Vec<usize> {
    let sort = |group: &Vec<usize>| {
        let mut left: Vec<usize> = group.iter().copied().filter(|at| !gone[*at]).collect();
        left.sort_by(|a, b| scores[*a].total_cmp(&scores[*b]));
        left
    };
    let groups: Vec<Vec<usize>> = cluster.groups.iter().map(sort).collect();
    (0..count.min(groups[0].len()))
        .flat_map(|rank| groups.iter().map(move |group| group[rank]))
        .collect()
}

/// A channel's score is the sum over its filters. To compare layers, `normalized` first gives
/// every weight a length of 1.
pub(super) fn by_filters(
    graph: &Graph,
    analysis: &Analysis,
    importance: Importance,
    normalized: bool,
) -> Result<Vec<Ranking>> {
    let mut scores: HashMap<usize, f64> = HashMap::new();
    for tracked in &analysis.layers {
        let weight =
            graph.weight(tracked.layer.weight).encoding.decode()?.f_to_kind(Kind::Float)?;
        let mut filters = tracked.layer.filters_first(&weight)?.f_flatten(1, -1)?;
        if normalized {
            filters = filters.f_div(&filters.f_norm()?.f_clamp_min(1e-30)?)?;
        }
        let of_filters = match importance {
            Importance::L1 => filters.f_abs()?.f_sum_dim_intlist(1, false, None)?,
            Importance::GeometricMedian => distances_to_the_rest(&filters)?,
            Importance::L2 | Importance::OutputError => {
                filters.f_norm_scalaropt_dim(2, [1], false)?
            }
        };
        tracked
            .outputs
            .iter()
            .zip(to_f64s(&of_filters)?)
            .for_each(|(channel, score)| *scores.entry(*channel).or_default() += score);
    }
    let rank = |cluster: &Cluster| {
        let scores: Vec<f64> = cluster.channels.iter().map(|channel| scores[channel]).collect();
        let order = cheapest(cluster, &scores, &vec![false; scores.len()], scores.len());
        Ranking { costs: order.iter().map(|at| scores[*at]).collect(), order }
    };
    Ok(analysis
        .clusters
        .iter()
        .map(|c| if c.blocked.is_none() { rank(c) } else { Ranking::default() })
        .collect())
}

/// In parts, since an output layer can have 50,000 filters.
fn distances_to_the_rest(filters: &Tensor) -> Result<Tensor> {
    let sums = filters
        .f_split(1024, 0)?
        .into_iter()
        .map(|part| Tensor::f_cdist(&part, filters, 2.0, None)?.f_sum_dim_intlist(1, false, None));
    Ok(Tensor::f_cat(&sums.collect::<Result<Vec<_>, _>>()?, 0)?)
}
