//! Filter pruning: whole channels leave the model, so its tensors really shrink.

mod adaptation;
mod analysis;
mod budget;
mod constants;
mod cut;
mod importance;
mod options;
mod output_error;
mod refit;
mod report;
#[cfg(test)]
mod tests;

pub(crate) use options::Options;

use super::{Algorithm, Context, scopes};
use crate::error::Result;
use crate::graph::Graph;
use crate::import::{EXAMPLE_BATCH_SIZE, record_examples};
use crate::summary::Plan;
use analysis::{Analysis, Removal};
use budget::Budget;
use importance::Ranking;
use options::Importance;
use refit::Refit;

pub(crate) const NAME: &str = "filter_pruning";

pub(crate) struct Pruning {
    options: Options,
    /// The dry run, and how many channels each of its clusters loses, once that is known.
    outcome: Option<(Analysis, Option<Vec<usize>>)>,
}

impl Pruning {
    pub fn new(options: Options) -> Self {
        Self { options, outcome: None }
    }

    fn analyse(&self, graph: &Graph, context: &Context) -> Result<Analysis> {
        let Options { ignored_scopes, target_scopes, .. } = &self.options;
        scopes::require_matches(graph, ignored_scopes.0.iter().chain(&target_scopes.0))?;
        context.require_example()?;
        Ok(analysis::analyse(graph, context.body, &self.options))
    }

    /// Each cluster's order of removal, and how many of its channels go.
    fn choose(
        &self,
        graph: &Graph,
        analysis: &Analysis,
        context: &Context,
    ) -> Result<(Vec<Ranking>, Vec<usize>)> {
        let (params, target) = (&self.options.params, self.options.target());
        let budget = Budget::new(graph, context.body, analysis);
        budget.require_reachable(target)?;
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
            budget.global(target, &rankings, by_error)
        } else {
            budget.uniform(target)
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
        let (whole, example) = (graph.clone(), context.require_example()?);
        cut::cut(graph, analysis, removal)?;
        record_examples(graph, context.body, example, EXAMPLE_BATCH_SIZE)?;
        let params = &self.options.params;
        match context.calibration.filter(|_| params.refit) {
            Some(feed) => Refit { removal, context, feed, samples: params.num_init_samples }
                .run(graph, analysis)?,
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
    fn restructure(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        let analysis = self.analyse(graph, context)?;
        let (rankings, removed) = self.choose(graph, &analysis, context)?;
        let removal = removal_of(&analysis, &rankings, &removed);
        if removal.0.is_empty() {
            tracing::warn!(
                "no channel was removed; `tchpress inspect` gives each cluster's reason"
            );
        } else {
            self.cut_and_repair(graph, &analysis, &removal, context)?;
        }
        self.outcome = Some((analysis, Some(removed)));
        Ok(())
    }

    /// Only an inspection comes here without having cut.
    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        if self.outcome.is_none() {
            let analysis = self.analyse(graph, context)?;
            // The clusters show why a target is out of reach, so they are listed all the same.
            let uniform =
                Budget::new(graph, context.body, &analysis).uniform(self.options.target());
            let removed = uniform.inspect_err(|error| tracing::warn!("{error}")).ok();
            self.outcome = Some((analysis, removed.filter(|_| !self.options.params.all_weights)));
        }
        Ok(())
    }

    fn describe(&self, graph: &Graph, plan: &mut Plan) {
        if let Some((analysis, removed)) = &self.outcome {
            report::describe(graph, analysis, removed.as_deref(), plan);
        }
    }
}
