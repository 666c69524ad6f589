//! How much an error in one layer changes the model's output.

mod changes;
mod gradients;
mod signed_sum;

pub(crate) use changes::{Change, affordable_samples, output_errors, split_for_trials};
pub(crate) use gradients::{Probed, Prober};

use crate::calibration::Context;
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{Graph, Layer, Operand};
use crate::libtorch::Value;
use crate::runtime::{Executor, Hooks, InsertionPoint, call_linear};
use crate::weights::Encoding;
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use tch::{Kind, Tensor};

/// A run keeps every layer's input, output and gradient.
const BATCH_SIZE: usize = 2;

/// From a position among the layers and that layer's input, to the outputs of its variants. A weight
/// that belongs to no layer stands for both.
pub(crate) type Variants<'a> = &'a mut dyn FnMut(usize, &Tensor) -> Result<Vec<Tensor>>;

/// For each of `layers` and each of its variants, the squared change in the model's output that
/// the variant alone causes, to first order. That is the Gauss-Newton form of the Hessian. A layer
/// that the data does not reach has no entries.
pub(crate) fn measure(
    graph: &Graph,
    context: &Context,
    feed: &Feed,
    samples: usize,
    layers: &[Layer],
    variants: Variants,
) -> Result<Vec<Vec<f64>>> {
    if layers.is_empty() {
        return Ok(Vec::new());
    }
    let outputs: BTreeSet<_> = layers.iter().map(|layer| ends_of(layer)[1]).collect();
    let inputs: Vec<_> = layers.iter().map(|layer| ends_of(layer)[0]).collect();
    let feed = feed.clone().in_batches_of(BATCH_SIZE.min(context.most_samples_per_call));
    let mut prober = Some(Prober::new(graph, context, &feed)?);
    let mut totals = vec![Vec::new(); layers.len()];
    context.progress.each("ranking layers", feed.batches(samples), |batch| -> Result<()> {
        let mut effects = vec![Vec::new(); layers.len()];
        let mut visit = |probed: HashMap<InsertionPoint, Probed>| {
            for (at, layer) in layers.iter().enumerate() {
                let output = probed.get(&ends_of(layer)[1]);
                let Some((input, output)) = probed.get(&inputs[at]).zip(output) else { continue };
                if output.value.numel() == 0 {
                    continue;
                }
                let changed = variants(at, &input.value)?.into_iter();
                effects[at] = changed
                    .map(|changed| effect(output, &changed.f_sub(&output.value)?))
                    .collect::<Result<_>>()?;
            }
            Ok(())
        };
        let attempt =
            prober.as_mut().map(|prober| prober.run(&outputs, &inputs, &feed, batch, &mut visit));
        if let Some(Err(cause)) = &attempt {
            tracing::info!("layers are ranked by their own errors, and not the output's: {cause}");
            prober = None;
        }
        if prober.is_none() {
            visit(watch(graph, context, outputs.iter().chain(&inputs), feed.call(batch)?)?)?;
        }
        for (totals, effects) in totals.iter_mut().zip(effects) {
            totals.resize(totals.len().max(effects.len()), 0.0);
            totals.iter_mut().zip(effects).for_each(|(total, effect)| *total += effect);
        }
        Ok(())
    })?;
    Ok(totals)
}

fn ends_of(layer: &Layer) -> [InsertionPoint; 2] {
    match layer.is_other() {
        true => [InsertionPoint::Weight(layer.weight); 2],
        false => [InsertionPoint::Input(layer.input()), InsertionPoint::Output(layer.output())],
    }
}

/// What [`Variants`] gives for `layer` with this `weight`.
pub(crate) fn output_with(
    graph: &Graph,
    layer: &Layer,
    input: &Tensor,
    weight: &Encoding,
) -> Result<Tensor> {
    match layer.is_other() {
        true => weight.decode(),
        false => call_with(graph, layer.node, (layer.input().index, input), Some(weight)),
    }
}

/// What `node` gives for the `input` at this port, with `weight` in place of a layer's own.
pub(crate) fn call_with(
    graph: &Graph,
    node: crate::graph::NodeId,
    input: (usize, &Tensor),
    weight: Option<&Encoding>,
) -> Result<Tensor> {
    if let Some(layer) = graph.layer(node).filter(|layer| layer.kind == crate::ops::Kind::Linear) {
        let bias = layer.bias.map(|bias| graph.weight(bias).encoding.decode()).transpose()?;
        return call_linear(weight.unwrap_or(&graph.weight(layer.weight).encoding), input.1, bias);
    }
    let read = |(index, operand): (usize, &Operand)| match (operand, weight) {
        _ if index == input.0 => Ok(input.1.into()),
        (_, Some(weight)) if index < 2 => Ok(Value::from(&weight.decode()?)),
        (Operand::Weight(id), _) => Ok(Value::from(&graph.weight(*id).encoding.decode()?)),
        (Operand::Literal(literal), _) => literal.to_value(),
        (Operand::Value(_), _) => Err(crate::Error::Model(format!(
            "{} computes its settings as it runs",
            graph.node(node).label()
        ))),
    };
    let inputs = graph.node(node).inputs.iter().enumerate().map(read).collect::<Result<_>>()?;
    Executor::call(graph, node, inputs)?.remove(0).tensor()
}

fn effect(output: &Probed, error: &Tensor) -> Result<f64> {
    let energy = |values: &Tensor| values.f_square()?.f_sum(Kind::Double)?.f_double_value(&[]);
    if !output.gradient.defined() {
        return Ok(energy(error)? / energy(&output.value)?.max(1e-30));
    }
    // Errors at the positions of one sample can add up, so they are summed before squaring.
    let each = error.f_mul(&output.gradient)?.f_unsqueeze(-1)?.f_flatten(1, -1)?;
    Ok(energy(&each.f_sum_dim_intlist(1, false, None)?)?)
}

fn watch<'a>(
    graph: &Graph,
    context: &Context,
    points: impl Iterator<Item = &'a InsertionPoint>,
    arguments: Vec<Value>,
) -> Result<HashMap<InsertionPoint, Probed>> {
    let seen = RefCell::new(HashMap::new());
    let mut hooks = Hooks::default();
    for point in points {
        hooks.watch(*point, |tensor| {
            seen.borrow_mut()
                .insert(*point, Probed { value: tensor.f_alias_copy()?, gradient: Tensor::new() });
            Ok(())
        });
    }
    Executor::new(graph, context.body, context.device, &hooks).run(arguments)?;
    Ok(seen.take())
}
