//! Weights with a scale and a zero point for each group, as the operands of kernels.

use crate::error::Result;
use crate::graph::{Graph, Layer, Operand, Patch};
use crate::libtorch::Literal;
use crate::ops::Kind;
use crate::weights::Quantized;
use tch::Tensor;

/// Those of libtorch's 4-bit kernels, the fastest first.
const GROUP_SIZES: [i64; 4] = [256, 128, 64, 32];
/// Their weights are `(code - MIDDLE_CODE) * scale + offset`.
const MIDDLE_CODE: i64 = 8;

/// As `float32` of the shape `[filters, groups, 1]`, with any factors of the filters.
pub(crate) fn group_scales(patch: &mut Patch, weight: &Quantized) -> Result<Operand> {
    let scales = floats_at_load(patch, &weight.grid.scale)?;
    let Some(factors) = &weight.filter_scale else { return Ok(scales) };
    let factors = floats_at_load(patch, factors)?;
    let factors = patch.call_at_load("aten::unsqueeze", [factors, 2.into()])?;
    patch.call_at_load("aten::mul.Tensor", [scales, factors])
}

fn floats_at_load(patch: &mut Patch, tensor: &Tensor) -> Result<Operand> {
    let stored = patch.constant(tensor);
    patch.call_at_load("aten::to.dtype", [stored, Literal::of_kind(tch::Kind::Float).into()])
}

/// A linear layer's weight that libtorch's 4-bit kernels take. Narrower codes fit them too.
pub(crate) struct NibbleWeight<'a> {
    pub quantized: &'a Quantized,
    zero_points: &'a Tensor,
    /// The kernel's groups, of which one or more make up each of the weight's.
    pub group_size: i64,
    /// With the zeros that fill the last group.
    pub columns: i64,
}

impl<'a> NibbleWeight<'a> {
    /// The kernel computes `tile` filters at a time.
    pub fn of(graph: &'a Graph, layer: &Layer, tile: i64) -> Option<Self> {
        let quantized = graph.weight(layer.weight).encoding.as_quantized()?;
        let zero_points = quantized.grid.zero_point.as_ref()?;
        let fits = layer.kind == Kind::Linear && quantized.bits <= 4 && layer.filters() % tile == 0;
        let own_size = quantized.grid.group_size.filter(|_| fits)?;
        let group_size = GROUP_SIZES.into_iter().find(|size| own_size % size == 0)?;
        let columns = own_size * quantized.codes.size()[1];
        Some(Self { quantized, zero_points, group_size, columns })
    }

    /// `input` as a contiguous matrix with the kernel's columns.
    pub fn rows(&self, patch: &mut Patch, input: Operand) -> Result<Operand> {
        let mut rows = super::rows::as_rows(patch, input)?;
        if let Some(length) = self.quantized.length_without_padding() {
            rows = patch
                .call("aten::constant_pad_nd", [rows, vec![0, self.columns - length].into()])?;
        }
        patch.call("aten::contiguous", [rows])
    }

    /// As `bfloat16` of the shape `[groups, filters, 2]`.
    pub fn scales_and_offsets(&self, patch: &mut Patch) -> Result<Operand> {
        let scales = group_scales(patch, self.quantized)?;
        let zero_points = floats_at_load(patch, self.zero_points)?;
        let steps = patch.call_at_load("aten::rsub.Scalar", [zero_points, MIDDLE_CODE.into()])?;
        let offsets = patch.call_at_load("aten::mul.Tensor", [steps, scales.clone()])?;
        let both = patch.cat_at_load(vec![scales, offsets], 2)?;
        let both = patch.call_at_load("aten::transpose.int", [both, 0.into(), 1.into()])?;
        let repeats = self.quantized.codes.size()[2] / self.group_size;
        let both = patch
            .call_at_load("aten::repeat_interleave.self_int", [both, repeats.into(), 0.into()])?;
        let narrow = Literal::of_kind(tch::Kind::BFloat16).into();
        let both = patch.call_at_load("aten::to.dtype", [both, narrow])?;
        patch.call_at_load("aten::contiguous", [both])
    }
}
