//! Rewrites that give the same outputs for less work. They come after fitting, so no calibration
//! or checkpoint depends on them, and an export embeds the graph from before them.

mod attention;
mod gelu;
mod padding;
mod selection;
mod step;
mod tokens;

pub(crate) use padding::zero_padded_outputs;

use crate::data::Feed;
use crate::error::Result;
use crate::graph::{BlockId, Graph};
use crate::import::{EXAMPLE_BATCH_SIZE, record_examples};
use crate::libtorch::Module;
use crate::plan::Optimization;
use crate::rewrite::rewrite;
use crate::targets::Target;
use crate::targets::lowering::LoweringOptions;

/// Makes `graph` give zeros at padded positions, and returns it as a module to score results against.
pub(crate) fn with_zeroed_padding(
    graph: &mut Graph,
    body: BlockId,
    feed: &Feed,
) -> Result<Option<Module>> {
    if !zero_padded_outputs(graph, body, feed)? {
        tracing::warn!(
            "--skip-padding has no effect, as no mask was found under which the outputs depend only on the real tokens"
        );
        return Ok(None);
    }
    crate::export::stand_in(graph, feed.device()).map(Some)
}

/// `graph` is simplified, and `feed` has calls of the method with this `body`. Returns what was done.
pub(crate) fn optimize(
    graph: &mut Graph,
    body: BlockId,
    feed: &Feed,
    target: &dyn Target,
) -> Result<Vec<Optimization>> {
    let mut done = Vec::new();
    let mut note = |count: usize, optimization| done.extend((count > 0).then_some(optimization));
    note(rewrite(graph, &[&gelu::FuseGelu])?, Optimization::FusedGelu);
    note(rewrite(graph, &[&attention::FuseAttention])?, Optimization::FusedAttention);
    note(selection::move_up(graph, body)?, Optimization::MovedSelection);
    if !done.is_empty() {
        record_examples(graph, body, feed, EXAMPLE_BATCH_SIZE)?;
    }
    let takes_steps = LoweringOptions { calibration: Some((body, feed)) }.takes_steps(graph, body);
    if takes_steps && step::shorten(graph, body, target)? > 0 {
        done.push(Optimization::ShortenedStep);
        record_examples(graph, body, feed, EXAMPLE_BATCH_SIZE)?;
    }
    // Only data that is batched has padding to try that on.
    if target.skips_padding() && !feed.has_sequences() && padding::skip(graph, body, feed)? {
        done.push(Optimization::SkippedPadding);
    }
    Ok(done)
}
