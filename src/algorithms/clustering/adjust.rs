//! Moves the centroids once every weight has chosen one. k-means goes by each weight's own error, and
//! this by the error in the layer's output, where those of correlated inputs add up.

use crate::calibration::conjugate_gradients;
use crate::error::Result;
use tch::Tensor;

const ITERATIONS: usize = 4;

/// What to add to each weight of `[filters, d]` to lower `lost covariance lostᵀ`, the same for all
/// of a cluster. `positions` has a row for each table of `count` centroids, and weights that are not
/// `free` stay. Conjugate gradients solve all tables at once.
pub(super) fn shifts(
    lost: &Tensor,
    covariance: &Tensor,
    positions: &Tensor,
    count: i64,
    is_free: &Tensor,
) -> Result<Tensor> {
    let spread =
        |tables: &Tensor| tables.f_gather(1, positions, false)?.f_view_as(lost)?.f_mul_(is_free);
    let collect = |weights: Tensor| {
        let mut sums =
            Tensor::f_zeros([positions.size()[0], count], (lost.f_kind()?, lost.device()))?;
        sums.f_scatter_add_(1, positions, &weights.f_mul(is_free)?.f_reshape_as(positions)?)
    };
    let multiply = |tables: &Tensor| collect(spread(tables)?.f_mm(covariance)?);
    let diagonal = collect(covariance.f_diagonal(0, 0, 1)?.f_expand_as(lost)?)?;
    let wanted = collect(lost.f_mm(covariance)?)?;
    Ok(spread(&conjugate_gradients(multiply, &diagonal, wanted, ITERATIONS)?)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{decibels, noise, seeded};
    use proptest::prelude::*;
    use tch::Kind;

    proptest! {
        #![proptest_config(seeded(24))]
        #[test]
        fn equals_one_exact_solve_for_each_table(seed in 0u64..1000, count in 2i64..5) {
            let inputs = noise(&[60, 20], seed).mm(&noise(&[20, 20], seed + 1));
            let covariance = inputs.tr().mm(&inputs);
            let lost = noise(&[3, 20], seed + 2);
            let positions = noise(&[3, 20], seed + 3).argsort(1, false).remainder(count);

            let found = shifts(&lost, &covariance, &positions, count, &Tensor::from(true)).unwrap();

            let members = positions.one_hot(count).to_kind(Kind::Float);
            let weighted = members.transpose(1, 2).matmul(&covariance);
            let exact = weighted.bmm(&members).inverse().bmm(&weighted.bmm(&lost.unsqueeze(2)));
            prop_assert!(decibels(&found, &members.bmm(&exact).squeeze_dim(2)) > 50.0);
        }
    }
}
