//! Rounding that makes up for each weight's error in the weights still to be rounded (GPTQ).
//!
//! With the inputs' covariance H = L Lᵀ and the errors E, the output's squared error is ‖E L‖².
//! Column k of E L involves only the errors from k on. So going from the last input to the first,
//! each weight is rounded from the value that would cancel its column. This is GPTQ's result from
//! one Cholesky factor and no inverse.

use super::levels::Levels;
use crate::algorithms::fitting::damping;
use crate::error::Result;
use tch::Tensor;

const BLOCK: i64 = 64;
const DAMPING_FLOOR: f64 = 0.1;

/// `weight` is `[filters, d]`, and `covariance` is `[groups, d, d]`, from `rows` patches.
/// Returns the codes.
pub(super) fn round(
    weight: &Tensor,
    levels: &Levels,
    covariance: Tensor,
    rows: f64,
    keeps_zeros: bool,
) -> Result<Tensor> {
    let (groups, inputs, filters) = (covariance.size()[0], weight.size()[1], weight.size()[0]);
    // The most active inputs go last, and so are rounded first, when most is left to make up.
    let variances = covariance.f_diagonal(0, 1, 2)?;
    let order = variances.f_sum_dim_intlist(0, false, None)?.f_argsort_stable(true, 0, false)?;
    let damping = damping(&variances, rows, DAMPING_FLOOR)?.f_index_select(1, &order)?;
    drop(variances);
    let sorted = covariance.f_index_select(1, &order)?;
    drop(covariance);
    let sorted = sorted.f_index_select(2, &order)?;
    drop(sorted.f_diagonal(0, 1, 2)?.f_add_(&damping)?);
    let Ok(mut factor) = sorted.f_linalg_cholesky(true) else { return levels.codes(weight) };
    drop(sorted);
    let feedback = factor.f_div_(&factor.f_diagonal(0, 1, 2)?.f_unsqueeze_copy(2)?)?;

    // From here on, tensors are `[groups, inputs, filters of a group]`, in units of one step.
    let by_group = |tensor: &Tensor| {
        tensor
            .f_expand([filters, -1], false)?
            .f_reshape([groups, filters / groups, -1])?
            .f_transpose(1, 2)?
            .f_contiguous()
    };
    let exact = by_group(&weight.f_div(&levels.scale)?.f_index_select(1, &order)?)?;
    let (low, high) = (by_group(&levels.low)?, by_group(&levels.high)?);
    let is_free = keeps_zeros.then(|| exact.f_ne(0)).transpose()?;
    let errors = exact.f_zeros_like()?;
    let mut end = inputs;
    while end > 0 {
        let start = (end - BLOCK).max(0);
        let block = feedback.f_narrow(1, start, end - start)?;
        let owed = block.f_narrow(2, end, inputs - end)?.f_bmm(&errors.f_narrow(
            1,
            end,
            inputs - end,
        )?)?;
        let wanted = exact.f_narrow(1, start, end - start)?.f_add(&owed)?;
        for k in (start..end).rev() {
            let code = wanted
                .f_narrow(1, k - start, 1)?
                .f_round()?
                .f_clamp_tensor_(Some(&low), Some(&high))?;
            let code = is_free
                .as_ref()
                .map_or(Ok(code.shallow_clone()), |all| code.f_mul(&all.f_narrow(1, k, 1)?))?;
            let error = exact.f_narrow(1, k, 1)?.f_sub(&code)?;
            let shares = block.f_narrow(1, 0, k - start)?.f_narrow(2, k, 1)?;
            drop(wanted.f_narrow(1, 0, k - start)?.f_addcmul_(&shares, &error)?);
            errors.f_narrow(1, k, 1)?.f_copy_(&error)?;
        }
        end = start;
    }
    let codes = exact.f_sub(&errors)?.f_round()?.f_transpose(1, 2)?.f_reshape([filters, inputs])?;
    Ok(codes.f_index_select(1, &order.f_argsort(0, false)?)?)
}

#[cfg(test)]
mod tests {
    use super::super::levels::Format;
    use super::super::options::Mode;
    use super::*;
    use crate::testing::{noise, seeded};
    use proptest::prelude::*;

    /// GPTQ as published: round one input at a time, and update the rest through the inverse.
    fn naive(weight: &Tensor, levels: &Levels, covariance: &Tensor, rows: f64) -> Tensor {
        let damping =
            damping(&covariance.diag(0).unsqueeze(0), rows, DAMPING_FLOOR).unwrap().squeeze_dim(0);
        let mut inverse = (covariance + damping.diag(0)).inverse();
        let (mut remaining, codes) = (weight.copy(), weight.zeros_like());
        for k in Vec::<i64>::try_from(covariance.diag(0).argsort(0, true)).unwrap() {
            let column = remaining.narrow(1, k, 1);
            codes.narrow(1, k, 1).copy_(&levels.codes(&column).unwrap());
            let direction = inverse.narrow(0, k, 1) / inverse.double_value(&[k, k]);
            remaining = &remaining - (&column - levels.round(&column).unwrap()) * &direction;
            inverse = &inverse - inverse.narrow(1, k, 1) * direction;
        }
        codes
    }

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn equals_the_naive_algorithm(seed in 0u64..1000, inputs in 2i64..150) {
            let weight = noise(&[6, inputs], seed);
            let patches = noise(&[400, inputs], seed + 1).mm(&noise(&[inputs, inputs], seed + 2));
            let covariance = patches.tr().mm(&patches) / 400.0;
            let format = Format { bits: 4, mode: Mode::Symmetric, signed: None, per_channel: true, code_limit: Some(127) };
            let levels = format.levels(&weight.amin(1, true), &weight.amax(1, true)).unwrap();

            let codes = round(&weight, &levels, covariance.unsqueeze(0), 400.0, false).unwrap();

            // A tie that falls the other way changes the rest of one filter.
            let expected = naive(&weight, &levels, &covariance, 400.0);
            let equal_filters = codes.eq_tensor(&expected).all_dim(1, false).sum(None).int64_value(&[]);
            prop_assert!(equal_filters >= 5, "{equal_filters} of 6 filters are equal");
        }
    }
}
