//! Records the shape and type of every tensor in a run.

use crate::data::Feed;
use crate::error::Result;
use crate::graph::{BlockId, Example, Graph, OutPort};
use crate::libtorch::Value;

use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::RefCell;
use tch::Device;

/// Above 1, so that a batch axis cannot be taken for one that broadcasts.
pub(crate) const EXAMPLE_BATCH_SIZE: usize = 2;
const SEARCHED_SAMPLES: usize = 64;

/// Also looks for calls that reach the layers in branches which the example does not take.
pub(super) fn record_all_branches(graph: &mut Graph, body: BlockId, feed: &Feed) -> Result<()> {
    record_examples(graph, body, feed, EXAMPLE_BATCH_SIZE)?;
    let is_whole = |graph: &Graph| {
        let mut layers = graph
            .nodes_under(body)
            .into_iter()
            .filter(|id| graph.kind(*id).precision() == crate::ops::Precision::Integer);
        layers.all(|id| graph.output(OutPort::first(id)).example.is_some())
    };
    if is_whole(graph) {
        return Ok(());
    }
    for batch in feed.small_batches().into_iter().chain(feed.batches(SEARCHED_SAMPLES)) {
        if !is_whole(graph) {
            record_call(graph, body, feed.device(), feed.call(batch)?)?;
        }
    }
    record_examples(graph, body, feed, EXAMPLE_BATCH_SIZE)
}

/// Runs the method once, after any encoder, and records the shape and type of every tensor.
pub(crate) fn record_examples(
    graph: &mut Graph,
    body: BlockId,
    feed: &Feed,
    batch_size: usize,
) -> Result<()> {
    if let Some((encoder, feed)) = feed.encoder() {
        record_examples(graph, graph.method(encoder)?.body, &feed, batch_size)?;
    }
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
