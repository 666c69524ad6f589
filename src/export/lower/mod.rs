//! Rewrites a stripped graph into the operators of one export.

mod chains;
mod codes;
mod epilogue;
mod floats;
mod kernels;
mod layout;
mod linear;
mod packed;
mod residual;
mod reuse;
mod saturation;
mod sink;
mod sizes;
mod weights;

pub(super) use saturation::sums_are_exact;

use super::Export;
use crate::error::Result;
use crate::graph::Graph;
use crate::ops::Kind;
use crate::rewrite::rewrite;
use std::collections::HashMap;

/// Returns the operator that runs each layer, by the layer's name.
pub(super) fn lower(graph: &mut Graph, export: Export) -> Result<HashMap<String, String>> {
    if export == Export::Cpu {
        rewrite(graph, &[&codes::SplitQuantizer, &sizes::SkipTensorOfSize])?;
        rewrite(
            graph,
            &[
                &sink::SinkThroughOperator,
                &sink::SinkThroughSplit,
                &sink::SinkThroughConcat,
                &codes::SkipRoundTrip,
            ],
        )?;
        rewrite(graph, &[&kernels::UseKernel])?;
        rewrite(graph, &[&residual::ProtectResidual])?;
        rewrite(graph, &[&codes::ExpandConversion])?;
        layout::restore(graph)?;
        rewrite(graph, &[&packed::LookUpCodes, &packed::ExpandInCall])?;
    }
    weights::expand_on_load(graph, export == Export::FakeQuantize)?;
    let operators = operators(graph);
    if export == Export::Cpu {
        rewrite(graph, &[&floats::PutChannelsLast, &reuse::WorkInPlace])?;
        linear::offer_convolutions(graph)?;
    }
    chains::interrupt(graph)?;
    Ok(operators)
}

fn operators(graph: &Graph) -> HashMap<String, String> {
    let named = |id| {
        let node = graph.node(id);
        // Layers that share a kernel are slices of its result.
        let shared =
            node.inputs.first().and_then(|whole| whole.value()).map(|whole| graph.node(whole.node));
        let runner = shared
            .filter(|whole| node.op.name() == "aten::narrow" && whole.kind() == Kind::IntegerKernel)
            .unwrap_or(node);
        let is_layer =
            runner.kind() == Kind::IntegerKernel || Kind::WEIGHTED.contains(&runner.kind());
        is_layer.then(|| (node.name.clone(), runner.op.full_name().to_owned()))
    };
    graph.nodes().into_iter().filter_map(named).collect()
}
