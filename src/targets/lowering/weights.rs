//! Stored weights with a scale, as operands and as the floats that they expand to.

use crate::error::{Error, Result};
use crate::graph::{Graph, Operand, Patch, Weight, WeightId};
use crate::libtorch::Literal;

/// The two factors of a weight that has a scale.
pub(crate) struct IntegerOperands {
    pub codes: Operand,
    scale: Operand,
    scale_count: i64,
    /// The axis along which the scales differ, and its size.
    channels: (i64, i64),
}

impl IntegerOperands {
    pub fn add(graph: &Graph, patch: &mut Patch, id: WeightId) -> Result<Self> {
        let Weight { name, encoding, .. } = graph.weight(id);
        let Some((codes, scale)) = encoding.factors() else {
            return Err(Error::internal(format!("{name} has no scale")));
        };
        let axis = scale.size().iter().position(|size| *size > 1).unwrap_or(0);
        let mut add = |tensor: &tch::Tensor| {
            patch.add_weight(Weight::constant(name.clone(), tensor.shallow_clone()))
        };
        Ok(Self {
            codes: add(codes),
            scale: add(scale),
            scale_count: scale.numel() as i64,
            channels: (axis as i64, codes.size()[axis]),
        })
    }

    pub fn expand_on_load(&self, patch: &mut Patch) -> Result<Operand> {
        patch.call_at_load("aten::mul.Tensor", [self.codes.clone(), self.scale.clone()])
    }

    pub fn scale_per_channel(&self, patch: &mut Patch, channels: i64) -> Result<Operand> {
        let flat = patch.call_at_load("aten::reshape", [self.scale.clone(), vec![-1].into()])?;
        if self.scale_count == channels {
            return Ok(flat);
        }
        let each = patch.call_at_load("aten::expand", [flat, vec![channels].into()])?;
        patch.call_at_load("aten::contiguous", [each])
    }
}

/// How a file gives integer weights to float operators.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum IntegerWeights {
    AsFloats,
    /// Through a quantizer that changes nothing, from which another compiler can read the grid.
    BehindQuantizers,
}

/// Every weight with a scale that no kernel took becomes floats when the file is loaded.
pub(crate) fn expand_on_load(graph: &mut Graph, form: IntegerWeights) -> Result<()> {
    let scaled = graph.weight_ids().filter(|id| graph.weight(*id).encoding.factors().is_some());
    for id in scaled.collect::<Vec<WeightId>>() {
        let keeps_quantizers = form == IntegerWeights::BehindQuantizers
            && graph.weight(id).encoding.as_integer().is_some();
        for reader in graph.weight_readers(id).clone() {
            let mut patch = Patch::before(graph, reader.node);
            let weight = IntegerOperands::add(graph, &mut patch, id)?;
            let mut floats = weight.expand_on_load(&mut patch)?;
            if keeps_quantizers {
                let (axis, channels) = weight.channels;
                let scales = weight.scale_per_channel(&mut patch, channels)?;
                let zero_points = patch.call_at_load(
                    "aten::zeros_like",
                    [scales.clone(), Literal::of_kind(tch::Kind::Int).into()],
                )?;
                let inputs = [floats, scales, zero_points, axis.into(), (-128).into(), 127.into()];
                floats = patch.call("aten::fake_quantize_per_channel_affine", inputs)?;
            }
            patch.set_input(reader, floats);
            graph.apply(patch)?;
        }
    }
    Ok(())
}
