//! Which nodes compute in 16 bits.
//!
//! Layers do. So does what lies between two layers and is safe in 16 bits, which saves casts. All else
//! stays in `float32`: sums, powers, masks, unknown operators, and whatever follows the last layer.

use crate::graph::{Graph, Node, NodeId, Operand, OutPort};
use crate::libtorch::{Literal, Type};
use crate::ops::{Activation, ChannelFlow, Kind};
use std::collections::HashSet;
use std::ops::RangeInclusive;

/// The magnitudes that `float16` holds with all of its bits.
pub(super) const FLOAT16_RANGE: RangeInclusive<f64> = 6.2e-5..=65504.0;

/// Safe operators that have no kind of their own, or share it with unsafe ones.
const ALSO_SAFE: [&str; 17] = [
    "aten::sigmoid",
    "aten::hardsigmoid",
    "aten::tanh",
    "aten::leaky_relu",
    "aten::elu",
    "aten::mish",
    "aten::erf",
    "aten::neg",
    "aten::abs",
    "aten::clamp",
    "aten::clamp_min",
    "aten::clamp_max",
    "aten::expand",
    "aten::repeat",
    "aten::roll",
    "aten::flip",
    "aten::index_select",
];

#[derive(Default)]
pub(super) struct Narrowing(HashSet<NodeId>);

impl Narrowing {
    pub fn plan(graph: &Graph) -> Self {
        let fixed = graph.fixed_transforms();
        let is_layer = |id: NodeId| {
            graph.layer(id).is_some_and(|layer| {
                graph.weight(layer.weight).encoding.is_f32() && !fixed.contains(&layer.weight)
            })
        };
        let nodes = graph.nodes();
        let mut before_layers = HashSet::new();
        for &id in nodes.iter().rev() {
            if is_layer(id) || before_layers.contains(&id) && graph.kind(id) != Kind::Size {
                let sources = graph.node(id).inputs.iter().filter_map(Operand::value);
                before_layers.extend(sources.map(|source| source.node));
            }
        }
        let mut narrowing = Self::default();
        for id in nodes {
            if is_layer(id) || before_layers.contains(&id) && narrowing.can_follow(graph, id) {
                narrowing.0.insert(id);
                narrowing.0.extend(graph.split_pieces(id));
            }
        }
        narrowing
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.0.contains(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What is written in place has one copy, in `float32`.
    pub fn has_narrow(&self, graph: &Graph, operand: &Operand) -> bool {
        operand.value().is_some_and(|port| self.contains(port.node)) && !graph.is_pinned(operand)
    }

    fn can_follow(&self, graph: &Graph, id: NodeId) -> bool {
        let node = graph.node(id);
        let operands = operands(graph, id);
        let others = || operands.iter().filter(|operand| !self.has_narrow(graph, operand));
        // A mask's values are far outside of `float16`'s range.
        let may_mask = matches!(node.kind(), Kind::Add | Kind::Subtract | Kind::Elementwise)
            && others().any(|other| other.literal().is_none())
            && feeds_softmax(graph, id);
        is_safe(graph, id)
            && node.outputs.iter().all(|output| !output.pinned)
            && graph.example(&OutPort::first(id).into()).is_none_or(|e| e.kind == tch::Kind::Float)
            && node.argument("dtype").is_none_or(|kind| *kind == Operand::NONE)
            && others().count() < operands.len()
            && others().all(|other| can_join(graph, node, other))
            && !may_mask
    }
}

/// A node's inputs, or for a concat, the tensors that it joins.
pub(super) fn operands(graph: &Graph, id: NodeId) -> &[Operand] {
    &graph.node(graph.concat_list(id).unwrap_or(id)).inputs
}

fn is_safe(graph: &Graph, id: NodeId) -> bool {
    let node = graph.node(id);
    match node.kind() {
        _ if ALSO_SAFE.contains(&node.op.name()) => true,
        Kind::Activation(activation) => activation != Activation::Other,
        // A square leaves the range twice as fast, and so does what is divided by a small value.
        Kind::Multiply => node.inputs[0] != node.inputs[1],
        Kind::Divide => node.inputs.len() == 2 && is_fixed_or_scalar(graph, &node.inputs[1]),
        // CPUs lack this one.
        Kind::AveragePool => node.op.channel_flow() != ChannelFlow::Spatial(3),
        Kind::Reduce => node.op.name() != "aten::sum",
        Kind::Split => graph.split_pieces(id).is_some(),
        Kind::Concat => graph.concat_list(id).is_some(),
        Kind::BatchNorm => graph.norm(id).is_some(),
        Kind::FakeQuantize => node.rounds_tokens(),
        kind => matches!(
            kind,
            Kind::MatMul
                | Kind::Attention
                | Kind::Norm
                | Kind::Softmax
                | Kind::Dropout
                | Kind::PRelu
                | Kind::Add
                | Kind::Subtract
                | Kind::Elementwise
                | Kind::MaxPool
                | Kind::Mean
                | Kind::NearestResize
                | Kind::Interpolate
                | Kind::Pad
                | Kind::Identity
                | Kind::Reshape
                | Kind::Permute
                | Kind::Shuffle
                | Kind::Slice
        ),
    }
}

fn is_fixed_or_scalar(graph: &Graph, operand: &Operand) -> bool {
    operand.value().is_none_or(|port| {
        graph.output(port).ty != Type::Tensor || graph.shape(operand) == Some(vec![])
    })
}

/// Whether `node` can take this operand beside a 16-bit one, with a cast if it is `float32`.
fn can_join(graph: &Graph, node: &Node, operand: &Operand) -> bool {
    let kind = match operand {
        // Norms add their epsilon in `float32`.
        Operand::Literal(Literal::Float(number)) if node.kind() != Kind::Norm => {
            let is_in_range = FLOAT16_RANGE.contains(&number.abs());
            return is_in_range || !number.is_normal() || node.kind() == Kind::BatchNorm;
        }
        Operand::Literal(Literal::Int(number)) if node.kind() != Kind::Slice => {
            return number.unsigned_abs() as f64 <= *FLOAT16_RANGE.end();
        }
        Operand::Literal(_) => return true,
        Operand::Value(port) if !graph.output(*port).ty.holds_tensors() => return true,
        _ => graph.element_kind(operand),
    };
    // Beside a tensor with axes, a number in a tensor takes on that one's type.
    let is_number = graph.shape(operand) == Some(vec![]);
    !graph.is_pinned(operand)
        && match kind {
            Some(tch::Kind::Float) => true,
            Some(tch::Kind::Bool | tch::Kind::Int | tch::Kind::Int64) => {
                node.kind() != Kind::Concat
            }
            Some(tch::Kind::Double) => is_number,
            _ => false,
        }
}

fn feeds_softmax(graph: &Graph, id: NodeId) -> bool {
    let between = [Kind::Add, Kind::Subtract, Kind::Elementwise, Kind::Reshape, Kind::Cast];
    graph.next_not_of(id, &between).into_iter().any(|next| graph.kind(next) == Kind::Softmax)
}
