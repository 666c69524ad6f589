//! What each kind of operator does with channels, and the rules for those that compute.

use super::norms::is_channel_mean;
use super::{Change, DryRun, Stop, Track};
use crate::graph::{InPort, Node, NodeId, Operand, OutPort};
use crate::libtorch::Literal;
use crate::ops::{ChannelFlow, Kind};

pub(super) const MIXES: Stop = "mixes values across channels";
pub(super) const COMPUTED: Stop = "computes its axes or sizes as it runs";

impl DryRun<'_> {
    pub(super) fn visit(&mut self, id: NodeId) -> Result<(), Stop> {
        let graph = self.graph;
        let node = self.graph.node(id);
        let flow = node.op.channel_flow();
        match flow {
            ChannelFlow::Layer => return self.layer(id),
            ChannelFlow::Elementwise => return self.elementwise(id),
            ChannelFlow::Concat => return self.concat(id),
            ChannelFlow::Batched => return self.heads(id),
            ChannelFlow::Embedding if self.options.params.prune_through_norms => {
                return self.embedding(id);
            }
            ChannelFlow::Container
                if graph.sole_reader(id).and_then(|reader| graph.concat_list(reader.node))
                    == Some(id) =>
            {
                return Ok(());
            }
            ChannelFlow::Container
                if graph
                    .next_not_of(id, &[Kind::Pack])
                    .iter()
                    .any(|next| graph.kind(*next) != Kind::Output) =>
            {
                return Err("puts them into a container");
            }
            ChannelFlow::Container | ChannelFlow::Output => {
                for track in
                    node.inputs.iter().filter_map(|input| self.track(input)).collect::<Vec<_>>()
                {
                    self.channels
                        .block(&track.channels, "they are an output of the model".to_owned());
                }
                return Ok(());
            }
            _ => {}
        }
        if flow != ChannelFlow::Cast
            && node.inputs.iter().skip(1).any(|input| self.track(input).is_some())
        {
            return Err("is not known to keep channels apart");
        }
        let Some(track) = node.inputs.first().and_then(|input| self.track(input)) else {
            return Ok(());
        };
        let axis = track.axis;
        let rank = self.shape(&node.inputs[0])?.len();
        let axis = match flow {
            ChannelFlow::Size(query) => {
                self.size_readers.push((id, query));
                return Ok(());
            }
            ChannelFlow::Reshape(sizes) => return self.reshape(id, &track, sizes),
            ChannelFlow::Slice { drops_axis, takes_length } => {
                return self.slice(id, track, drops_axis, takes_length);
            }
            ChannelFlow::Split { drops_axis } => return self.split(id, &track, drops_axis),
            ChannelFlow::Permute(permutation) => {
                super::shapes::permuted_axis(node, permutation, axis, rank).ok_or(COMPUTED)?
            }
            ChannelFlow::Unchanged | ChannelFlow::Cast => axis,
            ChannelFlow::Quantizer if node.argument("axis").is_none() => axis,
            ChannelFlow::PerChannel { normalizes } => self.per_channel(id, &track, normalizes)?,
            ChannelFlow::Spatial(axes) => (axis + axes < rank).then_some(axis).ok_or(MIXES)?,
            ChannelFlow::Pad => self
                .is_unpadded(node, rank - 1 - axis)
                .then_some(axis)
                .ok_or("pads the channel axis")?,
            ChannelFlow::AlongAxis => {
                (axis_argument(node, "dim", rank)? != axis).then_some(axis).ok_or(MIXES)?
            }
            ChannelFlow::LayerNorm => self.layer_norm(id, &track, rank)?,
            ChannelFlow::GroupNorm => self.group_norm(id, &track)?,
            ChannelFlow::Reduce if is_channel_mean(node, axis, rank) => {
                return self.require_norms();
            }
            ChannelFlow::Reduce => reduced_axis(node, axis, rank)?,
            ChannelFlow::Mixes => return Err(MIXES),
            _ => return Err("is not known to keep channels apart"),
        };
        self.set_track(OutPort::first(id), Track { axis, ..track });
        Ok(())
    }

    /// Matrices are multiplied one by one along the leading axes, which broadcast as elements do.
    fn heads(&mut self, id: NodeId) -> Result<(), Stop> {
        for input in &self.graph.node(id).inputs {
            match self.track(input) {
                Some(track) if track.axis + 2 >= self.shape(input)?.len() => return Err(MIXES),
                Some(_) if !self.options.params.prune_attention_heads => {
                    return Err("has them as heads, and `prune_attention_heads` is false");
                }
                _ => {}
            }
        }
        self.elementwise(id)
    }

    fn elementwise(&mut self, id: NodeId) -> Result<(), Stop> {
        let graph = self.graph;
        let output = OutPort::first(id);
        let inputs = &graph.node(id).inputs;
        let Some((first, track)) =
            inputs.iter().find_map(|input| Some((input, self.track(input)?)))
        else {
            return Ok(());
        };
        // Broadcasting lines axes up from the end.
        let from_end = self.shape(first)?.len() - track.axis;
        for port in graph.input_ports(id) {
            let input = graph.operand(port);
            let input_track = self.track(graph.operand(port));
            let shape = graph.shape(input).unwrap_or_default();
            let axis = shape.len().checked_sub(from_end).filter(|axis| shape[*axis] > 1);
            match (input_track, axis) {
                (Some(input_track), Some(axis))
                    if input_track.axis == axis
                        && input_track.channels.len() == track.channels.len() =>
                {
                    self.channels.tie(&track.channels, &input_track.channels)
                }
                (Some(_), _) => return Err("combines channels that lie along different axes"),
                (None, Some(axis)) if self.is_stored(input) => {
                    self.edit(port, &track.channels, Change::Select { axis })
                }
                (None, Some(axis)) if self.cuts_source(input, axis, &track.channels) => {}
                (None, Some(_)) => {
                    return Err("ties them to a tensor whose channels cannot be removed");
                }
                (None, None) => {}
            }
        }
        let axis = self.shape(&output.into())?.len() - from_end;
        self.set_track(output, Track { axis, ..track });
        Ok(())
    }

    /// For an operator whose other tensors hold one value for each entry of axis 1, or one for all.
    fn per_channel(&mut self, id: NodeId, track: &Track, normalizes: bool) -> Result<usize, Stop> {
        let graph = self.graph;
        if track.axis != 1 {
            return (!normalizes).then_some(track.axis).ok_or(MIXES);
        }
        let is_per_channel = |port: &InPort| {
            graph
                .shape(graph.operand(*port))
                .is_some_and(|shape| shape.iter().any(|size| *size > 1))
        };
        for port in graph.input_ports(id).skip(1).filter(is_per_channel) {
            if !self.is_stored(graph.operand(port)) {
                return Err("computes its weight or settings as it runs");
            }
            self.edit(port, &track.channels, Change::Select { axis: 0 });
        }
        Ok(track.axis)
    }

    pub(super) fn is_stored(&self, operand: &Operand) -> bool {
        let weight = operand.weight().map(|id| self.graph.weight(id));
        weight.is_some_and(|weight| !weight.pinned && weight.encoding.as_integer().is_none())
    }

    /// Paddings come in pairs, from the last axis back.
    fn is_unpadded(&self, node: &Node, axes_after: usize) -> bool {
        let paddings = self.graph.list_items(&node.inputs[1]);
        paddings.is_some_and(|all| {
            all.iter().skip(2 * axes_after).take(2).all(|padding| *padding == 0.into())
        })
    }
}

pub(super) fn axis_argument(node: &Node, name: &str, rank: usize) -> Result<usize, Stop> {
    let axis = node.literal(name).and_then(Literal::as_int).ok_or(COMPUTED)?;
    Ok(axis.rem_euclid(rank as i64) as usize)
}

fn reduced_axis(node: &Node, axis: usize, rank: usize) -> Result<usize, Stop> {
    let reduced = node
        .literal("dim")
        .ok_or(COMPUTED)?
        .as_ints()
        .filter(|axes| !axes.is_empty())
        .ok_or(MIXES)?;
    let reduced: Vec<usize> =
        reduced.iter().map(|axis| axis.rem_euclid(rank as i64) as usize).collect();
    if reduced.contains(&axis) {
        return Err(MIXES);
    }
    let keeps_axes = node.literal("keepdim").and_then(Literal::as_bool).ok_or(COMPUTED)?;
    Ok(axis - reduced.iter().filter(|other| !keeps_axes && **other < axis).count())
}
