//! Repair with data: least squares on what is left of each consumer, against what the whole
//! model's layer gives.

use super::analysis::{Analysis, Removal, TrackedLayer};
use super::cut::select;
use crate::algorithms::Context;
use crate::algorithms::fitting::{Driver, LayerStatistics, damping, shift_biases};
use crate::data::Feed;
use crate::encoding::{Encoding, along};
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer, NodeId, Patch, WeightId};
use crate::runtime::{Executor, Hooks, InsertionPoint};
use indexmap::IndexMap;
use std::cell::RefCell;
use tch::Tensor;

const MIN_ROWS: i64 = 16_384;
const ROWS_PER_INPUT: i64 = 12;
const DAMPING_FLOOR: f64 = 0.1;

pub(super) struct Refit<'a> {
    pub removal: &'a Removal,
    pub context: &'a Context<'a>,
    pub feed: &'a Feed,
    pub samples: usize,
}

impl Refit<'_> {
    /// `graph` has been cut.
    pub fn run(&self, graph: &mut Graph, analysis: &Analysis) -> Result<()> {
        let mut by_weight: IndexMap<WeightId, Vec<&TrackedLayer>> = IndexMap::new();
        let consumers = analysis.layers.iter().filter(|tracked| tracked.is_consumer());
        for tracked in consumers.filter(|tracked| self.removal.touches(&tracked.inputs)) {
            by_weight.entry(tracked.layer.weight).or_default().push(tracked);
        }
        let (single, shared): (Vec<_>, Vec<_>) =
            by_weight.into_values().partition(|uses| uses.len() == 1);
        self.refit_shared(graph, &shared)?;
        self.refit_in_order(graph, &single.concat())
    }

    /// Each layer gets the inputs that it will really get, so it also makes up for earlier losses.
    fn refit_in_order(&self, graph: &mut Graph, consumers: &[&TrackedLayer]) -> Result<()> {
        let (context, hooks) = (self.context, Hooks::default());
        let stops: Vec<NodeId> = consumers.iter().map(|tracked| tracked.layer.node).collect();
        let mut driver = Driver::new(context, context.reference, self.feed, self.samples, &stops)?
            .with_targets();
        context.progress.each("refitting", consumers, |tracked| {
            let layer = cut_layer(graph, tracked)?;
            let mut statistics = self.statistics(&layer, driver.batches_at(layer.node));
            driver.visit(graph, &hooks, layer.input(), |input, output| {
                statistics.add(
                    input,
                    output.map(|output| self.target(tracked, &output)).transpose()?.as_ref(),
                )
            })?;
            solve(graph, &[tracked], &statistics)
                .map_err(|error| error.at(graph.node(layer.node).label()))
        })
    }

    /// A later use of a shared weight depends on the earlier ones, so all are fitted together on
    /// the whole model's own inputs.
    fn refit_shared(&self, graph: &mut Graph, weights: &[Vec<&TrackedLayer>]) -> Result<()> {
        if weights.is_empty() {
            return Ok(());
        }
        let (context, batches) = (self.context, self.feed.batches(self.samples));
        let mut statistics = Vec::new();
        for uses in weights {
            statistics.push(RefCell::new(
                self.statistics(&cut_layer(graph, uses[0])?, batches.len() * uses.len()),
            ));
        }
        let (last_input, mut hooks) = (RefCell::new(Tensor::new()), Hooks::default());
        for (uses, statistics) in weights.iter().zip(&statistics) {
            for &tracked in uses {
                let (layer, cut, last_input) =
                    (&tracked.layer, cut_layer(graph, tracked)?, &last_input);
                hooks.watch(InsertionPoint::Input(layer.input()), move |input| {
                    let kept = self.removal.kept(&tracked.inputs);
                    *last_input.borrow_mut() =
                        select(input, layer.channel_axis(input.dim()), &kept)?;
                    Ok(())
                });
                hooks.watch(InsertionPoint::Output(layer.output()), move |output| {
                    let mut statistics = statistics.borrow_mut();
                    statistics.switch_to(&cut);
                    statistics.add(&last_input.borrow(), Some(&self.target(tracked, output)?))
                });
            }
        }
        let executor = Executor::new(context.reference, context.body, context.device, &hooks);
        context.progress.each("refitting shared", batches, |batch| {
            executor.run(self.feed.call(batch)?).map(drop)
        })?;
        weights
            .iter()
            .zip(&statistics)
            .try_for_each(|(uses, statistics)| solve(graph, uses, &statistics.borrow()))
    }

    fn statistics(&self, layer: &Layer, batches: usize) -> LayerStatistics {
        let rows = MIN_ROWS.max(ROWS_PER_INPUT * layer.inputs_per_filter());
        LayerStatistics::new(layer, rows, batches, self.context.seed)
    }

    /// The remaining filters' part of the whole layer's output, less their bias.
    fn target(
        &self,
        TrackedLayer { layer, outputs, .. }: &TrackedLayer,
        output: &Tensor,
    ) -> Result<Tensor> {
        let (axis, kept) = (layer.channel_axis(output.dim()), self.removal.kept(outputs));
        let bias = select(&layer.bias_values(self.context.reference, output.device())?, 0, &kept)?;
        Ok(select(output, axis, &kept)?.f_sub_(&along(&bias, axis, output.dim())?)?)
    }
}

fn cut_layer(graph: &Graph, tracked: &TrackedLayer) -> Result<Layer> {
    graph.layer(tracked.layer.node).ok_or_else(|| Error::internal("the cut broke a layer"))
}

/// Damping pulls towards the present weights, so what the data cannot tell stays as it was.
fn solve(graph: &mut Graph, uses: &[&TrackedLayer], statistics: &LayerStatistics) -> Result<()> {
    let layer = cut_layer(graph, uses[0])?;
    let stored = graph.weight(layer.weight);
    let mut filters = layer.filters_first(&stored.encoding.decode()?)?;
    if statistics.rows() > 0.0 {
        let columns = filters
            .f_reshape([layer.groups(), -1, layer.inputs_per_filter()])?
            .f_transpose(1, 2)?;
        let covariance = statistics.covariance()?;
        let shortfall = statistics.cross_covariance()?.f_sub(&covariance.f_bmm(&columns)?)?;
        let mut variances = covariance.f_diagonal(0, 1, 2)?;
        drop(variances.f_add_(&damping(&variances, statistics.rows(), DAMPING_FLOOR)?)?);
        let change = shortfall.f_cholesky_solve(&covariance.f_linalg_cholesky(false)?, false)?;
        filters = columns.f_add(&change)?.f_transpose(1, 2)?.f_reshape(filters.size())?;
    }
    let shift = statistics.target_mean()?.f_sub(&statistics.mean_response(&filters)?)?;
    let mut patch = Patch::before(graph, layer.node);
    let weight = layer.weight_from_filters(&filters, layer.groups())?;
    patch.set_weight(layer.weight, stored.with_encoding(Encoding::Dense(weight)));
    graph.apply(patch)?;
    shift_biases(graph, uses.iter().map(|tracked| (tracked.layer.node, shift.shallow_clone())))
}
