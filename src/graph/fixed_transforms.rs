//! Layers that are part of a model's signal processing, and were not learned. Small errors in their
//! weights can swamp the weak parts of a signal, which a logarithm then blows up.

use super::{Graph, Layer, NodeId, WeightId};
use crate::ops::Kind;
use std::collections::HashSet;

/// If buffers hold more than one in this many of the layers' weights, they are the model itself.
const MOST_WEIGHTS_ONE_IN: i64 = 3;

impl Graph {
    /// The weights that are no parameters, and those of filter banks before a logarithm.
    pub fn fixed_transforms(&self) -> HashSet<WeightId> {
        let layers: Vec<Layer> = self.nodes().into_iter().filter_map(|id| self.layer(id)).collect();
        let size = |weights: &HashSet<WeightId>| -> i64 {
            weights.iter().map(|id| self.weight(*id).encoding.element_count()).sum()
        };
        let all = size(&layers.iter().map(|layer| layer.weight).collect());
        let stored = layers.iter().map(|layer| layer.weight);
        let buffers = stored.filter(|id| !self.weight(*id).is_parameter).collect();
        let mut fixed = before_logarithms(self);
        if size(&buffers) * MOST_WEIGHTS_ONE_IN <= all {
            fixed.extend(buffers);
        }
        fixed
    }
}

/// Follows magnitudes back from each logarithm, through layers that have no bias.
fn before_logarithms(graph: &Graph) -> HashSet<WeightId> {
    let mut pending: Vec<NodeId> = graph.nodes();
    pending.retain(|id| graph.node(*id).op.is_logarithm());
    let mut seen = HashSet::new();
    let mut weights = HashSet::new();
    while let Some(id) = pending.pop() {
        let passes = match graph.kind(id) {
            kind if Kind::WEIGHTED.contains(&kind) => {
                let layer = graph.layer(id);
                let bank = layer.filter(|layer| layer.bias.is_none() && kind != Kind::Embedding);
                weights.extend(bank.as_ref().map(|layer| layer.weight));
                bank.is_some()
            }
            Kind::Activation(_) => graph.node(id).op.gives_magnitude(),
            Kind::Softmax | Kind::Norm | Kind::BatchNorm | Kind::Attention | Kind::Recurrent => {
                false
            }
            kind => kind != Kind::Size,
        };
        let sources = graph.node(id).inputs.iter().filter_map(|input| Some(input.value()?.node));
        pending.extend(sources.filter(|source| passes && seen.insert(*source)));
    }
    weights
}
