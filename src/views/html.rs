//! A summary as one page that needs no network.

use super::charts::{Chart, Mark, OTHER, OURS, Series, svg};
use super::summary::Notes;
use super::text::{bytes, count, decibels, percent, printable, shape};
use crate::metrics::Verdict;
use crate::plan::{Decision, LayerChange, LayerReport};
use crate::summary::{EpochReport, Summary};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use std::ops::Range;

const STYLE: &str = include_str!("report.css");
const CHART_SIZE: (u32, u32) = (1040, 210);

type Figure<T> = fn(&T) -> Option<f64>;

impl Summary {
    pub(super) fn to_html(&self) -> String {
        let title = printable(&self.model);
        let layers = &self.plan.layers;
        let left_alone: Vec<_> = layers.iter().flat_map(left_alone).collect();
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    link rel="icon" href="data:,";
                    title { (title) " · tchpress" }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { (title) }
                    div.summary {
                        (table(&["", "before", "after", ""], 1..3, self.rows()))
                        div { @for line in Notes(self).to_string().lines() { p { (line) } } }
                    }
                    (verdict(&self.verdict))
                    @if let Some(search) = &self.search { (search.to_html()) }
                    h2 { "By layer" }
                    p { "Grey is the original. A layer's error is its output's noise over the signal on one sample, and includes that of the layers before it." }
                    (layer_charts(layers))
                    @if !self.training.is_empty() {
                        h2 { "Training" }
                        (training_charts(&self.training))
                    }
                    h2 { "Left alone" }
                    @if left_alone.is_empty() { p { "No layer was left alone." } }
                    @else { (table(&["layer", "what", "why"], 0..0, left_alone)) }
                    h2 { "All layers" }
                    (table(&["", "layer", "weight", "size", "FLOPs", "signal to noise", "stored as", "kernel"], 2..6, (1..).zip(layers).map(layer_row).collect()))
                }
            }
        };
        page.into_string()
    }
}

fn verdict(Verdict { level, reasons, blamed_layers, advice }: &Verdict) -> Markup {
    let list =
        |items: &[String]| html! { ul { @for item in items { li.name { (printable(item)) } } } };
    html! {
        section.verdict.(level) {
            h2 { "Verdict: " (level) }
            (list(reasons))
            @for (title, items) in [("Most to blame:", blamed_layers), ("To try next:", advice)] {
                @if !items.is_empty() { p { (title) } (list(items)) }
            }
        }
    }
}

pub(super) fn table(header: &[&str], numeric: Range<usize>, rows: Vec<Vec<String>>) -> Markup {
    html! {
        table {
            tr { @for (at, cell) in header.iter().enumerate() { th.number[numeric.contains(&at)] { (cell) } } }
            @for row in &rows {
                tr { @for (at, cell) in row.iter().enumerate() { td.number[numeric.contains(&at)].name[header[at] == "layer"] { (printable(cell)) } } }
            }
        }
    }
}

fn layer_row((number, layer): (usize, &LayerReport)) -> Vec<String> {
    let change = layer.change.as_ref();
    let cells = [
        Some(number.to_string()),
        Some(layer.name.clone()),
        layer.weight_shape.as_deref().map(shape),
        change.map(|change| bytes(change.bytes)),
        layer.flops.map(count),
        change.and_then(|change| change.snr_db).map(decibels),
        Some(layer.stored_as.to_string()),
        layer.kernel.as_ref().map(|kernel| kernel.operator.clone()),
    ];
    cells.map(Option::unwrap_or_default).into()
}

/// A row for each algorithm that did less to the layer than to others.
fn left_alone(layer: &LayerReport) -> Vec<Vec<String>> {
    let rows = layer.decisions.iter().filter(|decision| decision.treatment.falls_short());
    rows.map(|Decision { algorithm, treatment, reason }| {
        vec![layer.name.clone(), format!("{algorithm}: {treatment}"), reason.to_string()]
    })
    .collect()
}

fn layer_charts(layers: &[LayerReport]) -> Markup {
    fn change(layer: &LayerReport) -> Option<&LayerChange> {
        layer.change.as_ref()
    }
    let bars = |colour, figure: Figure<LayerReport>| {
        let points = (1..)
            .zip(layers)
            .filter_map(|(number, layer)| Some((f64::from(number), figure(layer)?)));
        Series { mark: Mark::Bars, colour, points: points.collect() }
    };
    let chart = |title, y_label: &dyn Fn(f64) -> String, series| {
        PreEscaped(svg(
            &[Chart { title, x_axis: "layer", counts: true, y_label, series }],
            CHART_SIZE,
        ))
    };
    let error =
        vec![bars(OURS, |layer| Some(10f64.powf(-change(layer)?.snr_db? / 20.0).min(10.0)))];
    let size = vec![
        bars(OTHER, |layer| Some(change(layer)?.original_bytes? as f64)),
        bars(OURS, |layer| Some(change(layer)?.bytes as f64)),
    ];
    let flops = vec![
        bars(OTHER, |layer| Some(change(layer)?.original_flops? as f64)),
        bars(OURS, |layer| Some(layer.flops? as f64)),
    ];
    html! {
        (chart("Error", &percent, error))
        (chart("Size", &|size| bytes(size as u64), size))
        (chart("FLOPs", &|flops| count(flops as i64), flops))
    }
}

fn training_charts(epochs: &[EpochReport]) -> Markup {
    let chart = |title, y_label: &'static dyn Fn(f64) -> String, figure: Figure<EpochReport>| {
        let points: Vec<_> =
            epochs.iter().filter_map(|epoch| Some((epoch.epoch as f64, figure(epoch)?))).collect();
        (!points.is_empty()).then(|| Chart {
            title,
            x_axis: "epoch",
            counts: true,
            y_label,
            series: vec![Series { mark: Mark::Line, colour: OURS, points }],
        })
    };
    let score = chart("Top-1", &percent, |epoch| epoch.accuracy)
        .or_else(|| chart("Agreement", &percent, |epoch| epoch.agreement))
        .or_else(|| chart("Signal to noise", &decibels, |epoch| epoch.snr_db));
    let charts = [
        chart("Loss", &|loss| format!("{loss:.4}"), |epoch| Some(epoch.loss)),
        score,
        chart("Level", &percent, |epoch| epoch.level),
        chart("Learning rate", &|rate| format!("{rate:.1e}"), |epoch| Some(epoch.learning_rate)),
    ];
    let charts: Vec<Chart> = charts.into_iter().flatten().collect();
    html! { @for pair in charts.chunks(2) { (PreEscaped(svg(pair, CHART_SIZE))) } }
}
