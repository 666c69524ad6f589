//! How a weight is stored.

mod fragment;
mod groups;
mod packing;
mod tensors;

pub use fragment::Fragment;
pub(crate) use fragment::{ListedFragment, Term};
pub(crate) use groups::GroupedCodes;
pub(crate) use packing::{Packer, cost};
pub(crate) use tensors::{TensorIdentity, along, fresh_copy, is_finite, select, straight_through};

use crate::error::Result;
use tch::{Device, Kind, Tensor};

/// The factors of a weight. [`Packer`] decides how each of them lies in a file.
#[derive(Debug)]
pub(crate) enum Encoding {
    Dense(Tensor),
    Integer(IntegerWeight),
    Scaled(ScaledWeight),
}

/// A weight equal to `codes * scale`. Codes are centred on zero, as the kernels want them.
#[derive(Debug)]
pub(crate) struct IntegerWeight {
    /// `int8`, within ±127.
    pub codes: Tensor,
    /// Positive, with the rank of the codes and one entry per channel.
    pub scale: Tensor,
    pub bits: u32,
}

/// A weight equal to `values * scale`, whose values would be larger to store if they were scaled.
#[derive(Debug)]
pub(crate) struct ScaledWeight {
    pub values: Tensor,
    pub scale: Tensor,
    pub origin: Option<Origin>,
}

/// What a weight's values are computed from, where a file stores that instead.
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    Groups(GroupedCodes),
    Custom { algorithm: String, fragment: Fragment },
}

impl Origin {
    pub fn algorithm(&self) -> &str {
        match self {
            Self::Groups(_) => "weight_quantization",
            Self::Custom { algorithm, .. } => algorithm,
        }
    }
}

impl ScaledWeight {
    pub fn new(values: Tensor, origin: Option<Origin>) -> Result<Self> {
        let scale = Tensor::f_ones(vec![1; values.dim()], (values.f_kind()?, values.device()))?;
        Ok(Self { values, scale, origin })
    }
}

impl IntegerWeight {
    /// The least and the greatest code that another value may take. Those of an asymmetric weight
    /// are known only from the codes in use.
    pub fn code_range(&self) -> Result<[Tensor; 2]> {
        let shared = (0..).zip(self.scale.size()).filter(|(_, size)| *size == 1);
        let axes: Vec<i64> = shared.map(|(axis, _)| axis).collect();
        let codes = self.codes.f_to_kind(Kind::Float)?;
        Ok([codes.f_amin(&axes, true)?.f_clamp_max(0)?, codes.f_amax(&axes, true)?.f_clamp_min(0)?])
    }

    /// The nearest weight to `values` on the same grid.
    pub fn nearest(&self, values: &Tensor) -> Result<Self> {
        let [low, high] = self.code_range()?;
        let codes =
            values.f_div(&self.scale)?.f_round_()?.f_clamp_tensor_(Some(&low), Some(&high))?;
        Ok(Self {
            codes: codes.f_to_kind(Kind::Int8)?,
            scale: self.scale.shallow_clone(),
            bits: self.bits,
        })
    }
}

impl Encoding {
    /// The tensor that has the weight's shape, and what it is multiplied by.
    pub fn factors(&self) -> (&Tensor, Option<&Tensor>) {
        match self {
            Self::Dense(tensor) => (tensor, None),
            Self::Integer(IntegerWeight { codes: values, scale, .. })
            | Self::Scaled(ScaledWeight { values, scale, .. }) => (values, Some(scale)),
        }
    }

    /// The same kind of weight with other factors.
    pub fn with_factors(&self, values: Tensor, scale: Option<Tensor>) -> Self {
        match (self, scale) {
            (Self::Integer(own), Some(scale)) => {
                Self::Integer(IntegerWeight { codes: values, scale, bits: own.bits })
            }
            (_, Some(scale)) => Self::Scaled(ScaledWeight { values, scale, origin: None }),
            (_, None) => Self::Dense(values),
        }
    }

    pub fn decode(&self) -> Result<Tensor> {
        Ok(match self.factors() {
            (values, Some(scale)) => values.f_mul(scale)?,
            (values, None) => values.shallow_clone(),
        })
    }

    /// Holds `values`, or for an integer weight, the nearest ones on its grid.
    pub fn with_values(&self, values: Tensor) -> Result<Self> {
        Ok(match self {
            Self::Integer(own) => Self::Integer(own.nearest(&values)?),
            _ => Self::Dense(values),
        })
    }

    /// Zero where `mask` is.
    pub fn masked(&self, mask: &Tensor) -> Result<Self> {
        let (values, scale) = self.factors();
        Ok(self.with_factors(
            values.f_masked_fill(&mask.f_eq(0)?, 0)?,
            scale.map(Tensor::shallow_clone),
        ))
    }

    pub fn shape(&self) -> Vec<i64> {
        self.factors().0.size()
    }

    pub fn element_count(&self) -> i64 {
        self.shape().iter().product()
    }

    pub fn zero_count(&self) -> Result<i64> {
        Ok(self.element_count() - self.factors().0.f_count_nonzero(None)?.f_int64_value(&[])?)
    }

    pub fn is_f32(&self) -> bool {
        let (values, scale) = self.factors();
        scale.unwrap_or(values).f_kind().is_ok_and(|kind| kind == Kind::Float)
    }

    pub fn as_integer(&self) -> Option<&IntegerWeight> {
        if let Self::Integer(weight) = self { Some(weight) } else { None }
    }

    pub fn origin(&self) -> Option<&Origin> {
        if let Self::Scaled(weight) = self { weight.origin.as_ref() } else { None }
    }

    pub fn to_device(&self, device: Device) -> Result<Self> {
        let mut moved = self.clone();
        let tensors = match &mut moved {
            Self::Dense(tensor) => vec![tensor],
            Self::Integer(IntegerWeight { codes: values, scale, .. })
            | Self::Scaled(ScaledWeight { values, scale, .. }) => vec![values, scale],
        };
        for tensor in tensors {
            *tensor = tensor.f_to_device(device)?;
        }
        Ok(moved)
    }

    /// Multiplies each channel along `axis` by its factor, which may be zero or negative.
    pub fn scale_channels(&self, factors: &Tensor, axis: usize) -> Result<Self> {
        let factors = along(factors, axis, self.shape().len())?;
        Ok(match self {
            Self::Dense(tensor) => Self::Dense(tensor.f_mul(&factors)?),
            Self::Scaled(ScaledWeight { values, scale, origin }) => Self::Scaled(ScaledWeight {
                values: values.shallow_clone(),
                scale: scale.f_mul(&factors)?,
                origin: origin.clone(),
            }),
            Self::Integer(IntegerWeight { codes, scale, bits }) => {
                let scale = scale.f_mul(&factors)?;
                // Kernels invert scales, so one that is all but zero counts as zero.
                let vanishes = scale.f_abs()?.f_lt(1e-30)?;
                let signs = scale.f_sign()?.f_masked_fill(&vanishes, 0)?.f_to_kind(Kind::Int8)?;
                let scale = scale.f_abs()?.f_masked_fill(&vanishes, 1)?;
                Self::Integer(IntegerWeight { codes: codes.f_mul(&signs)?, scale, bits: *bits })
            }
        })
    }
}

impl Clone for Encoding {
    /// Shares the tensors: stored weights are replaced, never changed in place.
    fn clone(&self) -> Self {
        let (values, scale) = self.factors();
        let mut copy = self.with_factors(values.shallow_clone(), scale.map(Tensor::shallow_clone));
        if let Self::Scaled(scaled) = &mut copy {
            scaled.origin = self.origin().cloned();
        }
        copy
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scaling_by_zero_or_a_negative_keeps_scales_positive() {
        let codes = Tensor::from_slice(&[63i8, -5, 7, -63, 1, 2]).view([3, 2]);
        let scale = Tensor::from_slice(&[0.5f32, 0.25, 2.0]).view([3, 1]);
        let factors = Tensor::from_slice(&[-2.0f32, 0.0, 4.0]);
        let weight = Encoding::Integer(IntegerWeight { codes, scale, bits: 7 });

        let scaled = weight.scale_channels(&factors, 0).unwrap();

        let expected = weight.decode().unwrap() * factors.view([3, 1]);
        assert_eq!(scaled.decode().unwrap(), expected);
        assert!(scaled.as_integer().unwrap().scale.min().double_value(&[]) > 0.0);
    }
}
