//! A scale and a zero point for each run of a filter's weights.

use crate::algorithms::quantization::Symmetry;
use crate::encoding::{Encoding, GroupedCodes, IntegerWeight, along};
use crate::error::Result;
use crate::graph::Layer;
use tch::{Kind, Tensor};

/// The shares of a group's range that are tried at 4 bits.
const CLIPS: [f64; 6] = [1.0, 0.95, 0.9, 0.85, 0.8, 0.7];
const MIN_SCALE: f64 = 1e-12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Scheme {
    pub bits: u32,
    pub group_size: i64,
    pub mode: Symmetry,
}

/// A value is `(code - zero_point) * scale`. Both are `[filters, groups, 1]`.
pub(super) struct Grid {
    scheme: Scheme,
    scales: Tensor,
    zero_points: Tensor,
}

impl Scheme {
    /// 8 symmetric bits with one scale for each filter.
    pub fn plain(row_length: i64) -> Self {
        Self { bits: 8, group_size: row_length, mode: Symmetry::Symmetric }
    }

    fn max_code(self) -> i64 {
        if self == Self::plain(self.group_size) { 254 } else { (1 << self.bits) - 1 }
    }

    /// The grid with the least squared error in `rows`, each element's weighted by `importance`.
    pub fn fit(self, rows: &Tensor, importance: Option<&Tensor>) -> Result<Grid> {
        let groups = self.in_groups(rows)?;
        let (least, most) =
            (groups.f_amin(2, true)?.f_clamp_max(0)?, groups.f_amax(2, true)?.f_clamp_min(0)?);
        let mut best = self.spanning(&least, &most)?;
        if self.bits == 8 {
            return Ok(best);
        }
        let mut least_error = best.errors(rows, importance)?;
        for clip in &CLIPS[1..] {
            let tried = self.spanning(&least.f_mul_scalar(*clip)?, &most.f_mul_scalar(*clip)?)?;
            let error = tried.errors(rows, importance)?;
            let is_better = error.f_lt_tensor(&least_error)?;
            best.scales = tried.scales.f_where_self(&is_better, &best.scales)?;
            best.zero_points = tried.zero_points.f_where_self(&is_better, &best.zero_points)?;
            least_error = least_error.f_minimum(&error)?;
        }
        Ok(best)
    }

    /// A quick estimate of the error that a fitted grid leaves.
    pub fn error(self, rows: &Tensor, importance: &Tensor) -> Result<f64> {
        let groups = self.in_groups(rows)?;
        let grid = self.spanning(
            &groups.f_amin(2, true)?.f_clamp_max(0)?,
            &groups.f_amax(2, true)?.f_clamp_min(0)?,
        )?;
        let weights = self.in_groups(importance)?.f_sum_dim_intlist(2, true, None)?;
        Ok(grid.scales.f_square()?.f_mul(&weights)?.f_sum(Kind::Double)?.f_double_value(&[])?
            / 12.0)
    }

    fn spanning(self, least: &Tensor, most: &Tensor) -> Result<Grid> {
        let (steps, is_symmetric) = (self.max_code(), self.mode == Symmetry::Symmetric);
        let span = if is_symmetric {
            most.f_maximum(&least.f_neg()?)?.f_mul_scalar(2)?
        } else {
            most.f_sub(least)?
        };
        let mut scales = span.f_div_scalar(steps)?.f_clamp_min(MIN_SCALE)?;
        if !self.is_plain(least) {
            // They are stored in 16 bits, and must not shrink by that.
            scales = scales
                .f_mul_scalar(1.0 + 1.0 / 256.0)?
                .f_to_kind(Kind::BFloat16)?
                .f_to_kind(Kind::Float)?;
        }
        let zero_points = match is_symmetric {
            true => scales.f_full_like((steps + 1) / 2)?,
            false => least.f_div(&scales)?.f_neg_()?.f_round_()?.f_clamp_(0, steps)?,
        };
        Ok(Grid { scheme: self, scales, zero_points })
    }

    fn is_plain(self, by_group: &Tensor) -> bool {
        self == Self::plain(self.group_size) && by_group.size()[1] == 1
    }

    fn in_groups(self, rows: &Tensor) -> Result<Tensor> {
        Ok(rows.f_reshape([rows.size()[0], -1, self.group_size])?)
    }
}

impl Grid {
    pub fn round(&self, rows: &Tensor) -> Result<Tensor> {
        Ok(self.codes(rows)?.f_sub_(&self.zero_points)?.f_mul_(&self.scales)?.f_flatten(1, 2)?)
    }

    /// A function that rounds one input's weights, given its number.
    pub fn column_rounder(&self) -> Result<impl Fn(&Tensor, i64) -> Result<Tensor>> {
        let by_group = |tensor: &Tensor| tensor.f_transpose(0, 1)?.f_contiguous()?.f_unbind(0);
        let low = self.zero_points.f_neg()?;
        let (scales, highs, lows) = (
            by_group(&self.scales)?,
            by_group(&low.f_add_scalar(self.scheme.max_code())?)?,
            by_group(&low)?,
        );
        Ok(move |column: &Tensor, input: i64| {
            let at = (input / self.scheme.group_size) as usize;
            Ok(column
                .f_div(&scales[at])?
                .f_round_()?
                .f_clamp_tensor_(Some(&lows[at]), Some(&highs[at]))?
                .f_mul_(&scales[at])?)
        })
    }

    pub fn encode(&self, layer: &Layer, weight: &Tensor) -> Result<Encoding> {
        let mut codes = self.codes(&layer.rows(weight)?)?;
        if self.scheme.is_plain(&self.scales) {
            let codes =
                layer.weight_from_rows(&codes.f_sub_(&self.zero_points)?)?.f_to_kind(Kind::Int8)?;
            let scale = along(&self.scales, layer.filter_axis(), layer.shape.len())?;
            return Ok(Encoding::Integer(IntegerWeight { codes, scale, bits: 8 }));
        }
        let grouped = GroupedCodes {
            codes: codes.f_to_kind(Kind::Uint8)?,
            zero_points: self.zero_points.f_to_kind(Kind::Uint8)?,
            scales: self.scales.f_to_kind(Kind::BFloat16)?,
            bits: self.scheme.bits,
        };
        grouped.into_encoding(&layer.shape, weight.device())
    }

    fn codes(&self, rows: &Tensor) -> Result<Tensor> {
        let mut steps = self.scheme.in_groups(rows)?.f_div(&self.scales)?.f_round_()?;
        Ok(steps.f_add_(&self.zero_points)?.f_clamp_(0, self.scheme.max_code())?)
    }

    fn errors(&self, rows: &Tensor, importance: Option<&Tensor>) -> Result<Tensor> {
        let mut squares = self.round(rows)?.f_sub_(rows)?.f_square_()?;
        let weighted = importance
            .map_or(Ok(squares.shallow_clone()), |importance| squares.f_mul_(importance))?;
        Ok(self.scheme.in_groups(&weighted)?.f_sum_dim_intlist(2, true, None)?)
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
            bits in prop::sample::select(vec![4u32, 8]),
            group_size in prop::sample::select(vec![2i64, 8, 24]),
            mode in prop::sample::select(vec![Symmetry::Symmetric, Symmetry::Asymmetric]),
            seed in 0u64..1000,
        ) {
            let (mut net, x) = Net::new(&[1, 24], seed);
            let output = net.linear(&x, 5);
            let layer = net.finish(output.clone()).layer(node(&output)).unwrap();
            let (rows, scheme) = (noise(&[5, 24], seed).relu() - noise(&[5, 24], seed + 1).gt(1).to_kind(tch::Kind::Float), Scheme { bits, group_size, mode });
            let grid = scheme.fit(&rows, None).unwrap();

            let stored = grid.encode(&layer, &rows).unwrap().decode().unwrap();

            let levels = (Tensor::arange(scheme.max_code() + 1, tch::kind::FLOAT_CPU) - &grid.zero_points) * &grid.scales;
            let nearest = (rows.view([5, -1, group_size, 1]) - levels.unsqueeze(2)).abs().amin(3, false);
            prop_assert!((&stored - &rows).abs().allclose(&nearest.view([5, 24]), 0.0, 1e-6, false));
            prop_assert_eq!(&stored, &grid.round(&rows).unwrap());
            prop_assert_eq!(stored.masked_select(&rows.eq(0)).count_nonzero(None).int64_value(&[]), 0);
        }
    }
}
