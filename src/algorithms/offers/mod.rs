//! What each algorithm could do to a model, and the error that it would cause, for a search to choose
//! from. Every error is the squared one in the output for one sample, so that they can be added up.

mod ranks;
mod rounding;
mod weights;

pub(crate) use weights::{Quantizer, WeightMethods, WeightRequest, weights};

use super::scopes::{self, Scopes};
use super::{block_removal, pruning};
use crate::calibration::Context;
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{Graph, NodeId};
use crate::json::typed;
use serde::Deserialize;
use serde_json::Value as Json;

/// Integer kernels are fastest on multiples of this many channels.
pub(super) const ROUND_CHANNELS: usize = 16;

/// A residual block that can go.
pub(crate) struct BlockOffer {
    pub layers: Vec<NodeId>,
    pub error: f64,
}

/// Channels or heads that can go.
pub(crate) struct ChannelOffer {
    /// The layers that write them.
    pub producers: Vec<NodeId>,
    /// The widest first.
    pub widths: Vec<Width>,
}

pub(crate) struct Width {
    /// The share that goes.
    pub level: f64,
    pub error: f64,
    pub layers: Vec<Narrowing>,
}

/// The shares of its inputs and of its filters that a layer loses.
pub(crate) struct Narrowing {
    pub layer: NodeId,
    pub inputs: f64,
    pub filters: f64,
}

/// The forms that one weight can take: any of its roundings, with any or none of its reductions.
#[derive(Default)]
pub(crate) struct WeightOffer {
    pub roundings: Vec<RoundingOffer>,
    pub reductions: Vec<(Reduction, f64)>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundingOffer {
    pub rounding: Rounding,
    pub error: f64,
    /// What the file then takes.
    pub bits_per_weight: f64,
    pub bytes_per_filter: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rounding {
    Bits(u32),
    /// This many for each filter.
    Clusters(i64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reduction {
    /// The share of zeros.
    Sparsity(f64),
    Rank(i64),
}

/// The layers that a config's entry lets its algorithm take.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct InScope {
    ignored_scopes: Scopes,
    target_scopes: Scopes,
}

impl InScope {
    pub fn of(entry: Json, graph: &Graph, context: &Context) -> Result<Self> {
        let read: Self = typed(entry, "compression")?;
        scopes::require_matches(
            graph,
            context,
            read.ignored_scopes.0.iter().chain(&read.target_scopes.0),
        )?;
        Ok(read)
    }

    fn has(&self, name: &str) -> bool {
        scopes::exclusion(name, &self.ignored_scopes, &self.target_scopes).is_none()
    }
}

/// `keys` are those of the algorithm's entry in a config.
pub(crate) fn blocks(
    keys: Json,
    graph: &Graph,
    context: &Context,
    feed: &Feed,
) -> Result<Vec<BlockOffer>> {
    block_removal::offers(&typed(keys, block_removal::NAME)?, graph, context, feed)
}

pub(crate) fn channels(
    keys: Json,
    graph: &Graph,
    context: &Context,
    feed: &Feed,
) -> Result<Vec<ChannelOffer>> {
    pruning::offers(typed(keys, pruning::NAME)?, graph, context, feed)
}
