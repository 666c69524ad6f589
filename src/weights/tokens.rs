//! Rounding an activation with a scale for each token, which needs no calibration.

use super::straight_through;
use crate::error::Result;
use tch::Tensor;

/// Keeps a token that is all zeros from getting a scale of zero.
pub(crate) const LEAST_TOKEN_SCALE: f64 = 1e-30;

/// For each row along the last axis, the scale that takes its largest magnitude to `max_code`.
pub(crate) fn token_scales(tokens: &Tensor, max_code: i64) -> Result<Tensor> {
    let largest = tokens.f_detach()?.f_abs()?.f_amax(-1, true)?;
    Ok(largest.f_div_scalar(max_code)?.f_clamp_min(LEAST_TOKEN_SCALE)?)
}

/// A gradient passes straight through.
pub(crate) fn round_tokens(tokens: &Tensor, max_code: i64) -> Result<Tensor> {
    let scales = token_scales(tokens, max_code)?;
    let rounded = tokens.f_detach()?.f_div(&scales)?.f_round_()?.f_mul_(&scales)?;
    if tokens.requires_grad() { straight_through(&rounded, tokens) } else { Ok(rounded) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_token_has_its_own_steps() {
        let tokens =
            Tensor::from_slice2(&[[-6f32, 2.9, 0.9], [0.0, 0.0, 0.0], [300.0, 140.0, -60.0]]);
        let expected =
            Tensor::from_slice2(&[[-6f32, 2.0, 0.0], [0.0, 0.0, 0.0], [300.0, 100.0, -100.0]]);
        assert_eq!(round_tokens(&tokens, 3).unwrap(), expected);
    }
}
