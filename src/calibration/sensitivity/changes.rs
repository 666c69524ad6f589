//! The error in the model's output from a change that is too large for a gradient to predict.

use super::signed_sum::SignedSum;
use crate::calibration::Context;
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::{Graph, NodeId};
use crate::import::EXAMPLE_BATCH_SIZE;
use crate::runtime::{Executor, Hooks, prefer_channels_last};

/// Two cores take about a minute for this many operations.
const BUDGET_FLOPS: f64 = 5e12;
/// What the executor spends on a node for one sample, as the operations of the same time.
const NODE_FLOPS: f64 = 5e5;
const TRIAL_SAMPLES: std::ops::RangeInclusive<usize> = 4..=32;

/// Hooks that stand for a change of the model.
pub(crate) struct Change<'a> {
    /// The node of the method's own block that the first hook is on.
    pub start: NodeId,
    pub hooks: Hooks<'a>,
}

impl Change<'_> {
    pub fn new(graph: &Graph, context: &Context, start: NodeId) -> Self {
        let mut hooks = Hooks::default();
        prefer_channels_last(graph, context.body, context.device, &mut hooks);
        Self { start, hooks }
    }
}

/// How many samples of `feed` this many changes can be tried on within the budget.
pub(crate) fn affordable_samples(
    graph: &Graph,
    context: &Context,
    feed: &Feed,
    changes: usize,
) -> usize {
    let flops = graph.flops(context.body) as f64 / feed.batch_of(0, EXAMPLE_BATCH_SIZE).size as f64;
    let run = flops + NODE_FLOPS * graph.nodes_under(context.body).len() as f64;
    // On average, a change runs half of the model.
    (2.0 * BUDGET_FLOPS / (run * changes.max(1) as f64)) as usize
}

/// The samples to fit on, and a few others to try this many changes on. With little data, both are all.
pub(crate) fn split_for_trials(
    graph: &Graph,
    context: &Context,
    feed: &Feed,
    changes: usize,
) -> [Feed; 2] {
    let count = affordable_samples(graph, context, feed, changes);
    let count = count.clamp(*TRIAL_SAMPLES.start(), *TRIAL_SAMPLES.end());
    feed.split_for_checking(count).unwrap_or_else(|| [feed.clone(), feed.clone()])
}

/// For each of the `changes`, which are in program order, the squared error in the output that it
/// alone causes in a sample of `feed`. It is in the unit of [`super::measure`], and infinite for NaN.
pub(crate) fn output_errors(
    graph: &Graph,
    context: &Context,
    feed: &Feed,
    stage: &'static str,
    changes: &[Change],
) -> Result<Vec<f64>> {
    let feed = feed.clone().in_batches_of(feed.batch_size().min(context.most_samples_per_call));
    let sum = SignedSum::new(graph, context, &feed)?;
    let no_result = || Error::internal("a method has no result");
    let end = graph.block_output(context.body).ok_or_else(no_result)?;
    let unchanged = Change::new(graph, context, end).hooks;
    let executor = Executor::new(graph, context.body, context.device, &unchanged);
    // A run that writes in place cannot go on twice from one paused state.
    let writes = graph.nodes_under(context.body).into_iter().any(|id| graph.node(id).op.writes());
    let mut errors = vec![0.0; changes.len()];
    context.progress.each(stage, feed.batches(usize::MAX), |batch| -> Result<()> {
        let wanted = executor.run(feed.call(batch)?)?;
        let mut paused = executor.start(feed.call(batch)?)?;
        for (Change { start, hooks }, error) in changes.iter().zip(&mut errors) {
            let changed = Executor::new(graph, context.body, context.device, hooks);
            let found = if writes {
                changed.run(feed.call(batch)?)?
            } else {
                executor.run_until(&mut paused, *start)?;
                changed.run_past(&mut paused.clone(), end)?.ok_or_else(no_result)?
            };
            *error += sum.distance(&found, &wanted)? / feed.sample_count() as f64;
        }
        Ok(())
    })?;
    Ok(errors.into_iter().map(|error| if error.is_nan() { f64::INFINITY } else { error }).collect())
}
