//! Residual blocks: a branch with layers, whose result is added to its own input.

use super::{BlockId, Graph, InPort, NodeId, OutPort};
use crate::ops::Kind;
use std::collections::HashSet;

#[derive(Clone, Debug)]
pub(crate) struct ResidualBlock {
    /// The sum's input that the branch gives.
    pub branch: InPort,
    /// What the branch starts from, and is added to.
    pub skip: OutPort,
    /// The branch's layers, in program order.
    pub layers: Vec<NodeId>,
}

impl ResidualBlock {
    pub fn sum(&self) -> NodeId {
        self.branch.node
    }

    /// The sum's other input.
    pub fn skip_input(&self) -> InPort {
        InPort { index: 1 - self.branch.index, ..self.branch }
    }
}

impl Graph {
    /// In program order. Of blocks that lie within each other, only the innermost count.
    pub fn residual_blocks(&self, body: BlockId) -> Vec<ResidualBlock> {
        let mut blocks: Vec<ResidualBlock> = Vec::new();
        for node in self.nodes_in(body).filter(|id| self.is_plain_sum(*id)) {
            let found =
                [0, 1].into_iter().find_map(|index| self.residual_block(InPort { node, index }));
            let holds_another = |block: &ResidualBlock| {
                blocks.iter().any(|inner| block.layers.contains(&inner.layers[0]))
            };
            blocks.extend(found.filter(|block| !holds_another(block)));
        }
        blocks
    }

    fn residual_block(&self, branch: InPort) -> Option<ResidualBlock> {
        let sum = branch.node;
        let skip = self.operand(InPort { node: sum, index: 1 - branch.index }).value()?;
        let end = self.operand(branch).value()?;
        let is_pinned = self.output(skip).pinned || self.output(OutPort::first(sum)).pinned;
        (self.precedes(skip.node, end.node) && !is_pinned).then_some(())?;

        let between: Vec<NodeId> =
            self.nodes_after(skip.node).take_while(|id| *id != sum).collect();
        let mut only_for_branch = HashSet::from([sum]);
        for &id in between.iter().rev().filter(|id| self.node(**id).is_pure()) {
            let mut readers = self.output_ports(id).flat_map(|port| self.readers(port));
            if readers.all(|reader| only_for_branch.contains(&reader.node)) {
                only_for_branch.insert(id);
            }
        }
        let mut from_skip = HashSet::from([skip.node]);
        for &id in between.iter().filter(|id| only_for_branch.contains(id)) {
            let mut sources = self.node(id).inputs.iter().filter_map(|input| input.value());
            if self.kind(id) != Kind::Size && sources.any(|port| from_skip.contains(&port.node)) {
                from_skip.insert(id);
            }
        }
        // A branch that fills a cache has layers that others read, and so is not found here.
        let mut layers = between;
        layers.retain(|id| only_for_branch.contains(id) && Kind::LAYERS.contains(&self.kind(*id)));
        let is_whole = layers.iter().all(|id| {
            let sources = self.sources_of(*id, &Kind::LAYERS);
            sources.iter().all(|source| {
                only_for_branch.contains(source) || !self.precedes(skip.node, *source)
            })
        });
        (from_skip.contains(&end.node) && is_whole && !layers.is_empty()).then_some(ResidualBlock {
            branch,
            skip,
            layers,
        })
    }
}
