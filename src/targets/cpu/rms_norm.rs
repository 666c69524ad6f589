//! libtorch's own RMSNorm is six operators on a CPU, some with the cost of wrapping a number.

use super::codes::FLOAT32;
use crate::error::Result;
use crate::graph::{Graph, Operand, OutPort, Patch};
use crate::rewrite::{Match, Pattern, Rule};
use crate::targets::lowering::PlainRmsNorm;

/// With `n` the norm of a row of `d` values, the root is `hypot(n, sqrt(d eps)) / sqrt(d)`.
pub(super) struct SpellRmsNorm;

impl Rule for SpellRmsNorm {
    fn name(&self) -> &str {
        "spell out RMSNorm"
    }

    fn pattern(&self) -> Pattern {
        Pattern::operator("aten::rms_norm")
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let Some(PlainRmsNorm { input, gain, width, epsilon }) =
            PlainRmsNorm::of(graph, found.root())
        else {
            return Ok(None);
        };
        let mut patch = Patch::before(graph, found.root());
        let floor = [vec![1].into(), (width as f64 * epsilon).sqrt().into(), FLOAT32.into()];
        let floor = patch.call_at_load("aten::full", floor)?;
        let gain = patch.call_at_load("aten::mul.Scalar", [gain, (width as f64).sqrt().into()])?;
        let axis: Operand = vec![-1].into();
        let norm =
            patch.call("aten::linalg_vector_norm", [input.clone(), 2.into(), axis, true.into()])?;
        let root = patch.call("aten::hypot_", [norm, floor])?;
        let unit = patch.call("aten::div.Tensor", [input, root])?;
        let result = patch.call("aten::mul_.Tensor", [unit, gain])?;
        patch.replace(OutPort::first(found.root()), result);
        Ok(Some(patch))
    }
}
