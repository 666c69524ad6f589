//! A linear layer whose inputs stay floats. Its weights have 4 bits in groups, each with a scale and a
//! zero point, or 8 bits and a scale for each filter.
//!
//! A few rows are multiplied straight from the codes, as reading those is all that takes time. For
//! many, each panel of filters is expanded once, and stays in the cache while all rows pass.

mod codes;
mod product;

use crate::activation::Epilogue;
use crate::threads::{self, Tile};
use crate::{Result, ensure, vectorized};
use codes::{Bytes, Codes, LANES, Nibbles, PANEL};
use product::{AddProduct, ROWS, interleave};
use rten_simd::SimdOp;

const MOST_DIRECT_ROWS: usize = 3;
/// A float's multiply-add takes about this many 8-bit ones.
const FLOAT_COST: usize = 8;

type PanelRow = [f32; PANEL];

pub type Int4Linear = WeightOnlyLinear<Nibbles>;
pub type Int8WeightLinear = WeightOnlyLinear<Bytes>;

/// Panel after panel, so that a thread reads each of its vectors from front to back.
pub struct WeightOnlyLinear<C> {
    /// For each input.
    codes: Vec<C>,
    /// For each group.
    grids: Vec<Grid>,
    bias: Vec<PanelRow>,
    filters: usize,
    inputs: usize,
    group_size: usize,
}

#[derive(Clone, Copy, Default)]
struct Grid {
    scales: PanelRow,
    zero_points: [u8; PANEL],
}

struct Panel<'a, C> {
    codes: &'a [C],
    grids: &'a [Grid],
    group_size: usize,
}

/// A weight as it is stored: `[filters, groups, size of a group]` codes, the last group perhaps not
/// full, and a scale and a zero point for each group.
pub struct Groups<'a, T> {
    pub codes: &'a [T],
    pub scales: &'a [f32],
    pub zero_points: &'a [u8],
    /// The weights in a filter.
    pub inputs: usize,
}

impl Int4Linear {
    pub fn pack(weight: &Groups<u8>, bias: &[f32]) -> Result<Self> {
        ensure(weight.codes.iter().all(|code| *code < 16), "a code has more than 4 bits")?;
        Self::of_groups(weight, bias)
    }
}

impl Int8WeightLinear {
    /// `codes` has a row for each of the `scales` and the `bias`.
    pub fn pack(codes: &[i8], scales: &[f32], bias: &[f32]) -> Result<Self> {
        let inputs = codes.len() / bias.len().max(1);
        Self::of_groups(&Groups { codes, scales, zero_points: &vec![0; bias.len()], inputs }, bias)
    }
}

impl<C: Codes> WeightOnlyLinear<C> {
    fn of_groups(weight: &Groups<C::Stored>, bias: &[f32]) -> Result<Self> {
        let Groups { codes, scales, zero_points, inputs } = *weight;
        let filters = bias.len();
        let groups = scales.len() / filters.max(1);
        let group_size = codes.len() / scales.len().max(1);
        let fits = group_size > 0
            && [scales.len(), zero_points.len()] == [filters * groups; 2]
            && codes.len() == scales.len() * group_size
            && inputs.div_ceil(group_size) == groups;
        ensure(fits, "the codes, scales, zero points and bias do not fit each other")?;
        let panels = filters.div_ceil(PANEL);
        let mut packed = vec![C::default(); panels * inputs];
        Tile::whole(&mut packed, inputs).share_out([1, inputs], codes.len(), |mut tile| {
            let panel = tile.rows.start;
            for (lane, filter) in threads::part(&(0..filters), PANEL, panel).enumerate() {
                let own = &codes[filter * groups * group_size..];
                tile.row(panel).iter_mut().zip(own).for_each(|(all, code)| all.set(lane, *code));
            }
        });
        let mut grids = vec![Grid::default(); panels * groups];
        for (at, (scale, zero_point)) in scales.iter().zip(zero_points).enumerate() {
            let filter = at / groups;
            let grid = &mut grids[filter / PANEL * groups + at % groups];
            grid.scales[filter % PANEL] = *scale;
            grid.zero_points[filter % PANEL] = *zero_point;
        }
        let mut padded = vec![[0.0; PANEL]; panels];
        padded.as_flattened_mut()[..filters].copy_from_slice(bias);
        Ok(Self { codes: packed, grids, bias: padded, filters, inputs, group_size })
    }

    fn panel(&self, index: usize) -> Panel<'_, C> {
        let groups = self.inputs.div_ceil(self.group_size);
        Panel {
            codes: &self.codes[index * self.inputs..][..self.inputs],
            grids: &self.grids[index * groups..][..groups],
            group_size: self.group_size,
        }
    }

    pub fn run(&self, input: &[f32], epilogue: Epilogue, output: &mut [f32]) -> Result<()> {
        let Self { filters, inputs, group_size, .. } = *self;
        crate::require_rows(
            input.len(),
            inputs,
            output.len(),
            filters,
            epilogue.residual.map(<[f32]>::len),
        )?;
        let rows = input.len() / inputs;
        let is_direct = rows <= MOST_DIRECT_ROWS;
        let tokens = input.chunks(inputs).take(if is_direct { rows } else { 0 });
        let tokens: Vec<Token> = tokens.map(|values| Token::new(values, group_size)).collect();
        let blocks = if is_direct { Vec::new() } else { interleave(input, inputs) };
        let work = output.len() * inputs * FLOAT_COST;
        Tile::whole(output, filters).share_out([rows.max(1), PANEL], work, |mut tile| {
            let index = tile.columns.start / PANEL;
            let panel = self.panel(index);
            let mut values =
                vec![self.bias[index]; if is_direct { rows } else { rows.next_multiple_of(ROWS) }];
            if is_direct {
                for (token, values) in tokens.iter().zip(&mut values) {
                    multiply_directly(&panel, token, values);
                }
            } else {
                AddProduct { blocks: &blocks, weights: &expand(&panel), sums: &mut values }
                    .dispatch();
            }
            let width = tile.columns.len();
            let values = values.as_flattened_mut();
            // The last panel may have filters to spare.
            if width < PANEL {
                (0..rows).for_each(|row| {
                    values.copy_within(row * PANEL..row * PANEL + width, row * width)
                });
            }
            epilogue.write(&mut values[..rows * width], &mut tile, filters);
        });
        Ok(())
    }
}

struct Token<'a> {
    values: &'a [f32],
    /// Of each group's values, which its zero point is multiplied with.
    sums: Vec<f32>,
}

impl<'a> Token<'a> {
    fn new(values: &'a [f32], group_size: usize) -> Self {
        Self { values, sums: values.chunks(group_size).map(|group| group.iter().sum()).collect() }
    }
}

vectorized! {
    fn multiply_directly<C: Codes>(panel: &Panel<C>, token: &Token, totals: &mut PanelRow) {
        let groups = panel.codes.chunks(panel.group_size).zip(token.values.chunks(panel.group_size));
        for ((codes, inputs), (grid, input_sum)) in groups.zip(panel.grids.iter().zip(&token.sums)) {
            let mut sums = [[0f32; LANES]; 2];
            for (codes, input) in codes.iter().zip(inputs) {
                prefetch(codes);
                let halves = codes.unpack();
                for half in 0..2 {
                    for lane in 0..LANES {
                        sums[half][lane] = halves[half][lane].mul_add(*input, sums[half][lane]);
                    }
                }
            }
            for (lane, sum) in sums.as_flattened().iter().enumerate() {
                totals[lane] += (sum - f32::from(grid.zero_points[lane]) * input_sum) * grid.scales[lane];
            }
        }
    }
}

vectorized! {
    fn expand<C: Codes>(panel: &Panel<C>) -> Vec<PanelRow> {
        let mut floats = Vec::with_capacity(panel.codes.len());
        for (codes, grid) in panel.codes.chunks(panel.group_size).zip(panel.grids) {
            let scales = grid.scales;
            let zero_points = grid.zero_points.map(f32::from);
            for codes in codes {
                prefetch(codes);
                let mut row = [0.0; PANEL];
                for (lane, code) in codes.unpack().as_flattened().iter().enumerate() {
                    row[lane] = (code - zero_points[lane]) * scales[lane];
                }
                floats.push(row);
            }
        }
        floats
    }
}

/// Asks for the memory a page after `place`, where the CPU would not look ahead by itself.
#[inline(always)]
fn prefetch<T>(place: &T) {
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    // SAFETY: it reads nothing, so the address may lie anywhere.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(place).cast::<i8>().wrapping_add(4096));
    }
    let _ = place;
}
