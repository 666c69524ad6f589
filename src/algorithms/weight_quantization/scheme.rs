//! The width, group size and symmetry of a weight's codes, and the best grid for them.

use crate::algorithms::quantization::Symmetry;
use crate::calibration::Covariance;
use crate::calibration::rounding::Rounder;
use crate::error::Result;
use crate::graph::{Layer, Weight};
use crate::weights::{Grid, Quantized, in_groups};
use tch::{Kind, Tensor};

/// The shares of a group's range that are tried at 4 bits, after the whole of it, and those that
/// are tried too at fewer.
const CLIPS: [f64; 5] = [0.95, 0.9, 0.85, 0.8, 0.7];
const NARROW_CLIPS: [f64; 2] = [0.6, 0.5];
const MIN_SCALE: f64 = 1e-12;
const LARGEST_INT8_CODE: i64 = 127;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Scheme {
    pub bits: u32,
    pub group_size: i64,
    pub mode: Symmetry,
}

impl Scheme {
    /// 8 symmetric bits with one scale for each filter.
    pub fn plain(row_length: i64) -> Self {
        Self { bits: 8, group_size: row_length, mode: Symmetry::Symmetric }
    }

    /// Also returns the grid with a row for each filter.
    pub fn round(
        self,
        layer: &Layer,
        weight: &Weight,
        covariance: Option<Covariance>,
        uses_gptq: bool,
    ) -> Result<(Quantized, Grid)> {
        let choose_grid = &|rows: &Tensor, importance: Option<&Tensor>| self.fit(rows, importance);
        Rounder {
            layer,
            weight,
            bits: self.bits,
            is_per_channel: true,
            choose_grid,
            covariance,
            uses_gptq,
        }
        .run()
    }

    /// A quick estimate of the error that a fitted grid leaves.
    pub fn error(self, rows: &Tensor, importance: &Tensor) -> Result<f64> {
        let [least, most] = self.extremes(rows)?;
        let scale = self.spanning(&least, &most)?.scale.f_to_kind(Kind::Float)?.f_flatten(1, -1)?;
        let weights = self.in_groups(importance)?.f_sum_dim_intlist(2, false, None)?;
        Ok(scale.f_square()?.f_mul(&weights)?.f_sum(Kind::Double)?.f_double_value(&[])? / 12.0)
    }

    /// The grid with the least squared error in `rows`, each element's weighted by `importance`.
    pub fn fit(self, rows: &Tensor, importance: Option<&Tensor>) -> Result<Grid> {
        let [least, most] = self.extremes(rows)?;
        let mut best = self.spanning(&least, &most)?;
        if self.bits == 8 {
            return Ok(best);
        }
        let errors = |grid: &Grid| -> Result<Tensor> {
            let mut squares = grid.round(rows)?.f_sub_(rows)?.f_square_()?;
            if let Some(importance) = importance {
                squares = squares.f_mul_(importance)?;
            }
            Ok(self.in_groups(&squares)?.f_sum_dim_intlist(2, true, None)?)
        };
        let mut least_error = errors(&best)?;
        for clip in CLIPS.into_iter().chain(NARROW_CLIPS.into_iter().filter(|_| self.bits < 4)) {
            let tried = self.spanning(&least.f_mul_scalar(clip)?, &most.f_mul_scalar(clip)?)?;
            let error = errors(&tried)?;
            let is_better = error.f_lt_tensor(&least_error)?;
            best.scale = tried.scale.f_where_self(&is_better, &best.scale)?;
            if let Some((best, tried)) = best.zero_point.as_mut().zip(tried.zero_point) {
                *best = tried.f_where_self(&is_better, best)?;
            }
            least_error = least_error.f_minimum(&error)?;
        }
        Ok(best)
    }

    /// The least and the greatest of each group's values and zero, as `[filters, groups, 1]`.
    fn extremes(self, rows: &Tensor) -> Result<[Tensor; 2]> {
        let groups = self.in_groups(rows)?;
        Ok([groups.f_amin(2, true)?.f_clamp_max(0)?, groups.f_amax(2, true)?.f_clamp_min(0)?])
    }

    fn spanning(self, least: &Tensor, most: &Tensor) -> Result<Grid> {
        let is_plain = self == Self::plain(self.group_size);
        let steps = if is_plain { 2 * LARGEST_INT8_CODE } else { (1 << self.bits) - 1 };
        let span = match self.mode {
            Symmetry::Symmetric => most.f_maximum(&least.f_neg()?)?.f_mul_scalar(2)?,
            Symmetry::Asymmetric => most.f_sub(least)?,
        };
        let scale = span.f_div_scalar(steps)?.f_clamp_min(MIN_SCALE)?;
        if is_plain && least.size()[1] == 1 {
            let scale = scale.f_squeeze_dim(2)?;
            let high = scale.f_full_like(LARGEST_INT8_CODE)?;
            return Ok(Grid::centred(scale, high.f_neg()?, high));
        }
        // Groups have their scales in 16 bits, which must not make them smaller.
        let scale = scale.f_mul_scalar(1.0 + 1.0 / 256.0)?.f_to_kind(Kind::BFloat16)?;
        let zero_point = match self.mode {
            Symmetry::Symmetric => least.f_full_like((steps + 1) / 2)?,
            Symmetry::Asymmetric => {
                least.f_div(&scale)?.f_neg_()?.f_round_()?.f_clamp_(0, steps)?
            }
        };
        Grid::of_groups(scale, zero_point.f_to_kind(Kind::Uint8)?, steps, self.group_size)
    }

    fn in_groups(self, rows: &Tensor) -> Result<Tensor> {
        in_groups(rows, self.group_size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{Net, node, noise, seeded};
    use proptest::prelude::*;

    proptest! {
            #![proptest_config(seeded(64))]

            #[test]
            fn the_encoding_holds_the_nearest_value_of_each_group(
                bits in prop::sample::select(vec![2u32, 3, 4, 8]),
                group_size in prop::sample::select(vec![2i64, 8, 10, 24]),
                mode in prop::sample::select(vec![Symmetry::Symmetric, Symmetry::Asymmetric]),
                seed in 0u64..1000,
            ) {
                let (mut net, x) = Net::new(&[1, 24], seed);
                let output = net.linear(&x, 5);
                let layer = net.finish(output.clone()).layer(node(&output)).unwrap();
                let rows = noise(&[5, 24], seed).relu() - noise(&[5, 24], seed + 1).gt(1).to_kind(tch::Kind::Float);
    let scheme = Scheme { bits, group_size, mode };
                let weight = Weight::parameter(String::new(), rows.copy());
                let (quantized, grid) = scheme.round(&layer, &weight, None, false).unwrap();
                let stored = quantized.decode().unwrap();
                let codes = Tensor::arange_start(grid.low.min().int64_value(&[]), grid.high.max().int64_value(&[]) + 1, tch::kind::FLOAT_CPU);
                let levels = grid.decode(codes + grid.scale.zeros_like()).unwrap();
                let levels = levels.view([5, -1, 1, *levels.size().last().unwrap()]);
                let nearest = (in_groups(&rows, group_size).unwrap().unsqueeze(3) - levels).abs().amin(3, false);
                prop_assert!((&stored - &rows).abs().allclose(&nearest.flatten(1, -1).narrow(1, 0, 24), 0.0, 1e-6, false));
                prop_assert_eq!(&stored, &grid.round(&rows).unwrap());
                prop_assert_eq!(stored.masked_select(&rows.eq(0)).count_nonzero(None).int64_value(&[]), 0);
            }
        }
}
