//! Has the algorithms measure what they could do, and lists that as a menu.

use super::configs::Configs;
use super::costs::CostTable;
use super::menu::{Action, Menu, MenuLayer, Offer, Part};
use super::trial::Trial;
use crate::algorithms::offers::{
    self, InScope, Quantizer, Rounding, WeightMethods, WeightOffer, WeightRequest,
};
use crate::calibration::Context;
use crate::config::SearchMethod;
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{Graph, Layer, NodeId};
use std::collections::{HashMap, HashSet};

pub(super) struct Offers<'a> {
    /// Before any algorithm has run.
    pub graph: &'a Graph,
    pub context: &'a Context<'a>,
    pub feed: &'a Feed,
    pub configs: &'a Configs,
    pub methods: &'a [SearchMethod],
    /// The result of the starting config.
    pub start: &'a Trial,
}

impl Offers<'_> {
    pub fn measure(&self, costs: Option<&CostTable>) -> Result<Menu> {
        let Self { graph, context, feed, configs, .. } = *self;
        let layers = layers(graph, context);
        let places: HashMap<NodeId, usize> =
            layers.iter().map(|layer| layer.node).zip(0..).collect();
        let placed = |nodes: &[NodeId]| -> Vec<usize> {
            nodes.iter().filter_map(|id| places.get(id).copied()).collect()
        };
        let mut counted = HashSet::new();
        let is_first: Vec<bool> = layers.iter().map(|layer| counted.insert(layer.weight)).collect();

        let mut parts = Vec::new();
        if self.methods.contains(&SearchMethod::Blocks) {
            for block in offers::blocks(configs.keys(SearchMethod::Blocks), graph, context, feed)? {
                let options = vec![Offer { action: Action::RemoveBlock, error: block.error }];
                parts.push(Part { layers: placed(&block.layers), options });
            }
        }
        if self.methods.contains(&SearchMethod::Channels) {
            for cluster in
                offers::channels(configs.keys(SearchMethod::Channels), graph, context, feed)?
            {
                let narrow = |width: offers::Width| {
                    let losses = width.layers.iter().filter_map(|lost| {
                        Some((*places.get(&lost.layer)?, [lost.inputs, lost.filters]))
                    });
                    Offer {
                        action: Action::Narrow { level: width.level, losses: losses.collect() },
                        error: width.error,
                    }
                };
                parts.push(Part {
                    layers: placed(&cluster.producers),
                    options: cluster.widths.into_iter().map(narrow).collect(),
                });
            }
        }
        let owners =
            layers.iter().zip(&is_first).filter(|(_, is_first)| **is_first).map(|(layer, _)| layer);
        for (request, offer) in self.weights(owners)? {
            parts.extend(weight_parts(places[&request.layer.node], request.bits, offer));
        }
        parts.retain(|part| !part.layers.is_empty());

        let describe = |(layer, is_first): (&Layer, bool)| {
            let name = graph.node(layer.node).name.clone();
            let filters = layer.shape[layer.filter_axis()] as f64;
            MenuLayer {
                filters,
                inputs: layer.shape.iter().product::<i64>() as f64 / filters,
                bytes: self
                    .start
                    .weights
                    .get(&name)
                    .filter(|_| is_first)
                    .map_or(0.0, |weight| weight.bytes as f64),
                time: costs.and_then(|costs| costs.layers.get(&name)).copied().unwrap_or_default(),
                name,
            }
        };
        Ok(Menu::new(layers.iter().zip(is_first).map(describe).collect(), parts))
    }

    fn weights<'l>(
        &self,
        layers: impl Iterator<Item = &'l Layer>,
    ) -> Result<Vec<(WeightRequest, WeightOffer)>> {
        let Self { graph, context, feed, configs, .. } = *self;
        let scope = |method| {
            let keys = self.methods.contains(&method).then(|| configs.keys(method));
            keys.map(|keys| InScope::of(keys, graph, context)).transpose()
        };
        let methods = WeightMethods {
            quantizer: configs.quantizer(),
            bits: self.methods.contains(&SearchMethod::Bits) && configs.may_set_bits(),
            clusters: scope(SearchMethod::Clusters)?,
            sparsity: scope(SearchMethod::Sparsity)?,
            rank: scope(SearchMethod::Rank)?,
        };
        if !methods.bits
            && [&methods.clusters, &methods.sparsity, &methods.rank]
                .iter()
                .all(|scope| scope.is_none())
        {
            return Ok(Vec::new());
        }
        let request = |layer: &Layer| {
            let stored = self.start.weights.get(&graph.node(layer.node).name)?;
            // What the config or its repair has spared from rounding is spared from all of these.
            let is_spared = stored.bits.is_none() && !matches!(methods.quantizer, Quantizer::None);
            (stored.is_plain && !is_spared && graph.weight(layer.weight).encoding.is_f32())
                .then(|| WeightRequest { layer: layer.clone(), bits: stored.bits })
        };
        let requests: Vec<WeightRequest> = layers.filter_map(request).collect();
        let offers = offers::weights(&requests, &methods, graph, context, feed)?;
        Ok(requests.into_iter().zip(offers).collect())
    }
}

/// Those of the method that data goes to, in program order, and then its other large weights.
pub(super) fn layers(graph: &Graph, context: &Context) -> Vec<Layer> {
    let layers = graph.nodes_under(context.body).into_iter().filter_map(|id| graph.layer(id));
    let others =
        graph.other_layers().into_iter().filter(|layer| graph.body_of(layer.node) == context.body);
    // A config names a weight by its node, so a node with several can have only one setting.
    let mut named = HashSet::new();
    layers
        .chain(others)
        .filter(|layer| !graph.node(layer.node).name.is_empty() && named.insert(layer.node))
        .collect()
}

/// `bits` is the width that the weight starts at, whose error the start has already.
fn weight_parts(layer: usize, bits: Option<u32>, offer: WeightOffer) -> [Part; 2] {
    let (present, others): (Vec<_>, Vec<_>) = offer
        .roundings
        .into_iter()
        .partition(|other| Some(other.rounding) == bits.map(Rounding::Bits));
    let present_error = present.first().map_or(0.0, |present| present.error);
    let round = |other: offers::RoundingOffer| Offer {
        action: Action::Round(other),
        error: (other.error - present_error).max(0.0),
    };
    let reduce = |(reduction, error)| Offer { action: Action::Reduce(reduction), error };
    [
        Part { layers: vec![layer], options: others.into_iter().map(round).collect() },
        Part { layers: vec![layer], options: offer.reductions.into_iter().map(reduce).collect() },
    ]
}
