//! The stored tensors that a transformer's own width starts from: embeddings, positions and class tokens.

use super::operators::axis_argument;
use super::{Change, Channel, DryRun, Stop, Track};
use crate::graph::{InPort, NodeId, Operand};
use crate::ops::{ChannelFlow, Kind};

impl DryRun<'_> {
    pub(super) fn embedding(&mut self, id: NodeId) -> Result<(), Stop> {
        let graph = self.graph;
        let is_float = |layer: &crate::graph::Layer| {
            let encoding = &graph.weight(layer.weight).encoding;
            encoding.is_f32() && encoding.as_integer().is_none() && encoding.stored_by().is_none()
        };
        let Some(layer) = graph.layer(id).filter(is_float) else { return Ok(()) };
        let axis = self.shape(&layer.output().into())?.len() - 1;
        let fresh = self.channels.fresh(layer.filters() as usize);
        let channels = self.embeddings.entry(layer.weight).or_insert(fresh).clone();
        // An output layer that shares the weight cuts it for both.
        if graph
            .weight_readers(layer.weight)
            .iter()
            .all(|reader| graph.kind(reader.node) != Kind::Linear)
        {
            self.edit(layer.weight_port(), &channels, Change::Select { axis: 1 });
        }
        self.set_track(layer.output(), Track { axis, channels });
        Ok(())
    }

    /// Has `value` lose these channels along `axis`, if it is a stored tensor that is at most repeated
    /// or sliced along other axes for its one reader. Returns whether it is.
    pub(super) fn cuts_source(
        &mut self,
        value: &Operand,
        axis: usize,
        channels: &[Channel],
    ) -> bool {
        let graph = self.graph;
        let Some(port) = value.value().filter(|_| self.options.params.prune_through_norms) else {
            return false;
        };
        let node = graph.node(port.node);
        let Some((source, shape)) = node.inputs.first().zip(graph.shape(value)) else {
            return false;
        };
        let keeps_axis = graph
            .shape(source)
            .is_some_and(|from| from.len() == shape.len() && from[axis] == shape[axis]);
        let flow = node.op.channel_flow();
        let passes = match flow {
            ChannelFlow::Expand => graph.list_items(&node.inputs[1]).is_some(),
            ChannelFlow::Slice { .. } => {
                axis_argument(node, "dim", shape.len()).is_ok_and(|sliced| sliced != axis)
            }
            ChannelFlow::Unchanged | ChannelFlow::Cast => true,
            _ => false,
        };
        if !(passes && keeps_axis && graph.sole_reader(port.node).is_some()) {
            return false;
        }
        if self.is_stored(source) {
            self.edit(InPort::first(port.node), channels, Change::Select { axis });
        } else if !self.cuts_source(source, axis, channels) {
            return false;
        }
        if flow == ChannelFlow::Expand {
            self.edit(
                InPort { node: port.node, index: 1 },
                channels,
                Change::SizeEntry { position: axis },
            );
        }
        true
    }
}
