//! Kernels write channels-last tensors. This restores the original layout wherever it shows.

use crate::error::Result;
use crate::graph::{Graph, InPort, NodeId, Operand, OutPort, Patch, Purpose};
use crate::libtorch::Type;
use crate::ops::Kind;
use std::collections::HashSet;

pub(crate) fn restore(graph: &mut Graph) -> Result<()> {
    let mut affected: HashSet<NodeId> = HashSet::new();
    let mut ports: Vec<InPort> = Vec::new();
    for id in graph.nodes() {
        let node = graph.node(id);
        let is_affected = |port: &InPort| {
            graph.operand(*port).value().is_some_and(|p| affected.contains(&p.node))
        };
        let inputs: Vec<InPort> = graph.input_ports(id).filter(is_affected).collect();
        // What goes into a container, a branch or a loop is out of sight from there on.
        let is_container = node.kind() == Kind::Pack
            && graph.sole_reader(id).is_none_or(|r| graph.kind(r.node) != Kind::Concat);
        let packing =
            graph.owner_of(id).filter(|owner| graph.node(*owner).purpose == Purpose::Packing);
        if let Some(packing) = packing {
            affected.extend((!inputs.is_empty()).then_some(packing));
            continue;
        }
        let hides = is_container || matches!(node.kind(), Kind::Output | Kind::Loop);
        if hides || node.op.reads_strides() && node.op.schema().is_some() {
            ports.extend(inputs);
        } else if node.kind() == Kind::IntegerKernel
            || node.op.name() == "aten::conv2d"
            || !inputs.is_empty() && node.kind() != Kind::Size
        {
            // Whether a reshape is a view depends on the layout, and decides what a write reaches.
            let is_written = |port: &OutPort| {
                graph.output(*port).pinned && graph.output(*port).ty == Type::Tensor
            };
            let is_view = inputs
                .iter()
                .any(|port| graph.is_pinned(graph.operand(*port)) && node.op.may_alias(port.index));
            ports.extend(
                graph
                    .output_ports(id)
                    .filter(|p| is_written(p) && !is_view)
                    .flat_map(|p| graph.readers(p)),
            );
            affected.insert(id);
        }
    }
    let mut sources: Vec<OutPort> =
        ports.iter().filter_map(|port| graph.operand(*port).value()).collect();
    sources.sort();
    sources.dedup();
    for source in sources {
        let output = graph.output(source);
        if output.ty == Type::Tensor
            && output.example.as_ref().is_none_or(|example| example.contiguous)
        {
            let mut patch = Patch::after(graph, source.node);
            let contiguous = patch.call("aten::contiguous", [Operand::from(source)])?;
            for reader in graph.readers(source).into_iter().filter(|reader| ports.contains(reader))
            {
                patch.set_input(reader, contiguous.clone());
            }
            graph.apply(patch)?;
        }
    }
    Ok(())
}
