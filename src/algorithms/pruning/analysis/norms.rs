//! Channels through the norms that mix them. Such a cut changes what the norm divides by, so it is
//! not exact, and a config must ask for it.

use super::clusters::Grouping;
use super::operators::{COMPUTED, MIXES};
use super::{Change, DryRun, Stop, Track};
use crate::graph::{InPort, Node, NodeId, Operand};
use crate::libtorch::Literal;
use crate::ops::Kind;

impl DryRun<'_> {
    pub(super) fn require_norms(&self) -> Result<(), Stop> {
        let is_allowed = self.options.params.prune_through_norms;
        is_allowed
            .then_some(())
            .ok_or("mixes values across channels, and `prune_through_norms` is false")
    }

    /// LayerNorm or RMSNorm.
    pub(super) fn layer_norm(
        &mut self,
        id: NodeId,
        track: &Track,
        rank: usize,
    ) -> Result<usize, Stop> {
        self.require_norms()?;
        let sizes = InPort { node: id, index: 1 };
        let axes = self.graph.list_items(self.graph.operand(sizes)).ok_or(COMPUTED)?.len();
        // Along an axis that it does not cover, each channel is normalised alone.
        if let Some(position) = (track.axis + axes).checked_sub(rank) {
            self.gain_and_bias(id, track, position)?;
            self.edit(sizes, &track.channels, Change::SizeEntry { position });
        }
        Ok(track.axis)
    }

    pub(super) fn group_norm(&mut self, id: NodeId, track: &Track) -> Result<usize, Stop> {
        self.require_norms()?;
        let groups =
            self.graph.node(id).literal("num_groups").and_then(Literal::as_int).ok_or(COMPUTED)?;
        (track.axis == 1).then_some(()).ok_or(MIXES)?;
        self.gain_and_bias(id, track, 0)?;
        self.group_norms.push(Grouping {
            node: id,
            channels: track.channels.clone(),
            groups: groups as usize,
        });
        Ok(track.axis)
    }

    fn gain_and_bias(&mut self, id: NodeId, track: &Track, axis: usize) -> Result<(), Stop> {
        let node = self.graph.node(id);
        for index in ["weight", "bias"].into_iter().filter_map(|name| node.op.position(name)) {
            match &node.inputs[index] {
                operand if *operand == Operand::NONE => {}
                operand if self.is_stored(operand) => {
                    self.edit(InPort { node: id, index }, &track.channels, Change::Select { axis });
                }
                _ => return Err("computes its weight or settings as it runs"),
            }
        }
        Ok(())
    }
}

/// The mean over the channels that a norm takes when it is spelled out, as RMSNorm usually is.
pub(super) fn is_channel_mean(node: &Node, axis: usize, rank: usize) -> bool {
    let reduced = node.literal("dim").and_then(Literal::as_ints);
    node.kind() == Kind::Mean
        && node.literal("keepdim").and_then(Literal::as_bool) == Some(true)
        && matches!(reduced, Some([only]) if only.rem_euclid(rank as i64) as usize == axis)
}
