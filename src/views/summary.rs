//! The closing table of a run.

use super::layout::table;
use super::text::{bytes, count, decibels, latency, percent, printable};
use crate::plan::{BFloat16Reason, FloatType, Numbers, Optimization, Restored};
use crate::summary::{Budget, GenerationSpeed, LeftFloat, Repair, ScoredOn, Summary, Verification};
use std::fmt;

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let table = table(&["", "before", "after", ""], 1..3, self.rows());
        write!(f, "{table}\n\n{}\n\n{}", Notes(self), self.verdict)
    }
}

/// Says that the file is faithful to the simulation, which is no measure of how good either is.
impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { batch_sizes, snr_db, floor_db, .. } = self;
        let sizes = batch_sizes.iter().map(usize::to_string).collect::<Vec<_>>().join(" and ");
        let ratio = decibels(*snr_db);
        write!(f, "checking that the file computes what was simulated, at batch {sizes}: ")?;
        match floor_db {
            Some(floor) => write!(f, "it does ({ratio}, where {floor:.1} dB are needed)"),
            None => write!(f, "its sums overflow on this CPU, which cannot tell"),
        }
    }
}

/// The sentences under the table.
pub(super) struct Notes<'a>(pub &'a Summary);

impl fmt::Display for Notes<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.write_notes(f)
    }
}

impl Summary {
    fn write_notes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let layers = &self.plan.layers;
        let integer = layers.iter().filter(|layer| layer.has_integer_kernel()).count();
        let stored = layers
            .iter()
            .filter(|layer| matches!(layer.stored_as.numbers, Numbers::Integer { .. }))
            .count();
        if stored > 0 {
            let total = layers.len();
            write!(
                f,
                "Of {total} layers, {stored} have integer weights and {integer} run on integer kernels."
            )?;
            match layers.iter().filter(|layer| layer.has_4_bit_kernel()).count() {
                0 => writeln!(f),
                count => writeln!(f, " A kernel for 4-bit weights and float inputs runs {count}."),
            }?;
        }
        write!(f, "{}", self.left_float)?;
        self.write_float_type(f)?;
        if !self.optimizations.is_empty() {
            let all: Vec<&str> = self.optimizations.iter().copied().map(in_words).collect();
            writeln!(f, "To do less work, it {}.", all.join("; "))?;
        }
        if let Some(Budget { max_drop, drop, restored }) = &self.budget {
            writeln!(
                f,
                "The drop is {drop:.2} of the {max_drop} points allowed, with {} layers restored to float.",
                restored.len()
            )?;
        }
        let removed =
            self.plan.residual_blocks.iter().filter(|block| block.is_removed == Some(true));
        if let count @ 1.. = removed.count() {
            writeln!(f, "Residual blocks removed: {count}.")?;
        }
        self.search.iter().try_for_each(|search| write!(f, "{search}"))?;
        self.repair.iter().try_for_each(|repair| write!(f, "{repair}"))?;
        write!(f, "{} ", self.evaluation.metric_note())?;
        let samples = self.evaluation.samples;
        match self.scored_on {
            ScoredOn::Validation => write!(f, "Scores are on {samples} validation samples."),
            ScoredOn::HeldBack => write!(f, "Scores are on {samples} samples that were held back."),
            ScoredOn::Fitted | ScoredOn::FittedValidation => {
                write!(f, "Scores are on {samples} samples that were fitted on, and may flatter.")
            }
            ScoredOn::MadeUp => write!(f, "Scores are on made-up input, and say little."),
        }
    }

    fn write_float_type(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.only_stores_16_bits {
            writeln!(
                f,
                "It stores weights in 16 bits; to compute in them on a GPU, give --export cuda."
            )?;
        }
        let Some(float_type) = &self.float_type else { return Ok(()) };
        write!(f, "It computes in {float_type}")?;
        match float_type {
            FloatType::Float16 if self.scored_on == ScoredOn::MadeUp => {
                writeln!(f, ". With --data, that is checked for overflow on real inputs.")
            }
            FloatType::Float16 => writeln!(f, "."),
            FloatType::BFloat16(BFloat16Reason::Int4Kernel) => {
                writeln!(f, ", which the kernel for 4-bit weights needs.")
            }
            FloatType::BFloat16(BFloat16Reason::Weights) => {
                writeln!(f, ", as its weights are of that type.")
            }
            FloatType::BFloat16(BFloat16Reason::OutOfRange { node, peak }) => writeln!(
                f,
                ", as values of up to {peak:.1e} at {} are too near the limits of float16, or beyond.",
                printable(node)
            ),
        }?;
        if self.after.device == "cpu" {
            writeln!(
                f,
                "Its CUDA kernels were not run: it was verified, scored and timed on the CPU. --device cuda runs them."
            )?;
        }
        Ok(())
    }

    fn generation_rows(&self, speeds: [GenerationSpeed; 2]) -> [(String, [String; 3]); 2] {
        let [was, is] = speeds;
        let row = |label: String, [was, is]: [String; 2], speedup: f64| {
            (
                format!("{label} on {}", self.devices()),
                [was, is, format!("{speedup:.2}x the speed")],
            )
        };
        let prompt = was.prompt_tokens.map(|tokens| format!(" of {tokens} tokens"));
        [
            row(
                format!("prefill{}", prompt.unwrap_or_default()),
                speeds.map(GenerationSpeed::prefill),
                was.prefill_ms / is.prefill_ms,
            ),
            row(
                "decoding".to_owned(),
                speeds.map(GenerationSpeed::decoding),
                is.decode_tokens_per_second / was.decode_tokens_per_second,
            ),
        ]
    }

    pub(super) fn rows(&self) -> Vec<Vec<String>> {
        let Self { before, after, .. } = self;
        let size = [bytes(before.file_bytes), bytes(after.file_bytes), percent(self.size_ratio())];
        let speedup = format!("{:.2}x the speed", before.latency_ms / after.latency_ms);
        let [was, is] =
            [before, after].map(|file| latency(file.latency_ms, file.latency_spread_ms));
        let mut rows = vec![("size".to_owned(), size)];
        match before.generation.zip(after.generation) {
            Some((was, is)) => rows.extend(self.generation_rows([was, is])),
            None => {
                rows.push((format!("latency, {}", self.latency_conditions()), [was, is, speedup]))
            }
        }
        if let Some((was, is)) =
            before.counts.flops.zip(after.counts.flops).filter(|(was, is)| was != is)
        {
            let share =
                |was: i64, is: i64| [count(was), count(is), percent(is as f64 / was as f64)];
            rows.push(("FLOPs".to_owned(), share(was, is)));
            rows.push((
                "parameters".to_owned(),
                share(before.counts.parameters, after.counts.parameters),
            ));
        }
        if self
            .plan
            .layers
            .iter()
            .flat_map(|layer| &layer.decisions)
            .any(|decision| decision.treatment.keeps_zeros())
        {
            rows.push((
                "zero weights".to_owned(),
                [percent(before.counts.sparsity), percent(after.counts.sparsity), String::new()],
            ));
        }
        if let Some(metric) = self.evaluation.further_metric() {
            let was = metric.reference_score.unwrap_or(metric.score);
            rows.push((
                metric.label().to_owned(),
                [
                    metric.figure(was),
                    metric.figure(metric.score),
                    format!("{:+.2} points", metric.score - was),
                ],
            ));
        }
        if let Some((was, is)) = before.accuracy.zip(after.accuracy) {
            rows.push((
                "top-1".to_owned(),
                [percent(was), percent(is), format!("{:+.1} points", (is - was) * 100.0)],
            ));
        }
        let fidelity = self.evaluation.fidelity().into_iter();
        rows.extend(
            fidelity.map(|[label, figure, remark]| (label, [String::new(), figure, remark])),
        );
        rows.into_iter().map(|(label, cells)| [label].into_iter().chain(cells).collect()).collect()
    }
}

fn in_words(optimization: Optimization) -> &'static str {
    match optimization {
        Optimization::FusedGelu => "fuses GELU",
        Optimization::FusedAttention => "fuses attention",
        Optimization::MovedSelection => "runs its last layers only on the tokens that are read",
        Optimization::SkippedPadding => "skips padding",
        Optimization::ShortenedStep => "runs fewer operators for each step",
        Optimization::ZeroedPadding => {
            "gives zeros at padded positions, so `eval` needs --skip-padding too"
        }
    }
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_LAYERS: usize = 8;
        let reason = self.first_reasons.first().map_or("", String::as_str);
        writeln!(f, "The first result was {}: {}.", self.first_level, printable(reason))?;
        writeln!(
            f,
            "These layers got more precision, for {} of the size and {} of the FLOPs ({} and {} are allowed):",
            percent(self.size),
            percent(self.flops),
            percent(self.max_size),
            percent(self.max_flops)
        )?;
        for layer in self.layers.iter().take(SHOWN_LAYERS) {
            let precision = match layer.precision {
                Restored::EightBitWeight => "an 8-bit weight and a float input",
                Restored::Float => "float",
            };
            let share = percent(layer.share_of_error);
            writeln!(f, "  {}: {precision}, against {share} of the error", printable(&layer.name))?;
        }
        match self.layers.len().saturating_sub(SHOWN_LAYERS) {
            0 => Ok(()),
            more => writeln!(f, "  and {more} more, which --report lists"),
        }
    }
}

impl fmt::Display for LeftFloat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shares = |weights, flops| {
            format!("{} of the weights and {} of the FLOPs", percent(weights), percent(flops))
        };
        writeln!(f, "Left in float: {}.", shares(self.weights, self.flops))?;
        let mut largest =
            self.reasons.iter().take(3).filter(|part| part.weights.max(part.flops) >= 0.001);
        largest.try_for_each(|part| {
            writeln!(
                f,
                "  {}: {}",
                shares(part.weights, part.flops),
                printable(&part.reason.to_string())
            )
        })
    }
}
