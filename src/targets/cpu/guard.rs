//! oneDNN's kernels would read a GPU's memory as if it were the CPU's, and crash. So a file checks.

use crate::error::Result;
use crate::graph::{Graph, Node, NodeId, Operand, Patch};
use crate::ops::Kind;
use std::collections::HashSet;

const MESSAGE: &str = "this model has integer kernels that run only on a CPU; for a GPU, compress \
                       the original with --export cuda";

/// A kernel gives its result on the CPU, so only those that no other one feeds need a check.
pub(super) fn refuse_other_devices(graph: &mut Graph) -> Result<()> {
    let mut after_kernels: HashSet<NodeId> = HashSet::new();
    for id in graph.nodes() {
        let node = graph.node(id);
        let mut sources = node.inputs.iter().filter_map(Operand::value);
        let follows = sources.any(|source| after_kernels.contains(&source.node));
        let is_kernel = super::is_onednn_kernel(node);
        if is_kernel || follows && node.kind() != Kind::Size {
            after_kernels.insert(id);
        }
        if is_kernel && !follows {
            let mut patch = Patch::before(graph, id);
            let is_on_cpu = patch.call("prim::is_cpu", [node.inputs[0].clone()])?;
            patch.add(Node::assertion(is_on_cpu, MESSAGE)?);
            graph.apply(patch)?;
        }
    }
    Ok(())
}
