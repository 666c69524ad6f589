//! Model files to graphs.

mod attention;
mod constants;
mod file;
mod guess;
mod mutation;
mod normalize;
mod torchscript;

pub(crate) use file::load_module;
pub(crate) use guess::likely_inputs;

use crate::data::Feed;
use crate::error::Result;
use crate::graph::{BlockId, Example, Graph};
use crate::libtorch::{Module, Value};
use crate::ops::Kind;
use crate::rewrite::rewrite;
use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::RefCell;
use tch::Device;

/// Above 1, so that a batch axis cannot be taken for one that broadcasts.
pub(crate) const EXAMPLE_BATCH_SIZE: usize = 2;

/// The graph of all the module's methods, with names but without shapes.
pub(crate) fn read_graph(module: &Module, device: Device) -> Result<Graph> {
    let mut graph = if module.embedded_graph.is_empty() {
        torchscript::read(module)?
    } else {
        Graph::from_json(&module.embedded_graph, &|name| module.attribute(name)?.tensor())?
    };
    graph.move_to(device)?;
    graph.remove_dead_code();
    graph.pin_written_values();
    graph.detach_buffers()?;
    Ok(graph)
}

/// Returns whether the model was saved in training mode.
pub(crate) fn switch_to_eval(graph: &mut Graph) -> Result<bool> {
    // A scripted model has both modes in its branches, and some models drop out on purpose.
    let nodes = graph
        .methods
        .iter()
        .flat_map(|method| graph.nodes_in(method.body))
        .map(|id| graph.node(id));
    let modes: Vec<(bool, bool)> = nodes
        .filter_map(|node| {
            Some((
                node.kind() == Kind::BatchNorm,
                node.inputs[normalize::mode_flag(node)?] == true.into(),
            ))
        })
        .collect();
    let was_training = modes.contains(&(true, true)) || modes.iter().all(|(_, is_on)| *is_on);
    Ok(was_training && !modes.is_empty() && rewrite(graph, &[&normalize::SwitchToEval])? > 0)
}

/// Runs the method once and records the shape and type of every tensor.
pub(crate) fn record_examples(
    graph: &mut Graph,
    body: BlockId,
    feed: &Feed,
    batch_size: usize,
) -> Result<()> {
    record_call(graph, body, feed.device(), feed.call(feed.batch_of(0, batch_size))?)
}

pub(crate) fn record_call(
    graph: &mut Graph,
    body: BlockId,
    device: Device,
    arguments: Vec<Value>,
) -> Result<()> {
    let examples = RefCell::new(Vec::new());
    let mut hooks = Hooks::default();
    for port in graph.nodes_under(body).into_iter().flat_map(|node| graph.output_ports(node)) {
        let examples = &examples;
        hooks.watch(InsertionPoint::Output(port), move |tensor| {
            if let Ok(kind) = tensor.f_kind() {
                let contiguous = tensor.is_contiguous();
                examples
                    .borrow_mut()
                    .push((port, Example { shape: tensor.size(), kind, contiguous }));
            }
            Ok(())
        });
    }
    tch::no_grad(|| Executor::new(graph, body, device, &hooks).run(arguments))?;
    drop(hooks);
    examples.into_inner().into_iter().for_each(|(port, example)| graph.set_example(port, example));
    Ok(())
}

/// Gives each computation one spelling: no in-place operators where they can go, one operator for
/// each kind of layer, and weights that are stored instead of computed.
pub(crate) fn normalize(graph: &mut Graph) -> Result<()> {
    rewrite(graph, &[&attention::UnnestEncoder])?;
    rewrite(graph, &[&attention::SpellEncoderLayer, &attention::SpellAttention])?;
    mutation::remove(graph)?;
    rewrite(graph, &[&normalize::NameConvolution, &normalize::ViewToReshape])?;
    rewrite(graph, &[&normalize::MatMulToLinear::new(graph)])?;
    constants::fold(graph)
}
