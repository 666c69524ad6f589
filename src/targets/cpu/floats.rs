//! Float convolutions are faster with channels last, which they take on from their weights.

use crate::error::Result;
use crate::graph::{Graph, InPort, Patch};
use crate::libtorch::Literal;
use crate::rewrite::{Match, Pattern, Rule};

pub(super) struct PutChannelsLast;

impl Rule for PutChannelsLast {
    fn name(&self) -> &str {
        "put channels last"
    }

    fn pattern(&self) -> Pattern {
        Pattern::operator("aten::conv2d")
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let port = InPort { node: found.root(), index: 1 };
        let weight = graph.operand(port);
        // A 1x1 weight is the same in both layouts, so its layer follows its input.
        let is_worth_it = match weight.value() {
            Some(source) => graph.node(source.node).at_load,
            None => {
                !graph.is_pinned(weight)
                    && graph
                        .shape(weight)
                        .is_some_and(|shape| shape.len() == 4 && shape[2..] != [1, 1])
            }
        };
        if !is_worth_it {
            return Ok(None);
        }
        let mut patch = Patch::before(graph, found.root());
        let arranged =
            patch.call_at_load("aten::clone", [weight.clone(), Literal::CHANNELS_LAST.into()])?;
        patch.set_input(port, arranged);
        Ok(Some(patch))
    }
}
