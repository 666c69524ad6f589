//! What an export still stores or computes in float, and why.

use crate::graph::{BlockId, Graph, NodeId};
use crate::ops::Kind;
use crate::plan::{Decision, Plan, Reason, Treatment};
use crate::summary::{FloatReason, LeftFloat};
use indexmap::IndexMap;
use std::collections::HashMap;

/// `graph` has the shapes of one call, and `plan` the export's kernels.
pub(crate) fn measure(graph: &Graph, bodies: &[BlockId], plan: &Plan) -> LeftFloat {
    let reports: HashMap<&str, _> =
        plan.layers.iter().map(|layer| (layer.name.as_str(), layer)).collect();
    let report = |id: NodeId| reports.get(graph.node(id).name.as_str());
    let reason = |id: NodeId| {
        Some(report(id)?.decisions.iter().rev().find_map(why_float).unwrap_or(Reason::NotInConfig))
    };
    let (mut shares, mut all_flops) = (IndexMap::<Reason, [i64; 2]>::new(), 0);
    let mut all_weights = 0;
    for (id, weight) in graph.weight_ids().map(|id| (id, graph.weight(id))) {
        let elements = weight.encoding.elements();
        let is_float = !weight.encoding.is_dense()
            || elements.is_floating_point()
            || elements.f_is_complex().unwrap_or(false);
        all_weights += weight.encoding.element_count();
        if is_float
            && weight.encoding.as_integer().is_none()
            && weight.encoding.stored_by().is_none()
            && !weight.clusters.holds()
        {
            let of_layer = graph.weight_readers(id).iter().find_map(|reader| reason(reader.node));
            let is_vector = weight.encoding.shape().iter().filter(|size| **size > 1).count() < 2;
            let why = match of_layer {
                _ if is_vector && weight.is_parameter => Reason::BiasOrNorm,
                Some(reason) if !is_vector => reason,
                _ if weight.is_parameter => Reason::NoLayer,
                _ => Reason::Constant,
            };
            shares.entry(why).or_default()[0] += weight.encoding.element_count();
        }
    }
    for id in bodies.iter().flat_map(|body| graph.nodes_under(*body)) {
        let Some(flops) = graph.node_flops(id).or_else(|| graph.product_flops(id)) else {
            continue;
        };
        all_flops += flops;
        if !report(id).is_some_and(|layer| layer.has_integer_kernel()) {
            let of_layer = reason(id).filter(|_| graph.kind(id) != Kind::Attention);
            let otherwise = match graph.node(id).inputs.iter().any(|input| input.weight().is_some())
            {
                true => Reason::NoIntegerKernel,
                false => Reason::ProductOfActivations,
            };
            shares.entry(of_layer.unwrap_or(otherwise)).or_default()[1] += flops;
        }
    }
    let share = |part: i64, whole: i64| part as f64 / whole.max(1) as f64;
    let mut reasons: Vec<FloatReason> = shares
        .into_iter()
        .map(|(reason, [weights, flops])| FloatReason {
            reason,
            weights: share(weights, all_weights),
            flops: share(flops, all_flops),
        })
        .collect();
    reasons.sort_by(|a, b| (b.weights + b.flops).total_cmp(&(a.weights + a.flops)));
    let total =
        |part: fn(&FloatReason) -> f64| reasons.iter().map(part).fold(0.0, |sum, part| sum + part);
    LeftFloat { weights: total(|part| part.weights), flops: total(|part| part.flops), reasons }
}

/// Nothing for a decision that is not about integers.
fn why_float(Decision { treatment, reason, .. }: &Decision) -> Option<Reason> {
    match treatment {
        Treatment::Groups { .. } | Treatment::EightBits(_) => Some(Reason::OnlyWeightQuantized),
        _ if *reason == Reason::HasIntegerKernel => Some(Reason::OnlySimulated),
        Treatment::WeightLeftFloat
        | Treatment::NotQuantized
        | Treatment::WeightQuantized
        | Treatment::WeightAndInputQuantized
        | Treatment::Restored(_) => Some(reason.clone()),
        _ => None,
    }
}
