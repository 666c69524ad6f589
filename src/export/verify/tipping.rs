//! Tips roundings on purpose, to measure how far that can move a model's outputs.

use crate::error::Result;
use crate::graph::{BlockId, Graph, InPort, NodeId};
use crate::libtorch::Literal;
use crate::ops::Kind;
use crate::runtime::{Hooks, InsertionPoint};
use crate::targets::lowering::{chooses, is_activation_quantizer, is_float};
use std::collections::HashSet;
use tch::Tensor;

/// In steps of a quantizer. Both are far larger than the error of float arithmetic, so every
/// rounding that this could tip is tipped by one of them.
pub(super) const SHIFTS: [f64; 2] = [-1.0 / 64.0, 1.0 / 64.0];

/// Moves the input of every activation quantizer by `shift` of its step.
pub(super) fn shifting(graph: &Graph, shift: f64) -> Hooks<'_> {
    let mut hooks = Hooks::default();
    for id in graph.nodes().into_iter().filter(|id| is_activation_quantizer(graph.node(*id))) {
        hooks.add(InsertionPoint::Input(InPort::first(id)), move |input| {
            shifted(graph, id, input, shift)
        });
    }
    hooks
}

fn shifted(graph: &Graph, quantizer: NodeId, input: &Tensor, shift: f64) -> Result<Tensor> {
    let node = graph.node(quantizer);
    if let Some(codes) = node.token_codes() {
        return Ok(input.f_add(&codes.scales(input)?.f_mul_scalar(shift)?)?);
    }
    let scales = node.argument("scale").and_then(|scales| scales.weight());
    let axis = node.literal("axis").and_then(Literal::as_int);
    if let Some((scales, axis)) = scales.zip(axis) {
        let mut shape = vec![1; input.dim()];
        shape[axis.rem_euclid(input.dim() as i64) as usize] = -1;
        let scales = graph.weight(scales).encoding.decode()?.f_reshape(shape)?;
        return Ok(input.f_add(&scales.f_mul_scalar(shift)?.f_to_kind(input.f_kind()?)?)?);
    }
    let scale = node.literal("scale").and_then(Literal::as_number).unwrap_or_default();
    Ok(input.f_add_scalar(shift * scale)?)
}

/// Whether the method computes on with a choice made from rounded values, as by `topk` and
/// `gather`. One tipped rounding can then move an output further than any that were measured.
/// With `layers_round`, the result of every layer is a rounded value.
pub(super) fn can_jump(graph: &Graph, body: BlockId, layers_round: bool) -> bool {
    let mut rounded: HashSet<NodeId> = HashSet::new();
    let mut chosen: HashSet<NodeId> = HashSet::new();
    for id in graph.nodes_under(body) {
        let node = graph.node(id);
        let inner = || node.blocks.iter().flat_map(|block| graph.nodes_in(*block));
        let sources = || node.inputs.iter().filter_map(|input| Some(input.value()?.node));
        let follows = |set: &HashSet<NodeId>| {
            node.kind() != Kind::Size && sources().chain(inner()).any(|id| set.contains(&id))
        };
        let is_rounded = is_activation_quantizer(node)
            || layers_round && Kind::WEIGHTED.contains(&node.kind())
            || follows(&rounded);
        let is_chosen = follows(&chosen) || is_rounded && chooses(graph, id);
        let mut examples = node.outputs.iter().filter_map(|output| output.example.as_ref());
        if is_chosen && examples.any(|example| is_float(example.kind)) {
            return true;
        }
        rounded.extend(is_rounded.then_some(id));
        chosen.extend(is_chosen.then_some(id));
    }
    false
}
