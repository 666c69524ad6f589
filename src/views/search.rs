//! A search's trials, its front and its choice, as text and as HTML.

use super::charts::{Chart, Mark, OTHER, OURS, Series, svg};
use super::html::table;
use super::text::{bytes, percent};
use crate::summary::{SearchReport, SearchTrial};
use indexmap::IndexMap;
use maud::{Markup, PreEscaped, html};
use std::fmt;

const CHART_SIZE: (u32, u32) = (1040, 300);
const MOST_TREATMENTS: usize = 6;

impl fmt::Display for SearchReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut goals = Vec::new();
        goals.extend(self.target_bytes.map(|most| format!("at most {}", bytes(most))));
        goals.extend(self.target_speedup.map(|speedup| format!("{speedup}x the speed")));
        goals.extend(self.max_drop.map(|drop| format!("a drop of at most {drop} points")));
        let goal = if goals.is_empty() { "a good verdict".to_owned() } else { goals.join(" and ") };
        write!(
            f,
            "For {goal}, the search chose trial {} of {}",
            self.chosen + 1,
            self.trials.len()
        )?;
        let chosen = &self.trials[self.chosen];
        if let Some(speedup) = chosen.speedup {
            let how = if chosen.is_speedup_estimated {
                "estimate for the other machine"
            } else {
                "own, longer timing"
            };
            write!(
                f,
                ". By its {how}, that has {speedup:.2}x the speed at batch {}",
                self.batch_size
            )?;
        }
        let mut counts: IndexMap<&str, usize> = IndexMap::new();
        for treatment in self.layers.iter().flat_map(|layer| &layer.treatments) {
            *counts.entry(treatment).or_default() += 1;
        }
        if counts.is_empty() {
            return writeln!(f, ". The starting config needed no more.");
        }
        counts.sort_by(|_, a, _, b| b.cmp(a));
        let mut each = counts.iter().take(MOST_TREATMENTS).map(|(treatment, count)| {
            format!("{count} {}: {treatment}", if *count == 1 { "layer" } else { "layers" })
        });
        writeln!(f, ".")?;
        each.try_for_each(|line| writeln!(f, "  {line}"))?;
        match counts.len() > MOST_TREATMENTS {
            true => writeln!(f, "  and more, which --report lists"),
            false => Ok(()),
        }
    }
}

impl SearchReport {
    pub(super) fn to_html(&self) -> Markup {
        let trials = self.trials.iter().enumerate().map(|(at, trial)| self.trial_row(at, trial));
        let layers = self.layers.iter().map(|layer| {
            let treatment = if layer.treatments.is_empty() {
                "as the config says".to_owned()
            } else {
                layer.treatments.join(", ")
            };
            vec![layer.name.clone(), treatment]
        });
        html! {
            h2 { "Search" }
            p { "Each dot is a file that was written and scored, and blue is the chosen one. The line is the front that the search estimates for other targets. The error is the output's noise over its signal." }
            @if self.target_bytes.is_some() { (self.charts("size, in % of the original's", |size, _| Some(100.0 * size))) }
            @if self.trials[0].speedup.is_some() { (self.charts("speed over the original's", |_, speedup| speedup)) }
            (table(&["trial", "size", "speed", "score", "verdict", ""], 1..4, trials.collect()))
            @if !self.layers.is_empty() { (table(&["layer", "treatment"], 0..0, layers.collect())) }
        }
    }

    fn trial_row(&self, at: usize, trial: &SearchTrial) -> Vec<String> {
        let about = if trial.is_speedup_estimated { "about " } else { "" };
        vec![
            (at + 1).to_string(),
            percent(trial.size_ratio),
            trial.speedup.map(|speedup| format!("{about}{speedup:.2}x")).unwrap_or_default(),
            trial.metric.as_ref().map(|metric| metric.figure(metric.score)).unwrap_or_default(),
            trial.level.to_string(),
            if at == self.chosen { "chosen" } else { "" }.to_owned(),
        ]
    }

    /// `x` takes a size and a speed-up.
    fn charts(&self, x_axis: &str, x: fn(f64, Option<f64>) -> Option<f64>) -> Markup {
        let dots = |y: &dyn Fn(&SearchTrial) -> Option<f64>| {
            [(OTHER, false), (OURS, true)].map(|(colour, is_chosen)| {
                let trials = self
                    .trials
                    .iter()
                    .enumerate()
                    .filter(|(at, _)| (*at == self.chosen) == is_chosen);
                let (labels, points) = trials
                    .filter_map(|(at, trial)| {
                        Some((
                            (at + 1).to_string(),
                            (x(trial.size_ratio, trial.speedup)?, y(trial)?),
                        ))
                    })
                    .unzip();
                Series { mark: Mark::Dots(labels), colour, points }
            })
        };
        let error = |snr_db: f64| 10f64.powf(-snr_db / 20.0);
        let points = self
            .front
            .iter()
            .filter_map(|point| Some((x(point.size_ratio, point.speedup)?, error(point.snr_db))));
        let front = Series { mark: Mark::Line, colour: OTHER, points: points.collect() };
        let errors = [front].into_iter().chain(dots(&|trial| trial.snr_db.map(error))).collect();
        let mut charts = vec![Chart {
            title: "Error",
            x_axis,
            counts: false,
            y_label: &percent,
            series: errors,
        }];
        if let Some(metric) = &self.trials[0].metric {
            let series = dots(&|trial| Some(trial.metric.as_ref()?.score)).into();
            charts.push(Chart {
                title: metric.label(),
                x_axis,
                counts: false,
                y_label: &|score| format!("{score:.1}"),
                series,
            });
        }
        PreEscaped(svg(&charts, CHART_SIZE))
    }
}
