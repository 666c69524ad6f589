//! The forms that each weight could take.
//!
//! One backward pass measures what the noise of 8 bits in each weight does to the model's output. The
//! other roundings scale that by the noise that they leave in the layer.

use super::ranks::Spectrum;
use super::rounding::TriedForms;
use super::{InScope, WeightOffer};
use crate::algorithms::weight_compression::why_unsplittable;
use crate::calibration::rounding::{mean_error, to_eight_bits};
use crate::calibration::sensitivity::{self, output_errors, split_for_trials};
use crate::calibration::{Context, Covariance, LayerStatistics, Moments, Pass, Survey};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{Graph, Layer};
use crate::ops::Kind;
use crate::weights::{Encoding, along};
use serde_json::Value as Json;
use tch::Tensor;

const MEASURED_SAMPLES: usize = 128;
const GRADIENT_SAMPLES: usize = 128;

pub(crate) struct WeightRequest {
    pub layer: Layer,
    /// What the config has quantized it to, if it has.
    pub bits: Option<u32>,
}

/// The algorithm that the config has for integer weights.
pub(crate) enum Quantizer {
    None,
    Kernels,
    /// With the keys of its entry.
    WeightsOnly(Json),
}

/// What may be offered.
pub(crate) struct WeightMethods {
    pub quantizer: Quantizer,
    pub bits: bool,
    pub clusters: Option<InScope>,
    pub sparsity: Option<InScope>,
    pub rank: Option<InScope>,
}

/// What one walk over the data shows of a weight.
#[derive(Default)]
struct Measured {
    forms: Option<TriedForms>,
    /// Its errors are multiples of the probe's at first.
    offer: WeightOffer,
    /// The weight in 8 bits, and the mean output that this loses, which a bias makes up for.
    probe: Option<(Encoding, Option<Tensor>)>,
    spectrum: Option<Spectrum>,
}

/// One offer for each of the `requests`, which are in program order.
pub(crate) fn weights(
    requests: &[WeightRequest],
    methods: &WeightMethods,
    graph: &Graph,
    context: &Context,
    feed: &Feed,
) -> Result<Vec<WeightOffer>> {
    let [fitted, checked] = split_for_trials(graph, context, feed, requests.len());

    let layers: Vec<Layer> = requests.iter().map(|request| request.layer.clone()).collect();
    let mut all: Vec<Measured> = requests.iter().map(|_| Measured::default()).collect();
    let samples = MEASURED_SAMPLES;
    let walk =
        |stage, feed, visit: &mut dyn FnMut(usize, Option<&LayerStatistics>) -> Result<()>| {
            let survey = Survey {
                stage: "measuring layers",
                context,
                graph,
                feed,
                samples,
                watchers: Vec::new(),
            };
            let pass =
                Pass { stage, context, layers: &layers, moments: Moments::Covariances, samples };
            pass.run_on_survey(&mut graph.clone(), &survey, &mut |_, at, statistics| {
                visit(at, statistics)
            })
        };
    walk("trying weights", &fitted, &mut |at, statistics| {
        measure(graph, &requests[at], methods, statistics).map(|measured| all[at] = measured)
    })?;
    if all.iter().any(|measured| measured.forms.is_some()) {
        walk("checking weights", &checked, &mut |at, statistics| {
            let covariance = statistics.map(LayerStatistics::covariance).transpose()?.flatten();
            let offer = all[at]
                .forms
                .take()
                .map(|forms| forms.judge(covariance.and_then(Covariance::into_whole)));
            all[at].offer = offer.transpose()?.unwrap_or_default();
            Ok(())
        })?;
    }
    scale_by_probes(graph, context, feed, &layers, &mut all)?;

    let spectra = || all.iter().filter_map(|measured| measured.spectrum.as_ref());
    let trials: Vec<_> = spectra().map(|spectrum| spectrum.trial(graph, context)).collect();
    let errors = match trials.is_empty() {
        true => Vec::new(),
        false => output_errors(graph, context, &checked, "trying ranks", &trials)?,
    };
    drop(trials);
    let mut errors = errors.into_iter();
    let finish = |Measured { mut offer, spectrum, .. }| {
        if let Some((spectrum, error)) =
            spectrum.and_then(|spectrum| Some((spectrum, errors.next()?)))
        {
            offer.reductions.extend(spectrum.reductions(error));
        }
        offer
    };
    Ok(all.into_iter().map(finish).collect())
}

fn measure(
    graph: &Graph,
    request: &WeightRequest,
    methods: &WeightMethods,
    statistics: Option<&LayerStatistics>,
) -> Result<Measured> {
    let layer = &request.layer;
    let weight = graph.weight(layer.weight);
    let rows = layer.rows(&weight.encoding.decode()?)?;
    // An embedding has the statistics of the output layer that is tied to it.
    let own = statistics.filter(|_| layer.kind != Kind::Embedding);

    let mut measured = Measured::default();
    if methods.bits || methods.clusters.is_some() || methods.sparsity.is_some() {
        measured.forms = Some(TriedForms::new(graph, request, methods, &rows, statistics)?);
        let probe = Encoding::Quantized(to_eight_bits(layer, weight)?);
        let lost =
            own.map(|statistics| mean_error(layer, [&weight.encoding, &probe], statistics, None));
        let lost = lost.transpose()?;
        measured.probe = Some((probe, lost));
    }
    let may_split = weight.encoding.is_dense()
        && why_unsplittable(graph, layer).is_none()
        && methods.rank.as_ref().is_some_and(|scope| scope.has(&graph.node(layer.node).name));
    let covariance =
        own.filter(|_| may_split).map(LayerStatistics::covariance).transpose()?.flatten();
    let covariance = covariance.map(Covariance::into_damped).transpose()?.flatten();
    if let Some((root, statistics)) =
        covariance.and_then(|all| all.f_linalg_cholesky(false).ok()).zip(own)
    {
        let mean =
            statistics.mean_response(&rows)?.f_add(&layer.bias_values(graph, rows.device())?)?;
        measured.spectrum = Spectrum::new(layer, &rows, &root.f_squeeze_dim(0)?, mean)?;
    }
    Ok(measured)
}

/// Turns the offers' errors into those of the model's output.
fn scale_by_probes(
    graph: &Graph,
    context: &Context,
    feed: &Feed,
    layers: &[Layer],
    all: &mut [Measured],
) -> Result<()> {
    let mut users: Vec<(usize, Layer)> = Vec::new();
    for (at, layer) in layers.iter().enumerate().filter(|(at, _)| all[*at].probe.is_some()) {
        let readers = graph.weight_readers_under(layer.weight, context.body);
        let others = readers
            .filter(|reader| reader.node != layer.node)
            .filter_map(|reader| graph.layer(reader.node));
        users.extend([layer.clone()].into_iter().chain(others).map(|user| (at, user)));
    }
    let (owners, users): (Vec<usize>, Vec<Layer>) = users.into_iter().unzip();
    let mut variant = |at: usize, input: &Tensor| {
        let Some((probe, lost)) = &all[owners[at]].probe else { return Ok(Vec::new()) };
        let mut output = sensitivity::output_with(graph, &users[at], input, probe)?;
        if let Some(lost) = lost {
            output =
                output.f_add(&along(lost, users[at].channel_axis(output.dim()), output.dim())?)?;
        }
        Ok(vec![output])
    };
    let errors =
        sensitivity::measure(graph, context, feed, GRADIENT_SAMPLES, &users, &mut variant)?;
    let mut gains: Vec<Option<f64>> = vec![None; all.len()];
    for (owner, error) in
        owners.into_iter().zip(errors).filter_map(|(owner, errors)| Some((owner, *errors.first()?)))
    {
        *gains[owner].get_or_insert(0.0) +=
            error / feed.sample_count().min(GRADIENT_SAMPLES) as f64;
    }
    for (Measured { offer, probe, .. }, gain) in all.iter_mut().zip(gains) {
        *probe = None;
        // What no sample reaches cannot be judged, so it stays as it is.
        let Some(gain) = gain else {
            *offer = WeightOffer::default();
            continue;
        };
        offer.roundings.iter_mut().for_each(|rounding| rounding.error *= gain);
        offer.reductions.iter_mut().for_each(|(_, error)| *error *= gain);
    }
    Ok(())
}
