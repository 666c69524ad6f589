//! Attention goes to the crate's operator, which hands on to libtorch's what it is not faster at.

use crate::error::Result;
use crate::graph::{Graph, OutPort, Patch};
use crate::ops::Kind;
use crate::rewrite::{Match, Pattern, Rule};

pub(super) struct UseOwnAttention;

impl Rule for UseOwnAttention {
    fn name(&self) -> &str {
        "use the crate's attention"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Attention]).attribute("dropout_p", 0.0).attribute("is_causal", false)
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let node = graph.node(found.root());
        let inputs = ["query", "key", "value", "attn_mask", "scale"]
            .map(|name| node.argument(name).cloned());
        let inputs: Option<Vec<_>> = inputs.into_iter().collect();
        let Some(inputs) = inputs else { return Ok(None) };
        let mut patch = Patch::before(graph, found.root());
        let result = patch.call("tchpress::attention_v1", inputs)?;
        patch.replace(OutPort::first(found.root()), result);
        Ok(Some(patch))
    }
}
