//! One layer as two thinner ones.

use crate::algorithms::scopes::FACTOR_SUFFIX;
use crate::error::Result;
use crate::graph::{Graph, InPort, Layer, Node, Operand, OutPort, Patch, Weight};
use crate::ops::Kind;
use crate::plan::Reason;
use crate::weights::Encoding;
use tch::Tensor;

pub(in crate::algorithms) fn refusal(graph: &Graph, layer: &Layer) -> Option<Reason> {
    let is_alike = |reader: &InPort| {
        graph
            .layer(reader.node)
            .is_some_and(|user| user.kind == layer.kind && user.weight_port() == *reader)
    };
    if !matches!(layer.kind, Kind::Linear | Kind::Convolution) || layer.groups() > 1 {
        return Some(Reason::CannotBeSplit);
    }
    (!graph.weight_readers(layer.weight).iter().all(is_alike))
        .then_some(Reason::SharedWithOtherOperator)
}

/// A new layer with the weight `right` takes over the kernel and the strides. The layer itself
/// keeps its name and bias, and mixes that one's channels with `left`.
pub(super) fn split(graph: &mut Graph, layer: &Layer, left: &Tensor, right: &Tensor) -> Result<()> {
    let stored = graph.weight(layer.weight);
    let axes = layer.shape.len() - 2;
    let right = right.f_reshape([&[-1], &layer.shape[1..]].concat())?.f_contiguous()?;
    let left = left.f_reshape([vec![layer.shape[0], right.size()[0]], vec![1; axes]].concat())?;
    let mut patch = Patch::before(graph, layer.node);
    let rank = right.size()[0];
    let factor = patch.add_weight(Weight::parameter(format!("factor({})", stored.name), right));
    patch.set_weight(layer.weight, stored.with_encoding(Encoding::Dense(left.f_contiguous()?)));
    for &InPort { node: id, .. } in graph.weight_readers(layer.weight) {
        let node = graph.node(id);
        let mut first = Node { name: format!("{}{FACTOR_SUFFIX}", node.name), ..node.clone() };
        (first.inputs[1], first.inputs[2]) = (factor.clone(), Operand::NONE);
        first.outputs[0].pinned = false;
        if let Some(example) = &mut first.outputs[0].example {
            let axis = layer.channel_axis(example.shape.len());
            example.shape[axis] = rank;
        }
        patch.move_before(id);
        let thin = OutPort::first(patch.add(first));
        patch.set_input(InPort::first(id), thin.into());
        for (argument, value) in [("stride", 1), ("padding", 0), ("dilation", 1)] {
            if let Some(index) = node.op.position(argument) {
                patch.set_input(InPort { node: id, index }, vec![value; axes].into());
            }
        }
    }
    graph.apply(patch)
}
