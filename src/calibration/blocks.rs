//! Cuts a method into blocks that hand on one tensor each, as a transformer's layers do.

use crate::graph::{BlockId, Graph, NodeId, OutPort};
use crate::ops::Kind;
use std::collections::{HashMap, HashSet};

/// With fewer layers, a block is too small for one layer to make up for another.
const LEAST_LAYERS: usize = 4;

pub(super) struct Block {
    /// In program order. The last gives what it hands on.
    pub nodes: Vec<NodeId>,
}

/// In program order. The layers after the last one, such as a model's head, are in none.
pub(super) fn blocks(graph: &Graph, body: BlockId) -> Vec<Block> {
    let mut blocks = Vec::new();
    let mut nodes = Vec::new();
    let mut layers = 0;
    // Masks and tables of positions go to every block, but come from no layer.
    let mut after_layers: HashSet<NodeId> = HashSet::new();
    // The values that come from layers, each with the readers that it has yet to go to.
    let mut live: HashMap<OutPort, HashSet<NodeId>> = HashMap::new();
    for id in graph.nodes_in(body) {
        let node = graph.node(id);
        let is_layer = Kind::LAYERS.contains(&node.kind());
        let mut sources = node.inputs.iter().filter_map(|input| input.value());
        let follows_layer = sources.any(|port| after_layers.contains(&port.node));
        live.retain(|_, readers| !(readers.remove(&id) && readers.is_empty()));
        if is_layer || follows_layer && node.kind() != Kind::Size {
            after_layers.insert(id);
            for port in graph.output_ports(id) {
                let readers = computing_readers(graph, port, body);
                live.extend((!readers.is_empty()).then_some((port, readers)));
            }
        }
        nodes.push(id);
        layers += usize::from(is_layer);
        let output = OutPort::first(id);
        let is_float = || graph.element_kind(&output.into()) == Some(tch::Kind::Float);
        if layers >= LEAST_LAYERS && live.len() == 1 && live.contains_key(&output) && is_float() {
            blocks.push(Block { nodes: std::mem::take(&mut nodes) });
            layers = 0;
        }
    }
    blocks
}

/// All but those that only return the value, as a cache is.
fn computing_readers(graph: &Graph, port: OutPort, body: BlockId) -> HashSet<NodeId> {
    let readers = graph.value_readers(port).into_iter().map(|reader| reader.node);
    readers
        .filter(|id| !only_returns(graph, *id))
        .filter_map(|id| graph.enclosing(id, body))
        .collect()
}

fn only_returns(graph: &Graph, id: NodeId) -> bool {
    match graph.kind(id) {
        Kind::Output => graph.owner_of(id).is_none(),
        Kind::Pack => {
            graph.readers(OutPort::first(id)).iter().all(|next| only_returns(graph, next.node))
        }
        _ => false,
    }
}
