//! Which layers' weights an algorithm takes, and why not the others.

use super::scopes::{self, Scopes};
use crate::calibration::Context;
use crate::error::Result;
use crate::graph::{Graph, Layer, NodeId, OutPort, WeightId};
use crate::ops::Kind;
use crate::plan::{Plan, Reason, Treatment};
use std::collections::HashSet;

#[derive(Default)]
pub(super) struct Selection {
    /// Why each layer is left alone, if it is.
    choices: Vec<(NodeId, Option<Reason>)>,
    /// The first layer that uses each weight that is taken.
    pub layers: Vec<Layer>,
}

impl Selection {
    /// `refusal` gives the algorithm's own reasons.
    pub fn new(
        graph: &Graph,
        context: &Context,
        [ignored, targets]: [&Scopes; 2],
        refusal: impl Fn(&Layer) -> Option<Reason>,
    ) -> Result<Self> {
        scopes::require_matches(graph, context, ignored.0.iter().chain(&targets.0))?;
        let eligible = |id: NodeId| -> Result<Layer, Reason> {
            let layer = float_layer(graph, id)?;
            let users = graph
                .weight_readers(layer.weight)
                .iter()
                .filter_map(|reader| graph.layer(reader.node));
            let reason = |user: Layer| {
                let excluded = scopes::exclusion(&graph.node(user.node).name, ignored, targets);
                excluded.map(Reason::Excluded).or_else(|| refusal(&user))
            };
            users
                .filter(|user| user.weight == layer.weight)
                .find_map(reason)
                .map_or(Ok(layer.clone()), Err)
        };
        let mut selection = Self::default();
        let mut taken = HashSet::new();
        for id in context.weighted_nodes(graph) {
            let layer = eligible(id);
            selection.choices.push((id, layer.as_ref().err().cloned()));
            selection.layers.extend(layer.ok().filter(|layer| taken.insert(layer.weight)));
        }
        Ok(selection)
    }

    /// Also takes the large weights of operators that are no layers.
    pub fn with_other_layers(
        mut self,
        graph: &Graph,
        context: &Context,
        [ignored, targets]: [&Scopes; 2],
        refusal: impl Fn(&Layer) -> Option<Reason>,
    ) -> Self {
        for layer in other_layers(graph, context) {
            let stored_by = graph.weight(layer.weight).encoding.stored_by();
            let reason = scopes::exclusion(&graph.node(layer.node).name, ignored, targets)
                .map(Reason::Excluded)
                .or(stored_by.map(|algorithm| Reason::StoredBy(algorithm.to_owned())))
                .or_else(|| refusal(&layer));
            self.choices.retain(|(node, _)| *node != layer.node);
            self.choices.push((layer.node, reason.clone()));
            self.layers.extend(reason.is_none().then_some(layer));
        }
        self
    }

    pub fn warn_if_empty(&self, algorithm: &str) {
        if self.layers.is_empty() {
            tracing::warn!(
                "`{algorithm}` takes no layer; `tchpress inspect` gives each layer's reason"
            );
        }
    }

    /// Every layer that uses a weight which is taken.
    pub fn users(&self) -> impl Iterator<Item = NodeId> {
        self.choices.iter().filter(|(_, refusal)| refusal.is_none()).map(|(id, _)| *id)
    }

    /// The layers that are not taken are treated `otherwise`.
    pub fn describe(
        &self,
        graph: &Graph,
        plan: &mut Plan,
        algorithm: &str,
        treatment: impl Fn(NodeId) -> Treatment,
        otherwise: Treatment,
    ) {
        for (id, refusal) in &self.choices {
            let name = &graph.node(*id).name;
            match refusal {
                Some(reason) => plan.decide(name, algorithm, otherwise.clone(), reason.clone()),
                None => plan.decide(name, algorithm, treatment(*id), Reason::InScope),
            }
        }
    }
}

/// In training, only those whose operator reads them directly, as checkpoints have no others.
pub(super) fn other_layers(graph: &Graph, context: &Context) -> Vec<Layer> {
    let is_direct = |layer: &Layer| {
        let reader = graph.weight_readers(layer.weight).first().map(|reader| reader.node);
        let is_listed = |list| {
            graph.kind(list) == Kind::Pack
                && graph
                    .readers(OutPort::first(list))
                    .first()
                    .is_some_and(|user| user.node == layer.node)
        };
        reader.is_some_and(|reader| reader == layer.node || is_listed(reader))
            && matches!(graph.kind(layer.node), Kind::Recurrent | Kind::MatMul | Kind::Unknown)
            && layer.shape[0] > 1
    };
    let mut layers = graph.other_layers();
    layers.retain(|layer| context.owns(graph, layer.node, Some(layer.weight)));
    layers.retain(|layer| context.training.is_none() || is_direct(layer));
    layers
}

/// The weights that a config with `repair` does not round. Checkpoints have quantizers for them.
pub(super) fn spared_weights(graph: &Graph, context: &Context) -> HashSet<WeightId> {
    if context.repairs && context.training.is_none() {
        graph.fixed_transforms()
    } else {
        HashSet::new()
    }
}

/// The layer, or why no algorithm can change its weight.
pub(super) fn float_layer(graph: &Graph, id: NodeId) -> Result<Layer, Reason> {
    let layer = graph.layer(id).ok_or(Reason::Computed)?;
    match &graph.weight(layer.weight).encoding {
        encoding if !encoding.is_f32() => Err(Reason::NotFloat32),
        encoding => encoding
            .stored_by()
            .map_or(Ok(layer), |algorithm| Err(Reason::StoredBy(algorithm.to_owned()))),
    }
}
