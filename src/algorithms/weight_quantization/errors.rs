//! How much harm rounding each weight to nearest would do.

use super::scheme::Scheme;
use crate::calibration::{Context, sensitivity};
use crate::error::Result;
use crate::graph::{Graph, Layer};
use crate::metrics::Noise;
use crate::weights::Encoding;
use tch::Tensor;

const MOST_SAMPLES: usize = 16;

/// For each layer under its scheme, the squared error in the model's output, or without data, the
/// relative one in its weight.
pub(super) fn measure(
    graph: &Graph,
    context: &Context,
    trials: &[(&Layer, Scheme)],
    samples: usize,
) -> Result<Vec<f64>> {
    let samples = samples.min(MOST_SAMPLES);
    context.measured_on(graph)?.get_or_measure(&(trials, samples), || {
        let mut rounded = Vec::new();
        context.progress.each("trying few bits", trials, |(layer, scheme)| -> Result<()> {
            let outcome = scheme.round(layer, graph.weight(layer.weight), None, false);
            let (quantized, _) = outcome.map_err(|error| error.at(&graph.node(layer.node).name))?;
            rounded.push(Encoding::Quantized(quantized));
            Ok(())
        })?;
        let layers: Vec<Layer> = trials.iter().map(|(layer, _)| Layer::clone(layer)).collect();
        let Some(feed) = context.calibration else {
            let exact = layers.iter().map(|layer| &graph.weight(layer.weight).encoding);
            return exact
                .zip(&rounded)
                .map(|(exact, rounded)| relative_error(exact, rounded))
                .collect();
        };
        let mut variant = |at: usize, input: &Tensor| {
            Ok(vec![sensitivity::output_with(graph, &layers[at], input, &rounded[at])?])
        };
        let each = sensitivity::measure(graph, context, feed, samples, &layers, &mut variant)?;
        Ok(each.iter().map(|errors| errors.iter().sum()).collect())
    })
}

/// The squared error of `rounded` over the squared norm of `exact`.
fn relative_error(exact: &Encoding, rounded: &Encoding) -> Result<f64> {
    let mut noise = Noise::default();
    for (exact, rounded) in exact.slices()?.iter().zip(rounded.slices()?) {
        noise.add(&exact.decode()?, &rounded.decode()?)?;
    }
    Ok(10f64.powf(-noise.decibels() / 10.0))
}
