//! Least squares on what is left of a layer, against what it gives in a reference graph.

use super::{Context, LayerStatistics, Survey, Walk, Watcher, least_squares, shift_biases};
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer, WeightId};
use crate::ops::Kind;
use crate::runtime::{Hooks, InsertionPoint};
use crate::weights::{along, is_finite, select};
use indexmap::IndexMap;
use std::cell::RefCell;
use tch::Tensor;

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

pub(crate) struct Refit<'a> {
    pub reference: &'a Graph,
    pub context: &'a Context<'a>,
    pub feed: &'a Feed,
    pub samples: usize,
}

impl Refit<'_> {
    /// `layers` are in program order. A weight is refitted only if the data reaches all its uses.
    pub fn run(&self, graph: &mut Graph, layers: &[RefitLayer]) -> Result<()> {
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
        self.refit_in_order(graph, &single.concat())
    }

    /// Each layer gets the inputs that it will really get, so it also makes up for earlier losses.
    fn refit_in_order(&self, graph: &mut Graph, layers: &[&RefitLayer]) -> Result<()> {
        let hooks = Hooks::default();
        let mut walk = Walk::new(self.context, self.feed, self.samples);
        let mut reference_walk = Walk::new(self.context, self.feed, self.samples);
        self.context.progress.each("refitting", layers, |refit| {
            let layer = refit.in_graph(graph)?;
            let mut statistics = self.statistics(&layer, walk.batches.len());
            let stretch = walk.stretch_to(graph, &hooks, layer.node);
            let reference = reference_walk.stretch_to(self.reference, &hooks, layer.node);
            let gathered = (0..walk.batches.len()).try_for_each(|batch| {
                let input = walk.read(&stretch, batch, layer.input())?;
                let output = reference_walk.advance(&reference, batch, |frame| {
                    reference.executor.run_through(frame, layer.node)?.tensor()
                })?;
                statistics.add(&input, Some(&self.target(refit, &output)?))
            });
            drop(stretch);
            gathered
                .and_then(|()| solve(graph, &[refit], &statistics))
                .map_err(|error| error.at(graph.node(layer.node).label()))
        })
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
        weights
            .iter()
            .zip(&statistics)
            .try_for_each(|(uses, statistics)| solve(graph, uses, &statistics.borrow()))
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

fn solve(graph: &mut Graph, uses: &[&RefitLayer], statistics: &LayerStatistics) -> Result<()> {
    if !statistics.has_samples() {
        return Ok(());
    }
    let layer = uses[0].in_graph(graph)?;
    let stored = graph.weight(layer.weight);
    let mut filters = layer.filters_first(&stored.encoding.decode()?)?;
    // Only the bias of a clustered weight may change.
    let is_free = !stored.clusters.holds();
    let name = graph.node(layer.node).label();
    if is_free
        && let Some(covariance) = statistics.whole_covariance(name, "only its bias is refitted")?
    {
        let columns = filters
            .f_reshape([layer.groups(), -1, layer.inputs_per_filter()])?
            .f_transpose(1, 2)?;
        filters = least_squares::improve(&columns, covariance, statistics, stored.zeros.holds())?
            .f_transpose(1, 2)?
            .f_reshape(filters.size())?;
    }
    if is_free {
        graph.set_values(layer.weight, layer.weight_from_filters(&filters, layer.groups())?)?;
        filters = layer.filters_first(&graph.weight(layer.weight).encoding.decode()?)?;
    }
    let shift = statistics.target_mean()?.f_sub(&statistics.mean_response(&filters)?)?;
    if !is_finite(&shift)? {
        return Err(Error::Torch(
            "the calibration data gives it infinite or NaN values".to_owned(),
        ));
    }
    shift_biases(graph, uses.iter().map(|refit| (refit.layer.node, shift.shallow_clone())))
}
