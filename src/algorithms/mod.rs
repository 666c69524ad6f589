//! The ways of compressing a model, and what they share.

mod block_removal;
mod clustering;
pub(crate) mod constraints;
pub(crate) mod distillation;
mod entry;
mod equalization;
mod float16_weights;
pub(crate) mod input_scaling;
mod low_rank;
mod name_pattern;
pub(crate) mod offers;
mod one_or_many;
mod outliers;
mod pruning;
mod quantization;
pub(crate) mod registry;
mod scopes;
mod section;
mod selection;
mod sparsity;
mod stacked_weights;
mod target_device;
pub(crate) mod training;
mod weight_compression;
mod weight_quantization;

pub(crate) use entry::Entry;
pub(crate) use float16_weights::halve_weights;
pub(crate) use name_pattern::NamePattern;
pub(crate) use one_or_many::OneOrMany;
pub(crate) use section::{Section, Stage};
pub(crate) use target_device::TargetDevice;
pub use weight_compression::{LayerInfo, WeightCompression};

use crate::calibration::Context;
use crate::error::Result;
use crate::graph::Graph;
use crate::plan::Plan;
use crate::runtime::Hooks;
use training::Trainable;

/// Each phase is called on every algorithm of a candidate before the next phase begins.
pub(crate) trait Algorithm: Send {
    /// As a config spells it; empty for one that no config lists.
    fn name(&self) -> &str;

    /// Whether it rounds weights, which an accuracy budget can undo layer by layer.
    fn rounds(&self) -> bool {
        false
    }

    /// Has a run without training go to this level of sparsity or pruning, whatever the config's target.
    fn set_level(&mut self, _level: f64) {}

    /// Changes the graph while it is still float.
    fn restructure(&mut self, _graph: &mut Graph, _context: &Context) -> Result<()> {
        Ok(())
    }

    /// Decides where to act, without reading weights or data.
    fn place(&mut self, _graph: &Graph, _context: &Context) -> Result<()> {
        Ok(())
    }

    /// Sets ranges and weights from the calibration data.
    fn fit(&mut self, _graph: &mut Graph, _context: &Context) -> Result<()> {
        Ok(())
    }

    /// Adds the hooks that simulate the compressed model.
    fn attach<'a>(&'a self, _hooks: &mut Hooks<'a>) {}

    /// Makes the hooks permanent.
    fn strip(&self, _graph: &mut Graph) -> Result<()> {
        Ok(())
    }

    /// Changes shapes, once all hooks are stripped.
    fn shrink(&self, _graph: &mut Graph) -> Result<()> {
        Ok(())
    }

    /// Enters each layer's treatment and its reason.
    fn describe(&self, _graph: &Graph, _plan: &mut Plan) {}

    fn as_trainable(&self) -> Option<&dyn Trainable> {
        None
    }

    fn as_trainable_mut(&mut self) -> Option<&mut dyn Trainable> {
        None
    }
}

/// Gives the other methods their own copies of the weights, before those of this one change shape.
fn unshare_weights(graph: &mut Graph, context: &Context) -> Result<()> {
    for name in graph.unshare(context.body)? {
        let body = graph.method(&name)?.body;
        if !context.encoder_and_decoder.is_some_and(|both| both.contains(&body)) {
            tracing::warn!(
                "the method `{name}` keeps its own, unpruned weights; `--drop-method {name}` leaves both out"
            );
        }
    }
    Ok(())
}
