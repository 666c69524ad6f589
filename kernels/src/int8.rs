//! A linear layer with 8-bit weights, which quantizes each token by its own scale.

use crate::activation::{Activation, Epilogue};
use crate::integer_product::{Filters, TILE_SIZE};
use crate::threads::Tile;
use crate::tokens::{QuantizeTokens, TokenScale};
use crate::{Result, ensure, vectorized};
use rten_simd::SimdOp;
use std::ops::Range;

pub struct Int8Linear {
    filters: Filters,
    /// What each channel of the input is multiplied by, before it is quantized.
    input_factors: Option<Vec<f32>>,
    /// The rest have an entry for each filter.
    code_sums: Vec<i32>,
    scales: Vec<f32>,
    bias: Vec<f32>,
}

impl Int8Linear {
    /// `codes` has a row for each of the `scales` and the `bias`.
    pub fn pack(
        codes: &[i8],
        scales: &[f32],
        bias: &[f32],
        input_factors: Option<&[f32]>,
    ) -> Result<Self> {
        let filters = Filters::pack(codes, codes.len() / scales.len().max(1))?;
        ensure(
            [scales.len(), bias.len()] == [filters.count; 2],
            "there must be one scale and one bias for each filter",
        )?;
        ensure(
            input_factors.is_none_or(|factors| factors.len() == filters.inputs),
            "there must be one factor for each input",
        )?;
        let input_factors = input_factors.map(<[f32]>::to_vec);
        let sum = |filter: &[i8]| filter.iter().map(|code| i32::from(*code)).sum();
        let code_sums = codes.chunks(filters.inputs).map(sum).collect();
        Ok(Self { filters, input_factors, code_sums, scales: scales.to_vec(), bias: bias.to_vec() })
    }

    pub fn run(
        &self,
        input: &[f32],
        max_code: u8,
        epilogue: Epilogue,
        output: &mut [f32],
    ) -> Result<()> {
        let Filters { count, inputs, .. } = self.filters;
        crate::require_rows(
            input.len(),
            inputs,
            output.len(),
            count,
            epilogue.residual.map(<[f32]>::len),
        )?;
        ensure(max_code > 0, "the largest code must be from 1 to 255")?;
        let prepare = |rows: Range<usize>| {
            let tokens = &input[rows.start * inputs..rows.end * inputs];
            let factors = self.input_factors.as_deref();
            let (codes, scales) =
                QuantizeTokens { tokens, width: inputs, factors, max_code }.dispatch();
            (codes.into(), scales)
        };
        self.filters.multiply(output, prepare, |sums, tokens, tile| {
            if epilogue.activation == Activation::None {
                return scale(self, sums, tokens, epilogue.residual, tile);
            }
            let mut values = [0.0; TILE_SIZE];
            let values = &mut values[..sums.len()];
            scale_apart(self, sums, tokens, tile.columns.clone(), values);
            epilogue.write(values, tile, count);
        });
        Ok(())
    }

    /// The real values of one token's `sums` for these `columns`.
    #[inline(always)]
    fn values(
        &self,
        sums: &[i32],
        token: TokenScale,
        columns: Range<usize>,
    ) -> impl Iterator<Item = f32> {
        let sums = sums.iter().zip(&self.code_sums[columns.clone()]);
        let numbers = self.scales[columns.clone()].iter().zip(&self.bias[columns]);
        sums.zip(numbers).map(move |((sum, code_sum), (scale, bias))| {
            let centred = sum.wrapping_sub(i32::from(token.zero_point).wrapping_mul(*code_sum));
            centred as f32 * token.scale * scale + bias
        })
    }
}

vectorized! {
    /// Straight into the output, where there is no activation between.
    fn scale(layer: &Int8Linear, sums: &[i32], tokens: &[TokenScale], residual: Option<&[f32]>, tile: &mut Tile<f32>) {
        let columns = tile.columns.clone();
        for ((row, sums), token) in tile.rows.clone().zip(sums.chunks_exact(columns.len())).zip(tokens) {
            let pairs = tile.row(row).iter_mut().zip(layer.values(sums, *token, columns.clone()));
            match residual {
                None => for (element, value) in pairs {
                    *element = value;
                },
                Some(all) => for ((element, value), added) in pairs.zip(&all[row * layer.filters.count..][columns.clone()]) {
                    *element = value + added;
                },
            }
        }
    }
}

vectorized! {
    fn scale_apart(layer: &Int8Linear, sums: &[i32], tokens: &[TokenScale], columns: Range<usize>, values: &mut [f32]) {
        let rows = sums.chunks_exact(columns.len()).zip(values.chunks_exact_mut(columns.len()));
        for ((sums, row), token) in rows.zip(tokens) {
            for (element, value) in row.iter_mut().zip(layer.values(sums, *token, columns.clone())) {
                *element = value;
            }
        }
    }
}
