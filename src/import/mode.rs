//! Switches a graph that was recorded in training mode to eval mode.

use crate::error::Result;
use crate::graph::{Graph, InPort, Node, NodeId, OutPort, Patch};
use crate::ops::Kind;

/// Returns whether anything changed. `may_train` says that the file does not claim eval mode.
pub(super) fn switch_to_eval(graph: &mut Graph, may_train: bool) -> Result<bool> {
    let flags: Vec<InPort> = graph
        .nodes()
        .into_iter()
        .filter_map(|node| Some(InPort { node, index: mode_flag(graph.node(node))? }))
        .collect();
    let on: Vec<InPort> =
        flags.iter().copied().filter(|flag| *graph.operand(*flag) == true.into()).collect();
    // Some models drop out on purpose, though not with a module.
    let is_proof = |flag: &InPort| {
        let node = graph.node(flag.node);
        node.kind() == Kind::BatchNorm
            || on.len() == flags.len() && (may_train || node.name.contains("/Dropout"))
    };
    if !on.iter().any(is_proof) {
        return Ok(false);
    }
    let mut patch = Patch::before(graph, NodeId::end());
    on.iter().for_each(|flag| patch.set_input(*flag, false.into()));
    graph
        .nodes()
        .into_iter()
        .filter(|id| counts_batches(graph, *id))
        .for_each(|id| patch.remove(id));
    graph.apply(patch)?;
    graph.pin_written_values();
    Ok(true)
}

/// The input that says whether a BatchNorm with statistics, or a dropout, is training.
fn mode_flag(node: &Node) -> Option<usize> {
    match node.op.functional_twin().map_or(node.kind(), |twin| twin.kind()) {
        Kind::Dropout => node.op.position("train"),
        Kind::BatchNorm => {
            node.argument("running_mean")?.weight().and(node.op.position("training"))
        }
        _ => None,
    }
}

fn counts_batches(graph: &Graph, id: NodeId) -> bool {
    let node = graph.node(id);
    let counter = node.inputs.first().and_then(|first| first.weight());
    node.op.name() == "aten::add_"
        && counter
            .is_some_and(|counter| graph.weight(counter).name.ends_with("num_batches_tracked"))
        && graph.readers(OutPort::first(id)).is_empty()
}
