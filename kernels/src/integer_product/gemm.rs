//! Tiles of a product on `rten-gemm`'s kernels, which it has for AVX2, NEON and any other CPU.
//!
//! It would spread a large product over rayon's threads. A tile is no larger than its own block, and
//! such a one it computes on the calling thread.

use super::{TILE_COLUMNS, TileKernel};
use crate::threads;
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions, PackedAMatrix, PackedBMatrix};
use rten_tensor::NdTensorView;
use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ops::Range;

/// Without VNNI, x86 adds pairs of products in 16 bits, which is exact for codes up to this.
const MOST_PAIRED_CODE: u8 = 64;

thread_local! {
    static GEMM: GemmExecutor<u8, i8, i32> = GemmExecutor::new();
}

pub struct Gemm {
    inputs: usize,
    /// For each tile of columns, one matrix, or two that add up to it.
    tiles: Vec<Vec<PackedBMatrix<i8>>>,
}

impl Gemm {
    pub fn pack(codes: &[i8], inputs: usize) -> Self {
        let may_saturate = GEMM.with(GemmExecutor::may_saturate);
        let pack = |codes: &[i8]| {
            let matrix = NdTensorView::from_data([codes.len() / inputs, inputs], codes);
            GEMM.with(|gemm| gemm.prepack_b(matrix.transposed()))
        };
        let tiles: Vec<&[i8]> = codes.chunks(TILE_COLUMNS * inputs).collect();
        let pack_tile = |index: usize| {
            let codes = tiles[index];
            if !may_saturate || codes.iter().all(|code| code.unsigned_abs() <= MOST_PAIRED_CODE) {
                return vec![pack(codes)];
            }
            let (halves, rests): (Vec<i8>, Vec<i8>) =
                codes.iter().map(|code| (code / 2, code - code / 2)).unzip();
            vec![pack(&halves), pack(&rests)]
        };
        Self { inputs, tiles: threads::map(tiles.len(), codes.len(), pack_tile) }
    }
}

impl TileKernel for Gemm {
    type Rows<'a> = PackedAMatrix<u8>;

    fn pack_rows(&self, codes: Cow<[u8]>) -> PackedAMatrix<u8> {
        let matrix = NdTensorView::from_data([codes.len() / self.inputs, self.inputs], &*codes);
        GEMM.with(|gemm| gemm.prepack_a(matrix))
    }

    fn sums<'a>(
        &self,
        rows: &PackedAMatrix<u8>,
        columns: &Range<usize>,
        room: &'a mut [MaybeUninit<i32>],
    ) -> &'a [i32] {
        const FITS: &str = "both matrices were packed here, for each other";
        let parts = &self.tiles[columns.start / TILE_COLUMNS];
        let room = &mut room[..rows.rows() * columns.len()];
        let rows = GemmInputA::Packed(rows);
        GEMM.with(|gemm| {
            let first = GemmInputB::Packed(&parts[0]);
            let sums = gemm.gemm_uninit(room, rows, first, Default::default()).expect(FITS);
            for rest in &parts[1..] {
                let adding = GemmOptions { beta: 1, ..Default::default() };
                gemm.gemm(sums, rows, GemmInputB::Packed(rest), adding).expect(FITS);
            }
            &*sums
        })
    }
}
