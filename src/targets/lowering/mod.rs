//! The steps of lowering that all targets share.

mod chains;
mod groups;
pub(super) mod layout;
pub(super) mod masks;
mod norms;
pub(super) mod probes;
pub(super) mod rows;
mod weights;

pub(super) use groups::{NibbleWeight, group_scales};
pub(super) use norms::PlainRmsNorm;
pub(crate) use probes::{Probe, Recording, chooses, is_activation_quantizer, is_float};
pub(super) use weights::{IntegerOperands, IntegerWeights, expand_on_load};

use super::Target;
use crate::data::{Feed, has_state_argument};
use crate::error::Result;
use crate::graph::{BlockId, Graph};
use crate::ops::{ChannelFlow, Kind};
use crate::plan::{FloatType, KernelUse};
use std::collections::HashMap;

/// For steps in `float32`: a thousandth, where reordered arithmetic leaves about a millionth.
pub(super) const STEP_TOLERANCE_DB: f64 = 60.0;

/// For steps in `bfloat16`, which rounds at about 50 dB, and more where terms cancel.
const NARROW_TOLERANCE_DB: f64 = 30.0;

/// What lowering may know beside the graph.
#[derive(Clone, Copy, Default)]
pub(crate) struct LoweringOptions<'a> {
    /// A method's body, and typical calls of it.
    pub calibration: Option<(BlockId, &'a Feed)>,
}

impl LoweringOptions<'_> {
    /// Whether the method with this `body` is called for each token or frame, and so with few rows.
    pub fn takes_steps(&self, graph: &Graph, body: BlockId) -> bool {
        let method = graph.methods.iter().find(|method| method.body == body);
        self.calibration.is_some_and(|(fed, feed)| fed == body && feed.has_state())
            || method.is_some_and(|method| has_state_argument(&method.signature))
    }
}

/// A graph in the operators of one target, with the [probes] that verification reads.
#[derive(Clone)]
pub(crate) struct Lowered {
    pub graph: Graph,
    pub target: &'static dyn Target,
    /// By the layer's name.
    pub kernels: HashMap<String, KernelUse>,
    /// `None` if its layers compute in the stripped graph's types.
    pub float_type: Option<FloatType>,
}

impl Lowered {
    pub fn new(
        stripped: &Graph,
        target: &'static dyn Target,
        options: &LoweringOptions,
    ) -> Result<Self> {
        let mut graph = stripped.clone();
        let float_type = target.lower(&mut graph, options)?;
        let kernels = kernels(&graph, target);
        target.tune(&mut graph, options)?;
        probes::add_remaining(&mut graph, stripped)?;
        Ok(Self { graph, target, kernels, float_type })
    }

    /// Whether some of its steps compute in 16 bits.
    pub fn is_narrow(&self) -> bool {
        self.float_type.is_some() || self.has_narrow_kernels()
    }

    fn has_narrow_kernels(&self) -> bool {
        self.graph.nodes().into_iter().any(|id| self.target.is_narrow(self.graph.node(id)))
    }

    /// The least signal-to-noise ratio of one step against the simulation.
    pub fn tolerance_db(&self) -> f64 {
        if self.has_narrow_kernels() { NARROW_TOLERANCE_DB } else { self.target.tolerance_db() }
    }

    /// The graph that the file holds.
    pub fn without_probes(&self) -> Result<Graph> {
        let mut graph = self.graph.clone();
        probes::remove(&mut graph)?;
        chains::interrupt(&mut graph)?;
        Ok(graph)
    }

    /// A graph whose only method also returns a [`Recording`] of these probes.
    pub fn recording(&self, method: &str) -> Result<(Graph, Vec<Probe>)> {
        let mut graph = self.graph.clone();
        let probes = probes::record(&mut graph, method)?;
        chains::interrupt(&mut graph)?;
        Ok((graph, probes))
    }
}

fn kernels(graph: &Graph, target: &dyn Target) -> HashMap<String, KernelUse> {
    let named = |id| {
        let node = graph.node(id);
        // Layers that share a kernel are slices of its result.
        let is_part =
            matches!(node.op.channel_flow(), ChannelFlow::Slice { takes_length: true, .. });
        let source =
            node.inputs.first().and_then(|input| input.value()).map(|port| graph.node(port.node));
        let runner =
            source.filter(|whole| is_part && whole.kind() == Kind::IntegerKernel).unwrap_or(node);
        if let Some(kernel) = target.own_kernel(runner) {
            return Some((node.name.clone(), kernel));
        }
        let is_integer = runner.kind() == Kind::IntegerKernel;
        let operator = runner.op.full_name().to_owned();
        (is_integer || Kind::WEIGHTED.contains(&runner.kind())).then(|| {
            (node.name.clone(), KernelUse { operator, is_integer, has_4_bit_weights: false })
        })
    };
    let mut all: Vec<(String, KernelUse)> = graph.nodes().into_iter().filter_map(named).collect();
    // A layer with several kernels goes by its fastest.
    all.sort_by_key(|(_, kernel)| kernel.has_4_bit_weights);
    all.into_iter().collect()
}
