//! The weights that best give a layer's targets from its patches.

use super::{LayerStatistics, add_damping, conjugate_gradients};
use crate::error::Result;
use tch::Tensor;

const ITERATIONS: usize = 24;
/// The multiples of the usual damping that held-back samples choose among, and the one tried first.
const STRENGTHS: [f64; 7] = [0.25, 1.0, 4.0, 16.0, 64.0, 256.0, 1024.0];
const FIRST_STRENGTH: usize = 2;

/// How some weights, as `[groups, inputs, filters]`, miss their targets on some samples.
pub(crate) struct Regression {
    covariance: Tensor,
    /// The covariance of the patches with what the weights leave of the targets.
    shortfall: Tensor,
    rows: f64,
}

impl Regression {
    pub fn new(weights: &Tensor, covariance: Tensor, statistics: &LayerStatistics) -> Result<Self> {
        let shortfall = statistics.cross_covariance()?.f_sub(&covariance.f_bmm(weights)?)?;
        Ok(Self { covariance, shortfall, rows: statistics.rows() })
    }

    /// The best change of the weights. Damping pulls it towards zero, so what the data cannot tell
    /// stays as it was.
    pub fn solve(&self, strength: f64) -> Result<Tensor> {
        let factor = self.damped(strength)?.f_linalg_cholesky(false)?;
        Ok(self.shortfall.f_cholesky_solve(&factor, false)?)
    }

    /// Like [`Self::solve`] on the samples of both, with the damping under which these ones best
    /// predict the `held_back` ones. `importance` weighs each filter's squared error.
    pub fn solve_with(self, held_back: &Self, importance: &Tensor) -> Result<Tensor> {
        // Rounding can leave a weakly damped covariance without a factor.
        let error = |at: usize| match self.solve(STRENGTHS[at]) {
            Ok(change) => held_back.error_after(&change, importance),
            Err(_) => Ok(f64::INFINITY),
        };
        let mut best = (FIRST_STRENGTH, error(FIRST_STRENGTH)?);
        let stronger: Vec<usize> = (FIRST_STRENGTH + 1..STRENGTHS.len()).collect();
        for way in [stronger, (0..FIRST_STRENGTH).rev().collect()] {
            if best.0 != FIRST_STRENGTH {
                break;
            }
            for at in way {
                match error(at)? {
                    error if error < best.1 => best = (at, error),
                    _ => break,
                }
            }
        }
        self.pooled(held_back)?.solve(STRENGTHS[best.0])
    }

    /// Like [`Self::solve`], for weights that may change only where they are `free`.
    pub fn solve_where(mut self, is_free: &Tensor) -> Result<Tensor> {
        let mut covariance = self.damped(1.0)?;
        drop(self.covariance);
        let is_read = is_free.f_any_dim(2, true)?;
        if !is_free.f_equal(&is_read.f_expand_as(is_free)?)? {
            return solve_masked(&covariance, &self.shortfall, is_free);
        }
        // Whole inputs are masked, so all filters share one system, from which those are cut off.
        drop(covariance.f_mul_(&is_read)?.f_mul_(&is_read.f_transpose(1, 2)?)?);
        let is_unread = is_read.f_squeeze_dim(2)?.f_logical_not()?;
        drop(covariance.f_diagonal(0, 1, 2)?.f_masked_fill_(&is_unread, 1)?);
        let factor = covariance.f_linalg_cholesky(false)?;
        Ok(self.shortfall.f_mul_(&is_read)?.f_cholesky_solve(&factor, false)?)
    }

    fn damped(&self, strength: f64) -> Result<Tensor> {
        let covariance = self.covariance.f_alias_copy()?;
        add_damping(&covariance, self.rows, strength)?;
        Ok(covariance)
    }

    /// What `change` adds to the squared error.
    fn error_after(&self, change: &Tensor, importance: &Tensor) -> Result<f64> {
        let response = self.covariance.f_bmm(change)?.f_sub_(&self.shortfall.f_mul_scalar(2)?)?;
        let by_filter = response.f_mul(change)?.f_sum_dim_intlist(1, false, None)?;
        Ok(by_filter.f_flatten(0, -1)?.f_mul(importance)?.f_sum(None)?.f_double_value(&[])?)
    }

    fn pooled(mut self, other: &Self) -> Result<Self> {
        let rows = self.rows + other.rows;
        let share = other.rows / rows;
        Ok(Self {
            covariance: self.covariance.f_lerp_(&other.covariance, share)?,
            shortfall: self.shortfall.f_lerp_(&other.shortfall, share)?,
            rows,
        })
    }
}

/// Each filter has its own free inputs, and so its own system. Conjugate gradients solve them all
/// with one product by the whole matrix in each iteration.
pub(crate) fn solve_masked(matrix: &Tensor, wanted: &Tensor, is_free: &Tensor) -> Result<Tensor> {
    let multiply = |weights: &Tensor| matrix.f_bmm(weights)?.f_mul_(is_free);
    let diagonal = matrix.f_diagonal(0, 1, 2)?.f_unsqueeze(2)?;
    conjugate_gradients(multiply, &diagonal, wanted.f_mul(is_free)?, ITERATIONS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{decibels, noise, seeded};
    use proptest::prelude::*;

    /// Targets that are `signal` times a fixed function of 40 inputs, plus noise.
    fn regression(signal: f64, rows: i64, seed: u64) -> Regression {
        let inputs = noise(&[1, rows, 40], seed);
        let targets = inputs.bmm(&noise(&[1, 40, 6], 0)) * signal + noise(&[1, rows, 6], seed + 1);
        let moments = |other: &Tensor| inputs.transpose(1, 2).bmm(other) / rows;
        Regression { covariance: moments(&inputs), shortfall: moments(&targets), rows: rows as f64 }
    }

    #[test]
    fn held_back_samples_damp_a_fit_to_noise_and_not_one_to_a_signal() {
        let solve = |signal| {
            let held_back = regression(signal, 40, 3);
            regression(signal, 120, 1).solve_with(&held_back, &Tensor::from(1f32)).unwrap()
        };
        let size = |change: Tensor| change.norm().double_value(&[]);

        assert!(size(solve(0.0)) < 0.3 * size(regression(0.0, 160, 1).solve(1.0).unwrap()));
        assert!(decibels(&solve(10.0), &(noise(&[1, 40, 6], 0) * 10.0)) > 30.0);
    }

    proptest! {
            #![proptest_config(seeded(24))]
            #[test]
            fn equals_one_exact_solve_per_filter(seed in 0u64..1000, inputs in 4i64..20) {
                let rows = noise(&[60, inputs], seed);
                let matrix = rows.tr().mm(&rows);
    let wanted = noise(&[inputs, 3], seed + 1);
                let is_free = noise(&[inputs, 3], seed + 2).gt(0);
                let found = solve_masked(&matrix.unsqueeze(0), &wanted.unsqueeze(0), &is_free.unsqueeze(0)).unwrap();
                let expected = wanted.zeros_like();
                for filter in 0..3 {
                    let free = is_free.select(1, filter).nonzero().squeeze_dim(1);
                    let solved = matrix.index_select(0, &free).index_select(1, &free).inverse().mv(&wanted.select(1, filter).index_select(0, &free));
                    drop(expected.select(1, filter).index_copy_(0, &free, &solved));
                }
                prop_assert!(decibels(&found.squeeze_dim(0), &expected) > 70.0);
            }
        }
}
