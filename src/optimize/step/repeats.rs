//! Computes once what each layer computes anew, such as a mask or a rotary table in another shape.

use crate::error::Result;
use crate::graph::{BlockId, Graph, NodeId, OutPort, Patch, Purpose};
use crate::ops::Kind;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

pub(super) fn merge(graph: &mut Graph, body: BlockId) -> Result<usize> {
    let mut known: HashMap<String, NodeId> = HashMap::new();
    let mut count = 0;
    for id in graph.nodes_in(body).collect::<Vec<_>>() {
        if !graph.contains(id) || !can_merge(graph, id) {
            continue;
        }
        let node = graph.node(id);
        let call = format!("{}{:?}{}", node.op.full_name(), node.inputs, node.outputs[0].ty);
        match known.entry(call) {
            Entry::Occupied(first) if graph.contains(*first.get()) => {
                let mut patch = Patch::before(graph, id);
                patch.replace(OutPort::first(id), OutPort::first(*first.get()).into());
                graph.apply(patch)?;
                count += 1;
            }
            entry => drop(entry.insert_entry(id)),
        }
    }
    Ok(count)
}

fn can_merge(graph: &Graph, id: NodeId) -> bool {
    let node = graph.node(id);
    // Layers and quantizers are known by their nodes, and two results must not share their memory.
    let has_identity = Kind::WEIGHTED.contains(&node.kind())
        || matches!(node.kind(), Kind::FakeQuantize | Kind::Dropout)
        || node.purpose != Purpose::Model;
    let is_kept = |port| {
        let readers = graph.readers(port);
        graph.output(port).ty.holds_tensors()
            && readers
                .iter()
                .any(|reader| matches!(graph.kind(reader.node), Kind::Pack | Kind::Output))
    };
    node.is_pure()
        && !node.op.is_random()
        && !has_identity
        && node.outputs.len() == 1
        && !node.outputs[0].pinned
        && !is_kept(OutPort::first(id))
        && node.inputs.iter().all(|input| !graph.is_pinned(input))
}
