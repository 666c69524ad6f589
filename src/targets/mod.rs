//! What an export runs on. Each folder is one target: its kernels, their limits and costs, and the
//! rules that bring a graph to them.

mod cpu;
mod cuda;
mod fake_quantize;
mod fusion;
pub(crate) mod lowering;
mod native;
mod portable;

pub(crate) use fusion::{FusedChain, Fusion};

use crate::error::{Error, Result};
use crate::graph::{Graph, Layer, Node};
use crate::plan::{FloatType, KernelUse, Reason};
use lowering::LoweringOptions;
use std::str::FromStr;

/// What the exported file computes with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Export {
    /// The fastest CPU kernels.
    #[default]
    Cpu,
    /// Compressed weights that expand on loading, and float operators on any device.
    Portable,
    /// Float operators between `aten::fake_quantize_*` nodes, for other compilers.
    FakeQuantize,
    /// 16-bit floats and integer kernels for a GPU. It also runs on a CPU.
    Cuda,
    /// Like [`Self::Cpu`], with the faster kernels of the crate `tchpress-kernels`, which a program
    /// must register before it loads the file.
    Native,
}

impl Export {
    const ALL: [Self; 5] =
        [Self::Cpu, Self::Portable, Self::FakeQuantize, Self::Cuda, Self::Native];

    pub(crate) fn target(self) -> &'static dyn Target {
        match self {
            Self::Cpu => &cpu::Cpu,
            Self::Portable => &portable::Portable,
            Self::FakeQuantize => &fake_quantize::FakeQuantize,
            Self::Cuda => &cuda::Cuda,
            Self::Native => &native::Native,
        }
    }

    pub(crate) fn label(self) -> &'static str {
        self.target().name()
    }
}

impl FromStr for Export {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|export| export.label() == text).ok_or_else(|| {
            let known = Self::ALL.map(Self::label).join(", ");
            Error::Config(format!("`{text}` is not an export: use one of {known}"))
        })
    }
}

/// All that algorithms and the export may know of where a model will run.
pub(crate) trait Target: Sync {
    /// As `--export` spells it.
    fn name(&self) -> &'static str;

    /// Whether a loaded file can be moved to another device.
    fn follows_device(&self) -> bool;

    /// Such a target stores its float weights in 16 bits, and computes in 16 bits.
    fn is_for_gpu(&self) -> bool {
        false
    }

    /// Whether its files gain by computing only the real tokens of a batch, which takes branches and
    /// sizes that depend on the mask.
    fn skips_padding(&self) -> bool {
        false
    }

    /// Whether a file can hold this activation quantizer.
    fn keeps_quantizer(&self, quantizer: &Node) -> bool;

    /// The integer kernel that would run `layer`, or why its input should stay float.
    fn kernel(&self, layer: &Layer) -> Result<Kernel, Reason>;

    /// Kernels work on this many channels at a time, so a pruned layer keeps a multiple of it.
    fn channel_multiple(&self) -> usize;

    /// What `layer` costs with weights and inputs of this many bits. Only ratios have a meaning.
    /// By default it is the number of bit operations.
    fn cost(&self, graph: &Graph, layer: &Layer, bits: u32) -> f64 {
        graph.node_flops(layer.node).unwrap_or(0).max(1) as f64 * f64::from(bits)
    }

    /// The least signal-to-noise ratio of one step of a file against the simulation, in decibels.
    fn tolerance_db(&self) -> f64;

    /// Rewrites a stripped graph into this target's operators. Returns the type that its layers now
    /// compute in, if that has changed.
    fn lower(&self, graph: &mut Graph, options: &LoweringOptions) -> Result<Option<FloatType>>;

    /// How `node` runs a layer, if its operator's kind does not say.
    fn own_kernel(&self, _node: &Node) -> Option<KernelUse> {
        None
    }

    /// Whether `node` is a kernel that rounds to 16 bits, in a graph that computes in `float32`.
    fn is_narrow(&self, _node: &Node) -> bool {
        false
    }

    /// Makes a lowered graph faster. From here on a layer need not be one node under its name.
    fn tune(&self, _graph: &mut Graph, _options: &LoweringOptions) -> Result<()> {
        Ok(())
    }

    /// How to check a lowered graph on this machine, if its kernels can overflow here.
    fn overflow(&self, _graph: &Graph) -> Result<Option<Overflow>> {
        Ok(None)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Kernel {
    pub fusion: Fusion,
    /// `None` if its sums are exact for any codes.
    pub code_limit: Option<CodeLimit>,
    pub input_scales: InputScales,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum InputScales {
    /// One for the whole input, from the calibration data.
    Calibrated,
    /// One for each token, which the kernel finds as it runs.
    PerToken { is_symmetric: bool },
}

/// The weight codes with which a kernel's sums cannot overflow.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CodeLimit {
    /// In magnitude.
    pub largest: i64,
    /// With input codes up to this, there is no limit.
    pub harmless_input: i64,
    /// Follows "so that".
    pub purpose: &'static str,
}

pub(crate) struct Overflow {
    /// The same computation, with sums that are exact on this machine.
    pub exact: Graph,
    pub warning: &'static str,
    pub advice: &'static str,
}
