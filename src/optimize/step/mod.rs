//! Fewer operators for a method that is called for each token. Its tensors are so small that an
//! operator's time is nearly all overhead, and a language model has thousands of them.

mod no_ops;
mod repeats;
mod rms_norm;
mod rotary;
mod shared_heads;

use crate::error::Result;
use crate::graph::{BlockId, Graph, Node, Operand};
use crate::rewrite::{Rule, rewrite};
use crate::targets::Target;

/// Returns the number of changes.
pub(super) fn shorten(graph: &mut Graph, body: BlockId, target: &dyn Target) -> Result<usize> {
    let mut count = no_ops::remove(graph, body)?;
    // A file for any device keeps to the operators that all of them, and older libtorch, have.
    if !target.follows_device() {
        let rules: [&dyn Rule; 3] =
            [&rms_norm::FuseRmsNorm, &rotary::RollRotaryHalves, &shared_heads::ShareHeads];
        count += rewrite(graph, &rules)?;
    }
    Ok(count + repeats::merge(graph, body)?)
}

/// The node that gives `operand`, if it has this operator and no one writes to that value.
fn source<'a>(graph: &'a Graph, operand: &Operand, op: &str) -> Option<&'a Node> {
    let node = graph.node(operand.value()?.node);
    (node.op.name() == op && !graph.is_pinned(operand)).then_some(node)
}

/// The two inputs of a sum or a product, in either order.
fn either_order(node: &Node) -> [[&Operand; 2]; 2] {
    [[&node.inputs[0], &node.inputs[1]], [&node.inputs[1], &node.inputs[0]]]
}

fn is_float(graph: &Graph, operand: &Operand) -> bool {
    graph.element_kind(operand) == Some(tch::Kind::Float) && !graph.is_pinned(operand)
}

/// Whether the node's argument of this name is the last axis of its first input.
fn is_on_last_axis(graph: &Graph, node: &Node, name: &str, input: &Operand) -> bool {
    let axis = node.literal(name).and_then(|axis| match axis.as_ints() {
        Some([only]) => Some(*only),
        _ => axis.as_int(),
    });
    let last = graph.shape(input).map(|shape| shape.len() as i64 - 1);
    axis.is_some() && (axis == Some(-1) || axis == last)
}
