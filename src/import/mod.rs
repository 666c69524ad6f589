//! Model files to graphs.

mod affine;
mod attention;
mod branches;
mod builder;
mod code;
mod constants;
mod containers;
mod devices;
mod einsum;
mod examples;
mod fake_quantizers;
mod file;
mod foreign;
mod guess;
mod heads;
mod mapping;
mod mode;
mod mutation;
mod normalize;
mod pixels;
mod pt2;
mod torchscript;
mod unusable;
mod widen;

#[cfg(test)]
pub(crate) use examples::record_call;
pub(crate) use examples::{EXAMPLE_BATCH_SIZE, record_examples};
pub(crate) use file::{ModelFile, open};
pub(crate) use guess::likely_inputs;
pub(crate) use heads::separate_heads;
pub(crate) use pixels::{raw_pixels, takes_grey};
pub(crate) use pt2::example_inputs;
pub(crate) use widen::{narrow_weights, widen};

use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::{BlockId, Graph, Weight};
use crate::libtorch::Module;
use crate::ops::Kind;
use crate::rewrite::rewrite;
use tch::Device;

/// The graph of all the module's methods, with names but without shapes.
/// `is_quantized` says that its code uses the kernels of torch.ao.
pub(crate) fn read_graph(module: &Module, is_quantized: bool) -> Result<Graph> {
    if !module.embedded_graph.is_empty() {
        return Graph::from_json(&module.embedded_graph, &|name| module.attribute(name)?.tensor());
    }
    let mut graph = torchscript::read(module).map_err(|error| match is_quantized {
        true => Error::Model(unusable::QUANTIZED_BY_TORCH_AO.to_owned()),
        false => error,
    })?;
    thaw(&mut graph)?;
    Ok(graph)
}

/// Freezing turns parameters into constants, which would be neither counted, packed nor trained.
fn thaw(graph: &mut Graph) -> Result<()> {
    let is_frozen = graph.weight_ids().all(|id| !graph.weight(id).is_parameter);
    for id in graph.weight_ids().filter(|_| is_frozen).collect::<Vec<_>>() {
        let values = graph.weight(id).encoding.elements();
        let is_statistic = graph
            .weight_readers(id)
            .iter()
            .any(|reader| graph.kind(reader.node) == Kind::BatchNorm && reader.index > 2);
        if values.f_is_floating_point()? && values.dim() > 0 && !is_statistic {
            graph.set_weight(id, Weight { is_parameter: true, ..graph.weight(id).clone() })?;
        }
    }
    Ok(())
}

/// Scripted recurrent layers keep their weights in a plain list.
fn claim_recurrent_weights(graph: &mut Graph) -> Result<()> {
    let mut recurrent = graph.nodes();
    recurrent.retain(|id| graph.kind(*id) == Kind::Recurrent);
    let lists =
        recurrent.into_iter().filter_map(|id| graph.list_items(graph.node(id).argument("params")?));
    for id in lists.flatten().filter_map(|item| item.weight()).collect::<Vec<_>>() {
        graph.set_weight(id, Weight { is_parameter: true, ..graph.weight(id).clone() })?;
    }
    Ok(())
}

/// Readies a graph that has just been read, and returns whether it was in training mode.
/// `may_train` says that its file does not claim eval mode.
pub(crate) fn prepare(graph: &mut Graph, device: Device, may_train: bool) -> Result<bool> {
    graph.move_to(device)?;
    graph.remove_dead_code();
    devices::settle(graph)?;
    graph.pin_written_values();
    graph.detach_buffers()?;
    branches::fold(graph)?;
    mode::switch_to_eval(graph, may_train)
}

/// Gives each computation one spelling: no in-place operators or branches where they can go, one
/// operator for each kind of layer, and weights that are stored instead of computed. With an
/// `example`, it records the shapes in that method too.
///
/// A graph that `will_train` keeps its einsums, computed biases and fake quantizers, as a checkpoint
/// names and shapes its weights as they are there.
pub(crate) fn normalize(
    graph: &mut Graph,
    example: Option<(BlockId, &Feed)>,
    will_train: bool,
) -> Result<()> {
    if !will_train {
        fake_quantizers::normalize(graph)?;
    }
    if let Some((body, feed)) = example {
        examples::record_all_branches(graph, body, feed)?;
    }
    // Each branch that goes can show the rank that the next one asks for.
    loop {
        let count = graph.nodes().len();
        mutation::remove(graph)?;
        rewrite(graph, &[&normalize::NameConvolution::new(graph), &normalize::DropSideResults])?;
        branches::fix_ranks(graph)?;
        branches::fold(graph)?;
        if graph.nodes().len() >= count {
            break;
        }
    }
    rewrite(graph, &[&attention::UnnestEncoder])?;
    rewrite(graph, &[&attention::SpellEncoderLayer, &attention::SpellAttention])?;
    rewrite(graph, &[&normalize::ViewToReshape])?;
    rewrite(graph, &[&normalize::MatMulToLinear::new(graph)])?;
    if !will_train {
        rewrite(graph, &[&einsum::EinsumToLinear(constants::StaticValues::find(graph))])?;
        rewrite(graph, &[&heads::FixProjectionSizes])?;
    }
    constants::fold(graph, !will_train)?;
    if !will_train {
        rewrite(graph, &[&normalize::AddComputedBias])?;
    }
    claim_recurrent_weights(graph)?;
    affine::fold(graph)?;
    graph.separate_layer_names();
    example.map_or(Ok(()), |(body, feed)| record_examples(graph, body, feed, EXAMPLE_BATCH_SIZE))
}
