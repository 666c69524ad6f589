//! The operators of the crate `tchpress-kernels`, and the `cpu` export's for all that those lack.

mod attention;
mod convolutions;
mod linear;
mod token_steps;

use super::cpu::{CODE_LIMIT, Cpu};
use super::lowering::{LoweringOptions, STEP_TOLERANCE_DB};
use super::{Fusion, InputScales, Kernel, Overflow, Target};
use crate::error::Result;
use crate::graph::{Graph, Layer, Node, Patch};
use crate::ops::Activation::{Gelu, Relu, Silu};
use crate::ops::{KernelLibrary, Kind};
use crate::plan::{FloatType, KernelUse, Reason};
use crate::rewrite::rewrite;

const PREFIX: &str = "tchpress::";
/// If the operators are missing, libtorch's error names this one.
const MARKER: &str = "tchpress::first_call_register_from_the_crate_tchpress_kernels_v1";

inventory::submit!(KernelLibrary { prefix: PREFIX, kind_of });

fn kind_of(name: &str) -> Kind {
    match name {
        _ if name.starts_with("pack_") => Kind::WeightPacking,
        _ if name.starts_with("linear_") || name.starts_with("conv_") => Kind::IntegerKernel,
        _ => Kind::Unknown,
    }
}

pub(super) struct Native;

impl Target for Native {
    fn name(&self) -> &'static str {
        "native"
    }

    fn follows_device(&self) -> bool {
        false
    }

    fn skips_padding(&self) -> bool {
        true
    }

    fn keeps_quantizer(&self, quantizer: &Node) -> bool {
        quantizer.token_codes().is_none_or(|codes| !codes.is_symmetric)
    }

    fn kernel(&self, layer: &Layer) -> Result<Kernel, Reason> {
        if layer.kind != Kind::Linear {
            return Cpu.kernel(layer);
        }
        if layer.input_channels() > linear::MOST_INPUTS {
            return Err(Reason::NoIntegerKernel);
        }
        let fusion = Fusion { activations: &[Relu, Gelu, Silu], after_add: None };
        // Wider codes are exact too, but take twice as long without VNNI.
        let code_limit = Some(CODE_LIMIT);
        Ok(Kernel {
            fusion,
            code_limit,
            input_scales: InputScales::PerToken { is_symmetric: false },
        })
    }

    fn channel_multiple(&self) -> usize {
        Cpu.channel_multiple()
    }

    fn tolerance_db(&self) -> f64 {
        STEP_TOLERANCE_DB
    }

    fn lower(&self, graph: &mut Graph, options: &LoweringOptions) -> Result<Option<FloatType>> {
        linear::use_kernels(graph, options)?;
        Cpu.lower(graph, options)
    }

    fn own_kernel(&self, node: &Node) -> Option<KernelUse> {
        let operator = node.op.full_name();
        [linear::INT4, linear::INT8_WEIGHTS].contains(&operator).then(|| KernelUse {
            operator: operator.to_owned(),
            is_integer: false,
            has_4_bit_weights: operator == linear::INT4,
        })
    }

    fn tune(&self, graph: &mut Graph, options: &LoweringOptions) -> Result<()> {
        rewrite(graph, &[&token_steps::UseOwnRmsNorm, &token_steps::UseOwnRotation])?;
        Cpu.tune(graph, options)?;
        rewrite(graph, &[&attention::UseOwnAttention])?;
        convolutions::offer_own(graph)?;
        add_markers(graph)
    }

    fn overflow(&self, graph: &Graph) -> Result<Option<Overflow>> {
        Cpu.overflow(graph)
    }
}

/// libtorch stops at the first operator that it does not know, in whichever method it reads first.
fn add_markers(graph: &mut Graph) -> Result<()> {
    if !graph.nodes().into_iter().any(|id| graph.node(id).op.name().starts_with(PREFIX)) {
        return Ok(());
    }
    for body in graph.methods.iter().map(|method| method.body).collect::<Vec<_>>() {
        let Some(start) = graph.nodes_in(body).find(|id| graph.kind(*id) != Kind::Input) else {
            continue;
        };
        let mut patch = Patch::before(graph, start);
        let is_registered = patch.call(MARKER, [])?;
        patch.add(Node::assertion(
            is_registered,
            "call tchpress_kernels::register() before loading this file",
        )?);
        graph.apply(patch)?;
    }
    Ok(())
}
