//! Removes whole residual blocks, such as a transformer layer's attention or feed-forward half.

mod errors;
mod options;

use super::offers::BlockOffer;
use super::{Algorithm, scopes};
use crate::calibration::{Context, Refit, RefitLayer, Remains};
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::{Graph, NodeId, OutPort, Patch, ResidualBlock};
use crate::import::{EXAMPLE_BATCH_SIZE, record_examples};
use crate::ops::{Activation, Kind};
use crate::plan::{BlockReport, Plan, Reason, Treatment};
pub(super) use options::Options;

pub(super) const NAME: &str = "block_removal";

pub(crate) struct BlockRemoval {
    options: Options,
    /// The blocks that may go, once they are known.
    blocks: Option<Vec<BlockReport>>,
}

impl BlockRemoval {
    fn new(options: Options) -> Self {
        Self { options, blocks: None }
    }

    fn require_enough(&self, blocks: &[ResidualBlock]) -> Result<()> {
        let wanted = self.options.params.number_of_blocks.unwrap_or(1);
        if blocks.len() >= wanted {
            return Ok(());
        }
        Err(Error::Config(format!(
            "{NAME}: {wanted} of the model's residual blocks should go, but {} in scope can; a block is a branch \
             with layers whose result is added to its own input, and that nothing else reads",
            blocks.len()
        )))
    }

    /// The ones whose loss costs the least error for their FLOPs, in program order.
    fn choose(
        &self,
        graph: &Graph,
        context: &Context,
        blocks: &[ResidualBlock],
    ) -> Result<Vec<usize>> {
        let mut order: Vec<usize> = (0..blocks.len()).collect();
        let Some(count) =
            self.options.params.number_of_blocks.filter(|count| *count < blocks.len())
        else {
            return Ok(order);
        };
        let feed =
            context.require_calibration("choosing blocks", "name them in `target_scopes`")?;
        let errors = errors::measure(graph, context, feed, blocks)?;
        let price = |at: &usize| {
            let flops: i64 = blocks[*at].layers.iter().filter_map(|id| graph.node_flops(*id)).sum();
            errors[*at] / flops.max(1) as f64
        };
        order.sort_by(|a, b| price(a).total_cmp(&price(b)));
        order.truncate(count);
        order.sort_unstable();
        Ok(order)
    }

    fn refit(
        &self,
        graph: &mut Graph,
        whole: &Graph,
        context: &Context,
        first: NodeId,
    ) -> Result<()> {
        let params = self.options.params;
        let Some(feed) = context.calibration.filter(|_| params.refit) else {
            if params.refit {
                tracing::warn!("without --data, the layers after a removed block are not refitted");
            }
            return Ok(());
        };
        let later = whole.nodes_after(first).filter(|id| graph.contains(*id));
        let is_float = |layer: &crate::graph::Layer| {
            let weight = graph.weight(layer.weight);
            weight.is_parameter && weight.encoding.is_f32() && weight.encoding.stored_by().is_none()
        };
        let layers: Vec<RefitLayer> = later
            .filter_map(|id| whole.layer(id))
            .filter(is_float)
            .map(RefitLayer::whole)
            .collect();
        Refit { reference: whole, context, feed, samples: params.num_init_samples }.recover(
            graph,
            &layers,
            &Remains::default(),
        )
    }
}

/// A block is in a scope if its sum or any of its layers is.
fn in_scope(options: &Options, graph: &Graph, context: &Context) -> Result<Vec<ResidualBlock>> {
    let Options { ignored_scopes, target_scopes, .. } = options;
    scopes::require_matches(graph, context, ignored_scopes.0.iter().chain(&target_scopes.0))?;
    context.require_example()?;
    let mut blocks = graph.residual_blocks(context.body);
    blocks.retain(|block| {
        let names =
            || block.layers.iter().copied().chain([block.sum()]).map(|id| &graph.node(id).name);
        !names().any(|name| ignored_scopes.matches(name))
            && (target_scopes.0.is_empty() || names().any(|name| target_scopes.matches(name)))
    });
    Ok(blocks)
}

pub(super) fn offers(
    options: &Options,
    graph: &Graph,
    context: &Context,
    feed: &Feed,
) -> Result<Vec<BlockOffer>> {
    let blocks = in_scope(options, graph, context)?;
    if blocks.is_empty() {
        return Ok(Vec::new());
    }
    let errors = errors::measure(graph, context, feed, &blocks)?;
    Ok(blocks
        .into_iter()
        .zip(errors)
        .map(|(block, error)| BlockOffer { layers: block.layers, error })
        .collect())
}

fn remove(graph: &mut Graph, block: &ResidualBlock) -> Result<()> {
    // The block before it may be gone by now.
    let skip = graph.operand(block.skip_input()).clone();
    let is_relu = |id: NodeId| graph.kind(id) == Kind::Activation(Activation::Relu);
    // A second ReLU would change nothing, and keep kernels from fusing with the first.
    let repeated = graph.sole_reader(block.sum()).filter(|reader| {
        is_relu(reader.node) && skip.value().is_some_and(|port| is_relu(port.node))
    });
    let last = repeated.map_or(block.sum(), |reader| reader.node);
    let mut patch = Patch::before(graph, last);
    patch.replace(OutPort::first(last), skip);
    graph.apply(patch)
}

fn report(graph: &Graph, block: &ResidualBlock, is_removed: Option<bool>) -> BlockReport {
    let name = |id: &NodeId| graph.node(*id).name.clone();
    BlockReport {
        sum: name(&block.sum()),
        layers: block.layers.iter().map(name).collect(),
        is_removed,
    }
}

impl Algorithm for BlockRemoval {
    fn name(&self) -> &str {
        NAME
    }

    fn restructure(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        let blocks = in_scope(&self.options, graph, context)?;
        // An encoder and its decoder each have an instance, and the scopes may name only one's blocks.
        if blocks.is_empty() && context.encoder_and_decoder.is_some() {
            self.blocks = Some(Vec::new());
            return Ok(());
        }
        self.require_enough(&blocks)?;
        let chosen = self.choose(graph, context, &blocks)?;
        let reports = blocks
            .iter()
            .enumerate()
            .map(|(at, block)| report(graph, block, Some(chosen.contains(&at))));
        self.blocks = Some(reports.collect());

        // Other methods keep their blocks, and so must keep the weights that go with those.
        super::unshare_weights(graph, context)?;
        let whole = graph.clone();
        chosen.iter().try_for_each(|at| remove(graph, &blocks[*at]))?;
        record_examples(graph, context.body, context.require_example()?, EXAMPLE_BATCH_SIZE)?;
        self.refit(graph, &whole, context, blocks[chosen[0]].sum())
    }

    /// Only an inspection comes here without having removed any.
    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        if self.blocks.is_none() {
            let blocks = in_scope(&self.options, graph, context)?;
            self.require_enough(&blocks).unwrap_or_else(|error| tracing::warn!("{error}"));
            let all_go =
                self.options.params.number_of_blocks.is_none_or(|count| count >= blocks.len());
            self.blocks = Some(
                blocks.iter().map(|block| report(graph, block, all_go.then_some(true))).collect(),
            );
        }
        Ok(())
    }

    fn describe(&self, _graph: &Graph, plan: &mut Plan) {
        for block in self.blocks.iter().flatten() {
            let treatment = match block.is_removed {
                Some(true) => Treatment::Removed,
                Some(false) => Treatment::Kept,
                None => Treatment::MayBeRemoved,
            };
            for layer in &block.layers {
                plan.decide(
                    layer,
                    NAME,
                    treatment.clone(),
                    Reason::InBlock(plan.residual_blocks.len()),
                );
            }
            plan.residual_blocks.push(block.clone());
        }
    }
}
