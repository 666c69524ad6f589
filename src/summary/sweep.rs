//! The results of a sweep, and which of them no other beats.

use crate::metrics::Score;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use std::path::Path;

#[derive(Debug, Serialize)]
pub(crate) struct SweepTable {
    pub points: Vec<SweepRow>,
}

#[derive(Debug, Serialize)]
pub(crate) struct SweepRow {
    pub id: String,
    pub settings: IndexMap<String, Json>,
    #[serde(flatten)]
    pub outcome: Option<Outcome>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Outcome {
    /// From the sweep's folder.
    pub model: String,
    pub metric: Score,
    pub file_bytes: u64,
    pub size_ratio: f64,
    pub latency_ms: f64,
    /// Over the original's in the same run, so that points from other runs and machines compare.
    pub latency_ratio: f64,
    pub best_for_size: bool,
    pub best_for_latency: bool,
}

impl Outcome {
    /// From a summary's JSON.
    pub fn of(report: &Json, model: &Path) -> Option<Self> {
        let ratio =
            |key: &str| Some(report["after"][key].as_f64()? / report["before"][key].as_f64()?);
        let evaluation = &report["evaluation"];
        Some(Self {
            model: model.display().to_string(),
            metric: Score::deserialize(&evaluation["metric"])
                .unwrap_or_else(|_| Score::of_noise(evaluation["snr_db"].as_f64().unwrap_or(0.0))),
            file_bytes: report["after"]["file_bytes"].as_u64()?,
            size_ratio: ratio("file_bytes")?,
            latency_ms: report["after"]["latency_ms"].as_f64()?,
            latency_ratio: ratio("latency_ms")?,
            best_for_size: false,
            best_for_latency: false,
        })
    }
}

impl SweepTable {
    pub fn new(mut points: Vec<SweepRow>) -> Self {
        let all: Vec<Outcome> = points.iter().filter_map(|row| row.outcome.clone()).collect();
        let is_best = |own: &Outcome, cost: fn(&Outcome) -> f64| {
            let place =
                |outcome: &Outcome| [cost(outcome), -outcome.metric.merit(outcome.metric.score)];
            is_on_front(place(own), all.iter().map(place))
        };
        for own in points.iter_mut().filter_map(|row| row.outcome.as_mut()) {
            own.best_for_size = is_best(own, |outcome| outcome.size_ratio);
            own.best_for_latency = is_best(own, |outcome| outcome.latency_ratio);
        }
        Self { points }
    }
}

/// Lower is better on both axes.
fn is_on_front(own: [f64; 2], mut all: impl Iterator<Item = [f64; 2]>) -> bool {
    !all.any(|other| other[0] <= own[0] && other[1] <= own[1] && other != own)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_point_is_on_the_front_unless_another_beats_it() {
        let all = [[1.0, 5.0], [2.0, 2.0], [2.0, 2.0], [2.0, 3.0], [3.0, 2.0], [4.0, 1.0]];
        assert_eq!(
            all.map(|own| super::is_on_front(own, all.into_iter())),
            [true, true, true, false, false, true]
        );
    }
}
