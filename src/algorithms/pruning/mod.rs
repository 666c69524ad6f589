//! Filter pruning: whole channels leave the model, so its tensors really shrink.

mod adaptation;
mod analysis;
mod constants;
mod cut;
mod gradual;
mod importance;
mod options;
mod output_error;
mod registration;
mod report;
#[cfg(test)]
mod tests;
mod training;
mod widths;

use options::{Goal, Importance, Options};

use super::training::add_missing_biases;
use super::{Algorithm, scopes};
use crate::algorithms::training::Trainable;
use crate::calibration::{Context, Refit, RefitLayer};
use crate::error::Result;
use crate::graph::Graph;
use crate::import::{EXAMPLE_BATCH_SIZE, record_examples};
use crate::plan::Plan;
use crate::runtime::Hooks;
use analysis::{Analysis, Removal};
use gradual::Gradual;
use importance::Ranking;
use indexmap::IndexSet;
use widths::Widths;

const NAME: &str = "filter_pruning";

pub(crate) struct Pruning {
    options: Options,
    /// Replaces the target of the options.
    level: Option<f64>,
    analysis: Option<Analysis>,
    /// How many channels each cluster loses, once that is known.
    removed: Option<Vec<usize>>,
    /// Which those are. An inspection does not choose them.
    removal: Removal,
    /// In training, unless the schedule starts at its target and the cut is made at once.
    gradual: Option<Gradual>,
}

impl Pruning {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            level: None,
            analysis: None,
            removed: None,
            removal: Removal::default(),
            gradual: None,
        }
    }

    fn analyse(&self, graph: &Graph, context: &Context) -> Result<Analysis> {
        let Options { ignored_scopes, target_scopes, .. } = &self.options;
        scopes::require_matches(graph, context, ignored_scopes.0.iter().chain(&target_scopes.0))?;
        context.require_example()?;
        Ok(analysis::analyse(graph, context.body, &self.options, context.target.channel_multiple()))
    }

    /// Each cluster's order of removal, and how many of its channels go.
    fn choose(
        &self,
        graph: &Graph,
        analysis: &Analysis,
        context: &Context,
        target: Goal,
    ) -> Result<(Vec<Ranking>, Vec<usize>)> {
        let params = &self.options.params;
        let widths = Widths::new(graph, context.body, analysis);
        let by_error = params.filter_importance == Importance::OutputError;
        let (rankings, is_global) = match context.calibration {
            Some(feed) if by_error => (
                output_error::rank(graph, analysis, context, feed, params.num_init_samples)?,
                params.all_weights,
            ),
            None if by_error => {
                tracing::warn!(
                    "`output_error` needs --data, so every cluster loses the same share, chosen by L2"
                );
                (importance::by_filters(graph, analysis, Importance::L2, false)?, false)
            }
            _ => (
                importance::by_filters(
                    graph,
                    analysis,
                    params.filter_importance,
                    params.all_weights,
                )?,
                params.all_weights,
            ),
        };
        let removed = if is_global {
            widths.global(target, &rankings, by_error)
        } else {
            widths.uniform(target)
        }?;
        Ok((rankings, removed))
    }

    fn cut_and_repair(
        &self,
        graph: &mut Graph,
        analysis: &Analysis,
        removal: &Removal,
        context: &Context,
    ) -> Result<()> {
        let whole = graph.clone();
        let example = context.require_example()?;
        cut::cut(graph, analysis, removal)?;
        record_examples(graph, context.body, example, EXAMPLE_BATCH_SIZE)?;
        let params = &self.options.params;
        match context.calibration.filter(|_| params.refit) {
            Some(feed) => {
                let consumers = analysis
                    .layers
                    .iter()
                    .filter(|t| t.is_consumer() && removal.touches(&t.inputs));
                let layers = consumers.map(|t| RefitLayer {
                    layer: t.layer.clone(),
                    inputs: removal.kept(&t.inputs),
                    filters: removal.kept(&t.outputs),
                });
                Refit { reference: &whole, context, feed, samples: params.num_init_samples }
                    .run(graph, &layers.collect::<Vec<_>>())?;
            }
            None => constants::fold(graph, &whole, analysis, removal, context, example)?,
        }
        let adaptation = self.options.initializer.batchnorm_adaptation;
        if let Some(samples @ 1..) =
            adaptation.map(|adaptation| adaptation.num_bn_adaptation_samples)
        {
            let feed = context
                .require_calibration("BatchNorm adaptation", "remove `batchnorm_adaptation`")?;
            adaptation::adapt(graph, context, feed, samples)?;
        }
        Ok(())
    }
}

fn removal_of(analysis: &Analysis, rankings: &[Ranking], removed: &[usize]) -> Removal {
    let clusters = analysis.clusters.iter().zip(rankings).zip(removed);
    Removal(
        clusters
            .flat_map(|((cluster, ranking), count)| {
                ranking.order[..*count].iter().map(|at| cluster.channels[*at])
            })
            .collect(),
    )
}

impl Algorithm for Pruning {
    fn name(&self) -> &str {
        NAME
    }

    fn set_level(&mut self, level: f64) {
        self.level = Some(level);
    }

    fn restructure(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        // A method may take or give the very channels that go.
        for name in graph.unshare(context.body)? {
            let body = graph.method(&name)?.body;
            if context.encoder_and_decoder.is_some_and(|both| both.contains(&body)) {
                continue;
            }
            tracing::warn!(
                "the method `{name}` keeps its own, unpruned weights; `--drop-method {name}` leaves both out"
            );
        }
        let analysis = self.analyse(graph, context)?;
        let widths = Widths::new(graph, context.body, &analysis);
        let target = self.options.target();
        widths.require_reachable(target)?;
        let target = self.level.map_or(target, |level| widths.nearest(target, level));
        if context.training.is_some_and(|length| {
            length.adapts_levels || !self.options.schedule(length).is_constant()
        }) {
            self.analysis = Some(analysis);
            return Ok(());
        }
        let (rankings, removed) = self.choose(graph, &analysis, context, target)?;
        let removal = removal_of(&analysis, &rankings, &removed);
        if removal.0.is_empty() {
            tracing::warn!(
                "no channel was removed; `tchpress inspect` gives each cluster's reason"
            );
        } else {
            self.cut_and_repair(graph, &analysis, &removal, context)?;
        }
        (self.analysis, self.removed, self.removal) = (Some(analysis), Some(removed), removal);
        Ok(())
    }

    /// Only an inspection comes here without having cut.
    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        if self.analysis.is_none() {
            let analysis = self.analyse(graph, context)?;
            // The clusters show why a target is out of reach, so they are listed all the same.
            let uniform =
                Widths::new(graph, context.body, &analysis).uniform(self.options.target());
            let removed = uniform.inspect_err(|error| tracing::warn!("{error}")).ok();
            (self.analysis, self.removed) =
                (Some(analysis), removed.filter(|_| !self.options.params.all_weights));
        }
        Ok(())
    }

    /// Prepares gradual pruning for its refits.
    fn fit(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        let refits = self.options.params.refit && context.calibration.is_some();
        let (Some(analysis), None, true) = (&self.analysis, &self.removed, refits) else {
            return Ok(());
        };
        let free = analysis.clusters.iter().filter(|cluster| cluster.blocked.is_none());
        let consumers = free.flat_map(|cluster| &cluster.consumers);
        let consumers: IndexSet<_> =
            consumers.map(|(at, _)| analysis.layers[*at].layer.node).collect();
        add_missing_biases(graph, context, consumers)
    }

    fn attach<'a>(&'a self, hooks: &mut Hooks<'a>) {
        if let (Some(analysis), Some(gradual)) = (&self.analysis, &self.gradual) {
            gradual.attach(analysis, hooks);
        }
    }

    fn shrink(&self, graph: &mut Graph) -> Result<()> {
        let (Some(analysis), Some(gradual)) = (&self.analysis, &self.gradual) else {
            return Ok(());
        };
        cut::cut(graph, analysis, &gradual.removal(analysis)?)
    }

    fn describe(&self, graph: &Graph, plan: &mut Plan) {
        if let Some(analysis) = &self.analysis {
            report::describe(graph, analysis, self.removed.as_deref(), &self.removal, plan);
        }
    }

    fn as_trainable(&self) -> Option<&dyn Trainable> {
        Some(self)
    }

    fn as_trainable_mut(&mut self) -> Option<&mut dyn Trainable> {
        Some(self)
    }
}
