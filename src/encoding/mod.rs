//! How a weight is stored.

use crate::error::Result;
use tch::{Device, Kind, Tensor};

#[derive(Debug)]
pub(crate) enum Encoding {
    Dense(Tensor),
    Integer(IntegerWeight),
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

impl Encoding {
    pub fn decode(&self) -> Result<Tensor> {
        match self {
            Self::Dense(tensor) => Ok(tensor.shallow_clone()),
            Self::Integer(weight) => Ok(weight.codes.f_mul(&weight.scale)?),
        }
    }

    pub fn shape(&self) -> Vec<i64> {
        match self {
            Self::Dense(tensor) | Self::Integer(IntegerWeight { codes: tensor, .. }) => {
                tensor.size()
            }
        }
    }

    pub fn element_count(&self) -> i64 {
        self.shape().iter().product()
    }

    pub fn zero_count(&self) -> Result<i64> {
        let (Self::Dense(tensor) | Self::Integer(IntegerWeight { codes: tensor, .. })) = self;
        Ok(self.element_count() - tensor.f_count_nonzero(None)?.f_int64_value(&[])?)
    }

    pub fn is_f32(&self) -> bool {
        match self {
            Self::Dense(tensor) => tensor.f_kind().is_ok_and(|kind| kind == Kind::Float),
            Self::Integer(_) => true,
        }
    }

    pub fn as_integer(&self) -> Option<&IntegerWeight> {
        if let Self::Integer(weight) = self { Some(weight) } else { None }
    }

    pub fn to_device(&self, device: Device) -> Result<Self> {
        Ok(match self {
            Self::Dense(tensor) => Self::Dense(tensor.f_to_device(device)?),
            Self::Integer(IntegerWeight { codes, scale, bits }) => Self::Integer(IntegerWeight {
                codes: codes.f_to_device(device)?,
                scale: scale.f_to_device(device)?,
                bits: *bits,
            }),
        })
    }

    /// Multiplies each channel along `axis` by its factor, which may be zero or negative.
    pub fn scale_channels(&self, factors: &Tensor, axis: usize) -> Result<Self> {
        let factors = along(factors, axis, self.shape().len())?;
        Ok(match self {
            Self::Dense(tensor) => Self::Dense(tensor.f_mul(&factors)?),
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
        match self {
            Self::Dense(tensor) => Self::Dense(tensor.shallow_clone()),
            Self::Integer(IntegerWeight { codes, scale, bits }) => Self::Integer(IntegerWeight {
                codes: codes.shallow_clone(),
                scale: scale.shallow_clone(),
                bits: *bits,
            }),
        }
    }
}

/// Shapes a vector so that it broadcasts along `axis` of a tensor of `rank` axes.
pub(crate) fn along(vector: &Tensor, axis: usize, rank: usize) -> Result<Tensor> {
    let shape: Vec<i64> = (0..rank).map(|at| if at == axis { -1 } else { 1 }).collect();
    Ok(vector.f_reshape(shape)?)
}

pub(crate) fn select(tensor: &Tensor, axis: usize, positions: &[i64]) -> Result<Tensor> {
    Ok(tensor.f_index_select(
        axis as i64,
        &Tensor::f_from_slice(positions)?.f_to_device(tensor.device())?,
    )?)
}

/// A contiguous copy that shares no memory with `tensor`.
pub(crate) fn fresh_copy(tensor: &Tensor, device: Device) -> Result<Tensor> {
    let mut copy = Tensor::f_empty(tensor.size(), (tensor.f_kind()?, device))?;
    copy.f_copy_(tensor)?;
    Ok(copy)
}

/// Equal for tensors that are the same view of the same memory, as tied weights are.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct TensorIdentity(usize, Vec<i64>, Vec<i64>, Kind);

impl TensorIdentity {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        Ok(Self(tensor.data_ptr() as usize, tensor.size(), tensor.stride(), tensor.f_kind()?))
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
