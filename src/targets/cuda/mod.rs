//! 16-bit floats, and CUDA's kernels for 4-bit and 8-bit linear layers. Each layer asks where it
//! runs, so the same file gives the same answers on a CPU.

mod casts;
mod float_type;
mod int4;
mod int8;
mod narrowing;
mod products;

use super::lowering::{IntegerWeights, LoweringOptions, expand_on_load, layout};
use super::{Fusion, InputScales, Kernel, Target};
use crate::error::Result;
use crate::graph::{Graph, Layer, Node};
use crate::ops::Kind;
use crate::plan::{FloatType, KernelUse, Reason};
use narrowing::Narrowing;

pub(super) struct Cuda;

impl Target for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn follows_device(&self) -> bool {
        true
    }

    fn is_for_gpu(&self) -> bool {
        true
    }

    fn keeps_quantizer(&self, quantizer: &Node) -> bool {
        quantizer.token_codes().is_some_and(|codes| codes.is_symmetric)
    }

    fn kernel(&self, layer: &Layer) -> Result<Kernel, Reason> {
        if layer.kind != Kind::Linear {
            return Err(Reason::NoIntegerKernel);
        }
        if layer.shape.iter().any(|size| size % int8::SIZE_MULTIPLE != 0) {
            return Err(Reason::UnevenSizes(int8::SIZE_MULTIPLE));
        }
        let fusion = Fusion { activations: &[], after_add: None };
        Ok(Kernel {
            fusion,
            code_limit: None,
            input_scales: InputScales::PerToken { is_symmetric: true },
        })
    }

    /// What tensor cores need.
    fn channel_multiple(&self) -> usize {
        8
    }

    /// What `bfloat16` leaves of a step, even where some of it cancels.
    fn tolerance_db(&self) -> f64 {
        22.0
    }

    fn lower(&self, graph: &mut Graph, options: &LoweringOptions) -> Result<Option<FloatType>> {
        let stripped_size = graph.size();
        layout::restore(graph)?;
        let narrowing = Narrowing::plan(graph);
        let float_type = float_type::choose(graph, &narrowing, options.calibration)?;
        casts::apply(graph, &narrowing, float_type.kind(), stripped_size)?;
        expand_on_load(graph, IntegerWeights::AsFloats)?;
        Ok((!narrowing.is_empty()).then_some(float_type))
    }

    fn own_kernel(&self, node: &Node) -> Option<KernelUse> {
        let operator = node.op.full_name();
        [int4::PRODUCT, int8::PRODUCT].contains(&operator).then(|| KernelUse {
            operator: operator.to_owned(),
            is_integer: operator == int8::PRODUCT,
            has_4_bit_weights: operator == int4::PRODUCT,
        })
    }
}
