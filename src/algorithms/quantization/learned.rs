//! Ranges that learn in training. Each learns a factor on its calibrated scale, as a logarithm, so
//! one learning rate suits every range and no scale can turn negative.

use super::NAME;
use super::activations::AffineParameters;
use crate::algorithms::training::{Learning, Variables};
use crate::error::Result;
use crate::ops::Op;
use crate::weights::Grid;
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

pub(super) struct LearnedGrid {
    calibrated: Grid,
    log_gain: Tensor,
}

impl LearnedGrid {
    pub fn new(
        name: &str,
        Grid { scale, low, high, .. }: &Grid,
        registry: &mut Registry,
    ) -> Result<Self> {
        let calibrated = Grid::centred(
            registry.fixed(name, "scale", scale)?,
            registry.fixed(name, "low", low)?,
            registry.fixed(name, "high", high)?,
        );
        Ok(Self { calibrated, log_gain: registry.learned(name, "log_gain", scale)? })
    }

    pub fn grid(&self) -> Result<Grid> {
        let scale = self.calibrated.scale.f_mul(&self.log_gain.f_exp()?)?;
        Ok(Grid { scale, ..self.calibrated.clone() })
    }
}

pub(super) struct LearnedAffine {
    scales: Tensor,
    zero_points: Tensor,
    max_code: i64,
    log_gain: Tensor,
    /// Moves the zero points, as a share of the codes. Absent where they are fixed.
    shift: Option<Tensor>,
}

impl LearnedAffine {
    pub fn new(
        name: &str,
        affine: &AffineParameters,
        is_asymmetric: bool,
        registry: &mut Registry,
    ) -> Result<Self> {
        let [scales, zero_points] = affine.tensors(registry.device)?;
        // A value that is never negative keeps its zero point of 0, which is also the fastest.
        let can_shift =
            is_asymmetric && affine.zero_points.iter().any(|zero_point| *zero_point != 0);
        Ok(Self {
            zero_points: registry.fixed(
                name,
                "zero_point",
                &zero_points.f_to_kind(Kind::Float)?,
            )?,
            max_code: affine.max_code,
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
            None => self.compose(x, &scales.f_squeeze()?, &zero_points.f_squeeze()?)?,
        })
    }

    /// libtorch's own operator is not vectorised on the CPU, where it takes three times as long. On a
    /// GPU it makes the host wait for the scale and the zero point.
    fn compose(&self, x: &Tensor, scale: &Tensor, zero_point: &Tensor) -> Result<Tensor> {
        let mut codes = x.f_mul(&scale.f_reciprocal()?)?;
        let is_shifted =
            self.shift.is_some() || x.device().is_cuda() || zero_point.f_double_value(&[])? != 0.0;
        if is_shifted {
            codes = codes.f_add_(zero_point)?;
        }
        let clamp = Op::find("aten::hardtanh")?;
        codes = clamp.call(vec![(&codes).into(), 0.into(), self.max_code.into()])?.tensor()?;
        // In place and out of autograd's sight, which makes its gradient that of the identity.
        drop(codes.f_data()?.f_round_()?);
        Ok(if is_shifted { codes.f_sub_(zero_point)? } else { codes }.f_mul(scale)?)
    }

    pub fn affine(&self) -> Result<AffineParameters> {
        let [scale, zero_points] = self.scales_and_zero_points()?;
        let low = zero_points.f_neg()?;
        let high = low.f_add_scalar(self.max_code)?;
        AffineParameters::new(&Grid::centred(scale, low, high), self.max_code.count_ones())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{decibels, noise, seeded};
    use proptest::prelude::*;

    proptest! {
            #![proptest_config(seeded(24))]
            #[test]
            fn values_and_gradients_are_those_of_learned_step_size(seed in 0u64..1000, zero_point in 1i64..15) {
                let leaf = |tensor: Tensor| tensor.set_requires_grad(true);
                let x = leaf(noise(&[200], seed));
    let upstream = noise(&[200], seed + 1);
                let [scale, zero] = [0.125, zero_point as f32].map(|value| leaf(Tensor::from(value)));
                let steps = &x / &scale + &zero;
                let clamped = steps.clamp(0, 15);
                let naive = (&clamped + (clamped.round() - &clamped).detach() - &zero) * &scale;

                let unused = || Tensor::from(0f32);
                let affine = LearnedAffine { scales: unused(), zero_points: unused(), max_code: 15, log_gain: unused(), shift: None };
                let found = affine.compose(&x, &scale, &zero).unwrap();
                prop_assert!(found.equal(&x.fake_quantize_per_tensor_affine(0.125, zero_point, 0, 15)));
                let [composed, expected] = [found, naive].map(|y| Tensor::run_backward(&[y.dot(&upstream)], &[&x, &scale, &zero], false, false));
                let flat = |all: &[Tensor]| Tensor::hstack(all);
                prop_assert!(decibels(&flat(&composed), &flat(&expected)) > 70.0);
            }
        }
}
