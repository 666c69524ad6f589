//! oneDNN's integer kernels for x86, as libtorch offers them.

mod arm;
mod byte_table;
mod codes;
mod epilogue;
mod few_rows;
mod floats;
mod guard;
mod kernels;
mod linear;
mod packed;
mod residual;
mod reuse;
mod rms_norm;
mod saturation;
mod sink;
mod sizes;

pub(super) use saturation::CODE_LIMIT;

use super::lowering::{
    IntegerWeights, LoweringOptions, STEP_TOLERANCE_DB, expand_on_load, layout, masks,
};
use super::{Fusion, InputScales, Kernel, Overflow, Target};
use crate::error::Result;
use crate::graph::{Graph, Layer, Node};
use crate::ops::Activation::{Gelu, Hardswish, Hardtanh, Relu, Relu6, Silu};
use crate::ops::{KernelLibrary, Kind};
use crate::plan::{FloatType, KernelUse, Reason};
use crate::rewrite::rewrite;

inventory::submit!(KernelLibrary { prefix: "onednn::", kind_of });
inventory::submit!(KernelLibrary { prefix: "quantized::", kind_of: |_| Kind::Unknown });

fn kind_of(name: &str) -> Kind {
    match name {
        _ if name.starts_with('q') && name.ends_with("_pointwise") => Kind::IntegerKernel,
        _ if name.ends_with("_prepack") => Kind::WeightPacking,
        _ => Kind::Unknown,
    }
}

fn is_onednn_kernel(node: &Node) -> bool {
    node.kind() == Kind::IntegerKernel && node.op.name().starts_with("onednn::")
}

pub(super) const CONVOLUTION: &str = "onednn::qconv2d_pointwise";

pub(super) struct Cpu;

impl Target for Cpu {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn follows_device(&self) -> bool {
        false
    }

    fn skips_padding(&self) -> bool {
        true
    }

    fn keeps_quantizer(&self, quantizer: &Node) -> bool {
        !quantizer.rounds_tokens()
    }

    fn kernel(&self, layer: &Layer) -> Result<Kernel, Reason> {
        // A 1-d convolution runs as a 2-d one of height 1.
        let is_flat = layer.shape.len() <= 4;
        let fusion = match layer.kind {
            Kind::Convolution if is_flat => Fusion {
                activations: &[Relu, Relu6, Hardtanh, Hardswish, Silu],
                after_add: Some(&[Relu]),
            },
            Kind::Convolution => Fusion { activations: &[], after_add: None },
            Kind::Linear => Fusion {
                activations: &[Relu, Relu6, Hardtanh, Hardswish, Silu, Gelu],
                after_add: None,
            },
            _ => return Err(Reason::NoIntegerKernel),
        };
        let input_scales = InputScales::Calibrated;
        // A filter that reads one channel has no pairs of products to add.
        if layer.is_depthwise() && is_flat {
            return Ok(Kernel { fusion, code_limit: None, input_scales });
        }
        // For other groups oneDNN has only a plain loop, 30 to 90 times slower than float.
        let channels = [layer.shape[0] / layer.groups(), layer.shape[1]];
        if layer.groups() > 1 && channels.iter().any(|count| count % 4 != 0) {
            return Err(Reason::SlowKernel);
        }
        Ok(Kernel { fusion, code_limit: Some(CODE_LIMIT), input_scales })
    }

    /// The floats in one AVX2 register.
    fn channel_multiple(&self) -> usize {
        8
    }

    fn tolerance_db(&self) -> f64 {
        STEP_TOLERANCE_DB
    }

    fn lower(&self, graph: &mut Graph, options: &LoweringOptions) -> Result<Option<FloatType>> {
        rewrite(graph, &[&codes::SplitQuantizer, &sizes::SkipTensorOfSize])?;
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
        rewrite(graph, &[&packed::LookUpCodes, &packed::ExpandInCall(options)])?;
        expand_on_load(graph, IntegerWeights::AsFloats)?;
        Ok(None)
    }

    fn own_kernel(&self, node: &Node) -> Option<KernelUse> {
        self.is_narrow(node).then(|| KernelUse {
            operator: node.op.full_name().to_owned(),
            is_integer: false,
            has_4_bit_weights: true,
        })
    }

    fn is_narrow(&self, node: &Node) -> bool {
        node.op.full_name() == few_rows::NIBBLE_PRODUCT
    }

    fn tune(&self, graph: &mut Graph, options: &LoweringOptions) -> Result<()> {
        rewrite(graph, &[&floats::PutChannelsLast, &reuse::WorkInPlace])?;
        rewrite(graph, &[&rms_norm::SpellRmsNorm])?;
        masks::convert_once(graph)?;
        guard::refuse_other_devices(graph)?;
        linear::offer_kernels(graph, options)
    }

    fn overflow(&self, graph: &Graph) -> Result<Option<Overflow>> {
        saturation::avoid(graph)
    }
}
