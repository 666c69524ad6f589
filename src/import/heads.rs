//! Outside its fused path, `nn.MultiheadAttention` merges the heads with the batch axis, where pruning
//! cannot follow them. This gives them an axis of their own.

use crate::error::Result;
use crate::graph::{Graph, InPort, NodeId, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::ops::Kind;
use crate::rewrite::{Match, Pattern, Rule, rewrite};

/// Returns how many attentions it changed. Their recorded shapes are stale afterwards.
pub(crate) fn separate_heads(graph: &mut Graph) -> Result<usize> {
    rewrite(graph, &[&SeparateHeads])
}

/// For cross-attention, it splits one weight into that of the queries and that of the keys and values.
/// Tracing records the sizes as read from the input, though the weight allows only one.
pub(super) struct FixProjectionSizes;

impl Rule for FixProjectionSizes {
    fn name(&self) -> &str {
        "fix the sizes of projections"
    }

    fn pattern(&self) -> Pattern {
        Pattern::operator("aten::split_with_sizes").attribute("dim", 0)
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let root = found.root();
        let length = |piece: OutPort| {
            let is_projection =
                |reader: &InPort| graph.kind(reader.node) == Kind::Linear && reader.index > 0;
            graph
                .readers(piece)
                .iter()
                .all(is_projection)
                .then_some(*graph.shape(&piece.into())?.first()?)
        };
        let pieces =
            graph.split_pieces(root).filter(|_| graph.node(root).inputs[0].weight().is_some());
        let lengths: Option<Vec<i64>> =
            pieces.and_then(|pieces| graph.output_ports(pieces).map(length).collect());
        let Some(lengths) =
            lengths.filter(|lengths| matches!(lengths[..], [queries, rest] if rest == 2 * queries))
        else {
            return Ok(None);
        };
        let mut patch = Patch::before(graph, root);
        patch.set_input(InPort { node: root, index: 1 }, lengths.into());
        Ok(Some(patch))
    }
}

struct SeparateHeads;

/// Queries, keys or values that go from `[tokens, batch, width]` to `[batch * heads, tokens, size]`.
struct Merged {
    source: OutPort,
    /// The transpose that gives the merged form.
    merged: OutPort,
    heads: i64,
    size: i64,
}

struct Attention {
    parts: [Merged; 3],
    mask: Operand,
    /// What the queries are multiplied by, if the operator's own scale is not used.
    factor: Option<Operand>,
    /// The value that is `[tokens, batch, heads, size]`, or the same elements in that order.
    result: OutPort,
}

impl Rule for SeparateHeads {
    fn name(&self) -> &str {
        "separate heads"
    }

    fn pattern(&self) -> Pattern {
        Pattern::when(|node| node.kind() == Kind::Attention || node.op.name() == "aten::bmm")
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let root = found.root();
        let attention = if graph.kind(root) == Kind::Attention {
            fused(graph, root)
        } else {
            spelled(graph, root)
        };
        let Some(Attention { parts, mask, factor, result }) = attention else { return Ok(None) };
        if !is_alike_for_all_heads(graph, &mask) {
            return Ok(None);
        }
        let mut patch = Patch::before(graph, root);
        let mut inputs = Vec::new();
        for Merged { source, merged, heads, size } in &parts {
            patch.move_after(graph, source.node);
            let plain = without_stacking(graph, &mut patch, *source)?;
            redirect_sizes(graph, &mut patch, [*source, *merged], &plain);
            let split =
                patch.call("aten::unflatten.int", [plain, 2.into(), vec![*heads, *size].into()])?;
            inputs.push(patch.call("aten::permute", [split, vec![1, 2, 0, 3].into()])?);
        }
        patch.move_before(root);
        inputs.push(for_one_head(graph, &mut patch, mask, parts[0].heads)?);
        match factor {
            Some(factor) => {
                let op = if factor.literal().is_some() {
                    "aten::mul.Scalar"
                } else {
                    "aten::mul.Tensor"
                };
                inputs[0] = patch.call(op, [inputs[0].clone(), factor])?;
                inputs.extend([0.0.into(), false.into(), 1.0.into()]);
            }
            None => inputs.extend_from_slice(&graph.node(root).inputs[4..]),
        }
        let mixed = patch.call_as(
            graph.node(root).name.clone(),
            "aten::scaled_dot_product_attention",
            inputs,
        )?;
        let by_token = patch.call("aten::permute", [mixed, vec![2, 0, 1, 3].into()])?;
        patch.replace(result, by_token);
        Ok(Some(patch))
    }
}

/// The first input of the node that gives `value`, if that is of this operator.
fn input_of<'a>(graph: &'a Graph, value: &Operand, operator: &str) -> Option<&'a Operand> {
    let node = graph.node(value.value()?.node);
    (node.op.name() == operator && !graph.is_pinned(value)).then(|| &node.inputs[0])
}

/// The same for a transpose of these two axes.
fn before_swap<'a>(graph: &'a Graph, value: &Operand, axes: [i64; 2]) -> Option<&'a Operand> {
    let input = input_of(graph, value, "aten::transpose")?;
    let rank = graph.shape(value)?.len() as i64;
    let node = graph.node(value.value()?.node);
    let axis = |name| Some(node.literal(name)?.as_int()?.rem_euclid(rank));
    let found = [axis("dim0")?, axis("dim1")?];
    (found == axes || found == [axes[1], axes[0]]).then_some(input)
}

fn merged(graph: &Graph, value: &Operand) -> Option<Merged> {
    let source = input_of(graph, before_swap(graph, value, [0, 1])?, "aten::reshape")?;
    let (&[tokens, batch, width], &[all, length, size]) =
        (&graph.shape(source)?[..], &graph.shape(value)?[..])
    else {
        return None;
    };
    (tokens == length && size > 0 && width % size == 0 && all == batch * (width / size)).then_some(
        Merged { source: source.value()?, merged: value.value()?, heads: width / size, size },
    )
}

/// Without `need_weights`, the parts are reshaped once more for the fused operator.
fn fused(graph: &Graph, root: NodeId) -> Option<Attention> {
    let inputs = &graph.node(root).inputs;
    let part = |at: usize| {
        let part = merged(graph, input_of(graph, &inputs[at], "aten::reshape")?)?;
        matches!(graph.shape(&inputs[at])?[..], [_, heads, _, size] if [heads, size] == [part.heads, part.size]).then_some(part)
    };
    let permute = graph.sole_reader(root)?.node;
    (graph.node(permute).literal("dims")?.as_ints()? == [2, 0, 1, 3]).then_some(())?;
    Some(Attention {
        parts: [part(0)?, part(1)?, part(2)?],
        mask: inputs[3].clone(),
        factor: None,
        result: OutPort::first(permute),
    })
}

/// With it, attention is two products around a softmax. If the weights are read, the heads must stay.
fn spelled(graph: &Graph, root: NodeId) -> Option<Attention> {
    let [weights, values] = &graph.node(root).inputs[..] else { return None };
    let softmax = graph.node(weights.value()?.node);
    let is_on_keys = matches!(softmax.literal("dim")?, Literal::Int(-1 | 2));
    (is_on_keys && graph.sole_reader(weights.value()?.node).is_some()).then_some(())?;
    let scores = graph.node(input_of(graph, weights, "aten::softmax")?.value()?.node);
    let is_one = |operand: &Operand| operand.literal().and_then(Literal::as_number) == Some(1.0);
    let (mask, scaled, keys) = match (scores.op.name(), &scores.inputs[..]) {
        ("aten::bmm", [scaled, keys]) => (Operand::NONE, scaled, keys),
        ("aten::baddbmm", [mask, scaled, keys, beta, alpha]) if is_one(beta) && is_one(alpha) => {
            (mask.clone(), scaled, keys)
        }
        _ => return None,
    };
    let queries = input_of(graph, scaled, "aten::mul")?;
    let factor = &graph.node(scaled.value()?.node).inputs[1];
    (factor.literal().is_some() || graph.shape(factor)?.is_empty()).then_some(())?;
    let result = OutPort::first(graph.sole_reader(root)?.node);
    before_swap(graph, &result.into(), [0, 1])?;
    // Only a reshape is blind to the axis that the result gains.
    let readers = graph.next_not_of(result.node, &[Kind::Identity]);
    readers.iter().all(|id| graph.node(*id).op.name() == "aten::reshape").then_some(())?;
    Some(Attention {
        parts: [
            merged(graph, queries)?,
            merged(graph, before_swap(graph, keys, [1, 2])?)?,
            merged(graph, values)?,
        ],
        mask,
        factor: Some(factor.clone()),
        result,
    })
}

/// One layer's outputs for several parts are stacked along a new first axis, and then picked from.
/// That is a slice of them.
fn without_stacking(graph: &Graph, patch: &mut Patch, source: OutPort) -> Result<Operand> {
    let slice = || {
        let picked = graph.node(source.node);
        let mut stacked = input_of(graph, &source.into(), "aten::select")?;
        stacked = input_of(graph, stacked, "aten::contiguous").unwrap_or(stacked);
        let moved = before_swap(graph, input_of(graph, stacked, "aten::squeeze")?, [0, 3])?;
        let all = input_of(graph, input_of(graph, moved, "aten::unsqueeze")?, "aten::unflatten")?;
        let width = *graph.shape(&source.into())?.last()?;
        let index = picked.literal("index")?.as_int().filter(|index| *index >= 0)?;
        (picked.literal("dim")?.as_int()? == 0)
            .then(|| [all.clone(), 2.into(), (index * width).into(), width.into()])
    };
    slice().map_or(Ok(source.into()), |inputs| patch.call("aten::narrow", inputs))
}

/// Has what reads the number of tokens read it from `plain`, so that the old steps can go.
fn redirect_sizes(
    graph: &Graph,
    patch: &mut Patch,
    [source, merged]: [OutPort; 2],
    plain: &Operand,
) {
    for (value, token_axis) in [(source, 0), (merged, 1)] {
        let asks = |reader: &InPort| {
            let node = graph.node(reader.node);
            node.kind() == Kind::Size && node.literal("dim") == Some(&Literal::Int(token_axis))
        };
        for reader in graph.readers(value).into_iter().filter(asks) {
            patch.set_input(reader, plain.clone());
            patch.set_input(InPort { index: 1, ..reader }, 0.into());
        }
    }
}

/// A padding mask is only repeated for the heads, but a caller can give each head a mask of its own.
fn is_alike_for_all_heads(graph: &Graph, mask: &Operand) -> bool {
    let Some(shape) = graph.shape(mask) else { return *mask == Operand::NONE };
    let is_one_matrix = shape.iter().rev().skip(2).all(|size| *size == 1);
    is_one_matrix
        || mask.value().map(|port| graph.node(port.node)).is_some_and(|node| match node.op.name() {
            "aten::expand" => {
                graph.shape(&node.inputs[0]).is_some_and(|from| matches!(from[..], [_, 1, _, _]))
            }
            "aten::reshape" => is_alike_for_all_heads(graph, &node.inputs[0]),
            "aten::add" => node.inputs[..2].iter().all(|term| is_alike_for_all_heads(graph, term)),
            _ => false,
        })
}

/// The mask in a shape that broadcasts over any number of heads.
fn for_one_head(graph: &Graph, patch: &mut Patch, mask: Operand, heads: i64) -> Result<Operand> {
    let by_head = match graph.shape(&mask).as_deref() {
        Some([_, _, _, _]) => mask,
        Some([(2..), _, _]) => {
            patch.call("aten::unflatten.int", [mask, 0.into(), vec![-1, heads].into()])?
        }
        _ => return Ok(mask),
    };
    patch.call("aten::narrow", [by_head, 1.into(), 0.into(), 1.into()])
}
