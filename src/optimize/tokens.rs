//! The nodes that treat each token alone, and so can run on any selection of the tokens.

use crate::error::Result;
use crate::graph::{Graph, InPort, Node, NodeId, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::ops::{ChannelFlow, Kind};
use indexmap::{IndexMap, IndexSet};

/// Functions of each element that have no kind of their own.
const ALSO_ELEMENTWISE: [&str; 3] = ["aten::rsqrt", "aten::sqrt", "aten::reciprocal"];

/// The sizes, in the example run, of the first two axes of a `[samples, tokens, channels]` tensor.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct TokenAxes(pub [i64; 2]);

impl TokenAxes {
    /// Whether `operand` is a value with one row for each token.
    pub fn has_rows(self, graph: &Graph, operand: &Operand) -> bool {
        graph.example(operand).is_some_and(|e| e.shape.len() == 3 && e.shape.starts_with(&self.0))
    }

    pub fn treats_each_alone(self, graph: &Graph, id: NodeId) -> bool {
        let node = graph.node(id);
        if node.kind() == Kind::Unpack {
            let split = node.inputs[0].value().map(|list| list.node);
            return split.is_some_and(|split| {
                graph.kind(split) == Kind::Split && self.treats_each_alone(graph, split)
            });
        }
        let results = graph.output_ports(graph.split_pieces(id).unwrap_or(id)).map(Operand::from);
        let is_plain = |result: Operand| {
            self.has_rows(graph, &result)
                && graph.element_kind(&result).is_some_and(|kind| {
                    matches!(kind, tch::Kind::Float | tch::Kind::Half | tch::Kind::BFloat16)
                })
                && !graph.is_pinned(&result)
        };
        let fits = |input: &Operand| {
            let is_shared = match (input, graph.shape(input)) {
                (_, Some(shape)) => shape.iter().rev().skip(1).all(|size| *size == 1),
                (Operand::Value(port), None) => !graph.output(*port).ty.holds_tensors(),
                _ => true,
            };
            !graph.is_pinned(input) && (is_shared || self.has_rows(graph, input))
        };
        node.is_pure()
            && { results }.all(is_plain)
            && node.inputs.iter().any(|input| self.has_rows(graph, input))
            && match node.kind() {
                Kind::Linear => graph.layer(id).is_some() && fits(&node.inputs[0]),
                Kind::MatMul => is_stored_matrix(graph, node) && fits(&node.inputs[0]),
                _ => works_within_rows(graph, id) && node.inputs.iter().all(fits),
            }
    }
}

/// Whether the product is of its first input and a stored matrix.
fn is_stored_matrix(graph: &Graph, product: &Node) -> bool {
    let right = product
        .argument("other")
        .filter(|right| right.weight().is_some() && !graph.is_pinned(right));
    right.and_then(|right| graph.shape(right)).is_some_and(|shape| shape.len() == 2)
}

fn works_within_rows(graph: &Graph, id: NodeId) -> bool {
    let node = graph.node(id);
    let is_last_axis = |axes: Option<&Literal>| match axes {
        Some(Literal::Int(axis)) => matches!(axis, -1 | 2),
        Some(Literal::Ints(axes)) => matches!(axes[..], [-1 | 2]),
        _ => false,
    };
    match node.kind() {
        Kind::Norm => {
            let shape = node.argument("normalized_shape").and_then(|shape| graph.list_items(shape));
            shape.is_some_and(|shape| shape.len() == 1)
        }
        Kind::FakeQuantize => node.argument("axis").is_none() || is_last_axis(node.literal("axis")),
        Kind::Slice if is_whole_slice(graph, id) => true,
        Kind::Softmax | Kind::Mean | Kind::Reduce | Kind::Slice | Kind::Split => {
            is_last_axis(node.literal("dim"))
        }
        Kind::Elementwise => node.op.name() != "aten::expand_as",
        Kind::Activation(_) | Kind::Identity | Kind::Cast => true,
        Kind::Add | Kind::Subtract | Kind::Multiply | Kind::Divide => true,
        _ if node.op.full_name() == "aten::index_select" => is_last_axis(node.literal("dim")),
        _ => ALSO_ELEMENTWISE.contains(&node.op.name()),
    }
}

/// What tracing makes of a `:`.
fn is_whole_slice(graph: &Graph, id: NodeId) -> bool {
    let node = graph.node(id);
    let is = |name, number| {
        matches!(node.literal(name), Some(Literal::None))
            || node.literal(name) == Some(&Literal::Int(number))
    };
    node.op.channel_flow() == ChannelFlow::Slice { drops_axis: false, takes_length: false }
        && is("start", 0)
        && is("end", i64::MAX)
        && is("step", 1)
}

/// Nodes that treat each token alone, in program order.
pub(super) struct Region {
    pub axes: TokenAxes,
    pub nodes: IndexSet<NodeId>,
}

/// What a node outside of a region wants of a value inside.
#[derive(PartialEq)]
pub(super) enum Need {
    Values,
    /// The size of the first axis or the second.
    Size(usize),
    /// Only what any selection of its rows has too.
    Nothing,
}

impl Need {
    pub fn of(graph: &Graph, reader: InPort) -> Self {
        let node = graph.node(reader.node);
        let axis = node.literal("dim").and_then(Literal::as_int).map(|axis| axis.rem_euclid(3));
        match (node.op.name(), axis) {
            ("aten::size", Some(2)) | ("aten::dim" | "prim::device" | "prim::dtype", _) => {
                Self::Nothing
            }
            ("aten::size", Some(axis)) => Self::Size(axis as usize),
            _ => Self::Values,
        }
    }
}

impl Region {
    pub fn has_layer(&self, graph: &Graph) -> bool {
        self.nodes.iter().any(|id| graph.kind(*id) == Kind::Linear)
    }

    /// The values with a row for each token that come from outside, and the ports that read them.
    pub fn entries(&self, graph: &Graph) -> IndexMap<OutPort, Vec<InPort>> {
        let mut entries: IndexMap<OutPort, Vec<InPort>> = IndexMap::new();
        for port in self.nodes.iter().flat_map(|id| graph.input_ports(*id)) {
            let operand = graph.operand(port);
            let source = operand.value().filter(|source| !self.nodes.contains(&source.node));
            if let Some(source) = source.filter(|_| self.axes.has_rows(graph, operand)) {
                entries.entry(source).or_default().push(port);
            }
        }
        entries
    }

    /// The ports outside that read its values.
    pub fn exits(&self, graph: &Graph) -> Vec<InPort> {
        let values = self.nodes.iter().flat_map(|id| graph.output_ports(*id));
        let readers = values.flat_map(|value| graph.readers(value));
        readers.filter(|reader| !self.nodes.contains(&reader.node)).collect()
    }

    /// Has the readers of its values' sizes take those of `whole`, which has all tokens. The patch must
    /// be at the region's start. Returns both sizes.
    pub fn keep_sizes(
        &self,
        graph: &Graph,
        patch: &mut Patch,
        whole: OutPort,
    ) -> Result<[Operand; 2]> {
        let mut size = |axis: i64| patch.call("aten::size.int", [whole.into(), axis.into()]);
        let sizes = [size(0)?, size(1)?];
        for reader in self.exits(graph) {
            if let Need::Size(axis) = Need::of(graph, reader) {
                patch.replace(OutPort::first(reader.node), sizes[axis].clone());
            }
        }
        Ok(sizes)
    }
}
