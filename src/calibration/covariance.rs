//! The covariance of the inputs that a layer's filters read.

use super::add_damping;
use crate::error::Result;
use tch::Tensor;

/// A whole covariance grows with the square of the inputs, and takes 600 MB at this many.
const MOST_INPUTS_IN_ONE_BLOCK: i64 = 12_288;
const LARGEST_BLOCK_OF_SEVERAL: i64 = 4096;

/// For a layer with g groups and d inputs to a filter, one matrix `[g, d, d]`. A layer that is too
/// wide for that keeps only blocks along the diagonal, as if their inputs were independent.
pub(crate) struct Covariance {
    pub(super) blocks: Vec<Tensor>,
    /// The number of patches that it was measured on.
    pub(super) rows: f64,
}

impl Covariance {
    /// The width of the blocks for filters with this many inputs. Together they never take more
    /// memory than the largest whole covariance.
    pub(super) fn block_width(inputs: i64) -> i64 {
        match inputs {
            ..=MOST_INPUTS_IN_ONE_BLOCK => inputs,
            _ => (MOST_INPUTS_IN_ONE_BLOCK.pow(2) / inputs).clamp(1, LARGEST_BLOCK_OF_SEVERAL),
        }
    }

    /// Nothing if only blocks were kept.
    pub fn into_whole(mut self) -> Option<Tensor> {
        self.blocks.pop().filter(|_| self.blocks.is_empty())
    }

    /// With the damping that every fit adds. Nothing if only blocks were kept.
    pub fn into_damped(self) -> Result<Option<Tensor>> {
        let rows = self.rows;
        let Some(whole) = self.into_whole() else { return Ok(None) };
        add_damping(&whole, rows, 1.0)?;
        Ok(Some(whole))
    }

    /// How much an error in the weight of each input matters, as `[g, d]`.
    pub fn importance(&self) -> Result<Tensor> {
        let diagonals = self.blocks.iter().map(|block| block.f_diagonal(0, 1, 2));
        let variances = Tensor::f_cat(&diagonals.collect::<Result<Vec<_>, _>>()?, 1)?;
        let floor = variances.f_mean_dim(1, true, None)?.f_mul_scalar(0.01)?;
        Ok(variances.f_add(&floor)?.f_clamp_min(1e-20)?)
    }

    /// Makes it the second moment of inputs with this `mean`, which is `[g, 1, d]`.
    pub fn add_mean(&mut self, mean: &Tensor) -> Result<()> {
        for (block, mean) in self.with_parts_of(mean)? {
            drop(block.f_baddbmm_(&mean.f_transpose(1, 2)?, &mean)?);
        }
        Ok(())
    }

    /// Makes it the covariance of the inputs divided by `factors`.
    pub fn divide_inputs(&mut self, factors: &Tensor) -> Result<()> {
        for (block, factors) in self.with_parts_of(factors)? {
            drop(block.f_div_(&factors.f_outer(&factors)?)?);
        }
        Ok(())
    }

    /// Each block with its part of `vector`, whose last axis has an entry for each input.
    fn with_parts_of(&mut self, vector: &Tensor) -> Result<Vec<(&mut Tensor, Tensor)>> {
        let parts = vector.f_split(self.blocks[0].size()[1], -1)?;
        Ok(self.blocks.iter_mut().zip(parts).collect())
    }
}

/// Repeats each group's row of `[g, d]` for its share of `filters`.
pub(crate) fn for_each_filter(by_group: &Tensor, filters: i64) -> Result<Tensor> {
    let groups = by_group.size()[0];
    Ok(by_group.f_unsqueeze(1)?.f_expand([groups, filters / groups, -1], false)?.f_flatten(0, 1)?)
}
