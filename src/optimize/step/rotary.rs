//! A rotary embedding is `x * cos + cat(-second half, first half) * sin`. With the signs moved into
//! the sines, which all layers share, its seven operators become three.

use super::{either_order, is_float, is_on_last_axis, source};
use crate::error::Result;
use crate::graph::{Graph, Node, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use crate::rewrite::{Match, Pattern, Rule};

pub(super) struct RollRotaryHalves;

impl Rule for RollRotaryHalves {
    fn name(&self) -> &str {
        "roll the halves of rotary embeddings"
    }

    fn pattern(&self) -> Pattern {
        Pattern::operator("aten::add.Tensor").attribute("alpha", 1)
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let parts =
            either_order(graph.node(found.root())).into_iter().find_map(|[straight, turned]| {
                let product = source(graph, turned, "aten::mul")?;
                either_order(product).into_iter().find_map(|[halves, sines]| {
                    let (input, half) = swapped_halves(graph, halves)?;
                    let fits = is_float(graph, sines) && *graph.shape(sines)?.last()? == 2 * half;
                    fits.then_some((straight, input, half, sines))
                })
            });
        let Some((straight, input, half, sines)) = parts else { return Ok(None) };
        let mut patch = Patch::before(graph, found.root());
        let ends = [
            (-1.0).into(),
            1.0.into(),
            (2 * half).into(),
            Literal::of_kind(tch::Kind::Float).into(),
        ];
        let ramp = patch.call("aten::linspace", ends)?;
        let signs = patch.call("aten::sign", [ramp])?;
        let signed = patch.call("aten::mul.Tensor", [sines.clone(), signs])?;
        let rolled =
            patch.call("aten::roll", [input.clone(), vec![half].into(), vec![-1].into()])?;
        let result = patch.call("aten::addcmul", [straight.clone(), rolled, signed])?;
        patch.replace(OutPort::first(found.root()), result);
        Ok(Some(patch))
    }
}

/// The tensor, and half of its width, if `operand` is `cat(-second half, first half)`.
fn swapped_halves<'a>(graph: &'a Graph, operand: &Operand) -> Option<(&'a Operand, i64)> {
    let concat = source(graph, operand, "aten::cat")?;
    let [negated, first] = &graph.node(graph.concat_list(operand.value()?.node)?).inputs[..] else {
        return None;
    };
    let first = source(graph, first, "aten::slice")?;
    let second = source(graph, &source(graph, negated, "aten::neg")?.inputs[0], "aten::slice")?;
    let input = &first.inputs[0];
    let half = graph.shape(input)?.last()? / 2;
    // A trace computes the middle from the width, which the layer before has fixed.
    let is_half = |slice: &Node, start_is_zero: bool| {
        let open = if start_is_zero { slice.literal("start") } else { slice.literal("end") };
        slice.inputs[0] == *input
            && is_on_last_axis(graph, slice, "dim", input)
            && slice.literal("step") == Some(&Literal::Int(1))
            && open == Some(&Literal::Int(if start_is_zero { 0 } else { i64::MAX }))
            && slice.outputs[0].example.as_ref().and_then(|e| e.shape.last()) == Some(&half)
    };
    let fits = is_half(first, true)
        && is_half(second, false)
        && is_on_last_axis(graph, concat, "dim", input);
    (fits && is_float(graph, input) && graph.shape(input)?.last()? % 2 == 0)
        .then_some((input, half))
}
