//! Exact products of `u8` rows and `i8` filters, cut into tiles for the threads.

mod gemm;
#[cfg(target_arch = "x86_64")]
mod vnni;

use crate::threads::{self, Tile};
use crate::{Result, ensure};
use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ops::Range;

const TILE_ROWS: usize = 60;
const TILE_COLUMNS: usize = 64;
pub const TILE_SIZE: usize = TILE_ROWS * TILE_COLUMNS;
/// The rows that are packed together, and stay in the cache while all filters pass.
const BAND_ROWS: usize = 8 * TILE_ROWS;
/// With this many bands, each thread takes whole ones.
const MANY_BANDS: usize = 16;
/// The most products of the largest codes whose sum fits an `i32`.
const MOST_INPUTS: usize = 1 << 16;

/// Packed filters, and the instructions that they are packed for.
trait TileKernel: Sync {
    type Rows<'a>: Send + Sync;

    /// From one to [`TILE_ROWS`] rows of codes.
    fn pack_rows<'a>(&self, codes: Cow<'a, [u8]>) -> Self::Rows<'a>;

    /// Their products with the filters of one tile, row after row.
    fn sums<'a>(
        &self,
        rows: &Self::Rows<'_>,
        columns: &Range<usize>,
        room: &'a mut [MaybeUninit<i32>],
    ) -> &'a [i32];
}

enum Packed {
    Gemm(gemm::Gemm),
    #[cfg(target_arch = "x86_64")]
    Vnni(vnni::Vnni),
}

pub struct Filters {
    pub count: usize,
    pub inputs: usize,
    packed: Packed,
}

impl Filters {
    /// `codes` has `inputs` of them for each filter.
    pub fn pack(codes: &[i8], inputs: usize) -> Result<Self> {
        ensure(!codes.is_empty() && codes.len().is_multiple_of(inputs), "the weight is empty")?;
        ensure(inputs <= MOST_INPUTS, "a filter may have at most 65,536 weights")?;
        #[cfg(target_arch = "x86_64")]
        if let Some(kernel) = vnni::Vnni::pack(codes, inputs) {
            return Ok(Self { count: codes.len() / inputs, inputs, packed: Packed::Vnni(kernel) });
        }
        Ok(Self::pack_for_any_cpu(codes, inputs))
    }

    pub fn pack_for_any_cpu(codes: &[i8], inputs: usize) -> Self {
        let packed = Packed::Gemm(gemm::Gemm::pack(codes, inputs));
        Self { count: codes.len() / inputs, inputs, packed }
    }

    /// Computes a matrix with a column for each filter, tile by tile. `prepare` gives the codes of some
    /// rows, and notes what `finish` needs to know of them. That gets a tile's sums, row after row.
    pub fn multiply<'a, T: Send, N: Send + Sync>(
        &self,
        output: &mut [T],
        prepare: impl Fn(Range<usize>) -> (Cow<'a, [u8]>, N) + Sync,
        finish: impl Fn(&[i32], &N, &mut Tile<T>) + Sync,
    ) {
        match &self.packed {
            Packed::Gemm(kernel) => self.multiply_on(kernel, output, prepare, finish),
            #[cfg(target_arch = "x86_64")]
            Packed::Vnni(kernel) => self.multiply_on(kernel, output, prepare, finish),
        }
    }

    fn multiply_on<'a, T: Send, N: Send + Sync>(
        &self,
        kernel: &impl TileKernel,
        output: &mut [T],
        prepare: impl Fn(Range<usize>) -> (Cow<'a, [u8]>, N) + Sync,
        finish: impl Fn(&[i32], &N, &mut Tile<T>) + Sync,
    ) {
        let work = output.len() * self.inputs;
        let multiply_band = |mut band: Tile<T>| {
            let rows = band.rows.clone();
            let blocks = threads::map(rows.len().div_ceil(TILE_ROWS), work, |index| {
                let (codes, notes) = prepare(threads::part(&rows, TILE_ROWS, index));
                (kernel.pack_rows(codes), notes)
            });
            band.share_out([TILE_ROWS, TILE_COLUMNS], work, |mut tile| {
                let (block, notes) = &blocks[(tile.rows.start - rows.start) / TILE_ROWS];
                let mut sums = [MaybeUninit::uninit(); TILE_SIZE];
                finish(kernel.sums(block, &tile.columns, &mut sums), notes, &mut tile);
            });
        };
        let mut whole = Tile::whole(output, self.count);
        let band_work = if whole.rows.len() >= MANY_BANDS * BAND_ROWS { work } else { 0 };
        whole.share_out([BAND_ROWS, self.count], band_work, multiply_band);
    }
}
