//! Rewrites a stripped graph into the operators of one export.

mod chains;
mod codes;
mod kernels;
mod layout;
mod packed;
mod residual;
mod sink;
mod weights;

pub(super) use kernels::sums_are_exact;

use super::Export;
use crate::error::Result;
use crate::graph::Graph;
use crate::rewrite::rewrite;

pub(super) fn lower(graph: &mut Graph, export: Export) -> Result<()> {
    if export == Export::Cpu {
        rewrite(graph, &[&codes::SplitQuantizer])?;
        rewrite(
            graph,
            &[
                &sink::SinkThroughOperator,
                &sink::SinkThroughSplit,
                &sink::SinkThroughConcat,
                &codes::SkipRoundTrip,
            ],
        )?;
        rewrite(graph, &[&kernels::UseKernel])?;
        rewrite(graph, &[&residual::ProtectResidual])?;
        rewrite(graph, &[&codes::ExpandConversion])?;
        layout::restore(graph)?;
        rewrite(graph, &[&packed::LookUpCodes, &packed::ExpandInCall])?;
    }
    weights::expand_on_load(graph, export == Export::FakeQuantize)?;
    chains::interrupt(graph)
}
