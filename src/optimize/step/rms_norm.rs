//! `gain * (x * rsqrt(mean(x ** 2) + eps))` becomes one operator, which each target computes in its
//! own way.

use super::{either_order, is_float, is_on_last_axis, source};
use crate::error::Result;
use crate::graph::{Graph, Node, Operand, OutPort, Patch};
use crate::optimize::attention::number;
use crate::rewrite::{Match, Pattern, Rule};

pub(super) struct FuseRmsNorm;

impl Rule for FuseRmsNorm {
    fn name(&self) -> &str {
        "fuse RMSNorm"
    }

    fn pattern(&self) -> Pattern {
        Pattern::operator("aten::mul.Tensor")
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let parts =
            either_order(graph.node(found.root())).into_iter().find_map(|[gain, normed]| {
                let (input, epsilon) = normalised(graph, source(graph, normed, "aten::mul")?)?;
                let width = *graph.shape(input)?.last()?;
                let fits = gain.weight().is_some()
                    && is_float(graph, gain)
                    && graph.shape(gain)? == [width];
                // A gain of one element would broadcast against any width.
                (fits && width > 1)
                    .then(|| [input.clone(), vec![width].into(), gain.clone(), epsilon.into()])
            });
        let Some(inputs) = parts else { return Ok(None) };
        let mut patch = Patch::before(graph, found.root());
        let result = patch.call("aten::rms_norm", inputs)?;
        patch.replace(OutPort::first(found.root()), result);
        Ok(Some(patch))
    }
}

/// The input and the epsilon, if `product` divides that by its root mean square.
fn normalised<'a>(graph: &'a Graph, product: &'a Node) -> Option<(&'a Operand, f64)> {
    either_order(product).into_iter().find_map(|[input, factor]| {
        let sum = source(graph, &source(graph, factor, "aten::rsqrt")?.inputs[0], "aten::add")?;
        let mean = source(graph, &sum.inputs[0], "aten::mean")?;
        let square = source(graph, &mean.inputs[0], "aten::pow")?;
        let fits = square.inputs[0] == *input
            && is_float(graph, input)
            && number(graph, &square.inputs[1])? == 2.0
            && is_on_last_axis(graph, mean, "dim", input)
            && mean.literal("keepdim")?.as_bool()?
            && sum.literal("alpha")?.as_number()? == 1.0;
        Some((input, number(graph, &sum.inputs[1]).filter(|epsilon| fits && *epsilon >= 0.0)?))
    })
}
