//! How many channels each cluster loses.

use super::analysis::{Analysis, Cluster};
use super::importance::Ranking;
use super::options::Goal;
use crate::error::{Error, Result};
use crate::graph::{BlockId, Graph};
use crate::search::{Choices, Step, allocate};
use std::ops::Range;

/// The FLOPs of a model as channels leave its clusters.
#[derive(Clone)]
pub(super) struct Widths<'a> {
    analysis: &'a Analysis,
    layers: Vec<LayerCost>,
    removed: Vec<usize>,
    full_flops: i64,
    flops: i64,
}

#[derive(Clone, Copy)]
struct LayerCost {
    full_flops: i64,
    full_widths: [usize; 2],
    /// Inputs and filters.
    widths: [usize; 2],
}

impl LayerCost {
    fn flops(self) -> i64 {
        let product = |[inputs, filters]: [usize; 2]| (inputs * filters) as i128;
        (i128::from(self.full_flops) * product(self.widths) / product(self.full_widths)) as i64
    }
}

impl<'a> Widths<'a> {
    pub fn new(graph: &Graph, body: BlockId, analysis: &'a Analysis) -> Self {
        let layers = analysis.layers.iter().map(|tracked| {
            let widths = [tracked.inputs.len(), tracked.outputs.len()];
            LayerCost {
                full_flops: graph.node_flops(tracked.layer.node).unwrap_or(0),
                full_widths: widths,
                widths,
            }
        });
        let flops = graph.flops(body);
        let removed = vec![0; analysis.clusters.len()];
        Self { analysis, layers: layers.collect(), removed, full_flops: flops, flops }
    }

    /// The same share from every cluster; for FLOPs, the least share that meets the target.
    pub fn uniform(&self, target: Goal) -> Result<Vec<usize>> {
        let level = match target {
            Goal::Channels(level) => level,
            Goal::Flops(_) => {
                self.require_reachable(target)?;
                let mut low = 0.0;
                let mut high = 1.0;
                for _ in 0..40 {
                    let middle = (low + high) / 2.0;
                    *if self.at_level(middle).meets(target) { &mut high } else { &mut low } =
                        middle;
                }
                high
            }
        };
        Ok(self.at_level(level).removed)
    }

    /// Takes the cheapest step of any cluster until the target is met. If `costs_are_errors`, a
    /// step's cost is weighed against the FLOPs that it saves.
    pub fn global(
        self,
        goal: Goal,
        rankings: &[Ranking],
        costs_are_errors: bool,
    ) -> Result<Vec<usize>> {
        self.require_reachable(goal)?;
        let counts_flops = costs_are_errors && matches!(goal, Goal::Flops(_));
        let mut clusters = RankedClusters { widths: self, goal, rankings, counts_flops };
        allocate(&mut clusters);
        Ok(clusters.widths.removed)
    }

    /// A target of the same kind at `level`, or as near to it as can be reached.
    pub fn nearest(&self, kind: Goal, level: f64) -> Goal {
        let most = (self.full_flops - self.at_level(1.0).flops - 1).max(0) as f64
            / self.full_flops.max(1) as f64;
        match kind {
            Goal::Channels(_) => Goal::Channels(level),
            Goal::Flops(_) => Goal::Flops(level.min(most)),
        }
    }

    pub fn require_reachable(&self, target: Goal) -> Result<()> {
        let (Goal::Flops(share), most) = (target, self.at_level(1.0)) else { return Ok(()) };
        if most.meets(target) {
            return Ok(());
        }
        let reachable = (1000 * (self.full_flops - most.flops) / self.full_flops) as f64 / 1000.0;
        Err(Error::Config(format!(
            "`pruning_flops_target` {share} is out of reach: at most {reachable} ({:.1}%) of the FLOPs can be \
             removed; `tchpress inspect` gives each blocked cluster's reason",
            reachable * 100.0
        )))
    }

    fn meets(&self, target: Goal) -> bool {
        match target {
            Goal::Flops(share) => {
                (self.full_flops - self.flops) as f64 >= share * self.full_flops as f64
            }
            Goal::Channels(share) => {
                let free =
                    self.analysis.clusters.iter().filter(|cluster| cluster.blocked.is_none());
                let total: usize = free.map(|cluster| cluster.channels.len()).sum();
                self.removed.iter().sum::<usize>() as f64 >= share * total as f64
            }
        }
    }

    fn at_level(&self, level: f64) -> Self {
        let mut widths = self.clone();
        for (index, cluster) in self.analysis.clusters.iter().enumerate() {
            widths.set_removed(index, cluster.channels.len() - kept_at_level(cluster, level));
        }
        widths
    }

    fn saving(&mut self, index: usize, count: usize) -> i64 {
        let before = self.flops;
        let done = self.removed[index];
        self.set_removed(index, done + count);
        let saving = before - self.flops;
        self.set_removed(index, done);
        saving
    }

    fn set_removed(&mut self, index: usize, count: usize) {
        let cluster = &self.analysis.clusters[index];
        let earlier = self.removed[index];
        for (side, members) in [&cluster.consumers, &cluster.producers].into_iter().enumerate() {
            for &(layer, times) in members {
                let cost = &mut self.layers[layer];
                self.flops -= cost.flops();
                cost.widths[side] = cost.widths[side] + times * earlier - times * count;
                self.flops += cost.flops();
            }
        }
        self.removed[index] = count;
    }
}

struct RankedClusters<'a> {
    widths: Widths<'a>,
    goal: Goal,
    rankings: &'a [Ranking],
    counts_flops: bool,
}

impl RankedClusters<'_> {
    /// The positions in its ranking of the channels that a cluster loses next.
    fn next_channels(&self, index: usize) -> Range<usize> {
        let cluster = &self.widths.analysis.clusters[index];
        let done = self.widths.removed[index];
        done..done + (cluster.channels.len() - done - 1) % cluster.step() + 1
    }
}

impl Choices for RankedClusters<'_> {
    fn parts(&self) -> usize {
        self.rankings.len()
    }

    fn is_settled(&self) -> bool {
        self.widths.meets(self.goal)
    }

    fn next_step(&mut self, index: usize) -> Option<Step> {
        let cluster = &self.widths.analysis.clusters[index];
        let going = self.next_channels(index);
        (cluster.blocked.is_none() && going.end < cluster.channels.len()).then_some(())?;
        let amount = match self.counts_flops {
            true => self.widths.saving(index, going.len()).max(1) as f64,
            false => going.len() as f64,
        };
        Some(Step { error: self.rankings[index].costs[going].iter().sum(), amount })
    }

    fn take_step(&mut self, index: usize) {
        self.widths.set_removed(index, self.next_channels(index).end);
    }
}

pub(super) fn kept_at_level(cluster: &Cluster, level: f64) -> usize {
    let count = cluster.channels.len();
    let step = cluster.step();
    // Without the nudge, 80 * (1 - 0.7) would round up to 32.
    let steps = (count as f64 * (1.0 - level) / step as f64 - 1e-9).ceil().max(1.0);
    if cluster.blocked.is_some() { count } else { count.min(steps as usize * step) }
}
