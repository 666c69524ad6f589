//! Solves many symmetric positive definite systems at once, given only their product with a vector.

use crate::error::Result;
use tch::{TchError, Tensor};

/// Approximates the `x` for which `multiply(x)` is `wanted`. Each system's unknowns lie along axis 1.
/// The `diagonal` of the matrices is the preconditioner, and an unknown for which it is 0 stays 0.
pub(crate) fn conjugate_gradients(
    multiply: impl Fn(&Tensor) -> Result<Tensor, TchError>,
    diagonal: &Tensor,
    wanted: Tensor,
    iterations: usize,
) -> Result<Tensor> {
    let dot = |a: &Tensor, b: &Tensor| a.f_mul(b)?.f_sum_dim_intlist(1, true, None);
    let ratio = |a: &Tensor, b: &Tensor| a.f_div(b)?.f_nan_to_num_(0.0, 0.0, 0.0);
    let mut solution = wanted.f_zeros_like()?;
    let mut residual = wanted;
    let mut direction = ratio(&residual, diagonal)?;
    let mut size = dot(&residual, &direction)?;
    for _ in 0..iterations {
        let response = multiply(&direction)?;
        let step = ratio(&size, &dot(&direction, &response)?)?;
        solution = solution.f_addcmul_(&step, &direction)?;
        residual = residual.f_addcmul_(&step.f_neg()?, &response)?;
        let scaled = ratio(&residual, diagonal)?;
        let next_size = dot(&residual, &scaled)?;
        direction = scaled.f_addcmul(&ratio(&next_size, &size)?, &direction)?;
        size = next_size;
    }
    Ok(solution)
}
