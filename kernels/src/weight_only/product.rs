//! Many rows of floats times one expanded panel.

use super::PanelRow;
use super::codes::PANEL;
use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

/// The rows whose sums stay in registers together.
pub const ROWS: usize = 8;

/// For each block of [`ROWS`] rows and each input, the values of those rows. The last block is filled
/// up with zeros.
pub fn interleave(input: &[f32], inputs: usize) -> Vec<[f32; ROWS]> {
    let mut blocks = vec![[0.0; ROWS]; (input.len() / inputs).div_ceil(ROWS) * inputs];
    for (row, values) in input.chunks_exact(inputs).enumerate() {
        for (column, value) in blocks[row / ROWS * inputs..].iter_mut().zip(values) {
            column[row % ROWS] = *value;
        }
    }
    blocks
}

/// Adds to `sums`, which has whole blocks of rows.
pub struct AddProduct<'a> {
    pub blocks: &'a [[f32; ROWS]],
    /// For each input.
    pub weights: &'a [PanelRow],
    pub sums: &'a mut [PanelRow],
}

impl SimdOp for AddProduct<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        // AVX2 has half as many registers as AVX-512 and NEON.
        if isa.f32().len() == 8 { self.run::<I, 1>(isa) } else { self.run::<I, 2>(isa) }
    }
}

impl AddProduct<'_> {
    #[inline(always)]
    fn run<I: Isa, const VECTORS: usize>(self, isa: I) {
        let ops = isa.f32();
        let lanes = ops.len();
        let blocks = self.blocks.chunks_exact(self.weights.len());
        for (block, totals) in blocks.zip(self.sums.chunks_exact_mut(ROWS)) {
            for first in (0..PANEL).step_by(VECTORS * lanes) {
                let mut sums = [[ops.zero(); VECTORS]; ROWS];
                for (column, weights) in block.iter().zip(self.weights) {
                    let mut vectors = [ops.zero(); VECTORS];
                    for (at, vector) in vectors.iter_mut().enumerate() {
                        *vector = ops.load(&weights[first + at * lanes..]);
                    }
                    for (sums, value) in sums.iter_mut().zip(column) {
                        for (sum, vector) in sums.iter_mut().zip(vectors) {
                            *sum = ops.mul_add(vector, ops.splat(*value), *sum);
                        }
                    }
                }
                for (sums, totals) in sums.into_iter().zip(totals.iter_mut()) {
                    for (at, sum) in sums.into_iter().enumerate() {
                        let place = &mut totals[first + at * lanes..];
                        ops.store(ops.add(sum, ops.load(place)), place);
                    }
                }
            }
        }
    }
}
