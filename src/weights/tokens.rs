//! Rounding an activation with a scale for each token, which needs no calibration.

use super::straight_through;
use crate::error::Result;
use tch::Tensor;

/// Keeps a token that is all zeros from getting a scale of zero.
pub(crate) const LEAST_TOKEN_SCALE: f64 = 1e-30;

/// The codes that each row along a tensor's last axis is rounded to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TokenCodes {
    pub max_code: i64,
    /// They run from `-max_code`, and reach the row's largest magnitude. Otherwise they run from 0,
    /// and span the row's values and zero.
    pub is_symmetric: bool,
}

impl TokenCodes {
    pub fn new(bits: u32, is_symmetric: bool) -> Self {
        Self { max_code: (1 << (bits - u32::from(is_symmetric))) - 1, is_symmetric }
    }

    /// The step between two codes in each row.
    pub fn scales(self, tokens: &Tensor) -> Result<Tensor> {
        if !self.is_symmetric {
            return Ok(self.least_and_inverse_scales(tokens)?[1].f_reciprocal()?);
        }
        let largest = tokens.f_abs()?.f_amax(-1, true)?;
        Ok(largest.f_div_scalar(self.max_code)?.f_clamp_min(LEAST_TOKEN_SCALE)?)
    }

    /// This is the arithmetic of `tchpress-kernels`, bit for bit.
    fn least_and_inverse_scales(self, tokens: &Tensor) -> Result<[Tensor; 2]> {
        let least = tokens.f_amin(-1, true)?.f_clamp_max(0)?;
        let span = tokens.f_amax(-1, true)?.f_clamp_min(0)?.f_sub(&least)?;
        let inverse = span.f_clamp_min(LEAST_TOKEN_SCALE)?.f_reciprocal()?;
        Ok([least, inverse.f_mul_scalar(self.max_code)?])
    }

    /// A gradient passes straight through.
    pub fn round(self, tokens: &Tensor) -> Result<Tensor> {
        let values = tokens.f_detach()?;
        let rounded = if self.is_symmetric {
            let scales = self.scales(&values)?;
            values.f_div(&scales)?.f_round_()?.f_mul_(&scales)?
        } else {
            let [least, inverse] = self.least_and_inverse_scales(&values)?;
            let lowest = least.f_mul(&inverse)?.f_round_()?;
            let highest = lowest.f_add_scalar(self.max_code)?;
            let mut steps = values.f_mul(&inverse)?.f_round_()?;
            steps.f_clamp_max_tensor_(&highest)?.f_mul_(&inverse.f_reciprocal()?)?
        };
        if tokens.requires_grad() { straight_through(&rounded, tokens) } else { Ok(rounded) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case(3, true, [[-6.0, 2.0, 0.0], [0.0; 3], [300.0, 100.0, -100.0]])]
    #[case(4, false, [[-6.675, 2.225, 0.0], [0.0; 3], [270.0, 180.0, -90.0]])]
    fn each_token_has_its_own_steps(
        #[case] max_code: i64,
        #[case] is_symmetric: bool,
        #[case] expected: [[f32; 3]; 3],
    ) {
        let tokens = Tensor::from_slice2(&[[-6f32, 2.9, 0.9], [0.0; 3], [300.0, 140.0, -60.0]]);
        let rounded = TokenCodes { max_code, is_symmetric }.round(&tokens).unwrap();
        assert!(rounded.allclose(&Tensor::from_slice2(&expected), 1e-6, 0.0, false), "{rounded}");
    }
}
