//! What each integer kernel can do after its multiply-adds. Placement and lowering both ask here,
//! so a quantizer never lands inside a kernel.

use super::Activation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KernelFamily {
    /// With this many spatial axes.
    Convolution(usize),
    Linear,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fusion {
    /// Whether it can add a second quantized tensor, followed by a ReLU or nothing.
    pub adds: bool,
    activations: &'static [Activation],
}

impl KernelFamily {
    pub fn fusion(self) -> Fusion {
        use Activation::*;
        match self {
            // A 1-d convolution runs as a 2-d one of height 1.
            Self::Convolution(1 | 2) => {
                Fusion { adds: true, activations: &[Relu, Relu6, Hardtanh, Hardswish, Silu] }
            }
            Self::Convolution(_) => Fusion { adds: false, activations: &[] },
            Self::Linear => {
                Fusion { adds: false, activations: &[Relu, Relu6, Hardtanh, Hardswish, Silu, Gelu] }
            }
        }
    }
}

impl Fusion {
    pub fn takes(self, activation: Activation, after_add: bool) -> bool {
        self.activations.contains(&activation) && (!after_add || activation == Activation::Relu)
    }
}
