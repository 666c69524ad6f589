//! Linear layers on 8-bit weights and inputs, with a scale for each token.

use super::Cuda;
use super::products::{cast, with_least_rows, without_padding};
use crate::error::Result;
use crate::graph::{Graph, Layer, Operand, Patch};
use crate::libtorch::Literal;
use crate::targets::Target;
use crate::targets::lowering::{IntegerOperands, rows};
use crate::weights::LEAST_TOKEN_SCALE;
use tch::Kind;

pub(super) const PRODUCT: &str = "aten::_int_mm";
/// Of both sides of the weight.
pub(super) const SIZE_MULTIPLE: i64 = 8;
/// libtorch asks for 17, and cuBLAS on some GPUs for this many. Fewer are padded, so that a token's
/// answer does not depend on how many others there are.
const LEAST_ROWS: i64 = 32;

/// A tensor as rows of `int8` codes.
pub(super) struct QuantizedRows {
    input: Operand,
    /// They may end in rows of padding.
    codes: Operand,
    /// A column of `float32`.
    scales: Operand,
}

impl QuantizedRows {
    pub fn new(patch: &mut Patch, input: Operand, max_code: Operand) -> Result<Self> {
        let rows = rows::as_rows(patch, input.clone())?;
        let float = Literal::of_kind(Kind::Float).into();
        let largest = [rows.clone(), f64::INFINITY.into(), vec![1].into(), true.into(), float];
        let largest = patch.call("aten::linalg_vector_norm", largest)?;
        let scales = patch.call("aten::div.Scalar", [largest, max_code])?;
        let scales = patch.call("aten::clamp_min", [scales, LEAST_TOKEN_SCALE.into()])?;
        let steps = patch.call("aten::div.Tensor", [rows, scales.clone()])?;
        let steps = patch.call("aten::round", [steps])?;
        let codes = cast(patch, steps, Kind::Int8)?;
        let codes = patch.call("aten::contiguous", [codes])?;
        Ok(Self { input, codes: with_least_rows(patch, codes, LEAST_ROWS)?, scales })
    }

    /// What the codes stand for, in `float32` and in the input's shape.
    pub fn values(&self, patch: &mut Patch) -> Result<Operand> {
        let codes = without_padding(patch, self.codes.clone(), self.scales.clone())?;
        let values = patch.call("aten::mul.Tensor", [codes, self.scales.clone()])?;
        patch.call("aten::reshape_as", [values, self.input.clone()])
    }

    /// The layer's output in `float32`. Nothing unless the kernel takes its weight.
    pub fn linear(
        &self,
        graph: &Graph,
        patch: &mut Patch,
        layer: &Layer,
    ) -> Result<Option<Operand>> {
        let weight = graph.weight(layer.weight).encoding.as_integer();
        let has_scale_per_filter = weight.is_some_and(|weight| weight.grid.scale.size()[1] == 1);
        if !has_scale_per_filter || Cuda.kernel(layer).is_err() {
            return Ok(None);
        }
        let weight = IntegerOperands::add(graph, patch, layer.weight)?;
        let filter_scales = weight.scale_per_channel(patch, layer.filters())?;
        // This is the one layout that cuBLAS has on all GPUs.
        let filters = patch.call_at_load("aten::contiguous", [weight.codes])?;
        let columns = patch.call_at_load("aten::t", [filters])?;

        let is_on_gpu = patch.call("prim::is_cuda", [self.codes.clone()])?;
        let name = graph.node(layer.node).name.clone();
        let on_gpu = |patch: &mut Patch| {
            let sums = patch.call_as(name, PRODUCT, [self.codes.clone(), columns.clone()])?;
            without_padding(patch, sums, self.scales.clone())
        };
        // Without VNNI, the same operator is 20 times slower there than floats.
        let on_cpu = |patch: &mut Patch| {
            let codes = without_padding(patch, self.codes.clone(), self.scales.clone())?;
            let factors =
                [cast(patch, codes, Kind::Float)?, cast(patch, columns.clone(), Kind::Float)?];
            patch.call("aten::mm", factors)
        };
        let sums = patch.branch(is_on_gpu, on_gpu, on_cpu)?;

        let scaled = patch.call("aten::mul.Tensor", [sums, self.scales.clone()])?;
        let result = match layer.bias {
            Some(bias) => patch.call("aten::addcmul", [bias.into(), scaled, filter_scales])?,
            None => patch.call("aten::mul.Tensor", [scaled, filter_scales])?,
        };
        rows::shaped_like(patch, result, self.input.clone(), vec![layer.filters()].into()).map(Some)
    }
}
