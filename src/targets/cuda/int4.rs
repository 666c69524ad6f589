//! Linear layers whose 4-bit weights stay packed on a GPU. Their inputs are `bfloat16`.

use super::products::{on_any_device, with_least_rows, without_padding};
use crate::error::Result;
use crate::graph::{Graph, Layer, Node, Operand, Patch, Weight, WeightId};
use crate::libtorch::Literal;
use crate::ops::Kind;
use crate::targets::lowering::rows;
use crate::weights::Quantized;
use tch::Tensor;

pub(super) const PRODUCT: &str = "aten::_weight_int4pack_mm";
/// The kernel's limits, the fastest first.
const GROUP_SIZES: [i64; 4] = [256, 128, 64, 32];
const INNER_TILES: [i64; 3] = [8, 4, 2];
const TILE_COLUMNS: i64 = 16;
const TILE_ROWS: i64 = 8;
/// The kernel's weights are `(code - MIDDLE_CODE) * scale + offset`.
const MIDDLE_CODE: i64 = 8;
const PACKED_RANK: i64 = 4;

pub(super) struct Int4Weight<'a> {
    id: WeightId,
    quantized: &'a Quantized,
    zero_points: &'a Tensor,
    /// The kernel's groups, of which one or more make up each of the weight's.
    group_size: i64,
    /// With the zeros that fill the last group.
    columns: i64,
    tiles: i64,
}

impl<'a> Int4Weight<'a> {
    /// Nothing unless the kernel takes the layer.
    pub fn of(graph: &'a Graph, layer: &Layer) -> Option<Self> {
        let quantized = graph.weight(layer.weight).encoding.as_quantized()?;
        let zero_points = quantized.grid.zero_point.as_ref()?;
        let fits =
            layer.kind == Kind::Linear && quantized.bits == 4 && layer.filters() % TILE_ROWS == 0;
        let own_size = quantized.grid.group_size.filter(|_| fits)?;
        let group_size = GROUP_SIZES.into_iter().find(|size| own_size % size == 0)?;
        let columns = own_size * quantized.codes.size()[1];
        let tiles = INNER_TILES.into_iter().find(|tiles| columns % (tiles * TILE_COLUMNS) == 0)?;
        Some(Self { id: layer.weight, quantized, zero_points, group_size, columns, tiles })
    }

    /// `inputs` are those of the `linear` node, with its input and bias in `bfloat16`.
    pub fn linear(&self, patch: &mut Patch, node: &Node, inputs: Vec<Operand>) -> Result<Operand> {
        let codes = constant(patch, &self.quantized.codes);
        // Only a GPU can pack, so a file that is loaded on a CPU expands the weight instead.
        let loads_on_gpu = patch.call_at_load("prim::is_cuda", [codes.clone()])?;
        let weight = patch.branch_at_load(
            loads_on_gpu,
            |patch| self.pack(patch, codes),
            |patch| patch.call("aten::to.dtype", [self.id.into(), bfloat16()]),
        )?;
        let grid = self.scales_and_offsets(patch)?;

        let rank = patch.call("aten::dim", [weight.clone()])?;
        let is_packed = patch.call("aten::eq.int", [rank, PACKED_RANK.into()])?;
        let has_bias = inputs[2] != Operand::NONE;
        let packed = |patch: &mut Patch| {
            let rows = self.rows(patch, inputs[0].clone())?;
            // The kernel cannot start on an empty matrix.
            let padded = with_least_rows(patch, rows.clone(), 1)?;
            let operands = [padded, weight.clone(), self.group_size.into(), grid];
            let result = patch.call_as(node.name.clone(), PRODUCT, operands)?;
            let mut result = without_padding(patch, result, rows)?;
            if has_bias {
                result = patch.call("aten::add.Tensor", [result, inputs[2].clone()])?;
            }
            let filters = vec![self.quantized.shape[0]].into();
            rows::shaped_like(patch, result, inputs[0].clone(), filters)
        };
        let expanded = |patch: &mut Patch| {
            let unnamed = Node { name: String::new(), ..node.clone() };
            let floats: &[usize] = if has_bias { &[0, 1, 2] } else { &[0, 1] };
            let inputs = vec![inputs[0].clone(), weight.clone(), inputs[2].clone()];
            on_any_device(patch, &unnamed, inputs, floats, tch::Kind::BFloat16)
        };
        patch.branch(is_packed, packed, expanded)
    }

    fn rows(&self, patch: &mut Patch, input: Operand) -> Result<Operand> {
        let mut rows = rows::as_rows(patch, input)?;
        if let Some(length) = self.quantized.length_without_padding() {
            rows = patch
                .call("aten::constant_pad_nd", [rows, vec![0, self.columns - length].into()])?;
        }
        patch.call("aten::contiguous", [rows])
    }

    /// Each even column goes into the high half of a byte.
    fn pack(&self, patch: &mut Patch, codes: Operand) -> Result<Operand> {
        let pairs = patch.call("aten::reshape", [codes, vec![-1, self.columns / 2, 2].into()])?;
        let even = patch.call("aten::select.int", [pairs.clone(), 2.into(), 0.into()])?;
        let odd = patch.call("aten::select.int", [pairs, 2.into(), 1.into()])?;
        let bytes = patch.call("aten::add.Tensor", [odd, even, 16.into()])?;
        let bytes = patch.call("aten::contiguous", [bytes])?;
        patch.call("aten::_convert_weight_to_int4pack", [bytes, self.tiles.into()])
    }

    /// As `[groups, filters, 2]`.
    fn scales_and_offsets(&self, patch: &mut Patch) -> Result<Operand> {
        let Quantized { codes, grid, filter_scale, .. } = self.quantized;
        let mut floats = |tensor: &Tensor| {
            let stored = constant(patch, tensor);
            patch
                .call_at_load("aten::to.dtype", [stored, Literal::of_kind(tch::Kind::Float).into()])
        };
        let mut scales = floats(&grid.scale)?;
        let zero_points = floats(self.zero_points)?;
        if let Some(factors) = filter_scale {
            let factors = floats(factors)?;
            let factors = patch.call_at_load("aten::unsqueeze", [factors, 2.into()])?;
            scales = patch.call_at_load("aten::mul.Tensor", [scales, factors])?;
        }
        let steps = patch.call_at_load("aten::rsub.Scalar", [zero_points, MIDDLE_CODE.into()])?;
        let offsets = patch.call_at_load("aten::mul.Tensor", [steps, scales.clone()])?;
        let both = patch.cat_at_load(vec![scales, offsets], 2)?;
        let both = patch.call_at_load("aten::transpose.int", [both, 0.into(), 1.into()])?;
        let repeats = codes.size()[2] / self.group_size;
        let both = patch
            .call_at_load("aten::repeat_interleave.self_int", [both, repeats.into(), 0.into()])?;
        let both = patch.call_at_load("aten::to.dtype", [both, bfloat16()])?;
        patch.call_at_load("aten::contiguous", [both])
    }
}

fn constant(patch: &mut Patch, tensor: &Tensor) -> Operand {
    patch.add_weight(Weight::constant(String::new(), tensor.shallow_clone()))
}

fn bfloat16() -> Operand {
    Literal::of_kind(tch::Kind::BFloat16).into()
}
