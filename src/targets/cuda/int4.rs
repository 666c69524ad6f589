//! Linear layers whose 4-bit weights stay packed on a GPU. Their inputs are `bfloat16`.

use super::products::{on_any_device, with_least_rows, without_padding};
use crate::error::Result;
use crate::graph::{Graph, Layer, Node, Operand, Patch, WeightId};
use crate::libtorch::Literal;
use crate::targets::lowering::{NibbleWeight, rows};

pub(super) const PRODUCT: &str = "aten::_weight_int4pack_mm";
/// The kernel's limits, the fastest first.
const INNER_TILES: [i64; 3] = [8, 4, 2];
const TILE_COLUMNS: i64 = 16;
const TILE_ROWS: i64 = 8;
const PACKED_RANK: i64 = 4;

pub(super) struct Int4Weight<'a> {
    id: WeightId,
    weight: NibbleWeight<'a>,
    tiles: i64,
}

impl<'a> Int4Weight<'a> {
    /// Nothing unless the kernel takes the layer.
    pub fn of(graph: &'a Graph, layer: &Layer) -> Option<Self> {
        let weight = NibbleWeight::of(graph, layer, TILE_ROWS)?;
        let fits = |tiles: &i64| weight.columns % (tiles * TILE_COLUMNS) == 0;
        let tiles = INNER_TILES.into_iter().find(fits)?;
        Some(Self { id: layer.weight, weight, tiles })
    }

    /// `inputs` are those of the `linear` node, with its input and bias in `bfloat16`.
    pub fn linear(&self, patch: &mut Patch, node: &Node, inputs: Vec<Operand>) -> Result<Operand> {
        let codes = patch.constant(&self.weight.quantized.codes);
        // Only a GPU can pack, so a file that is loaded on a CPU expands the weight instead.
        let loads_on_gpu = patch.call_at_load("prim::is_cuda", [codes.clone()])?;
        let weight = patch.branch_at_load(
            loads_on_gpu,
            |patch| self.pack(patch, codes),
            |patch| patch.call("aten::to.dtype", [self.id.into(), bfloat16()]),
        )?;
        let grid = self.weight.scales_and_offsets(patch)?;

        let rank = patch.call("aten::dim", [weight.clone()])?;
        let is_packed = patch.call("aten::eq.int", [rank, PACKED_RANK.into()])?;
        let has_bias = inputs[2] != Operand::NONE;
        let packed = |patch: &mut Patch| {
            let rows = self.weight.rows(patch, inputs[0].clone())?;
            // The kernel cannot start on an empty matrix.
            let padded = with_least_rows(patch, rows.clone(), 1)?;
            let operands = [padded, weight.clone(), self.weight.group_size.into(), grid];
            let result = patch.call_as(node.name.clone(), PRODUCT, operands)?;
            let mut result = without_padding(patch, result, rows)?;
            if has_bias {
                result = patch.call("aten::add.Tensor", [result, inputs[2].clone()])?;
            }
            let filters = vec![self.weight.quantized.shape[0]].into();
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

    /// Each even column goes into the high half of a byte.
    fn pack(&self, patch: &mut Patch, codes: Operand) -> Result<Operand> {
        let pairs =
            patch.call("aten::reshape", [codes, vec![-1, self.weight.columns / 2, 2].into()])?;
        let even = patch.call("aten::select.int", [pairs.clone(), 2.into(), 0.into()])?;
        let odd = patch.call("aten::select.int", [pairs, 2.into(), 1.into()])?;
        let bytes = patch.call("aten::add.Tensor", [odd, even, 16.into()])?;
        let bytes = patch.call("aten::contiguous", [bytes])?;
        patch.call("aten::_convert_weight_to_int4pack", [bytes, self.tiles.into()])
    }
}

fn bfloat16() -> Operand {
    Literal::of_kind(tch::Kind::BFloat16).into()
}
