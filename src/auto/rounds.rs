//! Tries choices until a written file meets the goal.

use super::allocation::{Limits, allocate};
use super::configs::Configs;
use super::costs::{CostTable, Costs};
use super::goal::Goal;
use super::menu::{Choice, Estimate, Menu};
use super::trial::{Trial, Trials, Written};
use super::{digest, report};
use crate::candidate::Candidate;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::metrics::Quality;
use crate::summary::{SearchReport, SearchTrial};
use std::ops::RangeInclusive;
use std::rc::Rc;

/// As shares of their targets: what ends the search, and what it aims at.
const CLOSE_SIZE: RangeInclusive<f64> = 0.94..=1.0;
const CLOSE_SPEED: RangeInclusive<f64> = 0.97..=1.1;
const AIMED_SIZE: f64 = 0.99;
const AIMED_SPEED: f64 = 1.03;
/// Timings vary, so a speed this near its target meets it.
const LEAST_SPEED: f64 = 0.9;
/// After this many trials, one that meets the targets will do.
const ENOUGH_TRIALS: usize = 2;
/// The last of this many is the most that can be done.
const MOST_TRIALS: usize = 6;
const MOST_DRAFTS: usize = 4;
const TRIALS_FOR_THE_FASTEST: usize = 4;
/// Until one is too inaccurate, each of those takes this share of the time of the one before.
const FASTER: f64 = 0.75;

pub(super) struct Rounds<'a> {
    trials: &'a Trials,
    configs: &'a Configs,
    goal: &'a Goal,
    most_bytes: Option<u64>,
    costs: Option<Costs>,
    start_file: Rc<Written>,
    /// What the last file had beside its layers' estimated bytes.
    other_bytes: f64,
    /// The last file's speed-up times its layers' estimated milliseconds.
    speed_scale: f64,
    /// Every file so far, the start first.
    records: Vec<(Choice, SearchTrial)>,
}

/// A trial that may be the result, and its place among the records.
struct Kept {
    candidate: Candidate,
    at: usize,
}

impl<'a> Rounds<'a> {
    pub fn new(
        trials: &'a Trials,
        configs: &'a Configs,
        goal: &'a Goal,
        costs: Option<Costs>,
        start: &Trial,
    ) -> Self {
        let most_bytes = goal.most_bytes(trials.unfitted.prepared.file_bytes);
        Self {
            trials,
            configs,
            goal,
            most_bytes,
            costs,
            start_file: start.written.clone(),
            other_bytes: 0.0,
            speed_scale: 0.0,
            records: Vec::new(),
        }
    }

    pub fn cost_table(&self) -> Option<&CostTable> {
        self.costs.as_ref().map(|costs| &costs.table)
    }

    /// Not if the start meets the targets, and no faster model is wanted or would be accurate enough.
    pub fn has_use_for_a_menu(&self, start: &Trial, wants_fastest: bool) -> Result<bool> {
        let record = self.describe(start, self.cost_table().map(|table| table.speedup), false)?;
        Ok(!self.meets(&record, *CLOSE_SPEED.start()) || wants_fastest && self.is_accurate(&record))
    }

    pub fn run(
        &mut self,
        menu: &Menu,
        start: Trial,
        wants_fastest: bool,
    ) -> Result<(Candidate, SearchReport)> {
        let speedup = self.cost_table().map(|table| table.speedup);
        let mut best = self.record(menu, menu.nothing(), start, speedup)?;
        if !self.meets(&self.records[0].1, *CLOSE_SPEED.start()) {
            best = self.meet_targets(menu, best)?;
        }
        let chosen = &self.records[best.at].1;
        match (self.goal.max_drop, chosen.drop) {
            _ if self.is_accurate(chosen) && wants_fastest => best = self.go_faster(menu, best)?,
            (Some(most), Some(drop))
                if drop > most && (self.goal.size.is_some() || self.goal.speedup.is_some()) =>
            {
                return Err(Error::Budget(format!(
                    "the best model that meets the targets loses {:.2} points, and {most} are allowed",
                    (100.0 * drop).ceil() / 100.0
                )));
            }
            // Even the start is too inaccurate, so its layers get their precision back.
            (Some(most), Some(drop)) if drop > most => {
                best.candidate.settings.max_drop = Some(most)
            }
            _ => {}
        }
        let limits = self.limits(self.most_bytes.map(|_| 0.0), self.costs.as_ref().map(|_| 1.0));
        let report = report::Outcome {
            menu,
            goal: self.goal,
            trials: self.trials,
            records: &self.records,
            chosen: best.at,
            config: &best.candidate.settings.config,
            limits,
        }
        .describe();
        best.candidate.is_searched = best.at > 0;
        Ok((best.candidate, report))
    }

    fn meet_targets(&mut self, menu: &Menu, start: Kept) -> Result<Kept> {
        let mut best = self.meets(&self.records[0].1, LEAST_SPEED).then_some(start);
        // Each miss doubles the room that is left for the next.
        let mut margin = 1.0 - AIMED_SIZE;
        for round in 1..=MOST_TRIALS {
            let bytes = self.most_bytes.map(|most| most as f64 * (1.0 - margin));
            let mut choice = self.choose(menu, bytes)?;
            let is_known = |choice: &Choice| self.records.iter().any(|(known, _)| known == choice);
            if best.is_none() && round == MOST_TRIALS {
                choice = allocate(menu, self.limits(bytes, self.goal.speedup).impossible());
            }
            if is_known(&choice) {
                margin *= 2.0;
                continue;
            }
            let tried = self.try_choice(menu, choice)?;
            let record = &self.records[tried.at].1;
            let is_close = self.is_close(record);
            if self.most_bytes.is_some_and(|most| record.file_bytes > most) {
                margin *= 2.0;
            }
            if self.meets(record, LEAST_SPEED)
                && best.as_ref().is_none_or(|best| self.is_better(menu, tried.at, best.at))
            {
                best = Some(tried);
            }
            if is_close || round >= ENOUGH_TRIALS && best.as_ref().is_some_and(|best| best.at > 0) {
                break;
            }
        }
        best.ok_or_else(|| {
            let most = allocate(
                menu,
                self.limits(self.most_bytes.map(|_| 0.0), self.goal.speedup).impossible(),
            );
            let nearest =
                self.records.iter().find(|(choice, _)| *choice == most).unwrap_or(&self.records[0]);
            report::out_of_reach(self.goal, &nearest.1, &self.records[0].1)
        })
    }

    /// Halves the gap between the fastest choice that was accurate enough and the slowest that was not.
    fn go_faster(&mut self, menu: &Menu, mut best: Kept) -> Result<Kept> {
        let mut passed = menu.estimate(&self.records[best.at].0).milliseconds;
        let mut failed: Option<f64> = None;
        for _ in 0..TRIALS_FOR_THE_FASTEST {
            let milliseconds = failed.map_or(FASTER * passed, |failed| failed.midpoint(passed));
            let bytes =
                self.most_bytes.map(|most| most as f64 * AIMED_SIZE.powi(2) - self.other_bytes);
            let choice = allocate(menu, Limits { bytes, milliseconds: Some(milliseconds) });
            let at = match self.records.iter().position(|(known, _)| *known == choice) {
                Some(known) => known,
                None => {
                    let tried = self.try_choice(menu, choice)?;
                    let [record, so_far] = [tried.at, best.at].map(|at| &self.records[at].1);
                    let at = tried.at;
                    if self.is_accurate(record)
                        && self.meets(record, 0.0)
                        && record.speedup > so_far.speedup
                    {
                        best = tried;
                    }
                    at
                }
            };
            let (choice, record) = &self.records[at];
            match self.is_accurate(record) {
                true => passed = menu.estimate(choice).milliseconds,
                false => failed = Some(milliseconds),
            }
        }
        Ok(best)
    }

    /// Speed does not depend on the weights' values, so quick drafts find the choice that has it.
    fn choose(&mut self, menu: &Menu, bytes: Option<f64>) -> Result<Choice> {
        let aimed = self.goal.speedup.map(|target| target * AIMED_SPEED);
        let mut choice = allocate(menu, self.limits(bytes, aimed));
        let Some(target) = self.goal.speedup else { return Ok(choice) };
        let mut nearest: Option<(f64, Choice)> = None;
        for _ in 0..MOST_DRAFTS {
            let config = self.configs.of_choice(menu, &choice)?;
            let trials = self.trials;
            let Some(speedup) =
                self.speedup("draft", &config, || trials.draft(&config).map(Rc::new))?
            else {
                break;
            };
            let is_known = self.records.iter().any(|(known, _)| *known == choice);
            tracing::debug!("a draft has {speedup:.2} times the speed");
            // The file itself knows better than its draft.
            if is_known || (1.0..=*CLOSE_SPEED.end()).contains(&(speedup / target)) {
                return Ok(choice);
            }
            self.speed_scale = speedup * menu.estimate(&choice).milliseconds;
            let miss = (speedup / (target * AIMED_SPEED)).ln().abs();
            let next = allocate(menu, self.limits(bytes, aimed));
            if next == choice {
                return Ok(choice);
            }
            if CLOSE_SPEED.contains(&(speedup / target))
                && nearest.as_ref().is_none_or(|(least, _)| miss < *least)
            {
                nearest = Some((miss, choice));
            }
            choice = next;
        }
        Ok(nearest.map_or(choice, |(_, choice)| choice))
    }

    /// On the layers' sums, for a file of this size and speed-up.
    fn limits(&self, bytes: Option<f64>, speedup: Option<f64>) -> Limits {
        Limits {
            bytes: bytes.map(|bytes| bytes - self.other_bytes),
            milliseconds: speedup.map(|speedup| self.speed_scale / speedup),
        }
    }

    fn try_choice(&mut self, menu: &Menu, choice: Choice) -> Result<Kept> {
        let config = self.configs.of_choice(menu, &choice)?;
        let trial = self.trials.run(config.clone())?;
        let speedup = self.speedup("file", &config, || Ok(trial.written.clone()))?;
        self.record(menu, choice, trial, speedup)
    }

    /// Nothing if the search does not go by speed, or aims at a machine that has not timed this.
    fn speedup(
        &mut self,
        kind: &str,
        config: &Config,
        write: impl FnOnce() -> Result<Rc<Written>>,
    ) -> Result<Option<f64>> {
        let key = format!("{kind} {}", digest(&config.source()["compression"].to_string()));
        let Some(costs) = &mut self.costs else { return Ok(None) };
        // A busy machine slows float and integer kernels unequally, so files are timed beside the start's.
        let of_start = costs.table.speedup;
        costs.speedup(key, || {
            Ok(of_start * self.trials.speedup(&*write()?, Some(&self.start_file))?)
        })
    }

    fn record(
        &mut self,
        menu: &Menu,
        choice: Choice,
        trial: Trial,
        timed: Option<f64>,
    ) -> Result<Kept> {
        let Estimate { bytes, milliseconds, .. } = menu.estimate(&choice);
        let estimated = self
            .costs
            .as_ref()
            .filter(|_| timed.is_none())
            .map(|_| self.speed_scale / milliseconds);
        let record = self.describe(&trial, timed.or(estimated), estimated.is_some())?;
        self.other_bytes = record.file_bytes as f64 - bytes;
        self.speed_scale = timed.map_or(self.speed_scale, |speedup| speedup * milliseconds);
        tracing::info!("trial {}: {}", self.records.len() + 1, report::in_words(&record));
        self.records.push((choice, record));
        Ok(Kept { candidate: trial.candidate, at: self.records.len() - 1 })
    }

    fn describe(
        &self,
        trial: &Trial,
        speedup: Option<f64>,
        is_speedup_estimated: bool,
    ) -> Result<SearchTrial> {
        let evaluation = &trial.evaluation;
        let drop = match self.goal.max_drop {
            Some(_) => Some(evaluation.points_lost()?),
            None => evaluation.points_lost().ok(),
        };
        Ok(SearchTrial {
            file_bytes: trial.file_bytes(),
            size_ratio: trial.file_bytes() as f64 / self.trials.unfitted.prepared.file_bytes as f64,
            speedup,
            is_speedup_estimated,
            metric: evaluation.metric.clone(),
            drop,
            kl_divergence: evaluation.kl_divergence,
            snr_db: evaluation.snr_db,
            level: evaluation.level(),
        })
    }

    /// `least_speed` is a share of the target.
    fn meets(&self, record: &SearchTrial, least_speed: f64) -> bool {
        self.most_bytes.is_none_or(|most| record.file_bytes <= most)
            && self
                .goal
                .speedup
                .zip(record.speedup)
                .is_none_or(|(target, speedup)| speedup >= least_speed * target)
    }

    /// Whether it meets the targets, and gives up no more than one of them asks.
    fn is_close(&self, record: &SearchTrial) -> bool {
        let size = self.most_bytes.map(|most| record.file_bytes as f64 / most as f64);
        let speed = self.goal.speedup.zip(record.speedup).map(|(target, speedup)| speedup / target);
        self.meets(record, *CLOSE_SPEED.start())
            && (size.is_some_and(|size| CLOSE_SIZE.contains(&size))
                || speed.is_some_and(|speed| CLOSE_SPEED.contains(&speed)))
    }

    /// Scores on a few samples would choose by chance, so the estimates do.
    fn is_better(&self, menu: &Menu, at: usize, other: usize) -> bool {
        let key = |at: usize| {
            let (choice, record) = &self.records[at];
            (!self.meets(record, *CLOSE_SPEED.start()), menu.estimate(choice).error)
        };
        key(at) < key(other)
    }

    fn is_accurate(&self, record: &SearchTrial) -> bool {
        match self.goal.max_drop {
            Some(most) => record.drop.is_some_and(|drop| drop <= most + 1e-9),
            None => record.level == Quality::Good,
        }
    }
}
