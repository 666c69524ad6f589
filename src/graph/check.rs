//! The graph's invariants.

use super::patch::NewNode;
use super::{BlockId, Graph, InPort, Node, NodeId, Operand, Patch};
use crate::ops::Kind;

type Soundness = Result<(), String>;

fn ensure(holds: bool, fault: impl FnOnce() -> String) -> Soundness {
    if holds { Ok(()) } else { Err(fault()) }
}

impl Graph {
    /// Every block is well formed, and every input is defined before it is read.
    pub fn check(&self) -> Soundness {
        let mut nodes = self.nodes();
        for method in &self.methods {
            let arguments = method.signature.arguments.len();
            self.check_block(method.body, arguments, 1)?;
            let checks = self.size_checks.get(&method.signature.name);
            if let Some(block) = checks.and_then(|checks| checks.block) {
                self.check_block(block, arguments, 0)?;
                nodes.extend(self.nodes_under(block));
            }
        }
        nodes.into_iter().try_for_each(|id| {
            let node = self.node(id);
            self.check_arity(node)?;
            node.inputs.iter().try_for_each(|operand| {
                let visible = self.is_visible(operand, id);
                ensure(visible, || format!("{} reads an undefined value", node.label()))
            })
        })
    }

    fn check_block(&self, block: BlockId, inputs: usize, results: usize) -> Soundness {
        let count = |kind| self.nodes_in(block).filter(|id| self.kind(*id) == kind).count();
        let last = self.nodes_in(block).next_back().map(|id| self.node(id));
        let ends_well = last.is_some_and(|n| n.kind() == Kind::Output && n.inputs.len() == results);
        let is_sound = ends_well && count(Kind::Output) == 1 && count(Kind::Input) == inputs;
        ensure(is_sound, || "a block has the wrong inputs or results".to_owned())
    }

    fn check_arity(&self, node: &Node) -> Soundness {
        let inputs = node.inputs.len();
        let outputs = node.outputs.len();
        let fits = match (node.kind(), node.op.schema(), node.blocks.as_slice()) {
            (_, Some(schema), []) if schema.variadic => inputs >= schema.arguments.len(),
            (_, Some(schema), []) => {
                (inputs, outputs) == (schema.arguments.len(), schema.results.len())
            }
            (Kind::If, _, [then, otherwise]) => {
                self.check_block(*then, 0, outputs)?;
                self.check_block(*otherwise, 0, outputs)?;
                inputs == 1
            }
            (Kind::Loop, _, [body]) => {
                self.check_block(*body, outputs + 1, outputs + 1)?;
                inputs == outputs + 2
            }
            (Kind::Input, _, []) => (inputs, outputs) == (0, 1),
            (Kind::Output, _, []) => outputs == 0,
            (Kind::Pack, _, []) => outputs == 1,
            (Kind::Unpack, _, []) => inputs == 1,
            (Kind::ToList, _, []) => (inputs, outputs) == (3, 1),
            (Kind::FakeQuantize, _, []) => {
                (inputs, outputs) == (3, 1) && node.token_codes().is_some()
            }
            (Kind::Quantize | Kind::Dequantize, _, []) => (inputs, outputs) == (4, 1),
            _ => false,
        };
        ensure(fits, || format!("{} has the wrong number of inputs or outputs", node.label()))
    }

    fn is_visible(&self, operand: &Operand, reader: NodeId) -> bool {
        match operand {
            Operand::Value(port) => {
                self.contains(port.node)
                    && port.index < self.node(port.node).outputs.len()
                    && self.precedes(port.node, reader)
            }
            Operand::Weight(id) => id.0 < self.weights.len(),
            Operand::Literal(_) => true,
        }
    }

    pub(super) fn check_patch(&self, patch: &Patch, rewirings: &[(InPort, Operand)]) -> Soundness {
        let is_current = (patch.first_node, patch.first_weight, patch.first_block)
            == (self.dag.node_count(), self.weights.len(), self.blocks.len());
        ensure(is_current, || "a patch was made for an earlier graph".to_owned())?;

        // Whether `operand` is defined just before the existing node `at`, once the first
        // `added` new nodes are in, for a reader `within` these new blocks.
        let is_defined =
            |operand: &Operand, at: NodeId, added: usize, within: &[BlockId]| match operand {
                Operand::Value(port) => match patch.new_node(port.node) {
                    Some(NewNode { anchor, within: home, node }) => {
                        let reaches = self.enclosing(at, self.block_of(*anchor)) == Some(*anchor)
                            || self.precedes(*anchor, at);
                        let is_added = port.node.index() - patch.first_node < added;
                        is_added
                            && reaches
                            && within.starts_with(home)
                            && port.index < node.outputs.len()
                    }
                    None => self.is_visible(operand, at) && !patch.removals.contains(&port.node),
                },
                Operand::Weight(id) => id.0 < patch.first_weight + patch.weights.len(),
                Operand::Literal(_) => true,
            };
        let undefined =
            |node: &Node| format!("a patch has {} read an undefined value", node.label());

        for (added, NewNode { anchor, within, node }) in patch.nodes.iter().enumerate() {
            ensure(self.contains(*anchor), || "a patch is anchored at a removed node".to_owned())?;
            // A patch makes its own branches whole.
            if node.blocks.iter().all(|block| block.0 < patch.first_block) {
                self.check_arity(node)?;
            }
            let defined = node.inputs.iter().all(|input| is_defined(input, *anchor, added, within));
            ensure(defined, || undefined(node))?;
        }
        for (port, operand) in rewirings {
            let exists = self.contains(port.node) && port.index < self.node(port.node).inputs.len();
            let defined = exists && is_defined(operand, port.node, patch.nodes.len(), &[]);
            ensure(defined, || undefined(self.node(port.node)))?;
        }
        for &node in &patch.removals {
            let released = |reader: &InPort| {
                patch.removals.contains(&reader.node) || rewirings.iter().any(|(p, _)| p == reader)
            };
            let free = self.output_ports(node).all(|port| self.readers(port).iter().all(released));
            ensure(free, || format!("a patch removes {}, which is read", self.node(node).label()))?;
        }
        Ok(())
    }
}
