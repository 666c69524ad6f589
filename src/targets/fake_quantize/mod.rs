//! Float operators between `aten::fake_quantize_*` nodes, for other compilers. Nothing is known of
//! those, so the model is the one that the `cpu` export would run.

use super::cpu::Cpu;
use super::lowering::{IntegerWeights, LoweringOptions, STEP_TOLERANCE_DB, expand_on_load};
use super::{Kernel, Target};
use crate::error::Result;
use crate::graph::{Graph, Layer, Node};
use crate::plan::{FloatType, Reason};

pub(super) struct FakeQuantize;

impl Target for FakeQuantize {
    fn name(&self) -> &'static str {
        "fake-quantize"
    }

    fn follows_device(&self) -> bool {
        true
    }

    fn keeps_quantizer(&self, quantizer: &Node) -> bool {
        !quantizer.rounds_tokens()
    }

    fn kernel(&self, layer: &Layer) -> Result<Kernel, Reason> {
        Cpu.kernel(layer)
    }

    fn channel_multiple(&self) -> usize {
        Cpu.channel_multiple()
    }

    fn tolerance_db(&self) -> f64 {
        STEP_TOLERANCE_DB
    }

    fn lower(&self, graph: &mut Graph, _: &LoweringOptions) -> Result<Option<FloatType>> {
        expand_on_load(graph, IntegerWeights::BehindQuantizers)?;
        Ok(None)
    }
}
