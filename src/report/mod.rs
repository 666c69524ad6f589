//! Gathers the plain data that describes a candidate and its export, and judges the result.

mod blame;
pub(crate) mod layer_changes;
pub(crate) mod left_float;
mod outline;
mod verdict;

use crate::candidate::Candidate;
use crate::error::Result;
use crate::graph::{Graph, NodeId, Operand, OutPort, WeightId};
use crate::import::record_examples;
use crate::ops::Kind;
use crate::plan::{LayerReport, Plan, Reason, Restored, StoredAs, Treatment};
use crate::runtime::InsertionPoint;
use crate::summary::{Budget, Counts, Inspection, Repair};
use std::collections::{HashMap, HashSet};

pub(crate) fn inspection(candidate: &Candidate) -> Result<Inspection> {
    let graph = &candidate.graph;
    let body = candidate.prepared.method.body;
    let names = |ids: Vec<NodeId>| ids.into_iter().map(|id| graph.node(id).name.clone()).collect();
    let example =
        candidate.prepared.feeds.example().ok().map(|feed| feed.describe(feed.batch_of(0, 1)));
    let (plan, counts, _) = describe(candidate, graph)?;
    Ok(Inspection {
        model: candidate.prepared.name.clone(),
        class_name: graph.class_name.clone(),
        signature: candidate.prepared.method.signature.to_string(),
        example: example.transpose()?.unwrap_or_default(),
        file_bytes: candidate.prepared.file_bytes,
        nodes: graph.nodes().into_iter().filter(|id| !graph.node(*id).name.is_empty()).count(),
        counts,
        outline: outline::outline(graph, body, &plan),
        first_layers: names(graph.first_of(body, &Kind::WEIGHTED)),
        last_layers: names(graph.last_of(body, &Kind::WEIGHTED)),
        plan,
    })
}

/// `graph` is the candidate's own at any stage. It comes back with the shapes that were counted.
pub(crate) fn describe(candidate: &Candidate, graph: &Graph) -> Result<(Plan, Counts, Graph)> {
    let (graph, samples) = with_smallest_batch(candidate, graph)?;
    let others: HashMap<NodeId, WeightId> =
        graph.other_layers().iter().map(|layer| (layer.node, layer.weight)).collect();
    let layers = graph
        .nodes()
        .into_iter()
        .filter(|id| Kind::WEIGHTED.contains(&graph.kind(*id)) || others.contains_key(id));
    let report = |id: NodeId| {
        let weight = others
            .get(&id)
            .map(|weight| Operand::from(*weight))
            .or_else(|| graph.node(id).argument("weight").cloned());
        layer_report(&graph, id, weight.as_ref(), samples.unwrap_or(1))
    };
    let mut plan = Plan { layers: layers.map(report).collect::<Result<_>>()?, ..Plan::default() };
    candidate
        .all_algorithms()
        .for_each(|algorithm| algorithm.describe(&candidate.graph, &mut plan));
    let counts = Counts {
        parameters: graph.parameter_count(),
        filters: graph.filter_count(),
        sparsity: graph.sparsity(graph.nodes())?,
        flops: samples.map(|samples| {
            candidate.prepared.bodies().iter().map(|body| graph.flops(*body)).sum::<i64>() / samples
        }),
    };
    Ok((plan, counts, graph))
}

/// Enters the layers that a budget or a repair has restored, and takes out their quantizers.
pub(crate) fn note_restored(
    plan: &mut Plan,
    graph: &Graph,
    budget: Option<&Budget>,
    repair: Option<&Repair>,
) {
    let by_budget = budget.iter().flat_map(|budget| &budget.restored);
    let by_repair = repair.iter().flat_map(|repair| &repair.layers);
    let restored: Vec<(&String, &str, Restored)> = by_budget
        .map(|name| (name, "max_drop", Restored::Float))
        .chain(by_repair.map(|layer| (&layer.name, "repair", layer.precision)))
        .collect();
    if restored.is_empty() {
        return;
    }
    for (layer, cause, level) in restored {
        plan.decide(layer, cause, Treatment::Restored(level), Reason::Sensitive);
    }
    let names: HashSet<&str> =
        graph.nodes().into_iter().map(|id| graph.node(id).name.as_str()).collect();
    plan.quantizers.retain(|quantizer| match quantizer.points[0] {
        InsertionPoint::Weight(id) => graph.weight(id).encoding.as_quantized().is_some(),
        _ => names.contains(quantizer.name.as_str()),
    });
}

/// The graph with the shapes of one sample where the model takes that, and the batch size used.
fn with_smallest_batch(candidate: &Candidate, graph: &Graph) -> Result<(Graph, Option<i64>)> {
    let mut graph = graph.clone();
    let Ok(feed) = candidate.prepared.feeds.example() else { return Ok((graph, None)) };
    graph.clear_examples();
    record_examples(&mut graph, candidate.prepared.method.body, feed, 1)?;
    Ok((graph, Some(feed.batch_of(0, 1).size as i64)))
}

fn layer_report(
    graph: &Graph,
    id: NodeId,
    weight: Option<&Operand>,
    samples: i64,
) -> Result<LayerReport> {
    let node = graph.node(id);

    let stored_as = weight
        .and_then(|weight| weight.weight())
        .map_or(StoredAs::COMPUTED, |id| StoredAs::of(graph.weight(id)));
    let readers = graph.next_not_of(id, &[Kind::BatchNorm, Kind::FakeQuantize, Kind::Pack]);
    Ok(LayerReport {
        name: node.name.clone(),
        operator: node.kind().label(),
        weight_shape: weight.and_then(|weight| graph.shape(weight)),
        output_shape: graph.shape(&OutPort::first(id).into()),
        flops: graph.node_flops(id).map(|flops| flops / samples),
        stored_as,
        sparsity: graph.sparsity([id])?,
        read_by: readers.into_iter().map(|reader| graph.node(reader).label().to_owned()).collect(),
        kernel: None,
        decisions: Vec::new(),
        change: None,
        kept_filters: None,
        output_factors: None,
    })
}
