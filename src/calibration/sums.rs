//! Running sums of rows, and of their products.

use crate::error::{Error, Result};
use tch::{Device, Kind, Tensor};

/// The width of the bands in which a symmetric product is computed.
const BAND: i64 = 384;

#[derive(Default)]
pub(super) struct Mean {
    total: Option<Tensor>,
    pub count: f64,
}

impl Mean {
    pub fn copy(&self) -> Self {
        Self { total: self.total.as_ref().map(Tensor::shallow_clone), count: self.count }
    }

    pub fn add(&mut self, sum: &Tensor, count: i64) -> Result<()> {
        let sum = sum.f_to_kind(Kind::Double)?;
        self.total = Some(match self.total.take() {
            Some(total) => total.f_add(&sum)?,
            None => sum,
        });
        self.count += count as f64;
        Ok(())
    }

    pub fn join(&mut self, other: &Self) -> Result<()> {
        other.total.iter().try_for_each(|total| self.add(total, other.count as i64))
    }

    pub fn add_rows(&mut self, rows: &Tensor) -> Result<()> {
        self.add(&rows.f_sum_dim_intlist(1, true, None)?, rows.size()[1])
    }

    pub fn value(&self) -> Result<Tensor> {
        Ok(self
            .total
            .as_ref()
            .ok_or_else(no_samples)?
            .f_div_scalar(self.count)?
            .f_to_kind(Kind::Float)?)
    }
}

#[derive(Default)]
pub(super) struct Products(pub Option<Tensor>);

impl Products {
    pub fn add(&mut self, left: &Tensor, right: &Tensor) -> Result<()> {
        let left = left.f_transpose(1, 2)?;
        match &mut self.0 {
            Some(sum) => drop(sum.f_baddbmm_(&left, right)?),
            None => self.0 = Some(left.f_bmm(right)?),
        }
        Ok(())
    }

    /// Adds `rows` times itself. That is symmetric, so only the blocks on and above the diagonal
    /// are computed.
    pub fn add_upper(&mut self, rows: &Tensor) -> Result<()> {
        let (groups, _, width) = rows.size3()?;
        let zeros = || rows.f_new_zeros([groups, width, width], (Kind::Float, rows.device()));
        let sum = self.0.take().map_or_else(zeros, Ok)?;
        let columns = rows.f_transpose(1, 2)?.f_contiguous()?;
        for start in (0..width).step_by(BAND as usize) {
            let end = width.min(start + BAND);
            let product =
                inner_products(&columns.f_narrow(1, 0, end)?, &columns.f_slice(1, start, end, 1)?)?;
            drop(sum.f_narrow(1, 0, end)?.f_slice(2, start, end, 1)?.f_add_(&product)?);
        }
        self.0 = Some(sum);
        Ok(())
    }

    /// `left` and `right` are the means of the `count` rows that were multiplied.
    pub fn into_covariance(self, count: f64, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let mut moments = self.0.ok_or_else(no_samples)?.f_div_scalar_(count)?;
        Ok(moments.f_baddbmm_(&left.f_transpose(1, 2)?.f_neg()?, right)?)
    }
}

/// Of each row of `left` with each of `right`, group by group.
fn inner_products(left: &Tensor, right: &Tensor) -> Result<Tensor> {
    if left.size()[0] > 1 || left.size()[1] < BAND || left.device() != Device::Cpu {
        return Ok(left.f_bmm(&right.f_transpose(1, 2)?)?);
    }
    // libtorch's matrix product leaves the widest registers of some CPUs unused, and then takes twice
    // as long as the same sums in a 1x1 convolution.
    let pixels = left.f_unsqueeze(2)?.f_permute([0, 3, 1, 2])?;
    let filters = right.f_squeeze_dim(0)?.f_unsqueeze(2)?.f_unsqueeze(3)?;
    let products = pixels.f_conv2d::<Tensor>(&filters, None, [1, 1], [0, 0], [1, 1], 1)?;
    Ok(products.f_squeeze_dim(3)?.f_transpose(1, 2)?)
}

fn no_samples() -> Error {
    Error::Torch("the calibration data gives it only empty tensors".to_owned())
}
