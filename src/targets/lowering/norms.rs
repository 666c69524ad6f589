//! The norms that targets compute in their own ways.

use crate::graph::{Graph, NodeId, Operand};

/// An RMSNorm of floats along the last axis, with a stored gain.
pub(crate) struct PlainRmsNorm {
    pub input: Operand,
    pub gain: Operand,
    pub width: i64,
    pub epsilon: f64,
}

impl PlainRmsNorm {
    pub fn of(graph: &Graph, id: NodeId) -> Option<Self> {
        let [input, shape, gain, epsilon] = &graph.node(id).inputs[..] else { return None };
        let &[width] = shape.literal()?.as_ints()? else { return None };
        let is_float = |operand| graph.element_kind(operand) == Some(tch::Kind::Float);
        let fits =
            is_float(input) && is_float(gain) && gain.weight().is_some() && !graph.is_pinned(gain);
        let epsilon = epsilon.literal()?.as_number().filter(|epsilon| fits && *epsilon >= 0.0)?;
        Some(Self { input: input.clone(), gain: gain.clone(), width, epsilon })
    }
}
