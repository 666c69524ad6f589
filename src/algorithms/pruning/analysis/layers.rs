//! Channels at convolution and linear layers, where they start and end.

use super::{Change, Channel, DryRun, Stop, Track, TrackedLayer};
use crate::algorithms::scopes::exclusion;
use crate::graph::{InPort, Layer, NodeId};
use crate::ops::Kind;

impl DryRun<'_> {
    pub(super) fn layer(&mut self, id: NodeId) -> Result<(), Stop> {
        let graph = self.graph;
        let layer = graph.layer(id).ok_or("computes its weight or settings as it runs")?;
        let axis = layer.channel_axis(self.shape(&layer.output().into())?.len());
        let inputs = match self.track(graph.operand(layer.input())) {
            Some(track) if track.axis == axis => track.channels,
            _ => {
                self.block_inputs(id, "mixes its input along another axis");
                self.fixed_channels(layer.input_channels(), id)
            }
        };
        let outputs = self.channels.fresh(layer.filters() as usize);
        let tracked = TrackedLayer { layer: layer.clone(), inputs, outputs };
        if let Err(stop) = self.has_own_float_weight(&layer) {
            self.block(&[&tracked.inputs[..], &tracked.outputs].concat(), id, stop);
        }
        if let Some(reason) = self.why_spared(&layer) {
            self.channels.block(&tracked.outputs, format!("{}: {reason}", graph.node(id).label()));
        }
        if let Some(columns) = self.embeddings.get(&layer.weight).cloned() {
            self.channels.tie(&columns, &tracked.inputs);
            self.block(&tracked.outputs, id, "shares its weight with an embedding");
        }
        if !tracked.is_consumer() {
            self.depthwise(&tracked)?;
        }
        if let Some(earlier) =
            self.layers.iter().find(|earlier| earlier.layer.weight == layer.weight)
        {
            self.channels.tie(&earlier.inputs, &tracked.inputs);
            self.channels.tie(&earlier.outputs, &tracked.outputs);
        }

        self.set_track(layer.output(), Track { axis, channels: tracked.outputs.clone() });
        self.layers.push(tracked);
        Ok(())
    }

    /// Each filter goes with the one channel that it reads.
    fn depthwise(
        &mut self,
        TrackedLayer { layer, inputs, outputs }: &TrackedLayer,
    ) -> Result<(), Stop> {
        let multiplier = outputs.len() / inputs.len();
        let sources: Vec<Channel> =
            (0..outputs.len()).map(|filter| inputs[filter / multiplier]).collect();
        self.channels.tie(outputs, &sources);
        let index = self.graph.node(layer.node).op.position("groups").ok_or("has no groups")?;
        self.edit(InPort { node: layer.node, index }, inputs, Change::Count);
        Ok(())
    }

    fn has_own_float_weight(&self, layer: &Layer) -> Result<(), Stop> {
        let graph = self.graph;
        let encoding = &self.graph.weight(layer.weight).encoding;
        if encoding.stored_by().is_some() {
            return Err("has a weight in a form that cannot be cut; prune the float model");
        }
        if !encoding.is_f32() {
            return Err("has a weight that is not float32");
        }
        let is_alike = |reader: &InPort| {
            let other = graph.layer(reader.node).filter(|other| other.weight_port() == *reader);
            let is_tracked = graph.block_of(reader.node) == self.body;
            let is_tied = |other: &Layer| {
                other.kind == Kind::Embedding && self.embeddings.contains_key(&layer.weight)
            };
            is_tracked
                && other.is_some_and(|other| {
                    (other.kind, other.groups()) == (layer.kind, layer.groups()) || is_tied(&other)
                })
        };
        let is_own =
            graph.weight_readers_under(layer.weight, self.body).all(|reader| is_alike(&reader));
        is_own
            .then_some(())
            .ok_or("shares its weight with another kind of operator, or with a branch")
    }

    fn why_spared(&self, layer: &Layer) -> Option<String> {
        let options = self.options;
        let name = &self.graph.node(layer.node).name;
        let is_strided = layer.convolution.iter().flat_map(|c| &c.stride).any(|stride| *stride > 1);
        if self.first_layers.contains(&layer.node) && !options.params.prune_first_conv {
            Some("it is a first layer, and `prune_first_conv` is false".to_owned())
        } else if is_strided
            && layer.kind == Kind::Convolution
            && !options.params.prune_downsample_convs
        {
            Some("it has a stride, and `prune_downsample_convs` is false".to_owned())
        } else {
            exclusion(name, &options.ignored_scopes, &options.target_scopes)
                .map(|why| why.to_string())
        }
    }
}
