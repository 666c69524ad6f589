//! Rounds the weights front to back, each layer on the inputs that it will really get.

use super::levels::Levels;
use super::options::{Options, Rounding};
use super::weights::WeightQuantizer;
use crate::algorithms::Context;
use crate::algorithms::fitting::{LayerStatistics, Measure, Pass, correct_bias, gptq};
use crate::encoding::Encoding;
use crate::error::Result;
use crate::graph::{Constraint, Graph, Layer, Weight};
use crate::runtime::Hooks;
use tch::Tensor;

/// In steps between levels.
const MAX_LEEWAY: f64 = 0.4;

/// `hooks` are the fitted activation quantizers.
pub(super) fn round_weights(
    quantizers: &mut [WeightQuantizer],
    graph: &mut Graph,
    hooks: &Hooks,
    options: &Options,
    context: &Context,
) -> Result<()> {
    let layers: Vec<Layer> = quantizers.iter().map(|quantizer| quantizer.layer.clone()).collect();
    let are_clustered = layers.iter().all(|layer| graph.weight(layer.weight).clusters.holds());
    let measure = match options.weight_rounding {
        Rounding::Gptq if !are_clustered => Measure::Covariances,
        _ if options.bias_correction => Measure::Means,
        _ => Measure::Nothing,
    };
    let samples =
        quantizers.iter().map(|quantizer| quantizer.range.num_init_samples).max().unwrap_or(1);
    Pass { stage: "rounding weights", context, hooks, measure, samples }.run(
        graph,
        &layers,
        |graph, at, statistics| {
            round_layer(&mut quantizers[at], graph, statistics, options, context.training.is_some())
        },
    )
}

fn round_layer(
    quantizer: &mut WeightQuantizer,
    graph: &mut Graph,
    statistics: Option<&LayerStatistics>,
    options: &Options,
    will_train: bool,
) -> Result<()> {
    let stored = graph.weight(quantizer.layer.weight);
    let rows = quantizer.layer.rows(&stored.encoding.decode()?)?;
    let (levels, codes) = choose_codes(quantizer, stored, &rows, statistics, options)?;
    let mut rounded = codes.f_mul(&levels.scale)?;
    let lost = rows.f_sub(&rounded)?;
    // Training starts from the nearest weights to the float ones that round to these codes.
    if will_train && !stored.clusters.holds() {
        let leeway = levels.scale.f_mul_scalar(MAX_LEEWAY)?;
        rounded = rounded.f_add(&lost.f_clamp_tensor(Some(&leeway.f_neg()?), Some(&leeway))?)?;
    }
    quantizer.levels = Some(levels);
    // The graph holds only the shadow of a weight whose clusters are being learned.
    if stored.clusters == Constraint::Live {
        return Ok(());
    }
    let layer = &quantizer.layer;
    graph.set_encoding(layer.weight, Encoding::Dense(layer.weight_from_rows(&rounded)?))?;
    correct_bias(graph, layer, statistics.filter(|_| options.bias_correction), &lost)
}

fn choose_codes(
    quantizer: &WeightQuantizer,
    stored: &Weight,
    rows: &Tensor,
    statistics: Option<&LayerStatistics>,
    options: &Options,
) -> Result<(Levels, Tensor)> {
    // Rounding to nearest keeps equal values equal.
    let Some(statistics) = statistics.filter(|own| own.rows() > 0.0 && !stored.clusters.holds())
    else {
        let levels = quantizer.choose_levels(rows, None)?;
        return levels.codes(rows).map(|codes| (levels, codes));
    };
    let mut covariance = statistics.covariance()?;
    if !options.bias_correction {
        // No bias will absorb the error along the mean input, so it counts too.
        let mean = statistics.input_mean()?;
        covariance = covariance.f_baddbmm_(&mean.f_transpose(1, 2)?, &mean)?;
    }
    let levels = quantizer.choose_levels(rows, Some(&covariance))?;
    let nearest = |steps: &Tensor, _| {
        Ok(steps.f_round()?.f_clamp_tensor_(Some(&levels.low), Some(&levels.high))?)
    };
    let codes = gptq::round(
        &rows.f_div(&levels.scale)?,
        covariance,
        statistics.rows(),
        stored.zeros.holds(),
        &nearest,
    )?;
    Ok((levels, codes))
}
