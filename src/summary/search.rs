//! What a search tried, and what it chose.

use crate::metrics::{Quality, Score};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub(crate) struct SearchReport {
    pub target_bytes: Option<u64>,
    pub target_speedup: Option<f64>,
    /// What speeds are timed at.
    pub batch_size: usize,
    pub max_drop: Option<f64>,
    /// The files that were written and scored. The first is that of the starting config.
    pub trials: Vec<SearchTrial>,
    /// The result's position among those.
    pub chosen: usize,
    /// What other targets would give, by the estimates.
    pub front: Vec<FrontPoint>,
    pub layers: Vec<ChosenLayer>,
    /// It gives the same file with no search.
    pub config: serde_json::Value,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct SearchTrial {
    pub file_bytes: u64,
    pub size_ratio: f64,
    /// Absent if the search does not go by speed.
    pub speedup: Option<f64>,
    /// It comes from another machine's timings of the layers, and not of this file.
    pub is_speedup_estimated: bool,
    pub metric: Option<Score>,
    /// In points of that metric.
    pub drop: Option<f64>,
    pub kl_divergence: Option<f64>,
    pub snr_db: Option<f64>,
    pub level: Quality,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct FrontPoint {
    pub size_ratio: f64,
    pub speedup: Option<f64>,
    pub snr_db: f64,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct ChosenLayer {
    pub name: String,
    /// Beyond what the starting config does.
    pub treatments: Vec<String>,
}
