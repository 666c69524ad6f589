//! Channels through operators that only move values.

use super::operators::{COMPUTED, axis_argument};
use super::{Change, Channel, DryRun, Edit, Stop, Track};
use crate::graph::{InPort, Node, NodeId, OutPort};
use crate::libtorch::Literal;
use crate::ops::{Permutation, SizesArgument};

const PICKS: Stop = "picks single channels by position";

impl DryRun<'_> {
    pub(super) fn concat(&mut self, id: NodeId) -> Result<(), Stop> {
        let graph = self.graph;
        let output = OutPort::first(id);
        let items = graph.concat_list(id).map_or(&[][..], |list| &graph.node(list).inputs);
        let Some(Track { axis, .. }) = items.iter().find_map(|item| self.track(item)) else {
            return Ok(());
        };
        let rank = self.shape(&output.into())?.len();
        let joins_channels = axis_argument(graph.node(id), "dim", rank)? == axis;
        let mut channels: Vec<Channel> = Vec::new();
        for item in items {
            let shape = self.shape(item)?;
            let of_item = match self.track(item) {
                Some(track) if track.axis == axis => track.channels,
                None if shape.len() == rank => {
                    let channels = self.channels.fresh(shape[axis] as usize);
                    match !joins_channels && self.cuts_source(item, axis, &channels) {
                        true => channels,
                        false => self.fixed_channels(shape[axis], id),
                    }
                }
                _ => return Err("combines channels that lie along different axes"),
            };
            if joins_channels || channels.is_empty() {
                channels.extend(of_item);
            } else {
                self.channels.tie(&channels, &of_item);
            }
        }
        self.set_track(output, Track { axis, channels });
        Ok(())
    }

    pub(super) fn split(
        &mut self,
        id: NodeId,
        track: &Track,
        drops_axis: bool,
    ) -> Result<(), Stop> {
        let graph = self.graph;
        let node = self.graph.node(id);
        let pieces =
            graph.output_ports(graph.split_pieces(id).ok_or("puts them into a container")?);
        let axis = axis_argument(node, "dim", self.shape(&node.inputs[0])?.len())?;

        if axis != track.axis {
            let axis = track.axis - usize::from(drops_axis && axis < track.axis);
            pieces.for_each(|piece| self.set_track(piece, Track { axis, ..track.clone() }));
            return Ok(());
        }
        if drops_axis {
            return Err(PICKS);
        }
        let mut rest = &track.channels[..];
        let mut lengths = Vec::new();
        for piece in pieces {
            let (of_piece, later) =
                rest.split_at_checked(self.shape(&piece.into())?[axis] as usize).ok_or(COMPUTED)?;
            self.pieces.push(of_piece.to_vec());
            self.set_track(piece, Track { axis, channels: of_piece.to_vec() });
            lengths.push(of_piece.len());
            rest = later;
        }
        self.edit(InPort { node: id, index: 1 }, &track.channels, Change::Pieces { axis, lengths });
        Ok(())
    }

    pub(super) fn slice(
        &mut self,
        id: NodeId,
        track: Track,
        drops_axis: bool,
        takes_length: bool,
    ) -> Result<(), Stop> {
        let node = self.graph.node(id);
        let output = OutPort::first(id);
        let axis = axis_argument(node, "dim", self.shape(&node.inputs[0])?.len())?;

        if axis != track.axis {
            self.set_track(
                output,
                Track { axis: track.axis - usize::from(drops_axis && axis < track.axis), ..track },
            );
            return Ok(());
        }
        if drops_axis || node.argument("step").is_some_and(|step| *step != 1.into()) {
            return Err(PICKS);
        }
        let count = track.channels.len() as i64;
        let start = match node.literal("start").ok_or(COMPUTED)?.as_int().unwrap_or(0) {
            start @ ..0 => (start + count).max(0),
            start => start.min(count),
        } as usize;
        // The end is checked too, since it could follow something other than the channels.
        node.inputs[3].literal().ok_or(COMPUTED)?;
        let end = start + self.shape(&output.into())?[axis] as usize;
        let inside = &track.channels[start..end];
        let up_to_end = if takes_length { inside } else { &track.channels[..end] };
        for (index, channels) in [(2, &track.channels[..start]), (3, up_to_end)] {
            // A negative bound counts from the end, so any removal moves it.
            let port = InPort { node: id, index };
            let counted = track.channels.clone();
            self.edits.push(Edit {
                port,
                channels: channels.to_vec(),
                counted,
                change: Change::Count,
            });
        }
        self.pieces.push(inside.to_vec());
        self.set_track(output, Track { axis, channels: inside.to_vec() });
        Ok(())
    }

    /// Follows channels into an axis that merges theirs with its neighbours, or into the outermost
    /// of the axes that theirs is split into.
    pub(super) fn reshape(
        &mut self,
        id: NodeId,
        track: &Track,
        sizes: Option<SizesArgument>,
    ) -> Result<(), Stop> {
        let node = self.graph.node(id);
        let output = OutPort::first(id);
        let from = self.shape(&node.inputs[0])?;
        let to = self.shape(&output.into())?;
        let stride =
            |shape: &[i64], axis: usize| shape[axis + 1..].iter().product::<i64>() as usize;
        let count = track.channels.len();
        let inner = stride(&from, track.axis);
        let holds_channels = |axis: &usize| {
            let stride = stride(&to, *axis);
            let size = to[*axis] as usize;
            let merges =
                inner.is_multiple_of(stride) && (stride * size).is_multiple_of(inner * count);
            let splits = stride.is_multiple_of(inner) && stride * size == inner * count;
            size > 1 && inner > 0 && stride > 0 && (merges || splits)
        };
        let mut axis =
            (0..to.len()).find(holds_channels).ok_or("spreads channels over several axes")?;
        if track.axis > 0 && to[..axis].iter().product::<i64>() < from[0] {
            return Err("merges channels with the batch axis");
        }
        // Queries, keys and values from one layer: `[3, heads, width]`.
        if self.options.params.prune_attention_heads
            && matches!(to[axis..], [3, (2..), _])
            && inner == 1
            && stride(&to, axis) * 3 == count
        {
            let (queries, rest) = track.channels.split_at(count / 3);
            rest.chunks(count / 3).for_each(|other| self.channels.tie(queries, other));
            axis += 1;
        }
        let outer = stride(&to, axis);
        for run in track.channels.chunks((outer / inner).max(1)) {
            self.channels.tie(run, &run[1..]);
        }
        let channels: Vec<Channel> =
            (0..to[axis] as usize).map(|at| track.channels[at * outer / inner % count]).collect();
        let sizes = match sizes {
            Some(SizesArgument::Whole) => Some((1, axis)),
            Some(SizesArgument::OfOneAxis)
                if axis_argument(node, "dim", from.len())? == track.axis =>
            {
                Some((2, axis - track.axis))
            }
            _ => None,
        };
        if let Some((index, position)) = sizes {
            self.graph.list_items(&node.inputs[index]).ok_or(COMPUTED)?;
            self.edit(InPort { node: id, index }, &channels, Change::SizeEntry { position });
        }
        self.set_track(output, Track { axis, channels });
        Ok(())
    }
}

pub(super) fn permuted_axis(
    node: &Node,
    permutation: Permutation,
    axis: usize,
    rank: usize,
) -> Option<usize> {
    let swapped = match permutation {
        Permutation::Listed => {
            let order = node.literal("dims").and_then(Literal::as_ints)?;
            return order.iter().position(|source| source.rem_euclid(rank as i64) as usize == axis);
        }
        Permutation::Matrix => [0, rank - 1],
        Permutation::Swap => {
            [axis_argument(node, "dim0", rank).ok()?, axis_argument(node, "dim1", rank).ok()?]
        }
    };
    Some(swapped.iter().position(|other| *other == axis).map_or(axis, |at| swapped[1 - at]))
}
