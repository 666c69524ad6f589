//! Weight quantizers.

use super::levels::{Format, Levels};
use super::options::{RangeMethod, RangeOptions};
use super::ranges::Distribution;
use crate::algorithms::fitting::LayerStatistics;
use crate::encoding::{IntegerWeight, along, is_finite};
use crate::error::{Error, Result};
use crate::graph::Layer;
use tch::{Kind, Tensor};

pub(super) struct WeightQuantizer {
    /// The first layer that uses the weight.
    pub layer: Layer,
    pub format: Format,
    pub range: RangeOptions,
    pub reason: String,
    pub levels: Option<Levels>,
}

impl WeightQuantizer {
    /// The `covariance` of the inputs says how much each weight's error matters.
    pub fn choose_levels(&self, rows: &Tensor, covariance: Option<&Tensor>) -> Result<Levels> {
        let counts = match covariance.filter(|_| self.range.method == RangeMethod::Mse) {
            Some(covariance) => LayerStatistics::importance(covariance, rows.size()[0])?,
            None => rows.f_ones_like()?,
        };
        let channels = if self.format.per_channel { rows.size()[0] } else { 1 };
        let (values, counts) = (rows.f_reshape([channels, -1])?, counts.f_reshape([channels, -1])?);
        let extremes = [values.f_amin(1, true)?, values.f_amax(1, true)?];
        if !is_finite(&extremes[1].f_sub(&extremes[0])?)? {
            return Err(Error::Torch("the weight holds infinite or NaN values".to_owned()));
        }
        let distribution = Distribution { values, counts, is_binned: false };
        let [min, max] = distribution.range(&self.range, self.format, &extremes)?;
        self.format.levels(&min, &max)
    }

    /// The gradient passes straight through the rounding, to the weight and to the scale.
    pub fn simulate(&self, weight: &Tensor, levels: &Levels) -> Result<Tensor> {
        let steps = self
            .layer
            .rows(weight)?
            .f_div(&levels.scale)?
            .f_clamp_tensor(Some(&levels.low), Some(&levels.high))?;
        // In place and out of autograd's sight, which makes its gradient that of the identity.
        drop(steps.f_data()?.f_round_()?);
        self.layer.weight_from_rows(&steps.f_mul(&levels.scale)?)
    }

    pub fn encode(&self, weight: &Tensor) -> Result<IntegerWeight> {
        let levels = self.fitted()?;
        Ok(IntegerWeight {
            codes: self
                .layer
                .weight_from_rows(&levels.codes(&self.layer.rows(weight)?)?)?
                .f_to_kind(Kind::Int8)?,
            scale: along(&levels.scale, self.layer.filter_axis(), self.layer.shape.len())?,
            bits: self.format.stored_bits(),
        })
    }

    pub fn fitted(&self) -> Result<&Levels> {
        self.levels.as_ref().ok_or_else(|| Error::internal("a weight quantizer was not fitted"))
    }
}
