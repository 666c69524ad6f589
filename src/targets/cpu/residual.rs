//! The kernel that adds overwrites its residual, which must be channels-last.
//!
//! libtorch up to 2.12 leaves that write out of the kernel's schema. Its optimiser would then merge
//! two copies of one residual, fold the copy of a constant, or move a reader past the kernel. So
//! nothing here asks the schema, and the file declares the write with an operator of its own.

use crate::error::Result;
use crate::graph::{Graph, InPort, Node, Patch};
use crate::libtorch::Literal;
use crate::ops::Kind;
use crate::rewrite::{Match, Pattern, Rule};

const RESIDUAL: &str = "qaccum";

/// Gives the kernel a copy, unless the residual has the right layout and no further use.
pub(super) struct ProtectResidual;

impl Rule for ProtectResidual {
    fn name(&self) -> &str {
        "protect residuals"
    }

    fn pattern(&self) -> Pattern {
        Pattern::when(|node| {
            node.kind() == Kind::IntegerKernel && node.argument(RESIDUAL).is_some()
        })
    }

    fn rewrite(&self, graph: &Graph, found: &Match) -> Result<Option<Patch>> {
        let port = InPort {
            node: found.root(),
            index: graph.node(found.root()).op.require_position(RESIDUAL)?,
        };
        let mut patch = Patch::before(graph, found.root());
        let mut residual = graph.operand(port).clone();
        if !is_spare(graph, port) {
            residual = patch.call("aten::clone", [residual, Literal::CHANNELS_LAST.into()])?;
        }
        // Swapping an axis with itself does nothing, and every libtorch takes it for a write.
        let written = patch.call("aten::transpose_", [residual, 0.into(), 0.into()])?;
        patch.set_input(port, written);
        Ok(Some(patch))
    }
}

fn is_spare(graph: &Graph, residual: InPort) -> bool {
    let Some(codes) = graph.operand(residual).value() else { return false };
    // An earlier reader that is a view could still be read afterwards.
    let is_done = |reader: &InPort| {
        let node = graph.node(reader.node);
        let keeps_no_view = matches!(node.kind(), Kind::Size | Kind::Dequantize)
            || !node.op.may_alias(reader.index);
        keeps_no_view && graph.precedes(reader.node, residual.node)
    };
    graph.block_of(codes.node) == graph.block_of(residual.node)
        && is_channels_last(graph, graph.node(codes.node))
        && graph.readers(codes).iter().all(|reader| *reader == residual || is_done(reader))
}

fn is_channels_last(graph: &Graph, node: &Node) -> bool {
    let is_convolution = |node: &Node| node.op.name().starts_with("onednn::qconv");
    let pools = node.op.name() == "quantized::max_pool2d";
    is_convolution(node)
        || pools && node.inputs[0].value().is_some_and(|port| is_convolution(graph.node(port.node)))
}
