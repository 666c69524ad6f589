//! Tiles of a product with AVX-512 VNNI.
//!
//! With few rows, most of the time goes to reading weights from memory. This kernel fetches the next
//! tile's weights while it multiplies, which `rten-gemm`'s does not.
#![allow(unsafe_code)]

use super::{TILE_COLUMNS, TileKernel};
use crate::threads::Tile;
use std::arch::x86_64::*;
use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ops::Range;

/// One instruction adds this many products to each sum.
const DEPTH: usize = 4;
const LANES: usize = 16;
const VECTORS: usize = TILE_COLUMNS / LANES;
/// Their sums take 24 of the 32 registers.
const MOST_ROWS: usize = 6;

/// For each filter of a tile, its weights for [`DEPTH`] inputs.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Step([[i8; DEPTH]; TILE_COLUMNS]);

/// It exists only on a CPU that has the instructions.
pub struct Vnni {
    inputs: usize,
    /// Tile after tile, filled up with zeros.
    steps: Vec<Step>,
}

impl Vnni {
    pub fn pack(codes: &[i8], inputs: usize) -> Option<Self> {
        is_x86_feature_detected!("avx512vnni").then_some(())?;
        let (tiles, depth) = (codes.len().div_ceil(TILE_COLUMNS * inputs), inputs.div_ceil(DEPTH));
        let mut steps = vec![Step([[0; DEPTH]; TILE_COLUMNS]); tiles * depth];
        Tile::whole(&mut steps, depth).share_out([1, depth], codes.len(), |mut tile| {
            let index = tile.rows.start;
            let filters = codes.chunks(inputs).skip(index * TILE_COLUMNS).take(TILE_COLUMNS);
            for (column, filter) in filters.enumerate() {
                for (step, weights) in tile.row(index).iter_mut().zip(filter.chunks(DEPTH)) {
                    step.0[column] = padded(weights);
                }
            }
        });
        Some(Self { inputs, steps })
    }
}

#[inline(always)]
fn padded<T: Copy + Default>(values: &[T]) -> [T; DEPTH] {
    values
        .try_into()
        .unwrap_or_else(|_| std::array::from_fn(|at| values.get(at).copied().unwrap_or_default()))
}

impl TileKernel for Vnni {
    /// Each row has a multiple of [`DEPTH`] codes.
    type Rows<'a> = Cow<'a, [u8]>;

    fn pack_rows<'a>(&self, codes: Cow<'a, [u8]>) -> Cow<'a, [u8]> {
        if self.inputs.is_multiple_of(DEPTH) {
            return codes;
        }
        codes.chunks(self.inputs).flat_map(|row| row.chunks(DEPTH).flat_map(padded)).collect()
    }

    fn sums<'a>(
        &self,
        rows: &Cow<[u8]>,
        columns: &Range<usize>,
        room: &'a mut [MaybeUninit<i32>],
    ) -> &'a [i32] {
        let (depth, width) = (self.inputs.div_ceil(DEPTH), columns.len());
        let steps = &self.steps[columns.start / TILE_COLUMNS * depth..][..depth];
        let rows = rows.as_chunks::<DEPTH>().0;
        let count = rows.len() / depth;
        let room = &mut room[..count * width];
        let height = count.div_ceil(count.div_ceil(MOST_ROWS));
        let passes = rows.chunks(height * depth).zip(room.chunks_mut(height * width));
        for (pass, (rows, room)) in passes.enumerate() {
            // A pass fetches one vector at each step, so the first four bring all of the next tile.
            let next = steps.as_ptr_range().end.cast::<__m512i>();
            let ahead = next.wrapping_add(pass.min(VECTORS - 1) * depth);
            let multiply = [
                pass_of::<1>,
                pass_of::<2>,
                pass_of::<3>,
                pass_of::<4>,
                pass_of::<5>,
                pass_of::<6>,
            ];
            // SAFETY: `pack` found the instructions.
            unsafe { multiply[rows.len() / depth - 1](rows, steps, ahead, room) };
        }
        // SAFETY: each pass has filled its part.
        unsafe { std::slice::from_raw_parts(room.as_ptr().cast(), room.len()) }
    }
}

/// Fills `room` with the first sums of each row. `ahead` is never read, and may point anywhere.
#[target_feature(enable = "avx512f,avx512vnni")]
fn pass_of<const ROWS: usize>(
    rows: &[[u8; DEPTH]],
    steps: &[Step],
    ahead: *const __m512i,
    room: &mut [MaybeUninit<i32>],
) {
    let rows: [_; ROWS] = std::array::from_fn(|row| &rows[row * steps.len()..][..steps.len()]);
    let mut sums = [[_mm512_setzero_si512(); VECTORS]; ROWS];
    for (at, step) in steps.iter().enumerate() {
        _mm_prefetch::<_MM_HINT_T1>(ahead.wrapping_add(at).cast());
        // SAFETY: both are plain bytes, of one size.
        let weights: [__m512i; VECTORS] = unsafe { std::mem::transmute(*step) };
        for row in 0..ROWS {
            let codes = _mm512_set1_epi32(i32::from_ne_bytes(rows[row][at]));
            for vector in 0..VECTORS {
                sums[row][vector] = _mm512_dpbusd_epi32(sums[row][vector], codes, weights[vector]);
            }
        }
    }
    let width = room.len() / ROWS;
    for row in 0..ROWS {
        // SAFETY: as above.
        let sums: [MaybeUninit<i32>; TILE_COLUMNS] = unsafe { std::mem::transmute(sums[row]) };
        match &mut room[row * width..][..width] {
            // With a known length, the copy needs no call.
            whole if width == TILE_COLUMNS => whole[..TILE_COLUMNS].copy_from_slice(&sums),
            part => part.copy_from_slice(&sums[..width]),
        }
    }
}
