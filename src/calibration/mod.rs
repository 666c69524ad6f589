//! Measuring a model on its calibration data under one memory budget, and fitting weights to that.

mod blocks;
mod cache;
mod conjugate_gradients;
mod context;
mod covariance;
pub(crate) mod gptq;
mod learned_rounding;
mod least_squares;
mod memory;
mod pass;
mod patches;
mod refit;
pub(crate) mod rounding;
pub(crate) mod sensitivity;
mod spill;
mod statistics;
mod sums;
mod survey;
mod walk;

pub(crate) use cache::{Cache, GraphCache};
pub(crate) use conjugate_gradients::conjugate_gradients;
pub(crate) use context::Context;
pub(crate) use covariance::{Covariance, for_each_filter};
pub(crate) use learned_rounding::LearnedRounding;
pub(crate) use least_squares::{Regression, solve_masked};
pub(crate) use memory::{MemoryBudget, Reservation};
pub(crate) use pass::{Moments, Pass, correct_bias};
pub(crate) use refit::{Refit, RefitLayer, Remains};
pub(crate) use statistics::LayerStatistics;
pub(crate) use survey::{Survey, Watcher};
pub(crate) use walk::Walk;

use crate::error::{Error, Result};
use crate::graph::{Graph, NodeId, Patch, Weight};
use tch::Tensor;

const DAMPING_FLOOR: f64 = 0.1;

/// Adds to each layer's bias. The layer gets one of its own, as others may share the old one.
/// Its twins in other methods follow.
pub(crate) fn shift_biases(
    graph: &mut Graph,
    shifts: impl IntoIterator<Item = (NodeId, Tensor)>,
) -> Result<()> {
    for (id, shift) in shifts {
        let layer = graph.layer(id).ok_or_else(|| Error::internal("only a layer has a bias"))?;
        let name = match layer.bias {
            Some(old) => graph.weight(old).name.clone(),
            None => format!("bias({})", graph.weight(layer.weight).name),
        };
        let mut patch = Patch::before(graph, id);
        let bias = patch.add_weight(Weight::parameter(
            name,
            layer.bias_values(graph, shift.device())?.f_add(&shift)?,
        ));
        let twins = graph
            .twins(&layer)
            .unwrap_or_default()
            .into_iter()
            .filter(|twin| twin.bias == layer.bias);
        twins
            .chain([layer.clone()])
            .for_each(|user| patch.set_input(user.bias_port(), bias.clone()));
        graph.apply(patch)?;
    }
    Ok(())
}

/// What to add to the diagonal of a covariance, given that diagonal as `[groups, d]`.
///
/// A covariance from few rows has directions that only seem unused; damping distrusts them. It
/// follows each input's own variance, as channels differ widely in scale, plus `floor` times the
/// mean one.
pub(crate) fn damping(variances: &Tensor, rows: f64, floor: f64) -> Result<Tensor> {
    let variances = variances.f_abs()?;
    let share = 0.003 + 0.03 * variances.size()[1] as f64 / rows;
    let floor = variances.f_mean_dim(1, true, None)?.f_mul_scalar(floor)?.f_add_scalar(1e-17)?;
    Ok(variances.f_add(&floor)?.f_mul_scalar(share)?)
}

/// Adds `strength` times the usual damping to a covariance of `rows` patches, in place.
fn add_damping(covariance: &Tensor, rows: f64, strength: f64) -> Result<()> {
    let mut variances = covariance.f_diagonal(0, 1, 2)?;
    let added = damping(&variances, rows, DAMPING_FLOOR)?.f_mul_scalar(strength)?;
    drop(variances.f_add_(&added)?);
    Ok(())
}
