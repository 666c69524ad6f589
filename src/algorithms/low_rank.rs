//! A weight as the product of two thin matrices.

use super::registry::Registration;
use super::weight_compression::{self, LayerInfo, WeightCompression};
use crate::error::{Error, Result};
use crate::weights::{Fragment, is_finite};
use serde::Deserialize;
use tch::{Kind, Tensor};

inventory::submit!(Registration { name: "low_rank", read: weight_compression::read::<LowRank> });

/// This share of the mean variance goes to every input, for what the data has not shown.
const DAMPING: f64 = 1e-3;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "Params")]
pub(crate) enum LowRank {
    Rank(i64),
    /// Of the weight's full rank.
    Ratio(f64),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Params {
    rank: Option<i64>,
    rank_ratio: Option<f64>,
}

impl TryFrom<Params> for LowRank {
    type Error = &'static str;

    fn try_from(params: Params) -> Result<Self, Self::Error> {
        match (params.rank, params.rank_ratio) {
            (Some(rank @ 1..), None) => Ok(Self::Rank(rank)),
            (Some(_), None) => Err("`rank` must be at least 1"),
            (None, Some(ratio)) if 0.0 < ratio && ratio <= 1.0 => Ok(Self::Ratio(ratio)),
            (None, Some(_)) => Err("`rank_ratio` must be above 0 and at most 1"),
            _ => Err("give either `rank` or `rank_ratio`"),
        }
    }
}

impl LowRank {
    /// The filters, the inputs of each, and the rank to keep.
    fn sizes(self, layer: &LayerInfo) -> [i64; 3] {
        let filters = layer.shape()[0];
        let inputs = layer.shape()[1..].iter().product::<i64>();
        let full = filters.min(inputs);
        let rank = match self {
            Self::Rank(rank) => rank,
            Self::Ratio(ratio) => (ratio * full as f64 - 1e-9).ceil() as i64,
        };
        [filters, inputs, rank.clamp(1, full)]
    }
}

impl WeightCompression for LowRank {
    fn refusal(&self, layer: &LayerInfo) -> Option<String> {
        let [filters, inputs, rank] = self.sizes(layer);
        (rank * (filters + inputs) >= filters * inputs)
            .then(|| format!("two layers of rank {rank} would not be cheaper"))
    }

    fn training_tensors(&self, layer: &LayerInfo, weight: &Tensor) -> Result<Vec<Tensor>> {
        if !is_finite(weight)? {
            return Err(Error::Torch("the weight holds infinite or NaN values".to_owned()));
        }
        let covariance = layer.input_covariance().map(|all| all.f_get(0)).transpose()?;
        Ok(factors(&weight.f_flatten(1, -1)?, covariance, self.sizes(layer)[2])?.into())
    }

    fn project(&self, _layer: &LayerInfo, tensors: &[Tensor]) -> Result<Tensor> {
        Ok(tensors[0].f_mm(&tensors[1])?)
    }

    fn decompress(&self, _layer: &LayerInfo, stored: &[Fragment]) -> Result<Fragment> {
        stored[0].call("aten::mm", [stored[1].clone()])
    }

    fn needs_inputs(&self) -> bool {
        true
    }

    fn factorises(&self) -> bool {
        true
    }
}

/// With the inputs' covariance H = L Lᵀ, an error E in the weight W costs ‖E L‖². That is least
/// when the outputs are projected on the leading left singular vectors of W L.
fn factors(weight: &Tensor, covariance: Option<Tensor>, rank: i64) -> Result<[Tensor; 2]> {
    let weight = weight.f_to_kind(Kind::Double)?;
    let mut spread = weight.shallow_clone();
    if let Some(covariance) = covariance {
        let covariance = covariance.f_to_kind(Kind::Double)?;
        let mut variances = covariance.f_diagonal(0, 0, 1)?;
        drop(
            variances
                .f_add_(&variances.f_mean(None)?.f_mul_scalar(DAMPING)?.f_add_scalar(1e-20)?)?,
        );
        if let Ok(root) = covariance.f_linalg_cholesky(false) {
            spread = weight.f_mm(&root)?;
        }
    }
    let [energies, basis] = leading_directions(&spread, rank)?;
    // The factors share each singular value, so that neither has channels of very unlike size.
    let energies = energies.f_narrow(0, 0, rank)?.f_clamp_min(1e-60)?;
    let shares =
        energies.f_div(&energies.f_max()?)?.f_clamp_min(1e-8)?.f_pow_tensor_scalar(0.25)?;
    let right = basis.f_tr()?.f_mm(&weight)?.f_div(&shares.f_unsqueeze(1)?)?;
    Ok([basis.f_mul(&shares)?.f_to_kind(Kind::Float)?, right.f_to_kind(Kind::Float)?])
}

/// All squared singular values of a matrix, falling, and its first `rank` left singular vectors.
pub(super) fn leading_directions(matrix: &Tensor, rank: i64) -> Result<[Tensor; 2]> {
    // The eigenvectors of the smaller Gram matrix cost far less than a whole SVD.
    let is_tall = matrix.size()[0] > matrix.size()[1];
    let wide = if is_tall { matrix.f_tr()? } else { matrix.shallow_clone() };
    let (energies, vectors) = wide.f_mm(&wide.f_tr()?)?.f_linalg_eigh("L")?;
    let mut basis = vectors.f_narrow(1, -rank, rank)?.f_flip([1])?;
    if is_tall {
        basis = Tensor::f_linalg_qr(&matrix.f_mm(&basis)?, "reduced")?.0;
    }
    Ok([energies.f_flip([0])?, basis])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{decibels, noise, seeded};
    use proptest::prelude::*;

    proptest! {
            #![proptest_config(seeded(32))]

            #[test]
            fn without_data_it_is_the_truncated_svd(filters in 4i64..20, inputs in 4i64..20, rank in 1i64..4, seed in 0u64..1000) {
                let weight = noise(&[filters, inputs], seed);
                let (u, s, v) = weight.svd(true, true);
                let expected = (u * s).narrow(1, 0, rank).mm(&v.narrow(1, 0, rank).tr());
                let [left, right] = factors(&weight, None, rank).unwrap();
                prop_assert!(decibels(&left.mm(&right), &expected) > 70.0);
            }

            #[test]
            fn inputs_of_a_low_rank_pass_almost_unharmed(filters in 8i64..20, inputs in 8i64..20, seed in 0u64..1000) {
                let weight = noise(&[filters, inputs], seed);
    let x = noise(&[200, 3], seed + 1).mm(&noise(&[3, inputs], seed + 2));
                let [left, right] = factors(&weight, Some(x.tr().mm(&x)), 3).unwrap();
                prop_assert!(decibels(&x.mm(&left.mm(&right).tr()), &x.mm(&weight.tr())) > 40.0);
            }
        }
}
