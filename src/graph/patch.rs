//! Edits, described first and checked before any of them is made.

use super::{
    BlockId, Example, Graph, InPort, Node, NodeId, Operand, OutPort, Purpose, RANK_GAP, Weight,
    WeightId,
};
use crate::error::{Error, Result};
use crate::libtorch::Type;
use crate::ops::Op;
use crate::weights::Encoding;
use std::collections::HashMap;

/// A set of edits to one state of one graph. Pure nodes that lose their last reader go with it.
#[derive(Debug)]
pub(crate) struct Patch {
    pub(super) first_node: usize,
    pub(super) first_weight: usize,
    anchor: NodeId,
    pub(super) first_block: usize,
    pub(super) block_count: usize,
    /// The new blocks that are being filled, outermost first.
    open_blocks: Vec<BlockId>,
    pub(super) nodes: Vec<NewNode>,
    pub(super) weights: Vec<Weight>,
    pub(super) changed_weights: Vec<(WeightId, Weight)>,
    pub(super) changed_inputs: Vec<(InPort, Operand)>,
    pub(super) replacements: Vec<(OutPort, Operand)>,
    pub(super) removals: Vec<NodeId>,
}

#[derive(Debug)]
pub(super) struct NewNode {
    /// The existing node that it goes before, or that its outermost new block's owner does.
    pub anchor: NodeId,
    /// The new blocks that it lies in, outermost first.
    pub within: Vec<BlockId>,
    pub node: Node,
}

impl Patch {
    /// An empty patch whose new nodes go just before `anchor`.
    pub fn before(graph: &Graph, anchor: NodeId) -> Self {
        Self {
            first_node: graph.dag.node_count(),
            first_weight: graph.weights.len(),
            anchor,
            first_block: graph.blocks.len(),
            block_count: 0,
            open_blocks: Vec::new(),
            nodes: Vec::new(),
            weights: Vec::new(),
            changed_weights: Vec::new(),
            changed_inputs: Vec::new(),
            replacements: Vec::new(),
            removals: Vec::new(),
        }
    }

    pub fn after(graph: &Graph, node: NodeId) -> Self {
        let mut patch = Self::before(graph, node);
        patch.move_after(graph, node);
        patch
    }

    pub fn move_before(&mut self, anchor: NodeId) {
        self.anchor = anchor;
    }

    /// A block's inputs stay together at its start.
    pub fn move_after(&mut self, graph: &Graph, node: NodeId) {
        let is_statement = |id: &NodeId| graph.kind(*id) != crate::ops::Kind::Input;
        self.anchor = graph.nodes_after(node).find(is_statement).unwrap_or(node);
    }

    pub fn add(&mut self, node: Node) -> NodeId {
        self.nodes.push(NewNode { anchor: self.anchor, within: self.open_blocks.clone(), node });
        NodeId::new(self.first_node + self.nodes.len() - 1)
    }

    /// Adds a call and returns its first output.
    pub fn call(&mut self, op: &str, inputs: impl Into<Vec<Operand>>) -> Result<Operand> {
        Ok(OutPort::first(self.add(Node::call(op, inputs.into())?)).into())
    }

    /// Like [`Self::call`], for a node that scopes can name.
    pub fn call_as(
        &mut self,
        name: String,
        op: &str,
        inputs: impl Into<Vec<Operand>>,
    ) -> Result<Operand> {
        Ok(OutPort::first(self.add(Node { name, ..Node::call(op, inputs.into())? })).into())
    }

    /// Like [`Self::call`], for a node that serves the layer of this name.
    pub fn call_for(
        &mut self,
        purpose: Purpose,
        layer: &str,
        op: &str,
        inputs: impl Into<Vec<Operand>>,
    ) -> Result<Operand> {
        let name = format!("{layer}{}", purpose.suffix());
        Ok(OutPort::first(self.add(Node { name, purpose, ..Node::call(op, inputs.into())? }))
            .into())
    }

    /// Adds a branch. Each side adds its own nodes, and gives one tensor.
    pub fn branch(
        &mut self,
        condition: Operand,
        then: impl FnOnce(&mut Self) -> Result<Operand>,
        otherwise: impl FnOnce(&mut Self) -> Result<Operand>,
    ) -> Result<Operand> {
        let blocks = vec![self.block(then)?, self.block(otherwise)?];
        let branch = Node::new(Op::find("prim::If")?, vec![condition], vec![Type::Tensor]);
        Ok(OutPort::first(self.add(Node { blocks, ..branch })).into())
    }

    /// Like [`Self::branch`], for one that the export runs once, on loading, with all that it holds.
    pub fn branch_at_load(
        &mut self,
        condition: Operand,
        then: impl FnOnce(&mut Self) -> Result<Operand>,
        otherwise: impl FnOnce(&mut Self) -> Result<Operand>,
    ) -> Result<Operand> {
        let start = self.nodes.len();
        let result = self.branch(condition, then, otherwise)?;
        self.nodes[start..].iter_mut().for_each(|added| added.node.at_load = true);
        Ok(result)
    }

    fn block(&mut self, fill: impl FnOnce(&mut Self) -> Result<Operand>) -> Result<BlockId> {
        let block = BlockId(self.first_block + self.block_count);
        self.block_count += 1;
        self.open_blocks.push(block);
        let result = fill(self)?;
        self.add(Node::new(Op::find("prim::Return")?, vec![result], vec![]));
        self.open_blocks.pop();
        Ok(block)
    }

    /// Adds a list whose items are of type `item`.
    pub fn list(&mut self, item: Type, items: Vec<Operand>) -> Result<Operand> {
        Ok(OutPort::first(self.add(Node::pack(Type::list(item), items)?)).into())
    }

    /// Like [`Self::call`], for a node that the export runs once, on loading.
    pub fn call_at_load(&mut self, op: &str, inputs: impl Into<Vec<Operand>>) -> Result<Operand> {
        let node = Node { at_load: true, ..Node::call(op, inputs.into())? };
        Ok(OutPort::first(self.add(node)).into())
    }

    /// Joins tensors along `axis`, once, on loading.
    pub fn cat_at_load(&mut self, parts: Vec<Operand>, axis: i64) -> Result<Operand> {
        if let [only] = &parts[..] {
            return Ok(only.clone());
        }
        let list = self.add(Node { at_load: true, ..Node::pack(Type::list(Type::Tensor), parts)? });
        self.call_at_load("aten::cat", [OutPort::first(list).into(), axis.into()])
    }

    /// Gives a value of this patch the example that a run would record.
    pub fn describe(&mut self, value: &Operand, example: Option<&Example>) {
        if let Some((node, index)) = self.maker_of(value) {
            node.outputs[index].example = example.cloned();
        }
    }

    /// For the node of this patch that gives `value`.
    pub fn set_purpose(&mut self, value: &Operand, purpose: Purpose) {
        if let Some((node, _)) = self.maker_of(value) {
            node.purpose = purpose;
        }
    }

    /// The new node that gives `value`, and which of its outputs that is.
    fn maker_of(&mut self, value: &Operand) -> Option<(&mut Node, usize)> {
        let port = value.value()?;
        let added = self.nodes.get_mut(port.node.index().checked_sub(self.first_node)?)?;
        Some((&mut added.node, port.index))
    }

    pub fn add_weight(&mut self, weight: Weight) -> Operand {
        self.weights.push(weight);
        WeightId(self.first_weight + self.weights.len() - 1).into()
    }

    /// A tensor without a name. The file stores it once, however often it is added.
    pub fn constant(&mut self, tensor: &tch::Tensor) -> Operand {
        self.add_weight(Weight::constant(String::new(), tensor.shallow_clone()))
    }

    pub fn set_weight(&mut self, id: WeightId, weight: Weight) {
        self.changed_weights.push((id, weight));
    }

    pub fn set_input(&mut self, port: InPort, operand: Operand) {
        self.changed_inputs.push((port, operand));
    }

    /// Has every existing reader of `old` read `new`. A new node inherits the old one's name,
    /// example and pin.
    pub fn replace(&mut self, old: OutPort, new: Operand) {
        self.replacements.push((old, new));
    }

    /// Removes a node even though it is not pure.
    pub fn remove(&mut self, node: NodeId) {
        self.removals.push(node);
    }

    pub(super) fn new_node(&self, id: NodeId) -> Option<&NewNode> {
        self.nodes.get(id.index().checked_sub(self.first_node)?)
    }

    /// Every input that changes, with what it will read. `set_input` wins over `replace`.
    pub(super) fn rewirings(&self, graph: &Graph) -> HashMap<InPort, Operand> {
        let replaced = self.replacements.iter().flat_map(|(old, new)| {
            graph.readers(*old).into_iter().map(move |reader| (reader, new.clone()))
        });
        replaced.chain(self.changed_inputs.iter().cloned()).collect()
    }

    /// Whether the graph would compute the same things with the same nodes afterwards.
    pub fn changes_nothing(&self, graph: &Graph) -> bool {
        self.changed_weights.is_empty()
            && self.removals.is_empty()
            && self
                .rewirings(graph)
                .iter()
                .all(|(port, new)| self.same(graph, graph.operand(*port), new))
    }

    fn same(&self, graph: &Graph, old: &Operand, new: &Operand) -> bool {
        let (Some(old_port), Some(new_port)) = (old.value(), new.value()) else {
            return old == new;
        };
        let Some(NewNode { node: added, .. }) = self.new_node(new_port.node) else {
            return old == new;
        };
        let existing = graph.node(old_port.node);
        old_port.index == new_port.index
            && (&existing.op, existing.at_load) == (&added.op, added.at_load)
            && existing.inputs.len() == added.inputs.len()
            && existing.inputs.iter().zip(&added.inputs).all(|(a, b)| self.same(graph, a, b))
    }
}

impl Graph {
    /// Makes all of the edits, or none if they would break the graph.
    pub fn apply(&mut self, patch: Patch) -> Result<()> {
        let mut rewirings: Vec<_> = patch.rewirings(self).into_iter().collect();
        rewirings.sort_by_key(|(port, _)| *port);
        self.check_patch(&patch, &rewirings).map_err(Error::Internal)?;

        let mut orphans: Vec<Operand> = Vec::new();
        for weight in patch.weights {
            let id = self.add_weight(weight);
            orphans.push(id.into());
        }
        for (id, weight) in patch.changed_weights {
            self.weights[id.0].weight = weight;
        }
        for _ in 0..patch.block_count {
            self.add_block();
        }
        for NewNode { anchor, within, node } in patch.nodes {
            let id = match within.last() {
                Some(block) => self.append(*block, node),
                None => self.insert_before(anchor, node),
            };
            orphans.push(OutPort::first(id).into());
        }
        for (old, new) in &patch.replacements {
            orphans.push((*old).into());
            if let Some(new) = new.value() {
                self.inherit(*old, new, new.node.index() >= patch.first_node);
            }
        }
        for (port, operand) in rewirings {
            self.unlink(port);
            orphans
                .push(std::mem::replace(&mut self.dag[port.node].node.inputs[port.index], operand));
            self.link(port);
        }
        for node in patch.removals {
            orphans.extend(self.remove(node));
        }
        self.sweep(orphans);
        Ok(())
    }

    pub fn set_weight(&mut self, id: WeightId, weight: Weight) -> Result<()> {
        let mut patch = Patch::before(self, NodeId::end());
        patch.set_weight(id, weight);
        self.apply(patch)
    }

    pub fn set_encoding(&mut self, id: WeightId, encoding: Encoding) -> Result<()> {
        self.set_weight(id, self.weight(id).with_encoding(encoding))
    }

    /// An integer weight takes the nearest values on its grid.
    pub fn set_values(&mut self, id: WeightId, values: tch::Tensor) -> Result<()> {
        self.set_encoding(id, self.weight(id).encoding.with_values(values)?)
    }

    /// Removes every pure node and every weight that nothing reads.
    pub fn remove_dead_code(&mut self) {
        let values = self.nodes().into_iter().map(|node| OutPort::first(node).into());
        let weights = (0..self.weights.len()).map(|index| WeightId(index).into());
        self.sweep(weights.chain(values).collect());
    }

    fn inherit(&mut self, old: OutPort, new: OutPort, is_new: bool) {
        let Node { name, purpose, .. } = self.node(old.node).clone();
        let was = self.output(old).clone();
        let heir = &mut self.dag[new.node].node;
        let output = &mut heir.outputs[new.index];
        output.pinned |= was.pinned;
        if is_new {
            output.example = output.example.take().or(was.example);
            if heir.name.is_empty() {
                heir.name = name;
                heir.purpose = purpose;
            }
        }
    }

    fn insert_before(&mut self, anchor: NodeId, node: Node) -> NodeId {
        let rank = self.rank_before(anchor);
        self.place(node, self.block_of(anchor), rank)
    }

    /// A free place in the order of `anchor`'s block.
    pub(super) fn rank_before(&mut self, anchor: NodeId) -> u64 {
        let block = self.block_of(anchor);
        loop {
            let next = self.dag[anchor].rank;
            let order = &mut self.blocks[block.0].order;
            let previous = order.range(..next).next_back().map_or(0, |(rank, _)| *rank);
            if next - previous > 1 {
                return previous + (next - previous).div_ceil(16);
            }
            *order = (1..).map(|at| at * RANK_GAP).zip(order.values().copied()).collect();
            order.iter().for_each(|(rank, id)| self.dag[*id].rank = *rank);
        }
    }

    /// Returns what the node read.
    pub(super) fn remove(&mut self, node: NodeId) -> Vec<Operand> {
        let inner: Vec<NodeId> =
            self.node(node).blocks.iter().flat_map(|block| self.nodes_in(*block)).collect();
        let mut read: Vec<Operand> = inner.into_iter().flat_map(|id| self.remove(id)).collect();
        self.input_ports(node).for_each(|port| self.unlink(port));
        let slot = &mut self.dag[node];
        slot.removed = true;
        self.blocks[slot.block.0].order.remove(&slot.rank);
        read.append(&mut slot.node.inputs);
        read
    }

    pub(super) fn sweep(&mut self, mut candidates: Vec<Operand>) {
        while let Some(candidate) = candidates.pop() {
            match candidate {
                Operand::Value(OutPort { node, .. }) => {
                    let unread = self.dag.neighbors(node).next().is_none();
                    if unread && self.contains(node) && self.node(node).is_pure() {
                        candidates.extend(self.remove(node));
                    }
                }
                Operand::Weight(id) if self.weight_readers(id).is_empty() => {
                    self.weights[id.0].weight.encoding = Encoding::Dense(tch::Tensor::from(0f32));
                }
                _ => {}
            }
        }
    }
}
