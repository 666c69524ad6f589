//! What a search tried and chose, as plain data.

use super::allocation::{Limits, front};
use super::goal::Goal;
use super::menu::{Action, Choice, Estimate, Menu};
use super::trial::Trials;
use crate::algorithms::offers::{Reduction, Rounding};
use crate::config::Config;
use crate::error::Error;
use crate::import::EXAMPLE_BATCH_SIZE;
use crate::summary::{ChosenLayer, FrontPoint, SearchReport, SearchTrial};

const FRONT_POINTS: usize = 40;
/// The front ends this far below the worst trial, as estimates say little further out.
const FRONT_REACH_DB: f64 = 10.0;

pub(super) struct Outcome<'a> {
    pub menu: &'a Menu,
    pub goal: &'a Goal,
    pub trials: &'a Trials,
    /// The start first.
    pub records: &'a [(Choice, SearchTrial)],
    pub chosen: usize,
    pub config: &'a Config,
    /// Only their kinds matter.
    pub limits: Limits,
}

impl Outcome<'_> {
    pub fn describe(&self) -> SearchReport {
        SearchReport {
            target_bytes: self.goal.most_bytes(self.trials.unfitted.prepared.file_bytes),
            target_speedup: self.goal.speedup,
            batch_size: self.trials.batch_size,
            max_drop: self.goal.max_drop,
            trials: self.records.iter().map(|(_, record)| record.clone()).collect(),
            chosen: self.chosen,
            front: self.front().unwrap_or_default(),
            layers: self.layers(),
            config: self.config.source().clone(),
        }
    }

    /// The allocator's estimates, scaled to go through the start and the chosen trial, or else the last.
    fn front(&self) -> Option<Vec<FrontPoint>> {
        let anchor = if self.chosen > 0 { self.chosen } else { self.records.len() - 1 };
        let [(start_choice, start), (choice, trial)] = [0, anchor].map(|at| &self.records[at]);
        let [from, mut to] = [start_choice, choice].map(|choice| self.menu.estimate(choice));
        let noise = |trial: &SearchTrial| trial.snr_db.map(|ratio| 10f64.powf(-ratio / 10.0));
        let mut noises = [noise(start)?, noise(trial)?];
        (anchor > 0).then_some(())?;
        // Chance can hide a small error. Then its unit, the variance of each output element, stands in.
        if to.error <= 0.0 || noises[1] <= noises[0] {
            let prepared = &self.trials.unfitted.prepared;
            let elements = prepared.reference.result_elements(prepared.method.body) as f64;
            to.error = to.error.max(f64::EPSILON);
            noises[1] = noises[0] + to.error * EXAMPLE_BATCH_SIZE as f64 / elements.max(1.0);
        }

        let line = |x: f64, [x0, x1]: [f64; 2], [y0, y1]: [f64; 2]| {
            if x0 == x1 { y0 } else { y0 + (y1 - y0) * (x - x0) / (x1 - x0) }
        };
        let point = |estimate: &Estimate| FrontPoint {
            size_ratio: line(
                estimate.bytes,
                [from.bytes, to.bytes],
                [start.size_ratio, trial.size_ratio],
            ),
            speedup: start.speedup.zip(trial.speedup).map(|(first, second)| {
                let scales = [first * from.milliseconds, second * to.milliseconds];
                let between = estimate.milliseconds.max(to.milliseconds);
                line(between, [from.milliseconds, to.milliseconds], scales) / estimate.milliseconds
            }),
            snr_db: -10.0 * line(estimate.error.max(0.0), [0.0, to.error], noises).log10(),
        };
        let mut path: Vec<FrontPoint> = front(self.menu, self.limits).iter().map(point).collect();
        let worst =
            self.records.iter().filter_map(|(_, record)| record.snr_db).fold(f64::MAX, f64::min);
        path.retain(|point| point.snr_db >= worst - FRONT_REACH_DB);
        let stride = path.len().div_ceil(FRONT_POINTS).max(1);
        Some(path.into_iter().step_by(stride).collect())
    }

    fn layers(&self) -> Vec<ChosenLayer> {
        let choice = &self.records[self.chosen].0;
        let mut treatments = vec![Vec::new(); self.menu.layers.len()];
        for (part, option) in self.menu.chosen(choice) {
            let words = match &option.action {
                Action::RemoveBlock => "removed with its block".to_owned(),
                Action::Narrow { level, .. } => {
                    format!("{:.0}% of its channels removed", 100.0 * level)
                }
                Action::Reduce(Reduction::Rank(rank)) => format!("rank {rank}"),
                Action::Reduce(Reduction::Sparsity(level)) => format!("{}% zeros", 100.0 * level),
                Action::Round(offer) => match offer.rounding {
                    Rounding::Bits(bits) => format!("{bits} bits"),
                    Rounding::Clusters(count) => format!("{count} clusters"),
                },
            };
            for layer in self.menu.treated_layers(part, option, choice) {
                treatments[layer].push(words.clone());
            }
        }
        let all = self.menu.layers.iter().zip(treatments);
        all.map(|(layer, treatments)| ChosenLayer { name: layer.name.clone(), treatments })
            .collect()
    }
}

pub(super) fn in_words(trial: &SearchTrial) -> String {
    let mut parts = vec![format!("{:.1}% of the size", 100.0 * trial.size_ratio)];
    let about = if trial.is_speedup_estimated { "an estimated " } else { "" };
    parts.extend(trial.speedup.map(|speedup| format!("{about}{speedup:.2}x the speed")));
    parts.extend(
        trial
            .metric
            .as_ref()
            .zip(trial.drop)
            .map(|(metric, drop)| format!("{} drops by {drop:.2} points", metric.name)),
    );
    format!("{}; it is {}", parts.join(", "), trial.level)
}

/// `most` is the trial of all that can be done. Its figures are rounded to ones that it meets.
pub(super) fn out_of_reach(goal: &Goal, most: &SearchTrial, start: &SearchTrial) -> Error {
    let is_start_nearer = match goal.size {
        Some(_) => start.file_bytes < most.file_bytes,
        None => start.speedup > most.speedup,
    };
    let nearest = if is_start_nearer { start } else { most };
    let mut figures = Vec::new();
    figures.extend(goal.size.map(|_| {
        let percent = (1e4 * nearest.size_ratio).ceil() / 100.0;
        format!("a size of {percent}% ({} bytes)", nearest.file_bytes)
    }));
    figures.extend(
        goal.speedup
            .and(nearest.speedup)
            .map(|speedup| format!("a speed-up of {}", (100.0 * speedup).floor() / 100.0)),
    );
    Error::Target(format!(
        "the target is out of reach: the nearest that can be reached is {}, and that model is {}",
        figures.join(" with "),
        nearest.level
    ))
}
