//! Integer weights with a scale and a zero point for each run of a filter's inputs.

use super::{Encoding, Fragment, Origin, ScaledWeight};
use crate::error::Result;
use tch::{Device, Kind, Tensor};

/// A weight equal to `(codes - zero_points) * scales`.
#[derive(Debug)]
pub(crate) struct GroupedCodes {
    /// `uint8`, as `[filters, groups, size of a group]`.
    pub codes: Tensor,
    /// `uint8`, as `[filters, groups, 1]`.
    pub zero_points: Tensor,
    /// `bfloat16`, in the same shape.
    pub scales: Tensor,
    pub bits: u32,
}

impl GroupedCodes {
    pub fn into_encoding(self, shape: &[i64], device: Device) -> Result<Encoding> {
        let values =
            self.expansion(shape, &|tensor| Ok(tensor.into()))?.to_tensor()?.f_to_device(device)?;
        Ok(Encoding::Scaled(ScaledWeight::new(values, Some(Origin::Groups(self)))?))
    }

    /// The weight, given how each of the three tensors is come by.
    pub fn expansion(
        &self,
        shape: &[i64],
        form: &dyn Fn(&Tensor) -> Result<Fragment>,
    ) -> Result<Fragment> {
        let floats = |tensor: &Tensor| form(tensor)?.call("aten::to.dtype", [Kind::Float.into()]);
        floats(&self.codes)?
            .call("aten::sub.Tensor", [floats(&self.zero_points)?])?
            .call("aten::mul.Tensor", [floats(&self.scales)?])?
            .call("aten::reshape", [shape.into()])
    }
}

impl Clone for GroupedCodes {
    fn clone(&self) -> Self {
        let [codes, zero_points, scales] =
            [&self.codes, &self.zero_points, &self.scales].map(Tensor::shallow_clone);
        Self { codes, zero_points, scales, bits: self.bits }
    }
}
