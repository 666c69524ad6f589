//! What became of each layer's size, cost and output.

use super::Session;
use crate::encoding::select;
use crate::error::Result;
use crate::export;
use crate::graph::{Graph, NodeId, OutPort, WeightId};
use crate::metrics::Noise;
use crate::runtime::{Executor, Hooks, InsertionPoint};
use crate::summary::{LayerChange, LayerReport, Plan};
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use tch::Tensor;

/// `plan` is of the `stripped` graph, whose weights take these `bytes`, and `original` of the model.
pub(super) fn record(
    session: &Session,
    stripped: &Graph,
    bytes: &HashMap<WeightId, u64>,
    original: &Plan,
    plan: &mut Plan,
) -> Result<()> {
    let (reference, ratios) = (&session.reference, noise_ratios(session, stripped, plan)?);
    let size = |id| {
        let (values, _) = reference.weight(id).encoding.factors();
        (values.numel()
            * session
                .narrow_kind
                .or(values.f_kind().ok())
                .map_or(4, |kind| kind.elt_size_in_bytes())) as u64
    };
    let (after, before) = (
        bytes_by_layer(stripped, |id| bytes.get(&id).copied().unwrap_or(0)),
        bytes_by_layer(reference, size),
    );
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
    let (mut seen, mut bytes) = (HashSet::new(), HashMap::new());
    for layer in
        graph.nodes().into_iter().filter_map(|id| graph.layer(id)).chain(graph.other_layers())
    {
        *bytes.entry(graph.node(layer.node).name.as_str()).or_default() +=
            if seen.insert(layer.weight) { size(layer.weight) } else { 0 };
    }
    bytes
}

fn noise_ratios(session: &Session, stripped: &Graph, plan: &Plan) -> Result<HashMap<String, f64>> {
    // Both graphs have their BatchNorms folded, so that a layer's output means the same in each.
    let mut reference = session.reference.clone();
    export::simplify(&mut reference)?;
    let (wanted, ratios) = (RefCell::new(HashMap::new()), RefCell::new(HashMap::new()));
    watch_layers(session, &reference, plan, &|layer, axis, output| {
        let own = match (&layer.kept_filters, axis) {
            (Some(kept), Some(axis)) => select(output, axis, kept)?,
            _ => output.f_mul_scalar(1)?,
        };
        wanted.borrow_mut().insert(layer.name.clone(), own);
        Ok(())
    })?;
    watch_layers(session, stripped, plan, &|layer, _, output| {
        if let Some(wanted) =
            wanted.borrow().get(&layer.name).filter(|wanted| wanted.size() == output.size())
        {
            let mut noise = Noise::default();
            noise.add(wanted, output)?;
            ratios.borrow_mut().insert(layer.name.clone(), noise.decibels());
        }
        Ok(())
    })?;
    Ok(ratios.into_inner())
}

/// Takes a layer, the axis of its channels, and its output.
type Watcher<'a> = &'a dyn Fn(&LayerReport, Option<usize>, &Tensor) -> Result<()>;

fn watch_layers(session: &Session, graph: &Graph, plan: &Plan, watch: Watcher) -> Result<()> {
    let ids: HashMap<&str, NodeId> = graph
        .nodes_under(session.method.body)
        .into_iter()
        .map(|id| (graph.node(id).name.as_str(), id))
        .collect();
    let mut hooks = Hooks::default();
    for report in &plan.layers {
        let Some(&id) = ids.get(report.name.as_str()) else { continue };
        let with_outliers =
            ids.get(format!("{}{}/sum", report.name, Graph::OUTLIERS_SUFFIX).as_str());
        let (last, layer) = (with_outliers.copied().unwrap_or(id), graph.layer(id));
        hooks.watch(InsertionPoint::Output(OutPort::first(last)), move |output| {
            watch(report, layer.as_ref().map(|layer| layer.channel_axis(output.dim())), output)
        });
    }
    let feed = session.feeds.example()?;
    Executor::new(graph, session.method.body, session.device, &hooks)
        .run(feed.call(feed.batch_of(0, 1))?)
        .map(drop)
}
