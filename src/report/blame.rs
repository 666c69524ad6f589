//! Finds the layers that make a result bad, and what could be done about it.

use super::layer_changes::noise_ratios;
use crate::candidate::{Candidate, Restorer};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{Graph, NodeId, OutPort};
use crate::libtorch::Value;
use crate::metrics::{Answers, Fidelity, OutputTraits};
use crate::ops::Kind;
use crate::optimize::zero_padded_outputs;
use crate::plan::{LayerReport, Plan, Treatment};
use crate::prepared::Prepared;
use crate::runtime::{Executor, Hooks, InsertionPoint};
use indexmap::IndexMap;
use std::cell::RefCell;
use std::collections::HashSet;

const SAMPLES: usize = 8;
const MAX_LAYERS: usize = 3;
/// A layer with less than this share of the worst one's harm is not worth naming.
const MIN_SHARE_OF_WORST: f64 = 0.1;
/// Ranges and repairs are still improving with the data below this many samples.
const ENOUGH_CALIBRATION_SAMPLES: usize = 128;

/// The step that does most of the harm.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// Quantization or clustering.
    Rounding,
    /// Pruning, sparsity, or a factorisation.
    Removal,
}

pub(crate) struct Blame {
    /// The worst first.
    pub layers: Vec<String>,
    pub advice: Vec<String>,
}

impl Candidate {
    /// `stripped` is the result's graph, and `plan` describes it.
    pub(crate) fn blame(&self, stripped: &Graph, plan: &Plan) -> Result<Blame> {
        let feed = self.prepared.feeds.evaluation()?.0.first(SAMPLES);
        let rounded = self.stripped()?;
        let precise = self.before_rounding()?;
        let restorer = Restorer { rounded: &rounded, precise: &precise };
        let rounds = self.algorithms.iter().any(|algorithm| algorithm.rounds());
        let is_rounding = rounds
            && self.worst_decibels(&precise, &rounded, &feed)?
                <= self.worst_decibels(&self.prepared.reference, &precise, &feed)?;
        let cause = if is_rounding { Cause::Rounding } else { Cause::Removal };

        let mut harm = IndexMap::new();
        // The graph before rounding says nothing of the layers that a budget has restored since.
        if cause == Cause::Rounding && self.settings.max_drop.is_none() {
            harm = restorer.harm_by_layer(&self.context(), &feed)?;
        }
        let is_restored = |layer: &&LayerReport| {
            layer
                .decisions
                .iter()
                .any(|decision| matches!(decision.treatment, Treatment::Restored(_)))
        };
        for layer in plan.layers.iter().filter(is_restored) {
            harm.shift_remove(&layer.name);
        }
        if !harm.values().any(|harm| *harm > 0.0) {
            harm = self.error_growth(stripped, plan, &feed, cause)?;
        }
        harm.retain(|_, harm| *harm > 0.0);
        harm.sort_by(|_, a, _, b| b.total_cmp(a));
        let least = harm.first().map_or(0.0, |(_, worst)| MIN_SHARE_OF_WORST * worst);
        let named = harm.into_iter().filter(|(_, harm)| *harm >= least);
        Ok(Blame {
            layers: named.take(MAX_LAYERS).map(|(name, _)| name).collect(),
            advice: self.padding_advice()?.into_iter().chain(self.advice(cause)).collect(),
        })
    }

    /// Blames the layers that lead to the first NaN or infinity which the original does not have.
    pub(crate) fn blame_for_non_finite(&self, stripped: &Graph) -> Result<Blame> {
        let feed = self.prepared.feeds.evaluation()?.0;
        let mut layers = Vec::new();
        for batch in feed.batches(usize::MAX) {
            let before = self.non_finite_nodes(&self.prepared.reference, feed.call(batch)?)?;
            let known: HashSet<&String> =
                before.iter().map(|id| &self.prepared.reference.node(*id).name).collect();
            let after = self.non_finite_nodes(stripped, feed.call(batch)?)?;
            if let Some(&first) = after.iter().find(|id| !known.contains(&stripped.node(**id).name))
            {
                let is_layer = Kind::WEIGHTED.contains(&stripped.kind(first));
                layers = if is_layer {
                    vec![first]
                } else {
                    stripped.sources_of(first, &Kind::WEIGHTED)
                };
                break;
            }
        }
        let nearest = layers.iter().rev().take(MAX_LAYERS);
        let layers: Vec<String> = nearest.map(|id| stripped.node(*id).name.clone()).collect();
        // The graph computes in `float32`, so it does not show what only the file's type causes.
        let advice = if layers.is_empty() && self.settings.target.is_for_gpu() {
            "float16 overflows on these samples; with some like them in --data, it computes in bfloat16"
        } else {
            "put the layers that lead to it in `ignored_scopes`"
        };
        Ok(Blame { layers, advice: vec![advice.to_owned()] })
    }

    /// No calibration suits the values at padded positions, so they can spoil a verdict.
    fn padding_advice(&self) -> Result<Option<String>> {
        let Prepared { reference, method, feeds, zeroes_padding, .. } = &self.prepared;
        let mut zeroed = reference.clone();
        let would_change = !zeroes_padding
            && zero_padded_outputs(&mut zeroed, method.body, feeds.example()?)?
            && zeroed.nodes().len() > reference.nodes().len();
        let advice = "if you do not read the outputs at padded positions, give --skip-padding, as their error counts too";
        Ok(would_change.then(|| advice.to_owned()))
    }

    /// The named nodes that give NaN or infinity in this call, in the order that they run.
    fn non_finite_nodes(&self, graph: &Graph, arguments: Vec<Value>) -> Result<Vec<NodeId>> {
        let found = RefCell::new(Vec::new());
        let mut hooks = Hooks::default();
        let nodes = graph.nodes_under(self.prepared.method.body).into_iter();
        for id in nodes.filter(|id| !graph.node(*id).name.is_empty()) {
            let found = &found;
            hooks.watch(InsertionPoint::Output(OutPort::first(id)), move |tensor| {
                if tensor.f_isfinite()?.f_all()?.f_int64_value(&[])? == 0 {
                    found.borrow_mut().push(id);
                }
                Ok(())
            });
        }
        Executor::new(graph, self.prepared.method.body, self.prepared.device, &hooks)
            .run(arguments)?;
        Ok(found.take())
    }

    /// The signal to noise of the worst output, or part of one.
    fn worst_decibels(&self, before: &Graph, after: &Graph, feed: &Feed) -> Result<f64> {
        let hooks = Hooks::default();
        let traits = OutputTraits::default();
        let mut outputs: IndexMap<String, Fidelity> = IndexMap::new();
        for batch in feed.batches(SAMPLES) {
            let run = |graph| {
                let executor =
                    Executor::new(graph, self.prepared.method.body, self.prepared.device, &hooks);
                executor.run(feed.call(batch)?)?.tensors("output")
            };
            for ((name, reference), (_, output)) in run(before)?.into_iter().zip(run(after)?) {
                if feed.is_state(&name) {
                    continue;
                }
                let answers = Answers {
                    output: &output,
                    reference: Some(&reference),
                    labels: None,
                    follows_inputs: true,
                    may_have_classes: false,
                };
                outputs.entry(name).or_default().add(&answers, &traits)?;
            }
        }
        let scores = outputs.iter().flat_map(|(name, fidelity)| fidelity.finish(name));
        Ok(scores.filter_map(|score| score.snr_db).fold(f64::INFINITY, f64::min))
    }

    /// By how much each layer's relative error exceeds that of the layers which feed it.
    fn error_growth(
        &self,
        graph: &Graph,
        plan: &Plan,
        feed: &Feed,
        cause: Cause,
    ) -> Result<IndexMap<String, f64>> {
        let ratios = noise_ratios(self, graph, plan, feed)?;
        let name = |id: NodeId| &graph.node(id).name;
        let error = |id| ratios.get(name(id)).map(|ratio| 10f64.powf(-ratio / 10.0));
        let pruned = plan.layers.iter().filter(|layer| layer.kept_filters.is_some());
        let pruned: HashSet<&String> = pruned.map(|layer| &layer.name).collect();
        let mut growth = IndexMap::new();
        for id in graph.nodes_under(self.prepared.method.body) {
            let Some(after) = error(id) else { continue };
            let mut sources = graph.sources_of(id, &Kind::WEIGHTED);
            let before = sources.iter().filter_map(|source| error(*source)).fold(0.0, f64::max);
            // Lost filters show at the layers that read them.
            sources.retain(|source| cause == Cause::Removal && pruned.contains(name(*source)));
            let culprits = if sources.is_empty() { vec![id] } else { sources };
            for culprit in &culprits {
                *growth.entry(name(*culprit).clone()).or_default() +=
                    (after - before).max(0.0) / culprits.len() as f64;
            }
        }
        Ok(growth)
    }

    fn advice(&self, cause: Cause) -> Vec<String> {
        let samples = self.prepared.feeds.calibration.as_ref().map(Feed::sample_count);
        // The untrained start of a training run may be what is kept.
        let trains = self.settings.training.is_some() || self.prepared.feeds.training.is_some();
        let is_rounding = cause == Cause::Rounding && !self.is_searched;
        let has_budget = self.settings.max_drop.is_some();
        let steps = [
            (
                self.prepared.data_fault.is_some(),
                "prepare the calibration data as the model wants it",
            ),
            (
                self.is_searched,
                "give a looser target or budget; --report shows what others would give",
            ),
            (
                cause == Cause::Removal && !self.is_searched,
                "ask for less pruning, sparsity or reduction of rank",
            ),
            (
                is_rounding && self.settings.config.repair().is_some() && !has_budget,
                "raise `repair.max_flops` or `repair.max_size` in a config",
            ),
            (!self.is_searched, "put those layers in `ignored_scopes`"),
            (
                is_rounding && !has_budget,
                "let --max-drop with --val give layers their precision back",
            ),
            (is_rounding && has_budget, "lower --max-drop"),
            (samples.is_none(), "give --data"),
            (
                samples.is_some_and(|count| count < ENOUGH_CALIBRATION_SAMPLES),
                "calibrate on more samples",
            ),
            (self.is_searched, "fine-tune with --train and the config that was chosen"),
            (!trains && !self.is_searched, "fine-tune with --train"),
            (trains, "train for longer, or on more data"),
        ];
        steps.into_iter().filter(|(applies, _)| *applies).map(|(_, step)| step.to_owned()).collect()
    }
}
