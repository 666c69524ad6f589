//! The small steps between a language model's layers, each as one of the crate's operators.

use crate::error::Result;
use crate::graph::{Graph, OutPort, Patch};
use crate::rewrite::{Match, Pattern, Rule};
use crate::targets::lowering::PlainRmsNorm;

pub(super) struct UseOwnRmsNorm;

impl Rule for UseOwnRmsNorm {
    fn name(&self) -> &str {
        "use the crate's RMSNorm"
    }

    fn pattern(&self) -> Pattern {
        Pattern::operator("aten::rms_norm")
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let Some(norm) = PlainRmsNorm::of(graph, found.root()) else { return Ok(None) };
        let mut patch = Patch::before(graph, found.root());
        let result =
            patch.call("tchpress::rms_norm_v1", [norm.input, norm.gain, norm.epsilon.into()])?;
        patch.replace(OutPort::first(found.root()), result);
        Ok(Some(patch))
    }
}

/// Takes the form that `optimize` gives a rotary embedding.
pub(super) struct UseOwnRotation;

impl Rule for UseOwnRotation {
    fn name(&self) -> &str {
        "use the crate's rotary embedding"
    }

    fn pattern(&self) -> Pattern {
        Pattern::operator("aten::addcmul")
            .attribute("value", 1)
            .input(0, Pattern::operator("aten::mul.Tensor"))
            .input(1, Pattern::operator("aten::roll").attribute("dims", &[-1i64][..]))
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let [sum, product, roll] = [0, 1, 2].map(|at| graph.node(found.nodes[at]));
        let input = &roll.inputs[0];
        let cosines =
            (0..2).find(|at| product.inputs[1 - at] == *input).map(|at| &product.inputs[at]);
        let shift = roll.literal("shifts").and_then(|shifts| shifts.as_ints()?.first().copied());
        let (Some(cosines), Some(shift)) = (cosines, shift) else { return Ok(None) };
        if graph.is_pinned(input) || graph.is_pinned(cosines) {
            return Ok(None);
        }
        let mut patch = Patch::before(graph, found.root());
        let inputs = [input.clone(), cosines.clone(), sum.inputs[2].clone(), shift.into()];
        let result = patch.call("tchpress::rotate_v1", inputs)?;
        patch.replace(OutPort::first(found.root()), result);
        Ok(Some(patch))
    }
}
