//! A verdict as text, and the warnings that go with it.

use super::text::{milliseconds, printable};
use crate::metrics::Verdict;
use crate::summary::Summary;
use std::fmt;

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reasons = self.reasons.iter().map(|reason| format!("  {reason}"));
        let layers = self.blamed_layers.iter().map(|layer| format!("  to blame: {layer}"));
        let steps = self.advice.iter().map(|step| format!("  to try: {step}"));
        write!(f, "Verdict: {}", self.level)?;
        reasons.chain(layers).chain(steps).try_for_each(|line| write!(f, "\n{}", printable(&line)))
    }
}

impl Summary {
    /// The device and the shapes that both files were timed on.
    pub(super) fn latency_conditions(&self) -> String {
        const SHOWN_SHAPES: usize = 3;
        let mut shapes: Vec<String> =
            self.example.iter().map(|input| super::text::shape(&input.shape)).collect();
        shapes.retain(|shape| !shape.is_empty());
        shapes.dedup();
        if shapes.len() > SHOWN_SHAPES {
            shapes.splice(SHOWN_SHAPES.., ["etc.".to_owned()]);
        }
        match self.after.generation {
            Some(_) => format!("a step of decoding on {}", self.devices()),
            None => format!("{} on {}", shapes.join(", "), self.devices()),
        }
    }

    pub(super) fn devices(&self) -> String {
        let mut devices = vec![self.before.device.as_str(), self.after.device.as_str()];
        devices.dedup();
        devices.join(" and ")
    }

    /// What a user must not miss, each in one line.
    pub(crate) fn warnings(&self) -> Vec<String> {
        let before = self.before.latency_ms;
        let after = self.after.latency_ms;
        let slower = self.is_slower.then(|| {
            let advice = match self.plan.layers.iter().any(|layer| layer.has_integer_kernel()) {
                _ if self.after.device != "cpu" && self.float_type.is_none() => "it computes in float32, and `--export cuda` in 16 bits",
                _ if self.float_type.is_some() => "on a GPU that depends much on the batch, and `tchpress bench --batch-size` times others",
                true => "small layers gain only at larger batches, which `tchpress bench --batch-size` times",
                false => "it has no integer kernels, which `--recipe int8` gives",
            };
            format!(
                "the result is slower than the original, with {} against {} for {}; {advice}",
                milliseconds(after),
                milliseconds(before),
                self.latency_conditions()
            )
        });
        self.verdict.warning().into_iter().chain(slower).collect()
    }
}
