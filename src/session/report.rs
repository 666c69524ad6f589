//! Gathers the plain data that describes a session's graphs.

use super::Session;
use crate::error::Result;
use crate::graph::Weight;
use crate::graph::{Graph, NodeId, OutPort};
use crate::import::record_examples;
use crate::libtorch::Signature;
use crate::ops::Kind;
use crate::summary::{Counts, Inspection, LayerReport, Plan};

pub(super) fn inspection(session: &Session) -> Result<Inspection> {
    let (graph, body) = (&session.graph, session.method.body);
    let names = |ids: Vec<NodeId>| ids.into_iter().map(|id| graph.node(id).name.clone()).collect();
    let example = session.feeds.example().ok().map(|feed| feed.describe(feed.batch_of(0, 1)));
    Ok(Inspection {
        model: session.name.clone(),
        class_name: graph.class_name.clone(),
        signature: spell(&session.method.signature),
        example: example.transpose()?.unwrap_or_default(),
        file_bytes: session.file_bytes,
        nodes: graph.nodes().into_iter().filter(|id| !graph.node(*id).name.is_empty()).count(),
        counts: counts(session, graph)?,
        first_layers: names(graph.first_of(body, &Kind::WEIGHTED)),
        last_layers: names(graph.last_of(body, &Kind::WEIGHTED)),
        plan: plan(session, graph)?,
    })
}

pub(super) fn counts(session: &Session, graph: &Graph) -> Result<Counts> {
    let (graph, samples) = with_smallest_batch(session, graph)?;
    Ok(Counts {
        parameters: graph.parameter_count(),
        filters: graph.filter_count(),
        sparsity: graph.sparsity(graph.nodes())?,
        flops: samples.map(|samples| graph.flops(session.method.body) / samples),
    })
}

/// `graph` is the session's own, before or after stripping.
pub(super) fn plan(session: &Session, graph: &Graph) -> Result<Plan> {
    let (graph, samples) = with_smallest_batch(session, graph)?;
    let layers = graph.nodes().into_iter().filter(|id| Kind::WEIGHTED.contains(&graph.kind(*id)));
    let layers =
        layers.map(|id| layer_report(&graph, id, samples.unwrap_or(1))).collect::<Result<_>>()?;
    let mut plan = Plan { layers, ..Plan::default() };
    session.algorithms.iter().for_each(|algorithm| algorithm.describe(&session.graph, &mut plan));
    Ok(plan)
}

/// The graph with the shapes of one sample where the model takes that, and the batch size used.
fn with_smallest_batch(session: &Session, graph: &Graph) -> Result<(Graph, Option<i64>)> {
    let mut graph = graph.clone();
    let Ok(feed) = session.feeds.example() else { return Ok((graph, None)) };
    record_examples(&mut graph, session.method.body, feed, 1)?;
    Ok((graph, Some(feed.batch_of(0, 1).size as i64)))
}

fn layer_report(graph: &Graph, id: NodeId, samples: i64) -> Result<LayerReport> {
    let node = graph.node(id);
    let weight = node.argument("weight");
    let stored_as = weight
        .and_then(|weight| weight.weight())
        .map_or("computed".to_owned(), |id| stored_as(graph.weight(id)));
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
    })
}

fn spell(signature: &Signature) -> String {
    let arguments: Vec<String> =
        signature.arguments.iter().map(|a| format!("{}: {}", a.name, a.ty)).collect();
    format!("{}({}) -> {}", signature.name, arguments.join(", "), signature.result)
}

fn stored_as(weight: &Weight) -> String {
    let numbers = match (weight.encoding.as_integer(), weight.encoding.origin()) {
        (Some(integer), _) => format!("int{}", integer.bits),
        (_, Some(origin)) => origin.algorithm.clone(),
        _ => "float".to_owned(),
    };
    let notes = [(weight.clusters, ", clustered"), (weight.zeros, ", sparse")];
    notes
        .into_iter()
        .filter(|(constraint, _)| constraint.holds())
        .fold(numbers, |text, (_, note)| text + note)
}
