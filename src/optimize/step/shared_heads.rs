//! In grouped-query attention, several queries' heads read one head of the cache. Models copy the
//! whole cache for each of them at every step, where the kernel can share it.

use super::source;
use crate::error::Result;
use crate::graph::{Graph, InPort, Operand, Patch};
use crate::ops::Kind;
use crate::rewrite::{Match, Pattern, Rule};

pub(super) struct ShareHeads;

impl Rule for ShareHeads {
    fn name(&self) -> &str {
        "share the heads of keys and values"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Attention]).attribute("enable_gqa", false)
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let node = graph.node(found.root());
        let heads = |operand| graph.shape(operand).and_then(|shape| shape.get(1).copied());
        let both =
            before_repeating(graph, &node.inputs[1]).zip(before_repeating(graph, &node.inputs[2]));
        let Some((keys, values)) = both.filter(|(keys, values)| {
            heads(keys) == heads(values) && heads(&node.inputs[0]) == heads(&node.inputs[1])
        }) else {
            return Ok(None);
        };
        let mut patch = Patch::before(graph, found.root());
        let flag = node.op.require_position("enable_gqa")?;
        for (index, operand) in [(1, keys.clone()), (2, values.clone()), (flag, true.into())] {
            patch.set_input(InPort { node: found.root(), index }, operand);
        }
        Ok(Some(patch))
    }
}

/// The tensor whose heads `operand` has, each several times in a row.
fn before_repeating<'a>(graph: &'a Graph, operand: &Operand) -> Option<&'a Operand> {
    let expanded = &source(graph, operand, "aten::reshape")?.inputs[0];
    let with_axis = &source(graph, expanded, "aten::expand")?.inputs[0];
    let unsqueeze = source(graph, with_axis, "aten::unsqueeze")?;
    let input = &unsqueeze.inputs[0];
    let [batch, heads, tokens, width] = graph.shape(input)?[..] else { return None };
    let repeats = *graph.shape(expanded)?.get(2)?;
    let fits = unsqueeze.literal("dim")?.as_int()? == 2
        && graph.shape(expanded)? == [batch, heads, repeats, tokens, width]
        && graph.shape(operand)? == [batch, heads * repeats, tokens, width];
    (fits && !graph.is_pinned(input)).then_some(input)
}
