//! What became of each layer's size, cost and output.

use crate::candidate::Candidate;
use crate::data::Feed;
use crate::error::Result;
use crate::export;
use crate::graph::{Graph, NodeId, OutPort, Purpose, WeightId};
use crate::libtorch::Value;
use crate::metrics::Noise;
use crate::plan::{LayerChange, LayerReport, Plan};
use crate::runtime::{Executor, Hooks, InsertionPoint};
use crate::weights::{along, select};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use tch::Tensor;

/// `plan` is of the `stripped` graph, whose weights take these `bytes`, and `original` of the model.
pub(crate) fn record(
    candidate: &Candidate,
    stripped: &Graph,
    bytes: &HashMap<WeightId, u64>,
    original: &Plan,
    plan: &mut Plan,
) -> Result<()> {
    let reference = &candidate.prepared.reference;
    let ratios = noise_ratios(
        candidate,
        stripped,
        plan,
        &candidate.prepared.feeds.evaluation()?.0.first(1),
    )?;
    let size = |id| {
        let values = reference.weight(id).encoding.elements();
        (values.numel()
            * candidate
                .prepared
                .narrow_kind
                .or(values.f_kind().ok())
                .map_or(4, |kind| kind.elt_size_in_bytes())) as u64
    };
    let after = bytes_by_layer(stripped, |id| bytes.get(&id).copied().unwrap_or(0));
    let before = bytes_by_layer(reference, size);
    let flops: HashMap<&str, _> =
        original.layers.iter().map(|layer| (layer.name.as_str(), layer.flops)).collect();
    for layer in &mut plan.layers {
        let name = layer.name.as_str();
        layer.change = Some(LayerChange {
            bytes: after.get(name).copied().unwrap_or(0),
            original_bytes: before.get(name).copied(),
            original_flops: flops.get(name).copied().flatten(),
            snr_db: ratios.get(name).copied(),
        });
    }
    Ok(())
}

fn bytes_by_layer(graph: &Graph, size: impl Fn(WeightId) -> u64) -> HashMap<&str, u64> {
    let mut seen = HashSet::new();
    let mut bytes = HashMap::new();
    for layer in
        graph.nodes().into_iter().filter_map(|id| graph.layer(id)).chain(graph.other_layers())
    {
        *bytes.entry(graph.node(layer.node).name.as_str()).or_default() +=
            if seen.insert(layer.weight) { size(layer.weight) } else { 0 };
    }
    bytes
}

/// The signal to noise of each layer's output, with the errors of all layers before it.
pub(crate) fn noise_ratios(
    candidate: &Candidate,
    stripped: &Graph,
    plan: &Plan,
    feed: &Feed,
) -> Result<HashMap<String, f64>> {
    // Both graphs have their BatchNorms folded, so that a layer's output means the same in each.
    let mut reference = candidate.prepared.reference.clone();
    export::simplify(&mut reference)?;
    let wanted = RefCell::new(HashMap::new());
    let noises = RefCell::new(HashMap::<String, Noise>::new());
    // One sample at a time, as every layer's output is kept.
    let feed = feed.clone().in_batches_of(1);
    for batch in feed.batches(usize::MAX) {
        watch_layers(candidate, &reference, plan, feed.call(batch)?, &|layer, axis, output| {
            let mut kept = match (&layer.kept_filters, axis) {
                (Some(filters), Some(axis)) => select(output, axis, filters)?,
                _ => output.f_mul_scalar(1)?,
            };
            if let Some((factors, axis)) = layer.output_factors.as_ref().zip(axis) {
                let factors = Tensor::f_from_slice(factors)?.f_to_device(kept.device())?;
                kept = kept.f_div(&along(&factors, axis, kept.dim())?)?;
            }
            wanted.borrow_mut().insert(layer.name.clone(), kept);
            Ok(())
        })?;
        watch_layers(candidate, stripped, plan, feed.call(batch)?, &|layer, _, output| {
            let all = wanted.borrow();
            let Some(wanted) = all.get(&layer.name).filter(|wanted| wanted.size() == output.size())
            else {
                return Ok(());
            };
            noises.borrow_mut().entry(layer.name.clone()).or_default().add(wanted, output)
        })?;
    }
    Ok(noises.into_inner().into_iter().map(|(name, noise)| (name, noise.decibels())).collect())
}

/// Takes a layer, the axis of its channels, and its output.
type SeeOutput<'a> = &'a dyn Fn(&LayerReport, Option<usize>, &Tensor) -> Result<()>;

fn watch_layers(
    candidate: &Candidate,
    graph: &Graph,
    plan: &Plan,
    arguments: Vec<Value>,
    watch: SeeOutput,
) -> Result<()> {
    let ids: HashMap<&str, NodeId> = graph
        .nodes_under(candidate.prepared.method.body)
        .into_iter()
        .map(|id| (graph.node(id).name.as_str(), id))
        .collect();
    let mut hooks = Hooks::default();
    for report in &plan.layers {
        let Some(&id) = ids.get(report.name.as_str()) else { continue };
        // The layer's own output can lack its tokens' scales and its outliers, in either order.
        let completions = [Purpose::TokenRescaling, Purpose::OutlierSum];
        let named = |purpose: &Purpose| ids.get(&*format!("{}{}", report.name, purpose.suffix()));
        let later = |a: NodeId, b: &NodeId| if graph.precedes(a, *b) { *b } else { a };
        let last = completions.iter().filter_map(named).fold(id, later);
        let layer = graph.layer(id);
        hooks.watch(InsertionPoint::Output(OutPort::first(last)), move |output| {
            watch(report, layer.as_ref().map(|layer| layer.channel_axis(output.dim())), output)
        });
    }
    Executor::new(graph, candidate.prepared.method.body, candidate.prepared.device, &hooks)
        .run(arguments)
        .map(drop)
}
