//! Floats to `u8` codes. tchpress simulates this arithmetic bit for bit, so it is part of the format.

use rten_simd::{Isa, SimdOp};
use rten_vecmath::{MinMax, Sum};

/// Keeps a token that is all zeros from getting a scale of zero.
const LEAST_SPAN: f32 = 1e-30;

/// To the nearest integer, and ties to the even one, for magnitudes below 2^22. Unlike a cast, it
/// compiles to vector instructions.
#[inline(always)]
pub fn round(value: f32) -> i32 {
    const SHIFT: f32 = (3 << 22) as f32;
    ((value + SHIFT).to_bits() as i32).wrapping_sub(SHIFT.to_bits() as i32)
}

/// A value is `(code - zero_point) * scale`.
#[derive(Clone, Copy)]
pub struct TokenScale {
    pub scale: f32,
    pub zero_point: u8,
}

/// Gives each token codes from 0 to `max_code`, which span its values and zero. With NaN or infinity
/// among them, its scale is NaN.
pub struct QuantizeTokens<'a> {
    /// Row after row.
    pub tokens: &'a [f32],
    pub width: usize,
    /// What each channel is first multiplied by.
    pub factors: Option<&'a [f32]>,
    pub max_code: u8,
}

impl SimdOp for QuantizeTokens<'_> {
    type Output = (Vec<u8>, Vec<TokenScale>);

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> Self::Output {
        let mut codes = vec![0; self.tokens.len()];
        let mut scales = Vec::with_capacity(self.tokens.len() / self.width);
        let mut scaled = vec![0.0; self.factors.map_or(0, <[f32]>::len)];
        for (mut token, codes) in
            self.tokens.chunks_exact(self.width).zip(codes.chunks_exact_mut(self.width))
        {
            if let Some(factors) = self.factors {
                for ((product, value), factor) in scaled.iter_mut().zip(token).zip(factors) {
                    *product = value * factor;
                }
                token = &scaled;
            }
            let (least, most) = MinMax::new(token).eval(isa);
            let least = least.min(0.0);
            let inverse =
                (most.max(0.0) - least).max(LEAST_SPAN).recip() * f32::from(self.max_code);
            let zero_point = (-least * inverse).round_ties_even() as u8;
            for (code, value) in codes.iter_mut().zip(token) {
                let steps = round(value * inverse).wrapping_add(zero_point.into());
                *code = steps.min(self.max_code.into()) as u8;
            }
            let is_finite = Sum::new(token).eval(isa).is_finite();
            scales.push(TokenScale {
                scale: if is_finite { inverse.recip() } else { f32::NAN },
                zero_point,
            });
        }
        (codes, scales)
    }
}
