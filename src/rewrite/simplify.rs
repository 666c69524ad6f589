//! Rules that take a node out.

use super::{Match, Pattern, Rule};
use crate::error::Result;
use crate::graph::{Graph, Node, NodeId, OutPort, Patch};
use crate::ops::Kind;

/// Dropout does nothing outside training.
pub(crate) struct DropDropout;

impl Rule for DropDropout {
    fn name(&self) -> &str {
        "drop dropout"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Dropout]).attribute("train", false)
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        Ok(Some(bypass(graph, found.root())))
    }
}

/// Drops the ones that its function picks.
pub(crate) struct DropActivationQuantizers<'a>(pub &'a dyn Fn(&Node) -> bool);

impl Rule for DropActivationQuantizers<'_> {
    fn name(&self) -> &str {
        "drop activation quantizers"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::FakeQuantize])
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let node = found.root();
        let output = OutPort::first(found.root());
        let input = &graph.node(node).inputs[0];
        if input.value().is_none() || !self.0(graph.node(node)) {
            return Ok(None);
        }
        if !graph.output(output).pinned {
            return Ok(Some(bypass(graph, node)));
        }
        // A write to the quantizer's result must not reach its input.
        let mut patch = Patch::before(graph, node);
        let copy = patch.call("aten::clone", [input.clone()])?;
        patch.replace(output, copy);
        Ok(Some(patch))
    }
}

fn bypass(graph: &Graph, node: NodeId) -> Patch {
    let mut patch = Patch::before(graph, node);
    patch.replace(OutPort::first(node), graph.node(node).inputs[0].clone());
    patch
}
