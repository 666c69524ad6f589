//! Streaming moments of a layer's patches and of the outputs that it should give.

use super::patches::Patches;
use super::spill::Spilled;
use super::sums::{Mean, Products};
use super::{Covariance, MemoryBudget};
use crate::error::Result;
use crate::graph::{Layer, NodeId};
use crate::ops::Kind;
use tch::Tensor;

/// Patches wait until there are this many, or as many as each has inputs: a product of few rows is
/// bound by memory.
const ROWS_AT_ONCE: i64 = 1024;

/// Means are exact; second moments come from a sample of the patches. With g groups and d inputs
/// to a filter, patches have the shape `[g, rows, d]`.
pub(crate) struct LayerStatistics {
    layer: Layer,
    rows_per_batch: i64,
    sequence: f64,
    inputs: Mean,
    targets: Mean,
    /// Taken off every sampled patch, so that centring loses no precision in `f32`.
    origin: Option<Tensor>,
    sampled_inputs: Mean,
    sampled_targets: Mean,
    /// One for each block of the covariance.
    gram: Vec<Products>,
    /// Sampled patches that are not yet in `gram`.
    waiting: Vec<Tensor>,
    cross: Products,
}

pub(super) struct SpilledStatistics {
    means: LayerStatistics,
    gram: Vec<Spilled>,
}

impl SpilledStatistics {
    pub fn load(&self) -> Result<LayerStatistics> {
        let gram = self.gram.iter().map(|sum| Ok(Products(Some(sum.load()?))));
        Ok(LayerStatistics { gram: gram.collect::<Result<_>>()?, ..self.means.input_means() })
    }
}

impl LayerStatistics {
    /// Samples about `rows` patches in all from `batches` calls; none gives means alone.
    pub fn new(layer: &Layer, rows: i64, batches: usize, seed: u64) -> Self {
        Self {
            layer: layer.clone(),
            rows_per_batch: (rows as u64).div_ceil(batches as u64) as i64,
            sequence: (seed % 1_000_003) as f64 * std::f64::consts::SQRT_2,
            inputs: Mean::default(),
            targets: Mean::default(),
            origin: None,
            sampled_inputs: Mean::default(),
            sampled_targets: Mean::default(),
            gram: Vec::new(),
            waiting: Vec::new(),
            cross: Products::default(),
        }
    }

    pub(super) fn inputs_per_filter(&self) -> i64 {
        self.layer.inputs_per_filter()
    }

    /// The node whose bias makes up for the mean error of the weight that is `fitted` to these. For an
    /// embedding, that is its tied output layer.
    pub fn bias_owner(&self, fitted: &Layer) -> NodeId {
        if fitted.kind == Kind::Embedding { self.layer.node } else { fitted.node }
    }

    /// Goes on with another use of the same weight, which may have other strides or padding.
    pub fn switch_to(&mut self, layer: &Layer) {
        self.layer = layer.clone();
    }

    pub fn add(&mut self, input: &Tensor, target: Option<&Tensor>) -> Result<()> {
        if input.numel() == 0 {
            return Ok(());
        }
        let (sum, count) = Patches::sum_of(&self.layer, input)?;
        self.inputs.add(&self.by_group(&sum.f_unsqueeze(0)?)?, count)?;
        let targets = target.map(|target| Patches::of_output(&self.layer, target)).transpose()?;
        if let Some(targets) = &targets {
            self.targets.add(&targets.sum()?, count)?;
        }
        if self.rows_per_batch == 0 {
            return Ok(());
        }
        let picked = self.pick(count);
        let origin = self.origin.take().map_or_else(|| self.input_mean(), Ok)?;
        let rows =
            self.by_group(&Patches::of(&self.layer, input)?.rows(&picked)?)?.f_sub_(&origin)?;
        self.origin = Some(origin);
        self.sampled_inputs.add_rows(&rows)?;
        self.waiting.push(rows.shallow_clone());
        if self.waiting.iter().map(|rows| rows.size()[1]).sum::<i64>() >= self.rows_at_once() {
            self.flush()?;
        }
        if let Some(targets) = targets {
            let wanted = self.by_group(&targets.rows(&picked)?)?;
            self.sampled_targets.add_rows(&wanted)?;
            self.cross.add(&rows, &wanted)?;
        }
        Ok(())
    }

    fn rows_at_once(&self) -> i64 {
        ROWS_AT_ONCE.min(self.layer.inputs_per_filter())
    }

    /// Adds the waiting patches to the products.
    pub(super) fn flush(&mut self) -> Result<()> {
        if self.waiting.is_empty() {
            return Ok(());
        }
        let rows = Tensor::f_cat(&std::mem::take(&mut self.waiting), 1)?;
        let blocks = self.in_blocks(&rows)?;
        self.gram.resize_with(blocks.len(), Products::default);
        self.gram.iter_mut().zip(blocks).try_for_each(|(gram, rows)| gram.add_upper(&rows))
    }

    /// The memory that it can come to take, without targets.
    pub(super) fn most_bytes(&self) -> u64 {
        let inputs = self.layer.inputs_per_filter();
        let rows = match self.rows_per_batch {
            0 => 1,
            _ => Covariance::block_width(inputs) + self.rows_at_once(),
        };
        (4 * self.layer.groups() * inputs * rows) as u64
    }

    /// A copy of the inputs' statistics with their products on disk. No patch may be waiting.
    pub(super) fn spill(&self, memory: &MemoryBudget) -> Result<SpilledStatistics> {
        let sums = self.gram.iter().filter_map(|products| products.0.as_ref());
        Ok(SpilledStatistics {
            means: self.input_means(),
            gram: sums.map(|sum| memory.spill(sum)).collect::<Result<_>>()?,
        })
    }

    fn input_means(&self) -> Self {
        Self {
            inputs: self.inputs.copy(),
            sampled_inputs: self.sampled_inputs.copy(),
            ..Self::new(&self.layer, 0, 1, 0)
        }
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
        self.inputs.value()
    }

    /// Has the exact means cover the samples of `other` too.
    pub(super) fn share_means(&mut self, other: &Self) -> Result<()> {
        self.inputs.join(&other.inputs)?;
        self.targets.join(&other.targets)
    }

    /// One value per filter.
    pub fn target_mean(&self) -> Result<Tensor> {
        self.targets.value()
    }

    pub fn has_samples(&self) -> bool {
        self.inputs.count > 0.0
    }

    /// The number of patches behind the second moments.
    pub fn rows(&self) -> f64 {
        self.sampled_inputs.count
    }

    /// Nothing if only means were measured.
    pub fn covariance(&self) -> Result<Option<Covariance>> {
        if self.rows() == 0.0 {
            return Ok(None);
        }
        let waiting = match self.waiting.is_empty() {
            true => Vec::new(),
            false => self.in_blocks(&Tensor::f_cat(&self.waiting, 1)?)?,
        };
        let mut blocks = Vec::new();
        for (at, mean) in self.in_blocks(&self.sampled_inputs.value()?)?.iter().enumerate() {
            let sum = self.gram.get(at).and_then(|gram| gram.0.as_ref());
            let mut gram = Products(sum.map(|sum| sum.f_triu(0)).transpose()?);
            waiting.get(at).into_iter().try_for_each(|rows| gram.add_upper(rows))?;
            let mut upper = gram.into_covariance(self.rows(), mean, mean)?.f_triu_(0)?;
            blocks.push(upper.f_add_(&upper.f_triu(1)?.f_transpose(1, 2)?)?);
        }
        Ok(Some(Covariance { blocks, rows: self.rows() }))
    }

    /// The covariance as `[g, d, d]`. A layer that is too wide for one gets a warning that `outcome` ends.
    pub fn whole_covariance(&self, name: &str, outcome: &str) -> Result<Option<Tensor>> {
        let inputs = self.layer.inputs_per_filter();
        if self.rows() > 0.0 && Covariance::block_width(inputs) < inputs {
            tracing::warn!(
                "{name} has {inputs} inputs, which is too many for their whole covariance, so {outcome}"
            );
            return Ok(None);
        }
        Ok(self.covariance()?.and_then(Covariance::into_whole))
    }

    fn in_blocks(&self, rows: &Tensor) -> Result<Vec<Tensor>> {
        Ok(rows.f_split(Covariance::block_width(self.layer.inputs_per_filter()), 2)?)
    }

    /// The covariance of the patches with their targets, `[g, d, filters of a group]`.
    pub fn cross_covariance(&self) -> Result<Tensor> {
        let sum = Products(self.cross.0.as_ref().map(Tensor::f_alias_copy).transpose()?);
        sum.into_covariance(
            self.rows(),
            &self.sampled_inputs.value()?,
            &self.sampled_targets.value()?,
        )
    }

    /// The mean output of each of `filters`, without a bias.
    pub fn mean_response(&self, filters: &Tensor) -> Result<Tensor> {
        let mean = self.input_mean()?;
        let filters = filters.f_reshape([self.layer.groups(), -1, mean.size()[2]])?;
        Ok(filters.f_bmm(&mean.f_transpose(1, 2)?)?.f_flatten(0, -1)?)
    }
}
