//! Compressed weights that expand on loading, and float operators on any device.

use super::lowering::{IntegerWeights, LoweringOptions, STEP_TOLERANCE_DB, expand_on_load};
use super::{Kernel, Target};
use crate::error::Result;
use crate::graph::{Graph, Layer, Node};
use crate::plan::{FloatType, Reason};

pub(super) struct Portable;

impl Target for Portable {
    fn name(&self) -> &'static str {
        "portable"
    }

    fn follows_device(&self) -> bool {
        true
    }

    fn skips_padding(&self) -> bool {
        true
    }

    fn keeps_quantizer(&self, _quantizer: &Node) -> bool {
        false
    }

    fn kernel(&self, _layer: &Layer) -> Result<Kernel, Reason> {
        Err(Reason::NoActivationQuantizers(self.name()))
    }

    /// It suits both CPUs' registers and GPUs' tensor cores.
    fn channel_multiple(&self) -> usize {
        8
    }

    fn tolerance_db(&self) -> f64 {
        STEP_TOLERANCE_DB
    }

    fn lower(&self, graph: &mut Graph, _: &LoweringOptions) -> Result<Option<FloatType>> {
        expand_on_load(graph, IntegerWeights::AsFloats)?;
        Ok(None)
    }
}
