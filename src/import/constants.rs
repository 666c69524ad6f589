//! Stores weights that the model computes from other weights: a transpose, a cast, `weight_norm`.

use super::devices::Regions;
use super::fake_quantizers::codes_of;
use crate::error::Result;
use crate::graph::{Graph, InPort, NodeId, Operand, OutPort, Patch, Weight, WeightId};
use crate::libtorch::{Literal, Value};
use crate::ops::Kind;
use crate::runtime::Executor;
use crate::weights::{Encoding, TensorIdentity};
use indexmap::IndexSet;
use std::collections::{HashMap, HashSet};

/// The nodes whose results are the same in every run.
pub(super) struct StaticValues(HashSet<NodeId>);

impl StaticValues {
    pub fn find(graph: &Graph) -> Self {
        let mut found = Self(HashSet::new());
        for id in graph.nodes() {
            let node = graph.node(id);
            let is_repeatable = node.is_pure() && !node.op.is_random() && !node.inputs.is_empty();
            let is_written = node.outputs.iter().any(|output| output.pinned);
            if is_repeatable && !is_written && node.inputs.iter().all(|i| found.contains(graph, i))
            {
                found.0.insert(id);
            }
        }
        found
    }

    pub fn contains(&self, graph: &Graph, operand: &Operand) -> bool {
        !graph.is_pinned(operand) && operand.value().is_none_or(|port| self.0.contains(&port.node))
    }
}

/// Folds what layers and norms take as weights, and per-channel constants. Anything else that is
/// static stays computed, since it may be far larger than its sources. With `keeps_codes`, a
/// layer's weight that a fake quantizer gives is stored as its codes.
pub(super) fn fold(graph: &mut Graph, keeps_codes: bool) -> Result<()> {
    let statics = StaticValues::find(graph);
    let order: HashMap<NodeId, usize> = graph.nodes().into_iter().zip(0..).collect();
    let regions = Regions::find(graph);
    let mut stored: HashMap<String, WeightId> = HashMap::new();
    for id in graph.nodes().into_iter().filter(|id| !statics.0.contains(id)) {
        for port in graph.input_ports(id) {
            let operand = graph.operand(port);
            let is_due = statics.contains(graph, operand) && is_worth_storing(graph, port);
            // A stored tensor follows the model to any device.
            let source = operand.value().filter(|source| is_due && !regions.stays_on_cpu(*source));
            let Some(source) = source else { continue };
            let Some(mut derived) = derive(graph, source, &order)? else { continue };
            let is_layer = Kind::WEIGHTED.contains(&graph.kind(id))
                || matches!(graph.kind(id), Kind::BatchNorm | Kind::Norm | Kind::PRelu);
            if !is_layer && !is_vector(&derived.weight.encoding.shape()) {
                continue;
            }
            let encoding = &mut derived.weight.encoding;
            if keeps_codes && Kind::WEIGHTED.contains(&graph.kind(id)) && encoding.shape().len() > 1
            {
                let codes = codes_of(graph, graph.node(source.node), encoding.elements())?;
                codes.into_iter().for_each(|codes| *encoding = codes);
            }
            let mut patch = Patch::before(graph, id);
            // The same expression twice gives one weight, so shared layers stay shared.
            let known =
                stored.get(&derived.key).filter(|id| !graph.weight_readers(**id).is_empty());
            let weight = match derived.unchanged.or(known.copied()) {
                Some(existing) => existing.into(),
                None => patch.add_weight(derived.weight),
            };
            stored.extend(weight.weight().map(|id| (derived.key, id)));
            patch.set_input(port, weight);
            graph.apply(patch)?;
        }
    }
    Ok(())
}

fn is_worth_storing(graph: &Graph, port: InPort) -> bool {
    match graph.kind(port.node) {
        Kind::Embedding => port.index == 0,
        Kind::BatchNorm | Kind::Norm | Kind::PRelu => port.index > 0,
        kind if Kind::LAYERS.contains(&kind) => port.index > 0,
        Kind::Add | Kind::Subtract | Kind::Multiply | Kind::Divide | Kind::Elementwise => {
            // Without an example, the size shows only once it is computed.
            graph.shape(graph.operand(port)).is_none_or(|shape| is_vector(&shape))
        }
        _ => false,
    }
}

fn is_vector(shape: &[i64]) -> bool {
    shape.iter().filter(|size| **size > 1).count() == 1
}

struct Derived {
    weight: Weight,
    /// Spells out the whole computation.
    key: String,
    /// The source, if the computation turns out to return it as it is.
    unchanged: Option<WeightId>,
}

fn derive(
    graph: &Graph,
    target: OutPort,
    order: &HashMap<NodeId, usize>,
) -> Result<Option<Derived>> {
    let mut nodes = IndexSet::from([target.node]);
    let mut pending = vec![target.node];
    while let Some(id) = pending.pop() {
        let sources = graph.node(id).inputs.iter().filter_map(Operand::value);
        pending.extend(sources.map(|source| source.node).filter(|source| nodes.insert(*source)));
    }
    nodes.sort_by_key(|id| order[id]);

    let mut values = HashMap::new();
    let mut sources = Vec::new();
    let mut key = String::new();
    for &id in &nodes {
        key += graph.node(id).op.full_name();
        let mut inputs = Vec::new();
        for input in &graph.node(id).inputs {
            key += &match input.value() {
                Some(port) => {
                    format!(" {:?}.{}", nodes.get_index_of(&port.node), port.index)
                }
                None => format!(" {input:?}"),
            };
            inputs.push(match input {
                Operand::Value(port) => Value::clone(&values[port]),
                Operand::Literal(Literal::Device(_)) => Value::device(graph.device())?,
                Operand::Literal(literal) => literal.to_value()?,
                Operand::Weight(weight) => {
                    sources.push(*weight);
                    Value::from(&graph.weight(*weight).encoding.decode()?)
                }
            });
        }
        // What fails may lie in a branch that never runs.
        let Ok(results) = Executor::call(graph, id, inputs) else { return Ok(None) };
        values.extend(graph.output_ports(id).zip(results));
    }
    key += &target.index.to_string();

    let Some(tensor) = values.get(&target).and_then(Value::as_tensor) else { return Ok(None) };
    let identity = TensorIdentity::of(&tensor)?;
    let unchanged = sources.iter().copied().find(|id| match &graph.weight(*id).encoding {
        Encoding::Dense(source) => TensorIdentity::of(source).is_ok_and(|other| other == identity),
        _ => false,
    });
    let largest =
        sources.iter().map(|id| graph.weight(*id)).max_by_key(|w| w.encoding.element_count());
    let step = graph.node(target.node).op.name().rsplit("::").next().unwrap_or_default();
    let name = format!("{step}({})", largest.map_or("", |weight| &weight.name));
    let is_parameter = sources.iter().any(|id| graph.weight(*id).is_parameter);
    let weight = Weight { is_parameter, ..Weight::parameter(name, tensor.f_contiguous()?) };
    Ok(Some(Derived { weight, key, unchanged }))
}
