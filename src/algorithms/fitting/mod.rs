//! Fitting a model layer by layer, front to back, on the inputs that each will really get.

mod driver;
mod patches;
mod statistics;

pub(crate) use driver::Driver;
pub(crate) use statistics::LayerStatistics;

use crate::error::Result;
use crate::graph::{Graph, Layer, Patch, Weight};
use tch::Tensor;

/// Gives the layer a bias of its own.
pub(crate) fn set_bias(
    graph: &Graph,
    patch: &mut Patch,
    layer: &Layer,
    bias: Tensor,
) -> Result<()> {
    let name = match layer.bias {
        Some(old) => graph.weight(old).name.clone(),
        None => format!("bias({})", graph.weight(layer.weight).name),
    };
    let bias = patch.add_weight(Weight::parameter(name, bias));
    patch.set_input(layer.bias_port(), bias);
    Ok(())
}
