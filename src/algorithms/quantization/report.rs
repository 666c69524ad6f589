//! The quantizers, and what became of each layer, as plain data.

use super::format::Format;
use super::layers::Choice;
use super::{NAME, Quantization};
use crate::algorithms::input_scaling::sources;
use crate::graph::Graph;
use crate::plan::{Plan, QuantizerReport};
use crate::runtime::InsertionPoint;
use indexmap::IndexSet;
use petgraph::unionfind::UnionFind;

pub(super) fn describe(quantization: &Quantization, graph: &Graph, plan: &mut Plan) {
    for Choice { node, treatment, reason } in &quantization.choices {
        plan.decide(&graph.node(*node).name, NAME, treatment.clone(), reason.clone());
    }
    let report =
        |points: &[InsertionPoint], kind, format: Format, reason: &String, range| QuantizerReport {
            name: points[0].name(graph),
            kind,
            bits: format.bits,
            mode: format.mode.label(),
            per_channel: format.per_channel,
            reason: reason.clone(),
            range,
            group: 0,
            points: points.to_vec(),
        };
    for weight in &quantization.weights {
        let range = weight.grid.as_ref().and_then(|grid| grid.span().ok());
        plan.quantizers.push(report(
            &[InsertionPoint::Weight(weight.layer.weight)],
            "weight",
            weight.format,
            &weight.reason,
            range,
        ));
    }
    for activation in quantization.activations.iter().rev() {
        let kind = if activation.is_concat { "concat" } else { "activation" };
        let range = activation.affine.as_ref().map(|affine| affine.span);
        plan.quantizers.push(report(
            &activation.points,
            kind,
            activation.format,
            &activation.reason,
            range,
        ));
    }
    let reason = "a layer's input, with a scale for each token".to_owned();
    for tokens in &quantization.token_quantizers {
        plan.quantizers.push(report(&tokens.points(), "activation", tokens.format, &reason, None));
    }
    group(graph, plan);
}

/// Joins the quantizers of each layer's weight and input.
fn group(graph: &Graph, plan: &mut Plan) {
    let at_point = plan.quantizers_by_point();
    let mut groups = UnionFind::new(plan.quantizers.len());
    for layer in graph.nodes().into_iter().filter_map(|id| graph.layer(id)) {
        let mut path = [InsertionPoint::Input(layer.input())]
            .into_iter()
            .chain(sources(graph, layer.input()).map(InsertionPoint::Output));
        if let Some((input, weight)) = path
            .find_map(|point| at_point.get(&point))
            .zip(at_point.get(&InsertionPoint::Weight(layer.weight)))
        {
            groups.union(*input, *weight);
        }
    }
    let mut numbers = IndexSet::new();
    plan.quantizers
        .iter_mut()
        .enumerate()
        .for_each(|(at, quantizer)| quantizer.group = numbers.insert_full(groups.find(at)).0);
}
