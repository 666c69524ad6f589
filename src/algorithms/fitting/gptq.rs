//! Rounding that makes up for each weight's error in the weights still to be rounded (GPTQ).
//!
//! With the inputs' covariance H = L Lᵀ and the errors E, the output's squared error is ‖E L‖².
//! Column k of E L involves only the errors from k on. So going from the last input to the first,
//! each weight is rounded from the value that would cancel its column. This is GPTQ's result from
//! one Cholesky factor and no inverse.

use super::{DAMPING_FLOOR, damping};
use crate::error::Result;
use tch::Tensor;

const BLOCK: i64 = 64;

/// From the wanted weights of one input, `[filters, 1]`, and its number, to the nearest allowed.
pub(crate) type Nearest<'a> = &'a dyn Fn(&Tensor, i64) -> Result<Tensor>;

/// `weight` is `[filters, d]`, and `covariance` is `[groups, d, d]`, from `rows` patches.
pub(crate) fn round(
    weight: &Tensor,
    covariance: Tensor,
    rows: f64,
    keeps_zeros: bool,
    nearest: Nearest,
) -> Result<Tensor> {
    let (groups, inputs, filters) = (covariance.size()[0], weight.size()[1], weight.size()[0]);
    let (order, feedback) = feedback(covariance, rows)?;
    let numbers = Vec::<i64>::try_from(&order)?;

    // From here on, tensors are `[groups, inputs, filters of a group]`.
    let exact = weight
        .f_index_select(1, &order)?
        .f_reshape([groups, -1, inputs])?
        .f_transpose(1, 2)?
        .f_contiguous()?;
    let is_free = keeps_zeros.then(|| exact.f_ne(0)).transpose()?;
    let (rounded, errors) = (exact.f_zeros_like()?, exact.f_zeros_like()?);
    let mut end = inputs;
    while end > 0 {
        let start = (end - BLOCK).max(0);
        let own = |all: &Tensor| all.f_narrow(1, start, end - start);
        let block = own(&feedback)?;
        let owed = block.f_narrow(2, end, inputs - end)?.f_bmm(&errors.f_narrow(
            1,
            end,
            inputs - end,
        )?)?;
        let wanted = own(&exact)?.f_add(&owed)?;
        for k in (start..end).rev() {
            let mut column = wanted.f_narrow(1, k - start, 1)?;
            let mut taken = nearest(&column.f_reshape([filters, 1])?, numbers[k as usize])?
                .f_view_as(&column)?;
            if let Some(is_free) = &is_free {
                taken = taken.f_mul(&is_free.f_narrow(1, k, 1)?)?;
            }
            let error = exact.f_narrow(1, k, 1)?.f_sub(&taken)?;
            let shares = block.f_narrow(1, 0, k - start)?.f_narrow(2, k, 1)?;
            drop(wanted.f_narrow(1, 0, k - start)?.f_addcmul_(&shares, &error)?);
            column.f_copy_(&taken)?;
        }
        own(&rounded)?.f_copy_(&wanted)?;
        own(&errors)?.f_copy_(&own(&exact)?.f_sub(&wanted)?)?;
        end = start;
    }
    let rounded = rounded.f_transpose(1, 2)?.f_reshape([filters, inputs])?;
    Ok(rounded.f_index_select(1, &order.f_argsort(0, false)?)?)
}

/// The order of the inputs, and the share of each later one's error that each makes up for.
fn feedback(covariance: Tensor, rows: f64) -> Result<(Tensor, Tensor)> {
    // The most active inputs go last, and so are rounded first, when most is left to make up.
    let variances = covariance.f_diagonal(0, 1, 2)?;
    let order = variances.f_sum_dim_intlist(0, false, None)?.f_argsort_stable(true, 0, false)?;
    let damping = damping(&variances, rows, DAMPING_FLOOR)?.f_index_select(1, &order)?;
    drop(variances);
    let sorted = covariance.f_index_select(1, &order)?;
    drop(covariance);
    let mut sorted = sorted.f_gather(2, &order.f_expand_as(&sorted)?, false)?;
    drop(sorted.f_diagonal(0, 1, 2)?.f_add_(&damping)?);
    let Ok(mut factor) = sorted.f_linalg_cholesky(true) else {
        return Ok((order, sorted.f_zero_()?));
    };
    drop(sorted);
    Ok((order, factor.f_div_(&factor.f_diagonal(0, 1, 2)?.f_unsqueeze_copy(2)?)?))
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::testing::{noise, seeded};
    use proptest::prelude::*;

    /// GPTQ as published: round one input at a time, and update the rest through the inverse.
    fn naive(weight: &Tensor, covariance: &Tensor, rows: f64) -> Tensor {
        let damping =
            damping(&covariance.diag(0).unsqueeze(0), rows, DAMPING_FLOOR).unwrap().squeeze_dim(0);
        let mut inverse = (covariance + damping.diag(0)).inverse();
        let (mut remaining, codes) = (weight.copy(), weight.zeros_like());
        for k in Vec::<i64>::try_from(covariance.diag(0).argsort(0, true)).unwrap() {
            let column = remaining.narrow(1, k, 1);
            codes.narrow(1, k, 1).copy_(&column.round());
            let direction = inverse.narrow(0, k, 1) / inverse.double_value(&[k, k]);
            remaining = &remaining - (&column - column.round()) * &direction;
            inverse = &inverse - inverse.narrow(1, k, 1) * direction;
        }
        codes
    }

    proptest! {
        #![proptest_config(seeded(24))]

        #[test]
        fn equals_the_naive_algorithm(seed in 0u64..1000, inputs in 2i64..150) {
            let weight = noise(&[6, inputs], seed) * 3.0;
            let patches = noise(&[400, inputs], seed + 1).mm(&noise(&[inputs, inputs], seed + 2));
            let covariance = patches.tr().mm(&patches) / 400.0;

            let codes = round(&weight, covariance.unsqueeze(0), 400.0, false, &|x, _| Ok(x.round())).unwrap();

            // A tie that falls the other way changes the rest of one filter.
            let expected = naive(&weight, &covariance, 400.0);
            let equal_filters = codes.eq_tensor(&expected).all_dim(1, false).sum(None).int64_value(&[]);
            prop_assert!(equal_filters >= 5, "{equal_filters} of 6 filters are equal");
        }
    }
}
