//! Streaming moments of a layer's patches and of the outputs that it should give.

use super::patches::Patches;
use crate::error::{Error, Result};
use crate::graph::Layer;
use tch::{Kind, Tensor};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Needs {
    /// How many patches to sample for the second moments; none skips them.
    pub rows: i64,
}

/// Means are exact; second moments come from a sample of the patches. With g groups and d inputs
/// to a filter, patches have the shape `[g, rows, d]`.
pub(crate) struct LayerStatistics {
    layer: Layer,
    rows_per_batch: i64,
    sequence: f64,
    positions: f64,
    input_sum: Sum,
    target_sum: Sum,
    /// Taken off every sampled patch, so that centring loses no precision in `f32`.
    origin: Option<Tensor>,
    rows: f64,
    row_sum: Sum,
    gram: Option<Tensor>,
}

#[derive(Default)]
struct Sum(Option<Tensor>);

impl Sum {
    fn add(&mut self, term: &Tensor) -> Result<()> {
        let term = term.f_to_kind(Kind::Double)?;
        self.0 = Some(match self.0.take() {
            Some(total) => total.f_add(&term)?,
            None => term,
        });
        Ok(())
    }

    fn over(&self, count: f64) -> Result<Tensor> {
        Ok(self.0.as_ref().ok_or_else(no_samples)?.f_div_scalar(count)?.f_to_kind(Kind::Float)?)
    }
}

fn no_samples() -> Error {
    Error::Data("a layer got only empty inputs from the calibration data".to_owned())
}

impl LayerStatistics {
    pub(super) fn new(layer: &Layer, needs: Needs, batches: usize, seed: u64) -> Self {
        Self {
            layer: layer.clone(),
            rows_per_batch: (needs.rows as u64).div_ceil(batches as u64) as i64,
            sequence: (seed % 1_000_003) as f64 * std::f64::consts::SQRT_2,
            positions: 0.0,
            input_sum: Sum::default(),
            target_sum: Sum::default(),
            origin: None,
            rows: 0.0,
            row_sum: Sum::default(),
            gram: None,
        }
    }

    pub(super) fn add(&mut self, input: &Tensor, target: &Tensor) -> Result<()> {
        if target.numel() == 0 {
            return Ok(());
        }
        let targets = Patches::of_output(&self.layer, target)?;
        self.positions += targets.count() as f64;
        self.target_sum.add(&targets.sum()?)?;
        self.input_sum.add(&Patches::sum_of(&self.layer, input)?)?;
        if self.rows_per_batch == 0 {
            return Ok(());
        }
        let picked = self.pick(targets.count());
        let origin = self.origin.take().map_or_else(|| self.input_mean(), Ok)?;
        let rows =
            self.by_group(&Patches::of(&self.layer, input)?.rows(&picked)?)?.f_sub(&origin)?;
        self.origin = Some(origin);
        self.rows += picked.len() as f64;
        self.row_sum.add(&rows.f_sum_dim_intlist(1, true, None)?)?;
        let transposed = rows.f_transpose(1, 2)?;
        match &mut self.gram {
            Some(gram) => drop(gram.f_baddbmm_(&transposed, &rows)?),
            None => self.gram = Some(transposed.f_bmm(&rows)?),
        }
        Ok(())
    }

    /// One position from each of equal stretches, at a place set by a golden-ratio sequence.
    fn pick(&mut self, count: i64) -> Vec<i64> {
        let wanted = self.rows_per_batch.min(count);
        let stretch = count as f64 / wanted as f64;
        let position = |index: i64| {
            self.sequence = (self.sequence + 0.618_033_988_749_895).fract();
            (((index as f64 + self.sequence) * stretch) as i64).min(count - 1)
        };
        (0..wanted).map(position).collect()
    }

    fn by_group(&self, rows: &Tensor) -> Result<Tensor> {
        Ok(rows.f_reshape([rows.size()[0], self.layer.groups(), -1])?.f_transpose(0, 1)?)
    }

    /// `[g, 1, d]`
    pub fn input_mean(&self) -> Result<Tensor> {
        self.by_group(&self.input_sum.over(self.positions)?.f_unsqueeze(0)?)
    }

    /// The number of patches behind the second moments.
    pub fn rows(&self) -> f64 {
        self.rows
    }

    /// The covariance of the patches, `[g, d, d]`.
    pub fn covariance(&self) -> Result<Tensor> {
        let mean = self.row_sum.over(self.rows)?;
        let mut covariance = self.gram.as_ref().ok_or_else(no_samples)?.f_div_scalar(self.rows)?;
        Ok(covariance.f_baddbmm_(&mean.f_transpose(1, 2)?.f_neg()?, &mean)?)
    }

    /// The bias with which `weight` gives the reference's mean output.
    pub fn matching_bias(&self, weight: &Tensor) -> Result<Tensor> {
        let mean = self.input_mean()?;
        let weight = weight.f_reshape([self.layer.groups(), -1, mean.size()[2]])?;
        let response = weight.f_bmm(&mean.f_transpose(1, 2)?)?.f_flatten(0, -1)?;
        Ok(self.target_sum.over(self.positions)?.f_sub(&response)?)
    }
}
