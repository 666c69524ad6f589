//! What a user asks of the result.

use crate::config::Config;
use crate::error::{Error, Result, first_fault};
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SizeTarget {
    Bytes(u64),
    /// Of the original's file.
    Ratio(f64),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Goal {
    pub size: Option<SizeTarget>,
    /// Over the original.
    pub speedup: Option<f64>,
    pub batch_size: Option<usize>,
    /// In points of the metric.
    pub max_drop: Option<f64>,
    /// The file that keeps the timings.
    pub costs: Option<PathBuf>,
}

impl Goal {
    pub fn needs_search(&self, config: &Config) -> bool {
        self.size.is_some() || self.speedup.is_some() || config.search().is_some()
    }

    /// Whether it asks for the fastest model that is accurate enough.
    pub fn wants_fastest(&self, config: &Config) -> bool {
        let has_bound = self.max_drop.is_some() || self.size.is_none();
        config.search().is_some() && self.speedup.is_none() && has_bound
    }

    pub fn needs_timings(&self, config: &Config) -> bool {
        self.speedup.is_some() || self.wants_fastest(config)
    }

    pub fn most_bytes(&self, original_bytes: u64) -> Option<u64> {
        self.size.map(|size| match size {
            SizeTarget::Bytes(bytes) => bytes,
            SizeTarget::Ratio(ratio) => (ratio * original_bytes as f64) as u64,
        })
    }

    pub fn check(&self, config: &Config) -> Result<()> {
        let is_positive = |value: f64| value > 0.0 && value.is_finite();
        let is_size_positive = self.size.is_none_or(|size| match size {
            SizeTarget::Bytes(bytes) => bytes > 0,
            SizeTarget::Ratio(ratio) => is_positive(ratio),
        });
        first_fault([
            (!is_size_positive, "the target size must be above 0"),
            (!self.speedup.is_none_or(is_positive), "the target speed-up must be a number above 0"),
            (self.batch_size == Some(0), "the target batch must have at least 1 sample"),
            (self.max_drop.is_some_and(f64::is_nan), "the accuracy budget must be a number"),
            (
                (self.batch_size.is_some() || self.costs.is_some()) && !self.needs_timings(config),
                "--target-batch and --costs are for a search for speed: give --target-speedup, or --recipe auto",
            ),
        ])
        .map_err(Error::Config)
    }
}
