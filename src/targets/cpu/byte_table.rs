//! An 8-bit weight as an embedding table, for calls with few rows.
//!
//! A row times a matrix is the sum of the matrix's rows, each weighted by one input. That is what an
//! embedding bag computes, straight from 8-bit codes and exactly in `float32`. It has none of the
//! setup that oneDNN repeats at each call, and is as fast as the memory is.

use super::codes::{FLOAT32, INT32, UINT8};
use crate::error::Result;
use crate::graph::{Operand, Patch};
use crate::libtorch::Type;
use crate::targets::lowering::rows;
use tch::Tensor;

const BAGS: &str = "quantized::embedding_bag_byte_rowwise_offsets";
/// The filters in one bag. Bags are shared out among the threads.
const TILE_FILTERS: u64 = 256;
/// Expanding takes about this many weights at a time, which stay in the CPU's cache.
const CHUNK_ELEMENTS: i64 = 1 << 20;
/// Makes a signed code unsigned.
const OFFSET: i64 = 128;

/// It has a row for each input of each tile of filters.
pub(super) struct ByteTable {
    table: Operand,
    filters: i64,
    inputs: i64,
    tiles: i64,
    /// The filters in each tile. The last is filled up with zeros.
    width: i64,
}

impl ByteTable {
    /// `codes` are `int8` of the shape `[filters, inputs]`.
    pub fn new(patch: &mut Patch, codes: Operand, [filters, inputs]: [i64; 2]) -> Result<Self> {
        let tiles = 2 * (filters as u64).div_ceil(2 * TILE_FILTERS);
        let width = (filters as u64).div_ceil(tiles).next_multiple_of(8) as i64;
        let tiles = tiles as i64;
        let padding = vec![0, 0, 0, tiles * width - filters];
        let codes = patch.call_at_load("aten::constant_pad_nd", [codes, padding.into()])?;
        let codes =
            patch.call_at_load("aten::reshape", [codes, vec![tiles, width, inputs].into()])?;
        let codes = patch.call_at_load("aten::to.dtype", [codes, UINT8.into()])?;
        let codes = patch.call_at_load("aten::bitwise_xor.Scalar", [codes, OFFSET.into()])?;
        let codes = patch.call_at_load("aten::transpose.int", [codes, 1.into(), 2.into()])?;
        // A row ends with its scale and its offset.
        let ending =
            Tensor::f_from_slice(&[1.0, -OFFSET as f32])?.f_view_dtype(tch::Kind::Uint8)?;
        let ending = patch.constant(&ending);
        let endings =
            patch.call_at_load("aten::expand", [ending, vec![tiles, inputs, -1].into()])?;
        let table = patch.cat_at_load(vec![codes, endings], 2)?;
        let table =
            patch.call_at_load("aten::reshape", [table, vec![tiles * inputs, -1].into()])?;
        let table = patch.call_at_load("aten::contiguous", [table])?;
        Ok(Self { table, filters, inputs, tiles, width })
    }

    /// The product of the codes and `input`, which has from one to `most_rows` rows.
    pub fn multiply(&self, patch: &mut Patch, input: Operand, most_rows: i64) -> Result<Operand> {
        let Self { tiles, inputs, .. } = *self;
        let all = range(patch, 0, tiles * inputs, 1)?;
        let mut indices = patch.call_at_load("aten::repeat", [all, vec![most_rows].into()])?;
        let mut starts = range(patch, 0, most_rows * tiles * inputs, inputs)?;
        let ones = patch.call_at_load("aten::ones", [vec![tiles, 1].into(), FLOAT32.into()])?;
        let mut rows = input.clone();
        if most_rows > 1 {
            let count = rows::count(patch, input.clone(), inputs)?;
            let mut first = |all: Operand, each: i64| {
                let length = patch.call("aten::mul.int", [count.clone(), each.into()])?;
                patch.call("aten::narrow", [all, 0.into(), 0.into(), length])
            };
            (indices, starts) = (first(indices, tiles * inputs)?, first(starts, tiles)?);
            rows = patch.call("aten::unsqueeze", [rows, (-2).into()])?;
        }
        let factors = patch.call("aten::mul.Tensor", [rows, ones])?;
        let factors = patch.call("aten::reshape", [factors, vec![-1].into()])?;
        let operands =
            [self.table.clone(), indices, starts, false.into(), 0.into(), false.into(), factors];
        let sums = patch.call(BAGS, operands)?;
        self.shaped_like(patch, sums, input)
    }

    /// The same product for any number of rows, by way of floats.
    pub fn expand_and_multiply(&self, patch: &mut Patch, input: Operand) -> Result<Operand> {
        let Self { tiles, inputs, width, .. } = *self;
        let step = (CHUNK_ELEMENTS / (inputs * width)).max(1);
        let mut parts = Vec::new();
        for first in (0..tiles).step_by(step as usize) {
            let count = step.min(tiles - first);
            // Input by input, so that the tiles come to lie side by side.
            let indices = range(patch, first * inputs, (first + count) * inputs, 1)?;
            let indices =
                patch.call_at_load("aten::reshape", [indices, vec![count, inputs].into()])?;
            let indices = patch.call_at_load("aten::t", [indices])?;
            let indices = patch.call_at_load("aten::flatten.using_ints", [indices])?;
            let starts = range(patch, 0, count * inputs, 1)?;
            let floats = patch.call(BAGS, [self.table.clone(), indices, starts])?;
            let floats = patch.call("aten::view", [floats, vec![inputs, count * width].into()])?;
            parts.push(patch.call("aten::matmul", [input.clone(), floats])?);
        }
        let mut sums = parts[0].clone();
        if parts.len() > 1 {
            let list = patch.list(Type::Tensor, parts)?;
            sums = patch.call("aten::cat", [list, (-1).into()])?;
        }
        self.shaped_like(patch, sums, input)
    }

    fn shaped_like(&self, patch: &mut Patch, sums: Operand, input: Operand) -> Result<Operand> {
        let padded = self.tiles * self.width;
        let shaped = rows::shaped_like(patch, sums, input, vec![padded].into())?;
        match padded == self.filters {
            true => Ok(shaped),
            false => {
                patch.call("aten::narrow", [shaped, (-1).into(), 0.into(), self.filters.into()])
            }
        }
    }
}

fn range(patch: &mut Patch, start: i64, end: i64, step: i64) -> Result<Operand> {
    let inputs = [start.into(), end.into(), step.into(), INT32.into()];
    patch.call_at_load("aten::arange.start_step", inputs)
}
