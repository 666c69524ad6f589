//! Filter pruning: whole channels leave the model, so its tensors really shrink.

mod adaptation;
mod analysis;
mod constants;
mod cut;
mod gradual;
mod importance;
mod offers;
mod options;
mod output_error;
mod registration;
mod report;
#[cfg(test)]
mod tests;
mod training;
mod widths;

pub(super) use offers::offers;
use options::{Goal, Importance, Options};

use super::training::add_missing_biases;
use super::{Algorithm, scopes};
use crate::algorithms::training::Trainable;
use crate::calibration::{Context, Refit, RefitLayer, Remains};
use crate::error::{Error, Result};
use crate::graph::{Graph, NodeId};
use crate::import::{EXAMPLE_BATCH_SIZE, record_examples, separate_heads};
use crate::plan::Plan;
use crate::runtime::Hooks;
use analysis::{Analysis, Removal};
use gradual::Gradual;
use importance::Ranking;
use indexmap::IndexSet;
use widths::Widths;

pub(super) const NAME: &str = "filter_pruning";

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

    /// Also gives attention's heads an axis of their own, if they may go.
    fn analyse(&self, graph: &mut Graph, context: &Context) -> Result<Analysis> {
        let Options { params, ignored_scopes, target_scopes, scope_overrides, .. } = &self.options;
        let named = ignored_scopes.0.iter().chain(&target_scopes.0).chain(scope_overrides.0.keys());
        scopes::require_matches(graph, context, named)?;
        let example = context.require_example()?;
        // A checkpoint has the clusters of the graph as it was written.
        let may_rewrite = context.training.is_none() || !scope_overrides.is_empty();
        if params.prune_attention_heads && may_rewrite && separate_heads(graph)? > 0 {
            record_examples(graph, context.body, example, EXAMPLE_BATCH_SIZE)?;
        }
        Ok(analysis::analyse(graph, context.body, &self.options, context.target.channel_multiple()))
    }

    /// How many channels each cluster loses, if clusters are not ranked against each other.
    fn uniform(
        &self,
        graph: &Graph,
        analysis: &Analysis,
        widths: &Widths,
        target: Goal,
    ) -> Result<Vec<usize>> {
        let mut removed = widths.uniform(target)?;
        for (cluster, removed) in analysis.clusters.iter().zip(&mut removed) {
            let names = cluster
                .producers
                .iter()
                .map(|(at, _)| &graph.node(analysis.layers[*at].layer.node).name);
            // A layer's scope covers its factor too, whose filters are the rank and not its channels.
            let mut whole = names.filter(|name| !name.ends_with(scopes::FACTOR_SUFFIX));
            if let Some(changes) = whole.find_map(|name| self.options.scope_overrides.get(name)) {
                *removed =
                    cluster.channels.len() - widths::kept_at_level(cluster, changes.pruning_target);
            }
        }
        Ok(removed)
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
            Some(feed) if by_error => {
                // A checkpoint has the widths that the estimates alone give.
                let checks = params.all_weights && context.training.is_none();
                let samples = params.num_init_samples;
                (
                    output_error::rank(graph, analysis, context, feed, samples, checks)?,
                    params.all_weights,
                )
            }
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
            self.uniform(graph, analysis, &widths, target)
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
                    .recover(
                        graph,
                        &layers.collect::<Vec<_>>(),
                        &remains(&whole, analysis, removal),
                    )?;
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

fn remains(whole: &Graph, analysis: &Analysis, removal: &Removal) -> Remains {
    let cut = || analysis.tracks.iter().filter(|(_, track)| removal.touches(&track.channels));
    let is_mixing_norm = |node: &NodeId| whole.node(*node).op.channel_flow().is_mixing_norm();
    Remains {
        channels: cut()
            .map(|(port, track)| (*port, (track.axis, removal.kept(&track.channels))))
            .collect(),
        norms: cut().map(|(port, _)| port.node).filter(is_mixing_norm).collect(),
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
        super::unshare_weights(graph, context)?;
        let analysis = self.analyse(graph, context)?;
        let widths = Widths::new(graph, context.body, &analysis);
        let target = self.options.target();
        widths.require_reachable(target)?;
        let target = self.level.map_or(target, |level| widths.nearest(target, level));
        if context.training.is_some_and(|length| {
            length.adapts_levels || !self.options.schedule(length).is_constant()
        }) {
            if !self.options.scope_overrides.is_empty() || self.options.params.prune_through_norms {
                return Err(Error::Config(format!(
                    "{NAME}: with `scope_overrides` or `prune_through_norms`, the cut must come before training; use the `baseline` schedule"
                )));
            }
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
            let graph = &mut graph.clone();
            let analysis = self.analyse(graph, context)?;
            // The clusters show why a target is out of reach, so they are listed all the same.
            let widths = Widths::new(graph, context.body, &analysis);
            let uniform = self.uniform(graph, &analysis, &widths, self.options.target());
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
