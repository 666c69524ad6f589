//! Moves a selection of tokens, such as the class token, up past the nodes that treat each token
//! alone. Most of a transformer's last block then runs on that token only.

use super::tokens::{Need, Region, TokenAxes};
use crate::error::Result;
use crate::graph::{BlockId, Graph, InPort, NodeId, Operand, OutPort, Patch};
use crate::libtorch::Literal;
use indexmap::IndexSet;

/// Returns how many were moved.
pub(super) fn move_up(graph: &mut Graph, body: BlockId) -> Result<usize> {
    let mut moved = 0;
    for id in graph.nodes_in(body).collect::<Vec<_>>() {
        let Some(selection) = graph.contains(id).then(|| Selection::of(graph, id)).flatten() else {
            continue;
        };
        let region = selection.region(graph);
        if region.has_layer(graph) {
            graph.apply(selection.patch(graph, &region)?)?;
            moved += 1;
        }
    }
    Ok(moved)
}

struct Selection {
    node: NodeId,
    axes: TokenAxes,
    /// The start, end and step of a slice with the same tokens.
    bounds: [Operand; 3],
    drops_axis: bool,
}

impl Selection {
    fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        let node = graph.node(id);
        let &[samples, tokens, _] = &graph.example(node.inputs.first()?)?.shape[..] else {
            return None;
        };
        let result = OutPort::first(id).into();
        (matches!(node.literal("dim")?, Literal::Int(1 | -2))
            && node.outputs.len() == 1
            && !graph.is_pinned(&result))
        .then_some(())?;
        let bounds = match (node.op.full_name(), &node.inputs[2..]) {
            ("aten::select.int", [index]) => match index.literal()?.as_int()? {
                -1 => [index.clone(), Operand::NONE, 1.into()],
                at => [index.clone(), at.checked_add(1)?.into(), 1.into()],
            },
            ("aten::slice.Tensor", [start, end, step]) if graph.shape(&result)?[1] < tokens => {
                [start, end, step].map(Operand::clone)
            }
            _ => return None,
        };
        let drops_axis = node.op.name() == "aten::select";
        let is_fixed = bounds.iter().all(|bound| bound.literal().is_some());
        (is_fixed && tokens > 1).then_some(Self {
            node: id,
            axes: TokenAxes([samples, tokens]),
            bounds,
            drops_axis,
        })
    }

    /// The nodes whose values matter only through the selection.
    fn region(&self, graph: &Graph) -> Region {
        let mut nodes = IndexSet::new();
        let earlier =
            graph.nodes_in(graph.block_of(self.node)).rev().skip_while(|id| *id != self.node);
        for id in earlier.skip(1) {
            let readers = graph.output_ports(id).flat_map(|value| graph.readers(value));
            let is_inside =
                |reader: &InPort| reader.node == self.node || nodes.contains(&reader.node);
            let needs: Vec<InPort> =
                readers.filter(|reader| Need::of(graph, *reader) == Need::Values).collect();
            if !needs.is_empty()
                && needs.iter().all(is_inside)
                && self.axes.treats_each_alone(graph, id)
            {
                nodes.insert(id);
            }
        }
        nodes.reverse();
        Region { axes: self.axes, nodes }
    }

    fn patch(&self, graph: &Graph, region: &Region) -> Result<Patch> {
        let mut patch = Patch::before(graph, region.nodes[0]);
        for (at, (entry, readers)) in region.entries(graph).into_iter().enumerate() {
            patch.move_before(readers[0].node);
            if at == 0 {
                region.keep_sizes(graph, &mut patch, entry)?;
            }
            let inputs = [[entry.into(), 1.into()].as_slice(), &self.bounds].concat();
            let selected = patch.call("aten::slice.Tensor", inputs)?;
            readers.into_iter().for_each(|reader| patch.set_input(reader, selected.clone()));
        }
        match self.drops_axis {
            true => patch.set_input(InPort { node: self.node, index: 2 }, 0.into()),
            false => {
                patch.replace(OutPort::first(self.node), graph.node(self.node).inputs[0].clone())
            }
        }
        Ok(patch)
    }
}
