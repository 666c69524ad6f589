//! Whether a model normalises its own images, from what its first layer gets.

use crate::data::PixelRange;
use crate::error::{Error, Result};
use crate::graph::{Graph, InPort, Method};
use crate::libtorch::{Type, Value};
use crate::ops::Kind;
use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::Cell;
use tch::{Device, Tensor};

/// The layers of the method in order. They need not have been normalised.
fn layers(graph: &Graph, method: &Method) -> impl Iterator<Item = crate::graph::NodeId> {
    let is_layer = |id: &_| {
        Kind::LAYERS.contains(&graph.kind(*id))
            || graph.node(*id).op.name().ends_with("convolution")
    };
    graph.nodes_under(method.body).into_iter().filter(move |id| is_layer(id))
}

pub(crate) fn takes_grey(graph: &Graph, method: &Method) -> bool {
    let weight = layers(graph, method)
        .next()
        .map(|id| graph.node(id))
        .filter(|node| node.literal("groups").is_some_and(|groups| groups.as_int() == Some(1)));
    weight
        .and_then(|node| graph.shape(&node.inputs[1]))
        .is_some_and(|shape| shape.get(1) == Some(&1))
}

/// `shape` is that of one image, with its channels first.
pub(crate) fn raw_pixels(
    graph: &Graph,
    method: &Method,
    shape: [i64; 3],
    options: (tch::Kind, Device),
) -> Option<PixelRange> {
    let reach_as = |kind: tch::Kind, white: f64| {
        let mut image = Tensor::f_zeros([&[2], &shape[..]].concat(), (kind, options.1)).ok()?;
        drop(image.f_narrow(2, 0, shape[1] / 2).ok()?.f_fill_(white).ok()?);
        first_input(graph, method, &image, options.1).or_else(|| {
            image = image.f_movedim(1, 3).ok()?;
            first_input(graph, method, &image, options.1)
        })
    };
    let reach = |white: f64| reach_as(options.0, white);
    let Some((low, high)) = reach(1.0) else {
        return reach_as(tch::Kind::Uint8, 255.0).map(|_| PixelRange::Uint8);
    };
    let is_untouched = low.abs() < 1e-3 && (high - 1.0).abs() < 1e-3;
    // Inception's `transform_input` fits neither: it takes images that are normalised already.
    match reach(255.0)? {
        _ if is_untouched => None,
        _ if low <= 0.0 && high > 0.0 && high - low > 0.9 => Some(PixelRange::Unit),
        (low, high) if low <= 0.0 && high > 0.0 && (high - low < 20.0 || low < -50.0) => {
            Some(PixelRange::Byte)
        }
        _ => None,
    }
}

/// The least and the greatest value that reach the first layer.
fn first_input(
    graph: &Graph,
    method: &Method,
    images: &Tensor,
    device: Device,
) -> Option<(f64, f64)> {
    let seen = Cell::new(None);
    let mut hooks = Hooks::default();
    for layer in layers(graph, method) {
        hooks.watch(InsertionPoint::Input(InPort::first(layer)), |input| {
            seen.set(Some((
                input.f_min()?.f_double_value(&[])?,
                input.f_max()?.f_double_value(&[])?,
            )));
            Err(Error::internal("the rest of the run is not needed"))
        });
    }
    let argument = |argument: &crate::libtorch::Argument| -> Result<Value> {
        match (&argument.default, &argument.ty) {
            (Some(default), _) => default.to_value(),
            (_, Type::List(_)) => Value::container(
                &argument.ty,
                images.f_unbind_copy(0)?.iter().map(Value::from).collect(),
            ),
            _ => Ok(Value::from(&images.f_contiguous()?)),
        }
    };
    let arguments = method.signature.arguments.iter().map(argument).collect::<Result<_>>().ok()?;
    drop(Executor::new(graph, method.body, device, &hooks).run(arguments));
    seen.get()
}
