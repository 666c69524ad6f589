//! Attention that is written out becomes `scaled_dot_product_attention`, which never holds all of
//! the scores, and copies no head.

use crate::error::Result;
use crate::graph::{Graph, Node, NodeId, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::ops::Kind;
use crate::rewrite::{Match, Pattern, Rule};

/// Any score that is added to this is lost in rounding, so adding it is the same as filling with it.
const HIGHEST_FILLER: f64 = -1e9;

pub(super) struct FuseAttention;

impl Rule for FuseAttention {
    fn name(&self) -> &str {
        "fuse attention"
    }

    fn pattern(&self) -> Pattern {
        Pattern::when(is_product)
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        Attention::ending_in(graph, found.root()).map(|found| found.patch(graph)).transpose()
    }
}

fn is_product(node: &Node) -> bool {
    matches!(node.op.full_name(), "aten::matmul" | "aten::bmm")
}

enum Mask {
    Added(Operand),
    Filled { is_masked: Operand, filler: f64 },
}

struct Attention {
    last: NodeId,
    queries: Operand,
    transposed_keys: Operand,
    values: Operand,
    scale: f64,
    masks: Vec<Mask>,
    /// Its heads lie along the batch axis, as `bmm` takes them.
    is_flat: bool,
}

impl Attention {
    fn ending_in(graph: &Graph, last: NodeId) -> Option<Self> {
        let [weights, values] = &graph.node(last).inputs[..] else { return None };
        let shape = graph.shape(weights).filter(|shape| matches!(shape.len(), 3 | 4))?;
        let softmax = own_source(graph, weights)?;
        let axis = softmax.literal("dim")?.as_int()?.rem_euclid(shape.len() as i64);
        (softmax.op.name() == "aten::softmax" && axis == shape.len() as i64 - 1).then_some(())?;

        let mut scale = 1.0;
        let mut masks = Vec::new();
        let mut step = own_source(graph, &softmax.inputs[0])?;
        while !is_product(step) {
            let mut scores = &step.inputs[0];
            let other = step.inputs.get(1)?;
            match step.op.name() {
                "aten::mul" => scale *= number(graph, other)?,
                "aten::div" if step.inputs.len() == 2 => scale /= number(graph, other)?,
                "aten::add" if scale == 1.0 && step.literal("alpha")?.as_number()? == 1.0 => {
                    let is_swapped = graph.shape(scores)? != shape;
                    masks.push(Mask::Added(if is_swapped { scores } else { other }.clone()));
                    scores = if is_swapped { other } else { scores };
                }
                "aten::masked_fill" if scale == 1.0 => {
                    let filler = number(graph, &step.inputs[2])
                        .filter(|filler| *filler <= HIGHEST_FILLER)?;
                    masks.push(Mask::Filled { is_masked: other.clone(), filler });
                }
                _ => return None,
            }
            (graph.shape(scores)? == shape).then_some(())?;
            step = own_source(graph, scores)?;
        }
        let [queries, transposed_keys] = &step.inputs[..] else { return None };
        let attention = Self {
            last,
            queries: queries.clone(),
            transposed_keys: transposed_keys.clone(),
            values: values.clone(),
            scale,
            masks,
            is_flat: shape.len() == 3,
        };
        attention.has_fast_kernel(graph, &shape).then_some(attention)
    }

    /// Otherwise libtorch spells it out again, with more copies. `shape` is that of the scores.
    fn has_fast_kernel(&self, graph: &Graph, shape: &[i64]) -> bool {
        let is_plain = |operand: &Operand| {
            !graph.is_pinned(operand) && graph.element_kind(operand) == Some(tch::Kind::Float)
        };
        let heads = &shape[..shape.len() - 2];
        let has_all_heads = |operand: &&Operand| {
            is_plain(operand)
                && graph
                    .shape(operand)
                    .is_some_and(|own| own.len() == shape.len() && own.starts_with(heads))
        };
        let width = |operand| graph.shape(operand).and_then(|shape| shape.last().copied());
        [&self.queries, &self.transposed_keys, &self.values].iter().all(has_all_heads)
            && width(&self.queries) == width(&self.values)
            && self.scale > 0.0
            && self.masks.iter().all(|mask| {
                let (Mask::Added(operand) | Mask::Filled { is_masked: operand, .. }) = mask;
                let is_float = matches!(mask, Mask::Filled { .. }) || is_plain(operand);
                is_float && !graph.is_pinned(operand) && graph.shape(operand).is_some()
            })
    }

    fn patch(&self, graph: &Graph) -> Result<Patch> {
        let mut patch = Patch::before(graph, self.last);
        let swap = [self.transposed_keys.clone(), (-1).into(), (-2).into()];
        let keys = patch.call("aten::transpose.int", swap)?;
        let mut inputs = vec![self.queries.clone(), keys, self.values.clone()];
        if self.is_flat {
            for input in &mut inputs {
                *input = patch.call("aten::unsqueeze", [input.clone(), 0.into()])?;
            }
        }
        let mut sum = Operand::NONE;
        for mask in &self.masks {
            let added = mask.as_added(graph, &mut patch)?;
            sum = if sum == Operand::NONE {
                added
            } else {
                patch.call("aten::add.Tensor", [sum, added])?
            };
        }
        inputs.extend([sum, 0.0.into(), false.into(), self.scale.into()]);
        let mut result = patch.call("aten::scaled_dot_product_attention", inputs)?;
        if self.is_flat {
            result = patch.call("aten::squeeze.dim", [result, 0.into()])?;
        }
        // The kernel writes token by token, and the product head by head.
        let readers = graph.value_readers(OutPort::first(self.last));
        if readers.iter().any(|reader| {
            graph.kind(reader.node) != Kind::Permute
                && graph.kind(reader.node) != Kind::FakeQuantize
        }) {
            result = patch.call("aten::contiguous", [result])?;
        }
        patch.replace(OutPort::first(self.last), result);
        Ok(patch)
    }
}

impl Mask {
    /// With the four axes that the fast kernel wants.
    fn as_added(&self, graph: &Graph, patch: &mut Patch) -> Result<Operand> {
        let (Self::Added(source) | Self::Filled { is_masked: source, .. }) = self;
        let mut mask = source.clone();
        if let Self::Filled { filler, .. } = self {
            let zeros = patch.call(
                "aten::zeros_like",
                [mask.clone(), Literal::of_kind(tch::Kind::Float).into()],
            )?;
            mask = patch.call("aten::masked_fill.Scalar", [zeros, mask, (*filler).into()])?;
        }
        for _ in graph.shape(source).map_or(4, |shape| shape.len())..4 {
            mask = patch.call("aten::unsqueeze", [mask, 0.into()])?;
        }
        Ok(mask)
    }
}

/// The node that gives `operand` to this reader alone, past casts that change nothing.
fn own_source<'a>(graph: &'a Graph, operand: &Operand) -> Option<&'a Node> {
    let id = operand.value()?.node;
    let node = graph.node(id);
    let is_float = |operand| graph.element_kind(operand) == Some(tch::Kind::Float);
    (graph.value_readers(operand.value()?).len() == 1
        && is_float(operand)
        && !graph.is_pinned(operand))
    .then_some(())?;
    match node.kind() {
        Kind::Cast | Kind::Identity => own_source(graph, &node.inputs[0]),
        _ => Some(node),
    }
}

pub(super) fn number(graph: &Graph, operand: &Operand) -> Option<f64> {
    match operand {
        Operand::Weight(id) if !graph.is_pinned(operand) && graph.shape(operand)?.is_empty() => {
            graph.weight(*id).encoding.decode().ok()?.f_double_value(&[]).ok()
        }
        _ => operand.literal()?.as_number(),
    }
}
