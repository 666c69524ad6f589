//! Weight quantizers.

use super::levels::{Format, Levels};
use super::options::{RangeMethod, RangeOptions};
use super::ranges::Distribution;
use crate::encoding::{IntegerWeight, along};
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
    /// One row per filter.
    pub fn rows(&self, weight: &Tensor) -> Result<Tensor> {
        Ok(weight.f_movedim(self.layer.filter_axis() as i64, 0)?.f_flatten(1, -1)?)
    }

    pub fn weight_from_rows(&self, rows: &Tensor) -> Result<Tensor> {
        let (mut shape, axis) = (self.layer.shape.clone(), self.layer.filter_axis());
        shape.swap(0, axis);
        Ok(rows.f_reshape(shape)?.f_movedim(0, axis as i64)?.f_contiguous()?)
    }

    /// `variances` of the inputs, `[groups, d]`, say how much each weight's error matters.
    pub fn choose_levels(&self, rows: &Tensor, variances: Option<Tensor>) -> Result<Levels> {
        let counts = match variances.filter(|_| self.range.method == RangeMethod::Mse) {
            Some(variances) => {
                let copies = rows.size()[0] / variances.size()[0];
                let floor = variances.f_mean_dim(1, true, None)?.f_mul_scalar(0.01)?;
                variances
                    .f_add(&floor)?
                    .f_clamp_min(1e-20)?
                    .f_repeat_interleave_self_int(copies, 0, None)?
            }
            None => rows.f_ones_like()?,
        };
        let channels = if self.format.per_channel { rows.size()[0] } else { 1 };
        let (values, counts) = (rows.f_reshape([channels, -1])?, counts.f_reshape([channels, -1])?);
        let extremes = [values.f_amin(1, true)?, values.f_amax(1, true)?];
        if extremes[1].f_sub(&extremes[0])?.f_isfinite()?.f_all()?.f_int64_value(&[])? == 0 {
            return Err(Error::Torch("the weight holds infinite or NaN values".to_owned()));
        }
        let distribution = Distribution { values, counts, is_binned: false };
        let [min, max] = distribution.range(&self.range, self.format, &extremes)?;
        self.format.levels(&min, &max)
    }

    /// The gradient passes straight through the rounding, to the weight and to the scale.
    pub fn simulate(&self, weight: &Tensor, levels: &Levels) -> Result<Tensor> {
        let steps = self
            .rows(weight)?
            .f_div(&levels.scale)?
            .f_clamp_tensor(Some(&levels.low), Some(&levels.high))?;
        // In place and out of autograd's sight, which makes its gradient that of the identity.
        drop(steps.f_data()?.f_round_()?);
        self.weight_from_rows(&steps.f_mul(&levels.scale)?)
    }

    pub fn encode(&self, weight: &Tensor) -> Result<IntegerWeight> {
        let levels = self.fitted()?;
        Ok(IntegerWeight {
            codes: self
                .weight_from_rows(&levels.codes(&self.rows(weight)?)?)?
                .f_to_kind(Kind::Int8)?,
            scale: along(&levels.scale, self.layer.filter_axis(), self.layer.shape.len())?,
            bits: self.format.stored_bits(),
        })
    }

    pub fn fitted(&self) -> Result<&Levels> {
        self.levels.as_ref().ok_or_else(|| Error::internal("a weight quantizer was not fitted"))
    }
}
