//! A linear layer with 4-bit weights in groups, each with a scale and a zero point. Its inputs stay
//! floats.
//!
//! A few rows are multiplied straight from the codes, as reading those is all that takes time. For
//! many, each panel of filters is expanded once, and goes to `rten-gemm`. That crate's own 4-bit
//! product has no zero points.

use crate::activation::Epilogue;
use crate::threads::{self, Tile};
use crate::{Result, ensure, vectorized};
use rten_gemm::{BiasVector, GemmExecutor, GemmInputA, GemmInputB, GemmOptions};
use rten_tensor::NdTensorView;

const LANES: usize = 16;
/// The filters that are stored side by side.
const PANEL: usize = 2 * LANES;
const MOST_DIRECT_ROWS: usize = 3;
/// `rten-gemm` computes this many rows on the calling thread.
const GEMM_ROWS: usize = 60;
/// A float's multiply-add takes about this many 8-bit ones.
const FLOAT_COST: usize = 8;

type PanelRow = [f32; PANEL];

thread_local! {
    static GEMM: GemmExecutor = GemmExecutor::new();
}

struct Panel {
    /// For each input: the codes of the first filters in the low halves, and of the rest in the high.
    codes: Vec<[u8; LANES]>,
    /// For each group.
    scales: Vec<PanelRow>,
    zero_points: Vec<[u8; PANEL]>,
    bias: PanelRow,
}

pub struct Int4Linear {
    panels: Vec<Panel>,
    filters: usize,
    inputs: usize,
    group_size: usize,
}

/// A weight as it is stored: `[filters, groups, size of a group]` codes, the last group perhaps not
/// full, and a scale and a zero point for each group.
pub struct Groups<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [f32],
    pub zero_points: &'a [u8],
    /// The weights in a filter.
    pub inputs: usize,
}

impl Int4Linear {
    pub fn pack(weight: &Groups, bias: &[f32]) -> Result<Self> {
        let Groups { codes, scales, zero_points, inputs } = *weight;
        let filters = bias.len();
        let groups = scales.len() / filters.max(1);
        let group_size = codes.len() / scales.len().max(1);
        let fits = group_size > 0
            && [scales.len(), zero_points.len()] == [filters * groups; 2]
            && codes.len() == scales.len() * group_size
            && inputs.div_ceil(group_size) == groups;
        ensure(fits, "the codes, scales, zero points and bias do not fit each other")?;
        ensure(codes.iter().all(|code| *code < 16), "a code has more than 4 bits")?;
        let panels = threads::map(filters.div_ceil(PANEL), codes.len(), |index| {
            let mut panel = Panel {
                codes: vec![[0; LANES]; inputs],
                scales: vec![[0.0; PANEL]; groups],
                zero_points: vec![[0; PANEL]; groups],
                bias: [0.0; PANEL],
            };
            for (lane, filter) in threads::part(&(0..filters), PANEL, index).enumerate() {
                let own = &codes[filter * groups * group_size..];
                for (pairs, code) in panel.codes.iter_mut().zip(own) {
                    pairs[lane % LANES] |= code << (4 * (lane / LANES));
                }
                for group in 0..groups {
                    panel.scales[group][lane] = scales[filter * groups + group];
                    panel.zero_points[group][lane] = zero_points[filter * groups + group];
                }
                panel.bias[lane] = bias[filter];
            }
            panel
        });
        Ok(Self { panels, filters, inputs, group_size })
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
        let work = output.len() * inputs * FLOAT_COST;
        Tile::whole(output, filters).share_out([rows.max(1), PANEL], work, |mut tile| {
            let panel = &self.panels[tile.columns.start / PANEL];
            let mut values = vec![[0.0; PANEL]; rows];
            if is_direct {
                for (token, values) in tokens.iter().zip(&mut values) {
                    multiply_directly(panel, group_size, token, values);
                }
            } else {
                self.multiply_expanded(panel, input, &mut values);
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

    fn multiply_expanded(&self, panel: &Panel, input: &[f32], values: &mut [PanelRow]) {
        let mut floats = vec![[0.0; PANEL]; self.inputs];
        expand(panel, self.group_size, &mut floats);
        let floats = NdTensorView::from_data([self.inputs, PANEL], floats.as_flattened());
        GEMM.with(|gemm| {
            let packed = gemm.prepack_b(floats);
            for (rows, values) in
                input.chunks(GEMM_ROWS * self.inputs).zip(values.chunks_mut(GEMM_ROWS))
            {
                let rows = NdTensorView::from_data([values.len(), self.inputs], rows);
                let options =
                    GemmOptions { bias: Some(BiasVector::Row(&panel.bias)), ..Default::default() };
                gemm.gemm(
                    values.as_flattened_mut(),
                    GemmInputA::Unpacked(rows),
                    GemmInputB::Packed(&packed),
                    options,
                )
                .expect("the sizes were checked");
            }
        });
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

#[inline(always)]
fn unpack(pairs: &[u8; LANES]) -> [[f32; LANES]; 2] {
    let mut codes = [[0.0; LANES]; 2];
    for (lane, pair) in pairs.iter().map(|pair| i32::from(*pair)).enumerate() {
        codes[0][lane] = (pair & 15) as f32;
        codes[1][lane] = (pair >> 4) as f32;
    }
    codes
}

vectorized! {
    fn multiply_directly(panel: &Panel, group_size: usize, token: &Token, totals: &mut PanelRow) {
        *totals = panel.bias;
        let groups = panel.codes.chunks(group_size).zip(token.values.chunks(group_size));
        for (group, (codes, inputs)) in groups.enumerate() {
            let mut sums = [[0f32; LANES]; 2];
            for (pairs, input) in codes.iter().zip(inputs) {
                let halves = unpack(pairs);
                for half in 0..2 {
                    for lane in 0..LANES {
                        sums[half][lane] = halves[half][lane].mul_add(*input, sums[half][lane]);
                    }
                }
            }
            let (scales, zero_points) = (&panel.scales[group], &panel.zero_points[group]);
            let input_sum = token.sums[group];
            for (lane, sum) in sums.as_flattened().iter().enumerate() {
                totals[lane] += (sum - f32::from(zero_points[lane]) * input_sum) * scales[lane];
            }
        }
    }
}

vectorized! {
    fn expand(panel: &Panel, group_size: usize, floats: &mut [PanelRow]) {
        let groups = panel.codes.chunks(group_size).zip(floats.chunks_mut(group_size));
        for (group, (codes, floats)) in groups.enumerate() {
            let scales = panel.scales[group];
            let zero_points = panel.zero_points[group].map(f32::from);
            for (pairs, floats) in codes.iter().zip(floats) {
                for (lane, code) in unpack(pairs).as_flattened().iter().enumerate() {
                    floats[lane] = (code - zero_points[lane]) * scales[lane];
                }
            }
        }
    }
}
