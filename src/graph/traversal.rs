//! Finding nodes by what they are and where they lie. Paths follow tensors' values, so they do
//! not pass through a node that only reads a size.

use super::{BlockId, Graph, InPort, NodeId, Operand, OutPort};
use crate::libtorch::Literal;
use crate::ops::Kind;
use petgraph::Direction::{self, Incoming, Outgoing};
use std::collections::{BTreeSet, HashSet};

impl Graph {
    /// On each path from `node`, the first node that is of one of `kinds`.
    pub fn next_of(&self, node: NodeId, kinds: &[Kind]) -> Vec<NodeId> {
        self.nearest(node, Outgoing, |kind| kinds.contains(&kind))
    }

    /// On each path from `node`, the first node that is of none of `kinds`.
    pub fn next_not_of(&self, node: NodeId, kinds: &[Kind]) -> Vec<NodeId> {
        self.nearest(node, Outgoing, |kind| !kinds.contains(&kind))
    }

    /// On each path to `node`, the last node that is of one of `kinds`.
    pub fn sources_of(&self, node: NodeId, kinds: &[Kind]) -> Vec<NodeId> {
        self.nearest(node, Incoming, |kind| kinds.contains(&kind))
    }

    /// The block's nodes of `kinds` that no other such node feeds.
    pub fn first_of(&self, block: BlockId, kinds: &[Kind]) -> Vec<NodeId> {
        self.of_kinds(block, kinds).filter(|id| self.sources_of(*id, kinds).is_empty()).collect()
    }

    /// The block's nodes of `kinds` that feed no other such node.
    pub fn last_of(&self, block: BlockId, kinds: &[Kind]) -> Vec<NodeId> {
        self.of_kinds(block, kinds).filter(|id| self.next_of(*id, kinds).is_empty()).collect()
    }

    pub fn of_kinds(&self, block: BlockId, kinds: &[Kind]) -> impl Iterator<Item = NodeId> {
        self.nodes_in(block).filter(move |id| kinds.contains(&self.kind(*id)))
    }

    fn nearest(&self, from: NodeId, way: Direction, accept: impl Fn(Kind) -> bool) -> Vec<NodeId> {
        let mut found = BTreeSet::new();
        let mut seen = HashSet::new();
        let mut pending = vec![from];
        while let Some(node) = pending.pop() {
            for next in self.dag.neighbors_directed(node, way).filter(|next| seen.insert(*next)) {
                match self.kind(next) {
                    Kind::Size => {}
                    kind if accept(kind) => drop(found.insert((self.dag[next].rank, next))),
                    _ => pending.push(next),
                }
            }
        }
        found.into_iter().map(|(_, node)| node).collect()
    }

    /// Whether `own` is computed from every argument that `other` is. If not, equal shapes in the
    /// example say nothing: one may broadcast in another call, as a query does against candidates.
    pub fn covers_arguments_of(&self, first: NodeId, other: NodeId) -> bool {
        let arguments = |node| {
            if self.kind(node) == Kind::Input {
                vec![node]
            } else {
                self.sources_of(node, &[Kind::Input])
            }
        };
        let has_several = self
            .nodes_in(self.body_of(first))
            .nth(1)
            .is_some_and(|second| self.kind(second) == Kind::Input);
        !has_several || {
            let covered = arguments(first);
            arguments(other).iter().all(|argument| covered.contains(argument))
        }
    }

    /// Whether the node adds two values of one shape, each as it is.
    pub fn is_plain_sum(&self, id: NodeId) -> bool {
        let node = self.node(id);
        let shape = |index: usize| Some(&self.example(node.inputs.get(index)?)?.shape);
        node.kind() == Kind::Add
            && node.literal("alpha").and_then(Literal::as_number) == Some(1.0)
            && shape(0).is_some_and(|first| Some(first) == shape(1))
    }

    /// The readers of a tensor's values, as opposed to its size.
    pub fn value_readers(&self, port: OutPort) -> Vec<InPort> {
        let mut readers = self.readers(port);
        readers.retain(|reader| self.kind(reader.node) != Kind::Size);
        readers
    }

    /// The only reader of `node`'s output, if it is in the same block and nothing else can see
    /// or change that output.
    pub fn sole_reader(&self, node: NodeId) -> Option<InPort> {
        let port = self.output_ports(node).next()?;
        let [reader] = self.readers(port)[..] else { return None };
        let is_private = !self.output(port).pinned && self.node(node).outputs.len() == 1;
        (is_private && self.block_of(reader.node) == self.block_of(node)).then_some(reader)
    }

    /// The node that builds the list of tensors that a concat joins, if only it reads the list.
    pub fn concat_list(&self, concat: NodeId) -> Option<NodeId> {
        let list = self.node(concat).inputs.first()?.value()?.node;
        let is_own = self.kind(list) == Kind::Pack && self.sole_reader(list)?.node == concat;
        (self.kind(concat) == Kind::Concat && is_own).then_some(list)
    }

    /// The items of a list of integers that is a literal, or is built for its readers alone.
    pub fn list_items(&self, list: &Operand) -> Option<Vec<Operand>> {
        if let Some(literal) = list.literal() {
            return Some(literal.as_ints()?.iter().map(|item| (*item).into()).collect());
        }
        let node = self.node(list.value()?.node);
        (node.kind() == Kind::Pack && !self.is_pinned(list)).then(|| node.inputs.clone())
    }

    /// The node whose outputs are the pieces of a split, if only it reads their list.
    pub fn split_pieces(&self, split: NodeId) -> Option<NodeId> {
        let unpack = self.sole_reader(split)?.node;
        (self.kind(split) == Kind::Split && self.kind(unpack) == Kind::Unpack).then_some(unpack)
    }
}
