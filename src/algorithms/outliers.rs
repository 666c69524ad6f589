//! Takes a few huge input channels of a linear layer out of its rounding, into a thin float product.

use super::input_scaling::{scale_inputs, sources};
use crate::calibration::{Context, Survey, Watcher};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{Graph, InPort, Layer, Patch, Purpose, Weight};
use crate::ops::Kind;
use crate::runtime::InsertionPoint;
use crate::weights::Encoding;
use std::cell::RefCell;
use tch::Tensor;

const MAX_CHANNELS: i64 = 8;
/// The layer keeps at least this many channels for each that it loses.
const MIN_CHANNELS_KEPT: i64 = 64;
/// A norm's gain marks an outlier if it is this many times the median.
const OUTLIER_GAIN: f64 = 5.0;
/// Measured channels are split off if that narrows the input's range by this factor. There is one
/// tied layer, but there are many gates, and each product takes time.
const TIED_PEAK_RATIO: f64 = 1.5;
const GATED_PEAK_RATIO: f64 = 3.0;
/// Such peaks are in every sample.
const PEAK_SAMPLES: usize = 8;

/// The channels with the largest `sizes`, as many as are cheap to take out.
pub(super) fn largest(sizes: &Tensor) -> Result<Tensor> {
    Ok(sizes.f_topk(MAX_CHANNELS.min(sizes.size()[0] / MIN_CHANNELS_KEPT), 0, true, false)?.1)
}

/// Adds the product of these `channels` and their columns to the layer's output. The caller must
/// then drop them from its input.
pub(super) fn split_off(graph: &mut Graph, layer: &Layer, channels: &Tensor) -> Result<()> {
    let name = &graph.node(layer.node).name;
    let mut patch = Patch::before(graph, layer.node);
    let pick = |slice: &Encoding| Ok(slice.decode()?.f_index_select(1, channels)?);
    let slices = graph.weight(layer.weight).encoding.slices()?;
    let columns = Tensor::f_cat(&slices.iter().map(pick).collect::<Result<Vec<_>>>()?, 0)?
        .f_tr()?
        .f_contiguous()?;
    let [channels, columns] = [channels.shallow_clone(), columns].map(|tensor| {
        patch.add_weight(Weight::constant(
            format!("{name}{}", Purpose::OutlierProduct.suffix()),
            tensor,
        ))
    });
    let picked = patch.call(
        "aten::index_select",
        [graph.operand(layer.input()).clone(), (-1).into(), channels],
    )?;
    patch.move_after(graph, layer.node);
    let product =
        patch.call_for(Purpose::OutlierProduct, name, "aten::matmul", [picked, columns])?;
    let sum = patch.call_for(
        Purpose::OutlierSum,
        name,
        "aten::add.Tensor",
        [layer.output().into(), product],
    )?;
    patch.replace(layer.output(), sum);
    graph.apply(patch)
}

/// An output layer that is tied to an embedding cannot have its columns scaled, and the norm before
/// it often has a few huge gains. Those show without any data.
pub(super) fn split_off_at_tied_layers(graph: &mut Graph, embeddings: &[Layer]) -> Result<()> {
    let tied = embeddings
        .iter()
        .filter(|layer| layer.kind == Kind::Embedding)
        .flat_map(|layer| graph.weight_readers(layer.weight));
    let layers: Vec<Layer> = tied
        .filter_map(|reader| graph.layer(reader.node))
        .filter(|layer| layer.kind == Kind::Linear)
        .collect();
    for layer in layers {
        let Some(gains) = norm_gains(graph, &layer) else { continue };
        let gains = gains.f_abs()?;
        let channels = largest(&gains)?;
        let is_outlier = gains
            .f_index_select(0, &channels)?
            .f_gt_tensor(&gains.f_median()?.f_mul_scalar(OUTLIER_GAIN)?)?;
        let channels = channels.f_masked_select(&is_outlier)?;
        if channels.numel() > 0 {
            split_off(graph, &layer, &channels)?;
            scale_inputs(graph, &[layer], &gains.f_ones_like()?.f_index_fill_(0, &channels, 0)?)?;
        }
    }
    Ok(())
}

/// Of the `layers` whose inputs will be quantized, those that equalising cannot help: a tied output
/// layer, and one after a gate. A language model's first token has a few values there that are
/// thousands of times the others, and all later tokens attend to it.
pub(super) fn split_off_peaks(
    graph: &mut Graph,
    context: &Context,
    feed: &Feed,
    layers: &[Layer],
) -> Result<()> {
    let least_ratio = |layer: &Layer| {
        let source = graph.node(sources(graph, layer.input()).last()?.node);
        let is_gate = source.kind() == Kind::Multiply
            && source.inputs.iter().all(|factor| factor.value().is_some());
        let mut users = graph.weight_readers(layer.weight).iter();
        let is_tied = users.any(|user| graph.kind(user.node) == Kind::Embedding);
        let fits = layer.kind == Kind::Linear
            && layer.shape[1] >= MIN_CHANNELS_KEPT
            && graph.block_of(layer.node) == context.body
            && graph.weight(layer.weight).encoding.is_dense()
            && !graph.is_pinned(graph.operand(layer.input()));
        let is_gated = is_gate && graph.twins(layer).is_some_and(|twins| twins.is_empty());
        (fits && (is_tied || is_gated)).then_some(if is_tied {
            TIED_PEAK_RATIO
        } else {
            GATED_PEAK_RATIO
        })
    };
    let sites: Vec<(&Layer, f64)> =
        layers.iter().filter_map(|layer| Some((layer, least_ratio(layer)?))).collect();
    let ports: Vec<InPort> = sites.iter().map(|(layer, _)| layer.input()).collect();
    for ((layer, ratio), peaks) in
        sites.into_iter().zip(channel_peaks(graph, context, feed, &ports)?)
    {
        let peaks = Tensor::f_from_slice(&peaks)?.f_to_device(context.device)?;
        if peaks.numel() == 0 {
            continue;
        }
        let channels = largest(&peaks)?;
        let kept = peaks.f_ones_like()?.f_index_fill_(0, &channels, 0)?;
        let greatest = |values: &Tensor| values.f_max()?.f_double_value(&[]);
        if greatest(&peaks)? > ratio * greatest(&peaks.f_mul(&kept)?)? {
            split_off(graph, layer, &channels)?;
            scale_inputs(graph, std::slice::from_ref(layer), &kept)?;
        }
    }
    Ok(())
}

/// For each port, the greatest magnitude in each channel. Empty if no sample gets there.
fn channel_peaks(
    graph: &Graph,
    context: &Context,
    feed: &Feed,
    ports: &[InPort],
) -> Result<Vec<Vec<f32>>> {
    if ports.is_empty() {
        return Ok(Vec::new());
    }
    context.measured_on(graph)?.get_or_measure(&("peaks", ports), || {
        let peaks: Vec<RefCell<Vec<f32>>> = ports.iter().map(|_| RefCell::default()).collect();
        let watchers = ports.iter().zip(&peaks).map(|(port, peaks)| {
            Watcher::of_all_samples(InsertionPoint::Input(*port), move |input| {
                if input.numel() > 0 {
                    let found =
                        input.f_abs()?.f_unsqueeze(0)?.f_flatten(0, -2)?.f_amax(0, false)?;
                    let mut found = Vec::<f32>::try_from(found.f_to_device(tch::Device::Cpu)?)?;
                    found.iter_mut().zip(peaks.take()).for_each(|(new, old)| *new = new.max(old));
                    peaks.replace(found);
                }
                Ok(())
            })
        });
        let watchers = watchers.collect();
        Survey { stage: "finding outliers", context, graph, feed, samples: PEAK_SAMPLES, watchers }
            .run()?;
        Ok(peaks.into_iter().map(RefCell::into_inner).collect())
    })
}

fn norm_gains(graph: &Graph, layer: &Layer) -> Option<Tensor> {
    let mut path = sources(graph, layer.input()).map(|source| graph.node(source.node));
    let norm = path.find(|node| matches!(node.kind(), Kind::Norm | Kind::Multiply))?;
    let gains = graph.weight(norm.inputs.iter().find_map(|input| input.weight())?);
    let is_plain = graph.weight(layer.weight).encoding.is_dense()
        && !graph.is_pinned(graph.operand(layer.input()));
    (is_plain && gains.encoding.shape() == layer.shape[1..])
        .then(|| gains.encoding.decode().ok())?
}
