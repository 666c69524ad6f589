//! Takes out the operators that give their input as it is.

use crate::error::Result;
use crate::graph::{BlockId, Graph, NodeId, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::ops::Kind;

pub(super) fn remove(graph: &mut Graph, body: BlockId) -> Result<usize> {
    let mut count = 0;
    for id in graph.nodes_under(body) {
        let Some(same) = graph.contains(id).then(|| same_as(graph, id)).flatten() else { continue };
        let output = OutPort::first(id);
        if graph.is_pinned(&same) || graph.output(output).pinned {
            continue;
        }
        let mut patch = Patch::before(graph, id);
        patch.replace(output, same);
        graph.apply(patch)?;
        count += 1;
    }
    Ok(count)
}

fn same_as(graph: &Graph, id: NodeId) -> Option<Operand> {
    let node = graph.node(id);
    let input = node.inputs.first()?;
    let number = |name| node.literal(name).and_then(Literal::as_int);
    let is_same = match node.op.full_name() {
        "aten::slice.Tensor" => {
            [number("start"), number("end"), number("step")] == [0, i64::MAX, 1].map(Some)
        }
        "aten::cat" => return only_item(graph, id),
        // A caller may give an argument of another type.
        "aten::to.dtype" => {
            node.literal("dtype") == Some(&Literal::of_kind(graph.element_kind(input)?))
                && node.literal("copy")?.as_bool() == Some(false)
                && node.argument("memory_format") == Some(&Operand::NONE)
                && !graph.sources_of(id, &Kind::WEIGHTED).is_empty()
        }
        _ => false,
    };
    is_same.then(|| input.clone())
}

/// Hugging Face's caches start as empty vectors, so each step copies the whole cache once more.
fn only_item(graph: &Graph, concat: NodeId) -> Option<Operand> {
    let items = &graph.node(graph.concat_list(concat)?).inputs;
    let mut filled = items.iter().filter(|item| !is_always_empty(graph, item));
    let only = filled.next().filter(|_| filled.next().is_none())?;
    let result = OutPort::first(concat);
    // A caller who gets the copy may write to it.
    let is_returned = |reader: NodeId| {
        matches!(graph.kind(reader), Kind::Pack | Kind::Output)
            && graph.sole_reader(reader).is_none_or(|next| graph.kind(next.node) != Kind::Concat)
    };
    let is_safe = graph.element_kind(only)? == graph.element_kind(&result.into())?
        && !graph.readers(result).iter().any(|reader| is_returned(reader.node));
    is_safe.then(|| only.clone())
}

fn is_always_empty(graph: &Graph, operand: &Operand) -> bool {
    match operand {
        Operand::Weight(_) => graph.shape(operand) == Some(vec![0]) && !graph.is_pinned(operand),
        Operand::Value(port) => {
            matches!(graph.kind(port.node), Kind::Identity | Kind::Cast)
                && !graph.is_pinned(operand)
                && is_always_empty(graph, &graph.node(port.node).inputs[0])
        }
        Operand::Literal(_) => false,
    }
}
