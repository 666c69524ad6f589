//! Activations as `uint8` codes, and the conversions to and from them.

use crate::error::Result;
use crate::graph::{Example, Graph, Node, Operand, OutPort, Patch};
use crate::ops::Kind;
use crate::rewrite::{Match, Pattern, Rule};
use crate::targets::lowering::probes::Probe;
use crate::weights::Encoding;

/// PyTorch's numbers for the types, as TorchScript passes them.
pub(super) const UINT8: i64 = 0;
const INT16: i64 = 2;
pub(super) const INT32: i64 = 3;
pub(super) const INT64: i64 = 4;
pub(super) const FLOAT32: i64 = 6;

/// A value is `(code - zero_point) * scale`, for a code from 0 to `max_code`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Coding {
    pub scale: f64,
    pub zero_point: i64,
    pub max_code: i64,
}

impl Coding {
    /// Of a quantize, dequantize or per-tensor fake-quantize node.
    pub fn of(node: &Node) -> Option<Self> {
        let literal = |index: usize| node.inputs.get(index)?.literal();
        Some(Self {
            scale: literal(1)?.as_number()?,
            zero_point: literal(2)?.as_int()?,
            max_code: literal(node.inputs.len() - 1)?.as_int()?,
        })
    }

    /// The codes behind `operand`, if it is dequantized from some and never overwritten.
    pub fn behind(graph: &Graph, operand: &Operand) -> Option<(Operand, Self)> {
        let node = graph.node(operand.value()?.node);
        (node.kind() == Kind::Dequantize && !graph.is_pinned(operand)).then_some(())?;
        Some((node.inputs[0].clone(), Self::of(node)?))
    }

    /// Has the readers of `port` read `codes`, dequantized.
    pub fn replace(
        self,
        graph: &Graph,
        patch: &mut Patch,
        port: OutPort,
        codes: Operand,
    ) -> Result<()> {
        let example = graph.output(port).example.clone();
        let example = example.map(|example| Example { kind: tch::Kind::Uint8, ..example });
        patch.describe(&codes, example.as_ref());
        let values = self.convert(patch, "tchpress::dequantize", codes)?;
        patch.replace(port, values);
        Ok(())
    }

    fn convert(self, patch: &mut Patch, op: &str, input: Operand) -> Result<Operand> {
        patch.call(op, [input, self.scale.into(), self.zero_point.into(), self.max_code.into()])
    }
}

/// A fake quantizer is a conversion to codes and one back.
pub(super) struct SplitQuantizer;

impl Rule for SplitQuantizer {
    fn name(&self) -> &str {
        "split quantizers"
    }

    fn pattern(&self) -> Pattern {
        Pattern::when(|node| node.op.full_name() == "aten::fake_quantize_per_tensor_affine")
            .attribute("quant_min", 0)
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let node = graph.node(found.root());
        let is_float = graph.example(&node.inputs[0]).is_some_and(|e| e.kind == tch::Kind::Float);
        let Some(coding) = Coding::of(node).filter(|coding| is_float && coding.max_code <= 255)
        else {
            return Ok(None);
        };
        let mut patch = Patch::before(graph, found.root());
        let codes = coding.convert(&mut patch, "tchpress::quantize", node.inputs[0].clone())?;
        Probe::result_of(found.root(), 0.0).add(&mut patch, codes.clone())?;
        coding.replace(graph, &mut patch, OutPort::first(found.root()), codes)?;
        Ok(Some(patch))
    }
}

/// Quantizing what was dequantized with the same coding gives the same codes.
pub(super) struct SkipRoundTrip;

impl Rule for SkipRoundTrip {
    fn name(&self) -> &str {
        "skip round trips"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Quantize]).input(0, Pattern::kinds(&[Kind::Dequantize]).shared())
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let node = graph.node(found.root());
        let same = Coding::behind(graph, &node.inputs[0])
            .filter(|(_, coding)| Some(*coding) == Coding::of(node));
        Ok(same.map(|(codes, _)| {
            let mut patch = Patch::before(graph, found.root());
            patch.replace(OutPort::first(found.root()), codes);
            patch
        }))
    }
}

/// Spells out the conversions that no kernel took over. PyTorch's own would make `quint8`
/// tensors, which are deprecated.
pub(super) struct ExpandConversion;

impl Rule for ExpandConversion {
    fn name(&self) -> &str {
        "expand conversions"
    }

    fn pattern(&self) -> Pattern {
        Pattern::kinds(&[Kind::Quantize, Kind::Dequantize])
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let node = graph.node(found.root());
        let Some(coding @ Coding { scale, zero_point, .. }) = Coding::of(node) else {
            return Ok(None);
        };
        let mut patch = Patch::before(graph, found.root());
        let result = if node.kind() == Kind::Quantize {
            let (input, factor) =
                scaled_input(graph, &mut patch, node, f64::from(1.0 / scale as f32))?;
            let op =
                if factor.literal().is_some() { "aten::mul.Scalar" } else { "aten::mul.Tensor" };
            let steps = patch.call(op, [input, factor])?;
            patch.describe(&steps, graph.example(&node.inputs[0]));
            codes_from_steps(&mut patch, steps, coding)?
        } else {
            let mut steps =
                patch.call("aten::to.dtype", [node.inputs[0].clone(), FLOAT32.into()])?;
            if zero_point != 0 {
                steps = patch.call("aten::sub_.Scalar", [steps, zero_point.into()])?;
            }
            patch.call("aten::mul_.Scalar", [steps, scale.into()])?
        };
        patch.replace(OutPort::first(found.root()), result);
        Ok(Some(patch))
    }
}

/// `steps` are values over the scale, and are overwritten.
pub(super) fn codes_from_steps(
    patch: &mut Patch,
    steps: Operand,
    coding: Coding,
) -> Result<Operand> {
    // Truncating after adding a half rounds too, which saves a pass.
    let shifted =
        patch.call("aten::add_.Scalar", [steps, (coding.zero_point as f64 + 0.5).into()])?;
    let clamped = patch.call("aten::clamp_", [shifted, 0.into(), coding.max_code.into()])?;
    // Only conversions to signed types are vectorised.
    let whole = patch.call("aten::to.dtype", [clamped, INT16.into()])?;
    patch.call("aten::to.dtype", [whole, UINT8.into()])
}

/// Two factors whose product is the quantizer's input times `inverse`. If that input is itself a
/// product with something small, such as smoothing factors or a gate, `inverse` goes into that.
fn scaled_input(
    graph: &Graph,
    patch: &mut Patch,
    quantize: &Node,
    inverse: f64,
) -> Result<(Operand, Operand)> {
    let factors = || {
        let product = quantize.inputs[0].value()?.node;
        let [first, second] = &graph.node(product).inputs[..] else { return None };
        let is_float = |factor: &Operand| match factor.weight() {
            Some(id) => {
                matches!(&graph.weight(id).encoding, weight @ Encoding::Dense(_) if weight.is_f32())
            }
            None => graph.example(factor).is_some_and(|example| example.kind == tch::Kind::Float),
        };
        let is_own = graph.node(product).op.full_name() == "aten::mul.Tensor"
            && graph.sole_reader(product).is_some();
        (is_own
            && [first, second].iter().all(|factor| is_float(factor) && !graph.is_pinned(factor)))
        .then_some(())?;
        let size = |factor| graph.shape(factor).map(|shape| shape.iter().product::<i64>());
        Some(
            if second.weight().is_some() || size(second) < size(first) {
                [first, second]
            } else {
                [second, first]
            }
            .map(Operand::clone),
        )
    };
    let Some([large, small]) = factors() else {
        return Ok((quantize.inputs[0].clone(), inverse.into()));
    };
    let call = if small.weight().is_some() { Patch::call_at_load } else { Patch::call };
    Ok((large, call(patch, "aten::mul.Scalar", [small, inverse.into()])?))
}
