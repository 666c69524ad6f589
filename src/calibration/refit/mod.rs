//! Least squares on what is left of a layer, against what it gives in a reference graph.

mod norms;
mod residual;
mod solve;
mod tokens;

use super::{Context, LayerStatistics, Survey, Walk, Watcher};
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer, NodeId, OutPort, WeightId};
use crate::ops::Kind;
use crate::runtime::{Hooks, InsertionPoint, prefer_channels_last};
use crate::weights::{along, select};
use indexmap::IndexMap;
use residual::ResidualSum;
use solve::{Samples, solve};
use std::cell::RefCell;
use std::collections::HashMap;
use tch::Tensor;
use tokens::TokenWeights;

const MIN_ROWS: i64 = 16_384;
const ROWS_PER_INPUT: i64 = 12;

/// A layer of the reference, and which of its channels are left.
pub(crate) struct RefitLayer {
    pub layer: Layer,
    pub inputs: Vec<i64>,
    pub filters: Vec<i64>,
}

impl RefitLayer {
    pub fn whole(layer: Layer) -> Self {
        Self {
            inputs: (0..layer.input_channels()).collect(),
            filters: (0..layer.filters()).collect(),
            layer,
        }
    }

    fn in_graph(&self, graph: &Graph) -> Result<Layer> {
        graph.layer(self.layer.node).ok_or_else(|| Error::internal("a layer to refit is gone"))
    }
}

/// What a smaller graph still has of its reference, beside its layers.
#[derive(Default)]
pub(crate) struct Remains {
    /// For each value that has lost channels, their axis and the ones that are left.
    pub channels: HashMap<OutPort, (usize, Vec<i64>)>,
    /// The norms that have lost channels, and so measure other means and sizes.
    pub norms: Vec<NodeId>,
}

impl Remains {
    /// What is left of the reference's `value` at `port`.
    fn of(&self, port: OutPort, value: Tensor) -> Result<Tensor> {
        match self.channels.get(&port) {
            Some((axis, kept)) => select(&value, *axis, kept),
            None => Ok(value),
        }
    }
}

pub(crate) struct Refit<'a> {
    pub reference: &'a Graph,
    pub context: &'a Context<'a>,
    pub feed: &'a Feed,
    pub samples: usize,
}

/// The runs of both graphs, paused before the next node to refit.
struct Walks<'a> {
    changed: Walk<'a>,
    reference: Walk<'a>,
    hooks: Hooks<'a>,
}

impl<'a> Walks<'a> {
    fn new(&Refit { reference, context, feed, samples }: &Refit<'a>) -> Self {
        let mut hooks = Hooks::default();
        prefer_channels_last(reference, context.body, context.device, &mut hooks);
        let walk = || Walk::new(context, feed, samples);
        Self { changed: walk(), reference: walk(), hooks }
    }
}

impl Refit<'_> {
    /// For a graph whose weights have lost elements. `layers` are in program order.
    pub fn run(&self, graph: &mut Graph, layers: &[RefitLayer]) -> Result<()> {
        self.refit(graph, layers, None, &TokenWeights::default())
    }

    /// For a graph that has lost channels or blocks.
    pub fn recover(
        &self,
        graph: &mut Graph,
        layers: &[RefitLayer],
        remains: &Remains,
    ) -> Result<()> {
        let tokens = TokenWeights::measure(self, layers)?;
        self.refit(graph, layers, Some(remains), &tokens)
    }

    /// A weight is refitted only if the data reaches all its uses.
    fn refit(
        &self,
        graph: &mut Graph,
        layers: &[RefitLayer],
        remains: Option<&Remains>,
        tokens: &TokenWeights,
    ) -> Result<()> {
        let mut by_weight: IndexMap<WeightId, Vec<&RefitLayer>> = IndexMap::new();
        for refit in layers.iter().filter(|refit| {
            refit.layer.kind != Kind::Embedding
                && graph.block_of(refit.layer.node) == self.context.body
        }) {
            by_weight.entry(refit.layer.weight).or_default().push(refit);
        }
        by_weight.retain(|weight, uses| {
            let is_alike = |refit: &&RefitLayer| {
                (refit.layer.kind, refit.layer.groups())
                    == (uses[0].layer.kind, uses[0].layer.groups())
            };
            let is_whole = uses.len() == graph.weight_readers(*weight).len()
                || graph
                    .layer(uses[0].layer.node)
                    .is_some_and(|layer| graph.twins(&layer).is_some());
            is_whole && uses.iter().all(is_alike)
        });
        let (single, shared): (Vec<_>, Vec<_>) =
            by_weight.into_values().partition(|uses| uses.len() == 1);
        self.refit_shared(graph, &shared)?;

        // Each layer gets the inputs that it will really get, so it also makes up for earlier losses.
        let single: HashMap<NodeId, &RefitLayer> =
            single.into_iter().flatten().map(|refit| (refit.layer.node, refit)).collect();
        let is_norm = |id: &NodeId| remains.is_some_and(|remains| remains.norms.contains(id));
        let nodes = graph.nodes_in(self.context.body);
        let nodes: Vec<NodeId> =
            nodes.filter(|id| single.contains_key(id) || is_norm(id)).collect();
        let mut walks = Walks::new(self);
        self.context.progress.each("refitting", nodes, |id| {
            let outcome = match (single.get(&id), remains) {
                (Some(refit), _) => self.refit_layer(graph, refit, &mut walks, remains, tokens),
                (None, Some(remains)) => {
                    norms::refit(graph, self.reference, id, &mut walks, remains)
                }
                (None, None) => Ok(()),
            };
            outcome.map_err(|error| error.at(graph.node(id).label()))
        })
    }

    fn refit_layer(
        &self,
        graph: &mut Graph,
        refit: &RefitLayer,
        walks: &mut Walks,
        remains: Option<&Remains>,
        tokens: &TokenWeights,
    ) -> Result<()> {
        let layer = refit.in_graph(graph)?;
        let batches = walks.changed.batches.len();
        let mut samples = Samples::new(graph, &layer, batches, || self.statistics(&layer, batches));
        let sum = remains.and_then(|_| ResidualSum::after(graph, self.reference, &layer));
        let last = sum.as_ref().map_or(layer.node, |sum| sum.skip.node);
        let stretch = walks.changed.stretch_to(graph, &walks.hooks, last);
        let reference = walks.reference.stretch_to(self.reference, &walks.hooks, last);
        for batch in 0..batches {
            let (input, skip) = walks.changed.advance(&stretch, batch, |frame| {
                stretch.executor.run_until(frame, layer.node)?;
                let input = stretch.executor.read(frame, layer.input())?.tensor()?;
                Ok((
                    input,
                    sum.as_ref().map(|sum| stretch.executor.read(frame, sum.skip)).transpose()?,
                ))
            })?;
            let (output, true_skip) = walks.reference.advance(&reference, batch, |frame| {
                let output = reference.executor.run_through(frame, layer.node)?.tensor()?;
                Ok((
                    output,
                    sum.as_ref().map(|sum| reference.executor.read(frame, sum.skip)).transpose()?,
                ))
            })?;
            let mut target = self.target(refit, &output)?;
            if let (Some(sum), Some(skip), Some(true_skip)) = (&sum, skip, true_skip) {
                target =
                    sum.make_up(graph, refit, target, [true_skip.tensor()?, skip.tensor()?])?;
            }
            let [input, target] = tokens.resample(layer.output(), batch, [input, target])?;
            samples.of_batch(batch).add(&input, Some(&target))?;
        }
        drop(stretch);
        solve(graph, &[refit], samples)
    }

    /// A later use of a shared weight depends on the earlier ones, so all are fitted together on
    /// the reference's own inputs.
    fn refit_shared(&self, graph: &mut Graph, weights: &[Vec<&RefitLayer>]) -> Result<()> {
        if weights.is_empty() {
            return Ok(());
        }
        let batches = self.feed.batches(self.samples);
        let mut statistics = Vec::new();
        for uses in weights {
            statistics.push(RefCell::new(
                self.statistics(&uses[0].in_graph(graph)?, batches.len() * uses.len()),
            ));
        }
        let last_input = &RefCell::new(Tensor::new());
        let mut watchers = Vec::new();
        for (uses, statistics) in weights.iter().zip(&statistics) {
            for &refit in uses {
                let layer = refit.in_graph(graph)?;
                watchers.push(Watcher::of_all_samples(
                    InsertionPoint::Input(layer.input()),
                    move |input| {
                        *last_input.borrow_mut() =
                            select(input, refit.layer.channel_axis(input.dim()), &refit.inputs)?;
                        Ok(())
                    },
                ));
                watchers.push(Watcher::of_all_samples(
                    InsertionPoint::Output(layer.output()),
                    move |output| {
                        let mut statistics = statistics.borrow_mut();
                        statistics.switch_to(&layer);
                        statistics.add(&last_input.borrow(), Some(&self.target(refit, output)?))
                    },
                ));
            }
        }
        let Self { reference, context, feed, samples } = *self;
        Survey { stage: "refitting shared", context, graph: reference, feed, samples, watchers }
            .run()?;
        weights.iter().zip(statistics).try_for_each(|(uses, statistics)| {
            solve(graph, uses, Samples { fitted: statistics.into_inner(), held_back: None })
        })
    }

    fn statistics(&self, layer: &Layer, batches: usize) -> LayerStatistics {
        let rows = MIN_ROWS.max(ROWS_PER_INPUT * layer.inputs_per_filter());
        LayerStatistics::new(layer, rows, batches, self.context.seed)
    }

    /// The remaining filters' part of the reference layer's output, less their bias.
    fn target(
        &self,
        RefitLayer { layer, filters, .. }: &RefitLayer,
        output: &Tensor,
    ) -> Result<Tensor> {
        let axis = layer.channel_axis(output.dim());
        let bias = select(&layer.bias_values(self.reference, output.device())?, 0, filters)?;
        Ok(select(output, axis, filters)?.f_sub_(&along(&bias, axis, output.dim())?)?)
    }
}
