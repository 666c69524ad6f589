//! On a CPU, attention turns a `bool` mask into floats at each layer. Once is enough.

use crate::error::Result;
use crate::graph::{Graph, InPort, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::ops::Kind;
use indexmap::IndexMap;

pub(crate) fn convert_once(graph: &mut Graph) -> Result<()> {
    let mut readers: IndexMap<OutPort, Vec<InPort>> = IndexMap::new();
    for id in graph.nodes().into_iter().filter(|id| graph.kind(*id) == Kind::Attention) {
        let port = InPort { node: id, index: graph.node(id).op.require_position("attn_mask")? };
        let mask = graph.operand(port);
        let fits = graph.element_kind(mask) == Some(tch::Kind::Bool)
            && graph.element_kind(&graph.node(id).inputs[0]) == Some(tch::Kind::Float)
            && !graph.is_pinned(mask);
        if let Some(mask) = mask.value().filter(|_| fits) {
            readers.entry(mask).or_default().push(port);
        }
    }
    for (mask, readers) in readers.into_iter().filter(|(_, readers)| readers.len() > 1) {
        let mut patch = Patch::after(graph, mask.node);
        let float = Literal::of_kind(tch::Kind::Float).into();
        let closed = patch
            .call("aten::full_like", [Operand::from(mask), f64::NEG_INFINITY.into(), float])?;
        let added = patch.call("aten::masked_fill_.Scalar", [closed, mask.into(), 0.into()])?;
        readers.into_iter().for_each(|reader| patch.set_input(reader, added.clone()));
        graph.apply(patch)?;
    }
    Ok(())
}
