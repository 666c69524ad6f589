//! Rounds the weights front to back, each layer on the inputs that it will really get.

use super::gptq;
use super::options::{Options, Rounding};
use super::weights::WeightQuantizer;
use crate::algorithms::Context;
use crate::algorithms::fitting::{Driver, LayerStatistics, shift_biases};
use crate::encoding::Encoding;
use crate::error::Result;
use crate::graph::{Graph, Layer, Patch};
use crate::runtime::Hooks;

const MIN_ROWS: i64 = 8192;
const ROWS_PER_INPUT: i64 = 4;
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
    let uses_gptq = options.weight_rounding == Rounding::Gptq;
    let feed = context.calibration.filter(|_| uses_gptq || options.bias_correction);
    let driven: Vec<_> = quantizers
        .iter()
        .map(|q| &q.layer)
        .filter(|l| can_fit(graph, l, context))
        .map(|l| l.node)
        .collect();
    let samples =
        quantizers.iter().map(|quantizer| quantizer.range.num_init_samples).max().unwrap_or(1);
    let mut driver =
        feed.map(|feed| Driver::new(context, graph, feed, samples, &driven)).transpose()?;

    // The others come first, as a driven layer's input may depend on any of them.
    let mut ordered: Vec<_> = quantizers.iter_mut().collect();
    ordered.sort_by_key(|quantizer| driven.contains(&quantizer.layer.node));
    context.progress.each("rounding weights", ordered, |quantizer| {
        let layer = &quantizer.layer;
        let rows =
            if uses_gptq { MIN_ROWS.max(ROWS_PER_INPUT * layer.inputs_per_filter()) } else { 0 };
        let name = graph.node(layer.node).name.clone();
        let gather = |driver: &mut Driver| -> Result<LayerStatistics> {
            let mut statistics =
                LayerStatistics::new(layer, rows, driver.batches_at(layer.node), context.seed);
            driver.visit(graph, hooks, layer.input(), |input, _| statistics.add(input, None))?;
            Ok(statistics)
        };
        let statistics =
            driver.as_mut().filter(|_| driven.contains(&layer.node)).map(gather).transpose()?;
        round_layer(quantizer, graph, statistics, options, context.training.is_some())
            .map_err(|error| error.at(&name))
    })
}

/// A shared weight is rounded to nearest: fitting it to one use would harm the others.
fn can_fit(graph: &Graph, layer: &Layer, context: &Context) -> bool {
    layer.kernel_family().is_some()
        && graph.block_of(layer.node) == context.body
        && graph.weight_readers(layer.weight).len() == 1
}

fn round_layer(
    quantizer: &mut WeightQuantizer,
    graph: &mut Graph,
    statistics: Option<LayerStatistics>,
    options: &Options,
    will_train: bool,
) -> Result<()> {
    let (layer, stored) = (&quantizer.layer, graph.weight(quantizer.layer.weight));
    let rows = quantizer.rows(&stored.encoding.decode()?)?;
    let (levels, codes) = match statistics.as_ref().filter(|statistics| statistics.rows() > 0.0) {
        Some(statistics) => {
            let mut covariance = statistics.covariance()?;
            if !options.bias_correction {
                // No bias will absorb the error along the mean input, so it counts too.
                let mean = statistics.input_mean()?;
                covariance = covariance.f_baddbmm_(&mean.f_transpose(1, 2)?, &mean)?;
            }
            let levels = quantizer.choose_levels(&rows, Some(covariance.f_diagonal(0, 1, 2)?))?;
            let codes =
                gptq::round(&rows, &levels, covariance, statistics.rows(), stored.keeps_zeros)?;
            (levels, codes)
        }
        None => {
            let levels = quantizer.choose_levels(&rows, None)?;
            let codes = levels.codes(&rows)?;
            (levels, codes)
        }
    };
    let rounded = quantizer.weight_from_rows(&codes.f_mul(&levels.scale)?)?;
    // Only this layer's own error is taken out. Matching the float model's means as well would
    // spread the errors of a few active positions over all, and that grows from layer to layer.
    let lost = stored.encoding.decode()?.f_sub(&rounded)?;
    let shift = statistics
        .filter(|_| options.bias_correction)
        .map(|s| s.mean_response(&lost))
        .transpose()?;
    let mut patch = Patch::before(graph, layer.node);
    // Training starts from the nearest weights to the float ones that round to these codes.
    let leeway = levels.scale.f_mul_scalar(if will_train { MAX_LEEWAY } else { 0.0 })?;
    let offsets = quantizer.rows(&lost)?.f_clamp_tensor(Some(&leeway.f_neg()?), Some(&leeway))?;
    let kept = rounded.f_add(&quantizer.weight_from_rows(&offsets)?)?;
    patch.set_weight(layer.weight, stored.with_encoding(Encoding::Dense(kept)));
    graph.apply(patch)?;
    quantizer.levels = Some(levels);
    shift_biases(graph, shift.map(|shift| (quantizer.layer.node, shift)))
}
