//! A sweep's results as text, CSV and a plot.

use super::charts::{Chart, Mark, OTHER, OURS, Series, svg};
use super::layout::table;
use super::text::{bytes, milliseconds, percent, printable};
use crate::error::{Error, Result};
use crate::summary::{Outcome, SweepRow, SweepTable};
use indexmap::IndexSet;
use serde_json::Value as Json;
use std::fmt;

const FIGURES: [&str; 12] = [
    "metric",
    "score",
    "reference_score",
    "file_bytes",
    "size_ratio",
    "latency_ms",
    "latency_ratio",
    "best_for_size",
    "best_for_latency",
    "model",
    "error",
    "verdict",
];

fn spell(value: &Json) -> String {
    match value {
        Json::Null => String::new(),
        Json::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Spreadsheets run a cell that starts like a formula.
fn inert(cell: String) -> String {
    let is_formula = cell.starts_with(['=', '+', '-', '@']) && cell.parse::<f64>().is_err();
    printable(&if is_formula { format!("'{cell}") } else { cell })
}

impl SweepTable {
    fn keys(&self) -> IndexSet<&str> {
        self.points.iter().flat_map(|row| row.settings.keys()).map(String::as_str).collect()
    }

    /// Each row with its first cells: its number and its settings.
    fn rows(&self) -> impl Iterator<Item = (&SweepRow, Vec<String>)> {
        let keys = self.keys();
        self.points.iter().zip(1..).map(move |(row, number): (_, usize)| {
            let settings =
                keys.iter().map(|key| row.settings.get(*key).map(spell).unwrap_or_default());
            (row, [number.to_string()].into_iter().chain(settings).collect())
        })
    }

    fn outcomes(&self) -> impl Iterator<Item = (usize, &Outcome)> {
        (1..).zip(&self.points).filter_map(|(number, row)| Some((number, row.outcome.as_ref()?)))
    }

    fn metric(&self) -> &str {
        self.outcomes().next().map_or("score", |(_, outcome)| outcome.metric.label())
    }

    pub fn to_csv(&self) -> Result<String> {
        let write = || -> Result<String, Box<dyn std::error::Error>> {
            let mut writer = csv::Writer::from_writer(Vec::new());
            writer.write_record(
                ["point"]
                    .into_iter()
                    .chain(self.keys())
                    .chain(FIGURES)
                    .map(|key| inert(key.to_owned())),
            )?;
            for (row, cells) in self.rows() {
                let json = serde_json::to_value(row)?;
                let figure = |key| {
                    spell(match key {
                        "metric" => &json[key]["name"],
                        "verdict" => &json[key]["level"],
                        "score" | "reference_score" => &json["metric"][key],
                        _ => &json[key],
                    })
                };
                writer.write_record(cells.into_iter().chain(FIGURES.map(figure)).map(inert))?;
            }
            Ok(String::from_utf8(writer.into_inner()?)?)
        };
        write().map_err(|cause| Error::internal(cause.to_string()))
    }

    pub fn to_svg(&self) -> String {
        let title = format!("{}; the line is the Pareto front", self.metric());
        let y_label = |score| {
            self.outcomes()
                .next()
                .map_or_else(String::new, |(_, outcome)| outcome.metric.figure(score))
        };
        let chart = |x_axis, place: fn(&Outcome) -> (f64, bool)| {
            let dots = |is_best: bool, colour| {
                let shown = self.outcomes().filter(|(_, outcome)| place(outcome).1 == is_best);
                let (labels, points) = shown
                    .map(|(number, outcome)| {
                        (number.to_string(), (100.0 * place(outcome).0, outcome.metric.score))
                    })
                    .unzip();
                Series { mark: Mark::Dots(labels), colour, points }
            };
            let mut front = Series { mark: Mark::Line, ..dots(true, OURS) };
            front.points.sort_by(|a, b| a.0.total_cmp(&b.0));
            Chart {
                title: &title,
                x_axis,
                counts: false,
                y_label: &y_label,
                series: vec![dots(false, OTHER), front, dots(true, OURS)],
            }
        };
        let size =
            chart("size, % of the original", |outcome| (outcome.size_ratio, outcome.best_for_size));
        svg(
            &[
                size,
                chart("latency, % of the original", |outcome| {
                    (outcome.latency_ratio, outcome.best_for_latency)
                }),
            ],
            (1000, 420),
        )
    }
}

impl fmt::Display for SweepTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = self.keys();
        let header: Vec<String> = [""]
            .into_iter()
            .chain(keys.iter().copied())
            .chain([self.metric(), "size", "", "latency", "", "verdict", "best for", "model"])
            .map(printable)
            .collect();
        let rows = self.rows().map(|(row, mut cells)| {
            match &row.outcome {
                Some(outcome) => {
                    let fronts =
                        [("size", outcome.best_for_size), ("latency", outcome.best_for_latency)];
                    let fronts: Vec<&str> = fronts
                        .into_iter()
                        .filter_map(|(name, is_on)| is_on.then_some(name))
                        .collect();
                    cells.extend([
                        outcome.metric.figure(outcome.metric.score),
                        bytes(outcome.file_bytes),
                        percent(outcome.size_ratio),
                        milliseconds(outcome.latency_ms),
                        percent(outcome.latency_ratio),
                        outcome
                            .verdict
                            .as_ref()
                            .map(|verdict| verdict.level.to_string())
                            .unwrap_or_default(),
                        fronts.join(", "),
                        outcome.model.clone(),
                    ]);
                }
                None => cells.push("failed".to_owned()),
            }
            cells
        });
        f.write_str(&table(
            &header.iter().map(String::as_str).collect::<Vec<_>>(),
            keys.len() + 1..keys.len() + 6,
            rows,
        ))?;
        let mut failures =
            (1..).zip(&self.points).filter_map(|(number, row)| Some((number, row.error.as_ref()?)));
        failures.try_for_each(|(number, error): (usize, _)| {
            write!(f, "\nPoint {number} failed: {}", printable(error))
        })
    }
}
