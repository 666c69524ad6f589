//! Rounds each weight by the statistics of its layer's inputs.

use super::options::{Options, Rounding};
use super::weights::WeightQuantizer;
use crate::calibration::rounding::mean_error;
use crate::calibration::{Context, LayerStatistics, Moments, Pass, Survey, shift_biases};
use crate::error::Result;
use crate::graph::{Constraint, Graph, Layer, Weight};
use crate::runtime::Hooks;
use crate::weights::{Encoding, Grid};
use tch::Tensor;

/// In steps between levels.
const MAX_LEEWAY: f64 = 0.4;

/// Where the layers' inputs are measured.
pub(super) enum LayerInputs<'a> {
    /// In the float graph.
    Surveyed(&'a Survey<'a>),
    /// Behind the rounded layers, and the activation quantizers that these hooks simulate.
    Rounded(&'a Hooks<'a>),
}

pub(super) fn samples(quantizers: &[WeightQuantizer]) -> usize {
    quantizers.iter().map(|quantizer| quantizer.range.num_init_samples).max().unwrap_or(1)
}

pub(super) fn round_weights(
    quantizers: &mut [WeightQuantizer],
    graph: &mut Graph,
    inputs: LayerInputs,
    options: &Options,
    context: &Context,
) -> Result<()> {
    let layers: Vec<Layer> = quantizers.iter().map(|quantizer| quantizer.layer.clone()).collect();
    let are_clustered = layers.iter().all(|layer| graph.weight(layer.weight).clusters.holds());
    let moments = match options.weight_rounding {
        Rounding::Gptq if !are_clustered => Moments::Covariances,
        _ if options.bias_correction => Moments::Means,
        _ => Moments::Nothing,
    };
    let pass = Pass {
        stage: "rounding weights",
        context,
        layers: &layers,
        moments,
        samples: samples(quantizers),
    };
    let mut fit = |graph: &mut Graph, at: usize, statistics: Option<&LayerStatistics>| {
        round_layer(&mut quantizers[at], graph, statistics, options, context.training.is_some())
    };
    match inputs {
        LayerInputs::Surveyed(survey) => pass.run_on_survey(graph, survey, &mut fit),
        LayerInputs::Rounded(hooks) => pass.run_in_order(graph, hooks, &mut fit),
    }
}

fn round_layer(
    quantizer: &mut WeightQuantizer,
    graph: &mut Graph,
    statistics: Option<&LayerStatistics>,
    options: &Options,
    will_train: bool,
) -> Result<()> {
    let stored = graph.weight(quantizer.layer.weight);
    // Rounding to nearest keeps equal values equal.
    let measured = statistics.filter(|_| !stored.clusters.holds());
    let mut covariance = measured.map(LayerStatistics::covariance).transpose()?.flatten();
    if let Some((covariance, measured)) = covariance.as_mut().zip(measured)
        && !options.bias_correction
    {
        // No bias will absorb the error along the mean input, so it counts too.
        covariance.add_mean(&measured.input_mean()?)?;
    }
    let (quantized, grid) = quantizer.round(stored, covariance)?;
    let grid = quantizer.grid.insert(grid);
    // The graph holds only the shadow of a weight whose clusters are being learned.
    if stored.clusters == Constraint::Live {
        return Ok(());
    }
    let layer = &quantizer.layer;
    let mut rounded = Encoding::Quantized(quantized);
    let shift = statistics
        .filter(|_| options.bias_correction)
        .map(|statistics| mean_error(layer, [&stored.encoding, &rounded], statistics, None));
    let shift = shift.transpose()?;
    if will_train {
        rounded = Encoding::Dense(shadow(layer, stored, &rounded.decode()?, grid)?);
    }
    graph.set_encoding(layer.weight, rounded)?;
    shift_biases(graph, statistics.map(|statistics| statistics.bias_owner(layer)).zip(shift))
}

/// Training starts from the nearest weights to the float ones that give the same codes.
fn shadow(layer: &Layer, exact: &Weight, rounded: &Tensor, grid: &Grid) -> Result<Tensor> {
    if exact.clusters.holds() {
        return Ok(rounded.shallow_clone());
    }
    let lost = layer.rows(&exact.encoding.decode()?.f_sub(rounded)?)?;
    let leeway = grid.scale.f_mul_scalar(MAX_LEEWAY)?;
    let kept = lost.f_clamp_tensor(Some(&leeway.f_neg()?), Some(&leeway))?;
    Ok(rounded.f_add(&layer.weight_from_rows(&kept)?)?)
}
