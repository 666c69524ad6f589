//! Runs the nodes that treat each token alone on the real tokens only.
//!
//! A file does not say which tensor is the mask, or whether the outputs depend on padded positions.
//! So that is tried: under masks of every form, those positions are spoiled, and the outputs must
//! stay the same.

mod mask;
mod packing;
mod trial;

use super::tokens::{Region, TokenAxes};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{BlockId, Graph, InPort, NodeId, Operand, OutPort, Patch};
use crate::ops::Kind;
use indexmap::IndexSet;
use mask::Mask;
use petgraph::unionfind::UnionFind;
use trial::Trial;

/// Returns whether the method now skips padding.
pub(super) fn skip(graph: &mut Graph, body: BlockId, feed: &Feed) -> Result<bool> {
    let mut is_skipped = false;
    let mut plans = Vec::new();
    for mask in Mask::candidates(graph, body, feed)? {
        let regions = regions(graph, body, mask);
        let is_taken = |id: &NodeId| {
            plans.iter().any(|(_, _, taken): &(_, _, Vec<Region>)| {
                taken.iter().any(|region| region.nodes.contains(id))
            })
        };
        if regions.iter().any(|region| region.nodes.iter().any(is_taken)) {
            continue;
        }
        if let Some(kept) = (Trial { graph, body, feed, mask, regions: &regions }).fewest_kept()? {
            plans.push((mask, kept, regions));
        }
    }
    for (mask, kept, regions) in plans {
        for region in regions {
            packing::pack(graph, &region, mask, kept)?;
            is_skipped = true;
        }
    }
    Ok(is_skipped)
}

/// Sets the padded rows to zero in each output that has a row for each token, if no output then
/// depends on padding. Returns whether it did.
pub(crate) fn zero_padded_outputs(graph: &mut Graph, body: BlockId, feed: &Feed) -> Result<bool> {
    if feed.has_sequences() {
        return Ok(false);
    }
    // An output of two axes may have as many columns as there are tokens by chance.
    for least_rank in [3, 2] {
        for mask in Mask::candidates(graph, body, feed)? {
            let mut zeroed = graph.clone();
            zero_rows(&mut zeroed, body, mask, least_rank)?;
            let regions = &regions(&zeroed, body, mask);
            if (Trial { graph: &zeroed, body, feed, mask, regions }).fewest_kept()?.is_some() {
                *graph = zeroed;
                return Ok(true);
            }
        }
    }
    Ok(false)
}

fn zero_rows(graph: &mut Graph, body: BlockId, mask: Mask, least_rank: usize) -> Result<()> {
    let mut pending: Vec<InPort> =
        graph.block_output(body).map(InPort::first).into_iter().collect();
    let mut patch = Patch::before(graph, NodeId::end());
    while let Some(port) = pending.pop() {
        let Some(result) = graph.operand(port).value() else { continue };
        if graph.kind(result.node) == Kind::Pack {
            pending.extend(graph.input_ports(result.node));
        }
        let example = graph.example(&result.into()).filter(|_| result != mask.value);
        let fits =
            example.filter(|e| e.shape.len() >= least_rank && e.shape.starts_with(&mask.axes.0));
        if let Some(example) = fits.filter(|_| graph.precedes(mask.value.node, port.node)) {
            patch.move_before(port.node);
            let real = mask.real_tokens(&mut patch)?;
            let mut is_padding = patch.call("aten::logical_not", [real])?;
            for _ in 2..example.shape.len() {
                is_padding = patch.call("aten::unsqueeze", [is_padding, (-1).into()])?;
            }
            let zeroed =
                patch.call("aten::masked_fill.Scalar", [result.into(), is_padding, 0.into()])?;
            patch.describe(&zeroed, Some(example));
            patch.set_input(port, zeroed);
        }
    }
    graph.apply(patch)
}

/// The connected groups of nodes after the mask that are worth running on fewer tokens: linear
/// layers, what feeds them, and what follows from them alone.
fn regions(graph: &Graph, body: BlockId, Mask { value, axes, .. }: Mask) -> Vec<Region> {
    let mut able: Vec<NodeId> = graph.nodes_in(body).collect();
    able.retain(|id| graph.precedes(value.node, *id) && axes.treats_each_alone(graph, *id));
    let sources = |id: NodeId| row_sources(graph, axes, id);
    let mut taken: IndexSet<NodeId> = IndexSet::new();
    let mut feeds_layer: IndexSet<NodeId> = IndexSet::new();
    for &id in able.iter().rev() {
        if graph.kind(id) == Kind::Linear || feeds_layer.contains(&id) {
            feeds_layer.insert(id);
            feeds_layer.extend(sources(id));
        }
    }
    for id in able {
        if feeds_layer.contains(&id) || sources(id).all(|source| taken.contains(&source)) {
            taken.insert(id);
        }
    }
    // Nodes that read the same value from outside share its packed form.
    let mut sets = UnionFind::new(graph.size());
    for &id in &taken {
        for source in sources(id) {
            sets.union(id.index(), source.index());
        }
    }
    let mut regions = indexmap::IndexMap::new();
    for id in taken {
        let region = regions.entry(sets.find(id.index()));
        region.or_insert_with(|| Region { axes, nodes: IndexSet::new() }).nodes.insert(id);
    }
    regions.into_values().filter(|region| region.has_layer(graph)).collect()
}

/// The nodes whose tokens this one reads.
fn row_sources(graph: &Graph, axes: TokenAxes, id: NodeId) -> impl Iterator<Item = NodeId> {
    let inputs = graph.node(id).inputs.iter();
    let rows =
        inputs.filter(move |input| axes.has_rows(graph, input) || graph.kind(id) == Kind::Unpack);
    rows.filter_map(Operand::value).map(|OutPort { node, .. }| node)
}
