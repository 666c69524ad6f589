//! What a linear kernel does after its multiply-adds.

use crate::threads::Tile;
use crate::{Result, vectorized};
use rten_simd::SimdUnaryOp;
use rten_vecmath::{ApproxGelu, Gelu, Silu};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    None,
    Relu,
    Gelu,
    GeluTanh,
    Silu,
}

impl Activation {
    pub fn named(name: &str) -> Result<Self> {
        Ok(match name {
            "none" => Self::None,
            "relu" => Self::Relu,
            "gelu" => Self::Gelu,
            "gelu_tanh" => Self::GeluTanh,
            "silu" => Self::Silu,
            _ => return Err(format!("there is no activation `{name}`")),
        })
    }

    fn apply(self, values: &mut [f32]) {
        match self {
            Self::None => {}
            Self::Relu => relu(values),
            Self::Gelu => Gelu {}.map_mut(values),
            Self::GeluTanh => ApproxGelu {}.map_mut(values),
            Self::Silu => Silu {}.map_mut(values),
        }
    }
}

/// The activation, and then an add.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    pub activation: Activation,
    /// In the shape of the output.
    pub residual: Option<&'a [f32]>,
}

impl Epilogue<'_> {
    /// `values` are those of `tile`, row after row, in an output with this many `filters`.
    pub fn write(self, values: &mut [f32], tile: &mut Tile<f32>, filters: usize) {
        self.activation.apply(values);
        let columns = tile.columns.clone();
        for (row, values) in tile.rows.clone().zip(values.chunks_exact(columns.len())) {
            match self.residual {
                Some(all) => add(values, &all[row * filters..][columns.clone()], tile.row(row)),
                None => tile.row(row).copy_from_slice(values),
            }
        }
    }
}

vectorized! {
    /// NaN stays NaN.
    fn relu(values: &mut [f32]) {
        for value in values {
            *value = if *value < 0.0 { 0.0 } else { *value };
        }
    }
}

vectorized! {
    fn add(left: &[f32], right: &[f32], sums: &mut [f32]) {
        for ((sum, left), right) in sums.iter_mut().zip(left).zip(right) {
            *sum = left + right;
        }
    }
}
