//! The model as a program: a multigraph with numbered ports, in program order, over one table of
//! weights. Once built, it changes only through a [`Patch`].

mod aliases;
mod branches;
mod check;
mod counts;
mod fixed_transforms;
mod json_fault;
mod layer;
mod listing;
mod methods;
mod names;
mod node;
mod other_layers;
mod patch;
mod residuals;
mod size_checks;
#[cfg(test)]
mod tests;
mod traversal;

pub(crate) use aliases::AliasSets;
pub(crate) use json_fault::json_fault;
pub(crate) use layer::{Convolution, Layer, Norm};
pub(crate) use names::with_short_names;
pub(crate) use node::{
    Constraint, Example, InPort, Node, NodeId, Operand, OutPort, Output, Purpose, Weight, WeightId,
};
pub(crate) use patch::Patch;
pub(crate) use residuals::ResidualBlock;
pub(crate) use size_checks::{ExportedAxis, ExportedInput, Rank, SizeChecks};

use crate::error::{Error, Result};
use crate::libtorch::{ExtraFiles, Literal, Signature, device_name};
use crate::ops::Kind;
use crate::weights::{Encoding, fresh_copy};
use petgraph::Direction::{Incoming, Outgoing};
use petgraph::stable_graph::StableDiGraph;
use petgraph::visit::EdgeRef;
use std::collections::{BTreeMap, BTreeSet};

/// Room left between the ranks of neighbours, so that inserting rarely renumbers a block.
const RANK_GAP: u64 = 1 << 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockId(usize);

/// `Input` nodes, then statements, then one `Output` node.
#[derive(Clone, Debug)]
struct Block {
    owner: Option<NodeId>,
    order: BTreeMap<u64, NodeId>,
}

#[derive(Clone, Debug)]
pub(crate) struct Method {
    pub signature: Signature,
    pub body: BlockId,
}

/// A removed node keeps its slot, so that ids are never reused.
#[derive(Clone, Debug)]
struct Slot {
    node: Node,
    block: BlockId,
    rank: u64,
    removed: bool,
}

#[derive(Clone, Copy, Debug)]
struct Link {
    from: usize,
    to: usize,
}

#[derive(Clone, Debug)]
struct WeightSlot {
    weight: Weight,
    readers: BTreeSet<InPort>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Graph {
    pub class_name: String,
    pub methods: Vec<Method>,
    /// By the name of the method, for those that came from a `.pt2`.
    pub size_checks: BTreeMap<String, SizeChecks>,
    pub extra_files: ExtraFiles,
    dag: StableDiGraph<Slot, Link>,
    blocks: Vec<Block>,
    weights: Vec<WeightSlot>,
}

/// Building, front to back.
impl Graph {
    pub fn add_block(&mut self) -> BlockId {
        self.blocks.push(Block { owner: None, order: BTreeMap::new() });
        BlockId(self.blocks.len() - 1)
    }

    pub fn add_weight(&mut self, weight: Weight) -> WeightId {
        self.weights.push(WeightSlot { weight, readers: BTreeSet::new() });
        WeightId(self.weights.len() - 1)
    }

    pub fn append(&mut self, block: BlockId, node: Node) -> NodeId {
        let last = self.blocks[block.0].order.last_key_value().map_or(0, |(rank, _)| *rank);
        self.place(node, block, last + RANK_GAP)
    }

    pub fn set_example(&mut self, port: OutPort, example: Example) {
        self.dag[port.node].node.outputs[port.index].example = Some(example);
    }

    pub fn clear_examples(&mut self) {
        let outputs = self.dag.node_weights_mut().flat_map(|slot| &mut slot.node.outputs);
        outputs.for_each(|output| output.example = None);
    }

    /// Counts the nodes that were removed too.
    pub fn size(&self) -> usize {
        self.dag.node_count()
    }

    pub fn move_to(&mut self, device: tch::Device) -> Result<()> {
        for slot in &mut self.weights {
            slot.weight.encoding = slot.weight.encoding.to_device(device)?;
        }
        Ok(())
    }

    /// Cuts the weights loose from autograd.
    pub fn detach_weights(&mut self) -> Result<()> {
        for WeightSlot { weight, .. } in &mut self.weights {
            if let Encoding::Dense(tensor) = &mut weight.encoding {
                *tensor = tensor.f_detach()?;
            }
        }
        Ok(())
    }

    /// Copies the buffers, which the module that they came from may change when it runs.
    pub fn detach_buffers(&mut self) -> Result<()> {
        for WeightSlot { weight, .. } in &mut self.weights {
            let may_change = weight.pinned || !weight.is_parameter;
            if let (Encoding::Dense(tensor), true) = (&mut weight.encoding, may_change) {
                *tensor = fresh_copy(tensor, tensor.device())?;
            }
        }
        Ok(())
    }

    fn place(&mut self, node: Node, block: BlockId, rank: u64) -> NodeId {
        let inputs = node.inputs.len();
        let blocks = node.blocks.clone();
        let id = self.dag.add_node(Slot { node, block, rank, removed: false });
        self.blocks[block.0].order.insert(rank, id);
        blocks.into_iter().for_each(|inner| self.blocks[inner.0].owner = Some(id));
        (0..inputs).for_each(|index| self.link(InPort { node: id, index }));
        id
    }

    fn link(&mut self, port: InPort) {
        match *self.operand(port) {
            Operand::Value(from) => {
                self.dag.add_edge(from.node, port.node, Link { from: from.index, to: port.index });
            }
            Operand::Weight(id) => drop(self.weights[id.0].readers.insert(port)),
            Operand::Literal(_) => {}
        }
    }

    fn unlink(&mut self, port: InPort) {
        if let Operand::Weight(id) = *self.operand(port) {
            self.weights[id.0].readers.remove(&port);
        }
        let mut edges = self.dag.edges_directed(port.node, Incoming);
        if let Some(edge) = edges.find(|edge| edge.weight().to == port.index).map(|e| e.id()) {
            self.dag.remove_edge(edge);
        }
    }
}

/// Looking.
impl Graph {
    pub fn method(&self, name: &str) -> Result<&Method> {
        let found = self.methods.iter().find(|method| method.signature.name == name);
        found.ok_or_else(|| Error::Model(format!("the model has no method `{name}`")))
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.dag[id].node
    }

    pub fn kind(&self, id: NodeId) -> Kind {
        self.node(id).kind()
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.dag.node_weight(id).is_some_and(|slot| !slot.removed)
    }

    pub fn operand(&self, port: InPort) -> &Operand {
        &self.node(port.node).inputs[port.index]
    }

    pub fn output(&self, port: OutPort) -> &Output {
        &self.node(port.node).outputs[port.index]
    }

    pub fn input_ports(&self, node: NodeId) -> impl Iterator<Item = InPort> + use<> {
        (0..self.node(node).inputs.len()).map(move |index| InPort { node, index })
    }

    pub fn output_ports(&self, node: NodeId) -> impl Iterator<Item = OutPort> + use<> {
        (0..self.node(node).outputs.len()).map(move |index| OutPort { node, index })
    }

    /// The ports that read `port`, in program order within a block.
    pub fn readers(&self, port: OutPort) -> Vec<InPort> {
        let edges = self.dag.edges_directed(port.node, Outgoing);
        let mut readers: Vec<InPort> = edges
            .filter(|edge| edge.weight().from == port.index)
            .map(|edge| InPort { node: edge.target(), index: edge.weight().to })
            .collect();
        readers.sort_by_key(|reader| (self.dag[reader.node].rank, *reader));
        readers
    }

    pub fn weight(&self, id: WeightId) -> &Weight {
        &self.weights[id.0].weight
    }

    pub fn weight_readers(&self, id: WeightId) -> &BTreeSet<InPort> {
        &self.weights[id.0].readers
    }

    /// The weights that some node reads.
    pub fn weight_ids(&self) -> impl Iterator<Item = WeightId> {
        (0..self.weights.len()).map(WeightId).filter(|id| !self.weight_readers(*id).is_empty())
    }

    /// The type of the first weight that is a matrix of floats.
    pub fn float_kind(&self) -> tch::Kind {
        let kind = |id| match &self.weight(id).encoding {
            Encoding::Dense(values) if values.dim() > 1 && values.f_is_floating_point().ok()? => {
                values.f_kind().ok()
            }
            _ => None,
        };
        self.weight_ids().find_map(kind).unwrap_or(tch::Kind::Float)
    }

    /// Where the weights are.
    pub fn device(&self) -> tch::Device {
        self.weight_ids()
            .next()
            .map_or(tch::Device::Cpu, |id| self.weight(id).encoding.elements().device())
    }

    pub fn example(&self, operand: &Operand) -> Option<&Example> {
        self.output(operand.value()?).example.as_ref()
    }

    /// A weight's shape, or a value's in the example run.
    pub fn shape(&self, operand: &Operand) -> Option<Vec<i64>> {
        match operand {
            Operand::Weight(id) => Some(self.weight(*id).encoding.shape()),
            _ => self.example(operand).map(|example| example.shape.clone()),
        }
    }

    /// The type that a weight is computed in, or a value's in the example run.
    pub fn element_kind(&self, operand: &Operand) -> Option<tch::Kind> {
        match operand {
            Operand::Weight(id) => match &self.weight(*id).encoding {
                Encoding::Dense(tensor) => tensor.f_kind().ok(),
                _ => Some(tch::Kind::Float),
            },
            _ => self.example(operand).map(|example| example.kind),
        }
    }

    pub fn is_pinned(&self, operand: &Operand) -> bool {
        match operand {
            Operand::Value(port) => self.output(*port).pinned,
            Operand::Weight(id) => self.weight(*id).pinned,
            Operand::Literal(_) => false,
        }
    }

    /// Whether each call expands weights that stay in a smaller form.
    pub fn expands_weights(&self) -> bool {
        let mut weights = self.weight_ids().map(|id| self.weight(id));
        weights.any(|weight| weight.stays_packed || matches!(weight.encoding, Encoding::Widened(_)))
    }

    /// Whether a call writes to the model's own tensors.
    pub fn has_state(&self) -> bool {
        self.weight_ids().any(|id| self.weight(id).pinned)
    }

    /// Whether its code names another device than `device`, as it does if it was traced there.
    pub fn names_other_device(&self, device: tch::Device) -> bool {
        let own = device_name(device);
        let mut inputs = self.nodes().into_iter().flat_map(|id| &self.node(id).inputs);
        inputs.any(|input| matches!(input, Operand::Literal(Literal::Device(name)) if *name != own))
    }

    pub fn is_random(&self) -> bool {
        let drops = |node: &Node| node.argument("train") == Some(&true.into());
        self.nodes()
            .into_iter()
            .map(|id| self.node(id))
            .any(|node| node.op.is_random() || drops(node))
    }

    /// The block's own nodes in program order.
    pub fn nodes_in(&self, block: BlockId) -> impl DoubleEndedIterator<Item = NodeId> {
        self.blocks[block.0].order.values().copied()
    }

    /// The nodes of `node`'s block that come after it.
    pub fn nodes_after(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        let Slot { block, rank, .. } = self.dag[node];
        self.blocks[block.0].order.range(rank + 1..).map(|(_, id)| *id)
    }

    /// Every node of every method in program order, each block's just before their owner.
    pub fn nodes(&self) -> Vec<NodeId> {
        self.methods.iter().flat_map(|method| self.nodes_under(method.body)).collect()
    }

    pub fn nodes_under(&self, block: BlockId) -> Vec<NodeId> {
        let mut nodes = Vec::new();
        for id in self.nodes_in(block) {
            nodes.extend(self.node(id).blocks.iter().flat_map(|inner| self.nodes_under(*inner)));
            nodes.push(id);
        }
        nodes
    }

    pub fn block_of(&self, node: NodeId) -> BlockId {
        self.dag[node].block
    }

    /// The branch or loop that `node` lies in, unless that is a method's body.
    pub fn owner_of(&self, node: NodeId) -> Option<NodeId> {
        self.blocks[self.block_of(node).0].owner
    }

    /// `node` if it lies in `block`, or else the branch or loop there that holds it.
    pub fn enclosing(&self, mut node: NodeId, block: BlockId) -> Option<NodeId> {
        while self.block_of(node) != block {
            node = self.blocks[self.block_of(node).0].owner?;
        }
        Some(node)
    }

    /// Whether `first` has always run by the time `second` starts.
    pub fn precedes(&self, first: NodeId, second: NodeId) -> bool {
        let outer = self.enclosing(second, self.block_of(first));
        outer.is_some_and(|outer| self.dag[first].rank < self.dag[outer].rank)
    }
}
