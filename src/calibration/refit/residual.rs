//! The last layer of a residual branch can also make up for the error on the way around it.

use super::RefitLayer;
use crate::error::Result;
use crate::graph::{Graph, InPort, Layer, Norm};
use crate::ops::Kind;
use crate::weights::{along, select};
use tch::Tensor;

/// A filter whose BatchNorm has less than this share of the mean squared scale is as good as shut.
const LEAST_SQUARED_SCALE: f64 = 1e-4;

pub(super) struct ResidualSum {
    /// The sum's other input.
    pub skip: InPort,
    norm: Option<Norm>,
}

impl ResidualSum {
    /// The sum that the layer's output goes to, if both graphs have its other input ready by then.
    pub fn after(graph: &Graph, reference: &Graph, layer: &Layer) -> Option<Self> {
        let (mut last, norm) =
            graph.norm_after(layer).map_or((layer.node, None), |(node, norm)| (node, Some(norm)));
        let mut reader = graph.sole_reader(last)?;
        while matches!(graph.kind(reader.node), Kind::Dropout | Kind::Identity) {
            last = reader.node;
            reader = graph.sole_reader(last)?;
        }
        let skip = InPort { node: reader.node, index: 1usize.checked_sub(reader.index)? };
        let is_ready = |graph: &Graph| {
            let operand = graph.operand(skip);
            operand.value().is_some_and(|port| graph.precedes(port.node, layer.node))
                && !graph.is_pinned(operand)
        };
        (graph.is_plain_sum(skip.node) && is_ready(graph) && is_ready(reference))
            .then_some(Self { skip, norm })
    }

    /// The layer's `target`, plus what the other input has lost since the reference.
    pub fn make_up(
        &self,
        graph: &Graph,
        refit: &RefitLayer,
        target: Tensor,
        [true_skip, skip]: [Tensor; 2],
    ) -> Result<Tensor> {
        // The inputs of the sum may broadcast in another call than the example.
        if skip.size() != target.size() {
            return Ok(target);
        }
        let axis = refit.layer.channel_axis(target.dim());
        let mut lost = select(&true_skip, axis, &refit.filters)?.f_sub_(&skip)?;
        if let Some(norm) = &self.norm {
            let scale = norm.scale_and_shift(graph)?.0;
            let squares = scale.f_square()?;
            let floor =
                squares.f_mean(None)?.f_mul_scalar(LEAST_SQUARED_SCALE)?.f_add_scalar(1e-20)?;
            lost =
                lost.f_mul_(&along(&scale.f_div(&squares.f_add(&floor)?)?, axis, target.dim())?)?;
        }
        Ok(lost.f_add_(&target)?)
    }
}
