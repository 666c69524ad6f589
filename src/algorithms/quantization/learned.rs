//! Ranges that learn in training. Each learns a factor on its calibrated scale, as a logarithm, so
//! one learning rate suits every range and no scale can turn negative.

use super::NAME;
use super::activations::Grid;
use super::levels::Levels;
use crate::algorithms::training::{Learning, Variables};
use crate::error::Result;
use tch::{Device, Kind, Tensor};

pub(super) struct Registry<'a> {
    pub variables: &'a mut Variables,
    pub rate_factor: f64,
    pub device: Device,
}

impl Registry<'_> {
    fn fixed(&mut self, name: &str, part: &str, value: &Tensor) -> Result<Tensor> {
        self.variables.add(&format!("{NAME}/{name}/{part}"), value, Learning::None)
    }

    fn learned(&mut self, name: &str, part: &str, like: &Tensor) -> Result<Tensor> {
        self.variables.add(
            &format!("{NAME}/{name}/{part}"),
            &like.f_zeros_like()?,
            Learning::Compression(self.rate_factor),
        )
    }
}

pub(super) struct LearnedLevels {
    calibrated: Levels,
    log_gain: Tensor,
}

impl LearnedLevels {
    pub fn new(
        name: &str,
        Levels { scale, low, high }: &Levels,
        registry: &mut Registry,
    ) -> Result<Self> {
        let calibrated = Levels {
            scale: registry.fixed(name, "scale", scale)?,
            low: registry.fixed(name, "low", low)?,
            high: registry.fixed(name, "high", high)?,
        };
        Ok(Self { calibrated, log_gain: registry.learned(name, "log_gain", scale)? })
    }

    pub fn levels(&self) -> Result<Levels> {
        let Levels { scale, low, high } = &self.calibrated;
        Ok(Levels {
            scale: scale.f_mul(&self.log_gain.f_exp()?)?,
            low: low.shallow_clone(),
            high: high.shallow_clone(),
        })
    }
}

pub(super) struct LearnedGrid {
    scales: Tensor,
    zero_points: Tensor,
    max_code: i64,
    log_gain: Tensor,
    /// Moves the zero points, as a share of the codes. Absent where they are fixed.
    shift: Option<Tensor>,
}

impl LearnedGrid {
    pub fn new(
        name: &str,
        grid: &Grid,
        is_asymmetric: bool,
        registry: &mut Registry,
    ) -> Result<Self> {
        let [scales, zero_points] = grid.tensors(registry.device)?;
        // A value that is never negative keeps its zero point of 0, which is also the fastest.
        let can_shift = is_asymmetric && grid.zero_points.iter().any(|zero_point| *zero_point != 0);
        Ok(Self {
            zero_points: registry.fixed(
                name,
                "zero_point",
                &zero_points.f_to_kind(Kind::Float)?,
            )?,
            max_code: grid.max_code,
            log_gain: registry.learned(name, "log_gain", &scales)?,
            shift: can_shift.then(|| registry.learned(name, "shift", &scales)).transpose()?,
            scales: registry.fixed(name, "scale", &scales)?,
        })
    }

    fn scales_and_zero_points(&self) -> Result<[Tensor; 2]> {
        let zero_points = match &self.shift {
            Some(shift) => self
                .zero_points
                .f_add(&shift.f_mul_scalar(self.max_code)?)?
                .f_clamp(0, self.max_code)?,
            None => self.zero_points.shallow_clone(),
        };
        let whole = zero_points
            .f_sub(&zero_points.f_detach()?)?
            .f_add(&zero_points.f_detach()?.f_round()?)?;
        Ok([self.scales.f_mul(&self.log_gain.f_exp()?)?, whole])
    }

    /// `axis` is that of the channels, if each has a scale.
    pub fn simulate(&self, x: &Tensor, axis: Option<i64>) -> Result<Tensor> {
        let [scales, zero_points] = self.scales_and_zero_points()?;
        Ok(match axis {
            Some(axis) => x.f_internal_fake_quantize_learnable_per_channel_affine(
                &scales,
                &zero_points,
                axis,
                0,
                self.max_code,
                1.0,
            )?,
            None => x.f_internal_fake_quantize_learnable_per_tensor_affine(
                &scales,
                &zero_points,
                0,
                self.max_code,
                1.0,
            )?,
        })
    }

    pub fn grid(&self) -> Result<Grid> {
        let [scale, zero_points] = self.scales_and_zero_points()?;
        let low = zero_points.f_neg()?;
        Grid::new(
            &Levels { scale, high: low.f_add_scalar(self.max_code)?, low },
            self.max_code.count_ones(),
        )
    }
}
