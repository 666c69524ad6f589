//! Scores and timings as text.

use super::layout::table;
use super::text::{bytes, decibels, latency, milliseconds, percent, printable};
use crate::metrics::{OutputKind, OutputScore, Score, Unit};
use crate::summary::{Benchmark, EpochReport, Evaluation, GenerationSpeed};
use std::fmt;

impl Evaluation {
    /// How close the model is to its reference: rows of a label, a figure and a remark. A lone
    /// output has a row for each figure, and each of several has one row.
    pub(super) fn fidelity(&self) -> Vec<[String; 3]> {
        if let [only] = &self.outputs[..] {
            let row = |(label, figure): (&str, _)| [label.to_owned(), figure, String::new()];
            return only.figures().into_iter().map(row).collect();
        }
        let row = |output: &OutputScore| {
            let mut figures = output.figures().into_iter();
            let (label, first) = figures.next().unwrap_or(("nothing to compare", String::new()));
            let others = figures.map(|(label, figure)| format!("; {label} {figure}"));
            [output.label(), first, label.to_owned() + &others.collect::<String>()]
        };
        self.outputs.iter().map(row).collect()
    }
}

impl OutputScore {
    fn figures(&self) -> Vec<(&'static str, String)> {
        // The verdict goes by the centred ratio, so that is shown where it differs.
        let is_centred = matches!(self.judged_as, OutputKind::Values | OutputKind::LikelyClasses);
        let centred = self.centred_snr_db.filter(|centred| {
            is_centred && self.snr_db.is_some_and(|plain| plain - centred >= 0.05)
        });
        let figures = [
            ("agreement", self.agreement.map(percent)),
            ("KL divergence", self.kl_divergence.map(|divergence| format!("{divergence:.5}"))),
            ("signal to noise", self.snr_db.map(decibels)),
            ("without the mean", centred.map(decibels)),
            ("agreement in size", self.size_agreement.map(percent)),
        ];
        figures.into_iter().filter_map(|(label, figure)| Some((label, figure?))).collect()
    }
}

impl Score {
    pub(super) fn label(&self) -> &str {
        if self.name == "top1" { "top-1" } else { &self.name }
    }

    pub(super) fn figure(&self, score: f64) -> String {
        match self.unit {
            Unit::Percent => format!("{score:.2}%"),
            Unit::Decibels => decibels(score),
            Unit::Points | Unit::Perplexity => format!("{score:.3}"),
        }
    }
}

impl Evaluation {
    /// The metric, unless top-1 or the fidelity figures already give it.
    pub(super) fn further_metric(&self) -> Option<&Score> {
        self.metric.as_ref().filter(|metric| {
            metric.unit != Unit::Decibels && (metric.name != "top1" || self.accuracy.is_none())
        })
    }

    pub(super) fn metric_note(&self) -> String {
        let note = |metric: &Score| match metric.name.as_str() {
            "map" => "The metric is map, on the objects that the model finds.".to_owned(),
            name => format!("The metric is {name}, on `{}`.", self.output),
        };
        printable(
            &self.metric.as_ref().map_or("No metric fits; --metric chooses one.".to_owned(), note),
        )
    }
}

impl fmt::Display for Evaluation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let accuracies =
            [("top-1", self.accuracy), ("top-1 of the reference", self.reference_accuracy)];
        let accuracies =
            accuracies.into_iter().filter_map(|(label, share)| Some((label, percent(share?))));
        let further = self.further_metric().into_iter().flat_map(|metric| {
            let scores = [("", Some(metric.score)), (" of the reference", metric.reference_score)];
            scores.into_iter().filter_map(move |(whose, score)| {
                Some(vec![format!("{}{whose}", metric.label()), metric.figure(score?)])
            })
        });
        let rows = further
            .chain(accuracies.map(|(label, figure)| vec![label.to_owned(), figure]))
            .chain(self.fidelity().into_iter().map(Vec::from));
        let title = format!("{} samples", self.samples);
        let table = table(&[&printable(&self.output), &title, ""], 1..2, rows);
        write!(f, "{table}\n\n{}", self.metric_note())?;
        self.verdict.iter().try_for_each(|verdict| write!(f, "\n\n{verdict}"))
    }
}

impl GenerationSpeed {
    pub(super) fn prefill(self) -> String {
        self.prefill_tokens_per_second.map_or(milliseconds(self.prefill_ms), tokens_per_second)
    }

    pub(super) fn decoding(self) -> String {
        tokens_per_second(self.decode_tokens_per_second)
    }
}

fn tokens_per_second(rate: f64) -> String {
    format!("{rate:.1} tokens/s")
}

impl fmt::Display for Benchmark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.timings.iter().map(|timing| {
            let generation = timing.generation.map(|speed| [speed.prefill(), speed.decoding()]);
            let cells = [
                timing.model.clone(),
                bytes(timing.file_bytes),
                timing.batch_size.to_string(),
                latency(timing.latency_ms, timing.latency_spread_ms),
                format!("{:.2}x", timing.speedup),
            ];
            cells.into_iter().chain(generation.into_iter().flatten()).collect()
        });
        let mut header = vec!["model", "size", "batch", "latency", "speed-up"];
        if self.timings.iter().any(|timing| timing.generation.is_some()) {
            header.extend(["prefill", "decoding"]);
        }
        let table = table(&header, 1..header.len(), rows);
        write!(
            f,
            "{table}\n\nMedians of interleaved calls, ± half the range between their quartiles; threads: {}.",
            self.threads
        )
    }
}

impl fmt::Display for EpochReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "epoch {}: loss {:.4}", self.epoch, self.loss)?;
        let shares =
            [("level", self.level), ("top-1", self.accuracy), ("agreement", self.agreement)];
        for (label, share) in shares.into_iter().filter_map(|(label, share)| Some((label, share?)))
        {
            write!(f, ", {label} {}", percent(share))?;
        }
        self.snr_db.map_or(Ok(()), |ratio| write!(f, ", signal to noise {}", decibels(ratio)))
    }
}
