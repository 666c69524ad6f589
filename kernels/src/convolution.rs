//! 1x1 convolutions of channels-last `u8` codes, and how any convolution's sums become its output.

use crate::integer_product::Filters;
use crate::threads::Tile;
use crate::tokens::round;
use crate::{Result, ensure, vectorized};
use std::ops::Range;

/// An element of an output: a float, or the nearest code.
pub trait Element: Send + Copy {
    fn of(value: f32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn of(value: f32) -> Self {
        value
    }
}

impl Element for u8 {
    #[inline(always)]
    fn of(value: f32) -> Self {
        let floored = if value > 0.0 { value } else { 0.0 };
        round(if floored < 255.0 { floored } else { 255.0 }) as u8
    }
}

/// A filter's output is its sum of codes times its scale, plus its bias.
pub struct Scaling {
    pub scales: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Scaling {
    pub fn new(scales: &[f32], bias: &[f32], weights: usize) -> Result<Self> {
        let fits = !scales.is_empty()
            && scales.len() == bias.len()
            && weights.is_multiple_of(scales.len());
        ensure(fits && weights > 0, "there must be one scale and one bias for each filter")?;
        Ok(Self { scales: scales.to_vec(), bias: bias.to_vec() })
    }
}

/// Codes in the shape of the output, which are added to it times `scale`.
#[derive(Clone, Copy)]
pub struct Residual<'a> {
    pub codes: &'a [u8],
    pub scale: f32,
}

pub struct Pointwise {
    filters: Filters,
    scaling: Scaling,
}

impl Pointwise {
    pub fn pack(codes: &[i8], scales: &[f32], bias: &[f32]) -> Result<Self> {
        let scaling = Scaling::new(scales, bias, codes.len())?;
        Ok(Self { filters: Filters::pack(codes, codes.len() / scales.len())?, scaling })
    }

    /// Each pixel is a row of `input` and of `output`.
    pub fn run<T: Element>(
        &self,
        input: &[u8],
        residual: Option<Residual>,
        output: &mut [T],
    ) -> Result<()> {
        let Filters { count, inputs, .. } = self.filters;
        let residual_length = residual.map(|residual| residual.codes.len());
        crate::require_rows(input.len(), inputs, output.len(), count, residual_length)?;
        let prepare =
            |rows: Range<usize>| (input[rows.start * inputs..rows.end * inputs].into(), ());
        self.filters.multiply(output, prepare, |sums, (), tile| {
            scale(&self.scaling, sums, residual, tile);
        });
        Ok(())
    }
}

vectorized! {
    fn scale<T: Element>(scaling: &Scaling, sums: &[i32], residual: Option<Residual>, tile: &mut Tile<T>) {
        let columns = tile.columns.clone();
        let (scales, bias) = (&scaling.scales[columns.clone()], &scaling.bias[columns.clone()]);
        for (row, sums) in tile.rows.clone().zip(sums.chunks_exact(columns.len())) {
            let numbers = sums.iter().zip(scales).zip(bias);
            let values = numbers.map(|((sum, scale), bias)| *sum as f32 * scale + bias);
            let pairs = tile.row(row).iter_mut().zip(values);
            let Some(Residual { codes, scale }) = residual else {
                for (element, value) in pairs {
                    *element = T::of(value);
                }
                continue;
            };
            let codes = &codes[row * scaling.scales.len()..][columns.clone()];
            for ((element, value), code) in pairs.zip(codes) {
                *element = T::of(value + f32::from(*code) * scale);
            }
        }
    }
}
