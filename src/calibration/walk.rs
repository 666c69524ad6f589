//! Takes all batches through the model together, pausing between nodes.
//!
//! Each batch runs once through the model, however many stops there are. The activations of the
//! paused runs are held under the memory budget, and go to disk where they do not fit.

use super::Context;
use super::memory::Kept;
use crate::data::{Batch, Feed};
use crate::error::Result;
use crate::graph::{Graph, InPort, NodeId, OutPort};
use crate::runtime::{Executor, Frame, Hooks};
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use tch::Tensor;

pub(crate) struct Walk<'a> {
    context: &'a Context<'a>,
    feed: &'a Feed,
    pub batches: Vec<Batch>,
    /// For each batch, once it has started.
    runs: Vec<Option<PausedRun>>,
}

struct PausedRun {
    frame: Frame,
    /// The frame's tensors that no node writes to.
    kept: BTreeMap<OutPort, Kept>,
}

/// The nodes from one stop to the next.
pub(super) struct Stretch<'a> {
    pub executor: Executor<'a>,
    graph: &'a Graph,
    /// The values that they read.
    inputs: HashSet<OutPort>,
    /// No stop comes after it.
    pub is_last: bool,
}

impl<'a> Walk<'a> {
    pub fn new(context: &'a Context<'a>, feed: &'a Feed, samples: usize) -> Self {
        let batches = feed.batches(samples);
        Self { context, feed, runs: batches.iter().map(|_| None).collect(), batches }
    }

    /// Shows `visit` what `port` reads in each batch. Ports must come in program order, and only
    /// the last one's node and later ones may have changed since.
    pub fn visit(
        &mut self,
        graph: &Graph,
        hooks: &Hooks,
        port: InPort,
        mut visit: impl FnMut(&Tensor) -> Result<()>,
    ) -> Result<()> {
        let stretch = self.stretch_to(graph, hooks, port.node);
        (0..self.batches.len()).try_for_each(|batch| visit(&self.read(&stretch, batch, port)?))
    }

    /// From where the runs are paused, up to and including `last`.
    pub(super) fn stretch_to<'s>(
        &self,
        graph: &'s Graph,
        hooks: &'s Hooks<'s>,
        last: NodeId,
    ) -> Stretch<'s> {
        let executor = Executor::new(graph, self.context.body, self.context.device, hooks);
        let mut inputs = HashSet::new();
        let unstarted = Frame::default();
        let frame = self.runs.iter().flatten().next().map_or(&unstarted, |run| &run.frame);
        for node in executor.pending(frame).take_while(|node| !graph.precedes(last, *node)) {
            let inner = graph.node(node).blocks.iter().flat_map(|block| graph.nodes_under(*block));
            let operands = inner.chain([node]).flat_map(|id| &graph.node(id).inputs);
            inputs.extend(operands.filter_map(|operand| operand.value()));
        }
        Stretch { executor, graph, inputs, is_last: false }
    }

    /// What `port`, which is on the stretch's last node, reads in this batch.
    pub(super) fn read(&mut self, stretch: &Stretch, batch: usize, port: InPort) -> Result<Tensor> {
        self.advance(stretch, batch, |frame| {
            stretch.executor.run_until(frame, port.node)?;
            stretch.executor.read(frame, port)?.tensor()
        })
    }

    /// Lets `run` take one batch along the stretch, and pauses it again.
    pub(super) fn advance<T>(
        &mut self,
        stretch: &Stretch,
        batch: usize,
        run: impl FnOnce(&mut Frame) -> Result<T>,
    ) -> Result<T> {
        let PausedRun { mut frame, mut kept } = match self.runs[batch].take() {
            Some(paused) => paused,
            None => PausedRun {
                frame: stretch.executor.start(self.feed.call(self.batches[batch])?)?,
                kept: BTreeMap::new(),
            },
        };
        for (port, tensor) in kept.iter().filter(|(port, _)| stretch.inputs.contains(port)) {
            frame.put(*port, (&tensor.load()?).into());
        }
        let outcome = run(&mut frame)?;
        if stretch.is_last {
            return Ok(outcome);
        }

        let is_free = |port: &OutPort| !stretch.graph.output(*port).pinned;
        let tensors = frame.values().filter_map(|(port, value)| Some((port, value.as_tensor()?)));
        let live: BTreeMap<OutPort, Tensor> =
            tensors.filter(|(port, tensor)| is_free(port) && is_plain(tensor)).collect();
        kept.retain(|port, _| !stretch.inputs.contains(port) || live.contains_key(port));
        for (port, tensor) in live {
            frame.take(port);
            // A residual is written to disk once, however many stops it passes.
            if let Entry::Vacant(place) = kept.entry(port) {
                place.insert(self.context.memory.keep(tensor)?);
            }
        }
        self.runs[batch] = Some(PausedRun { frame, kept });
        Ok(outcome)
    }
}

/// Whether its bytes say all about it. A scalar may stand for a Python number, which they do not say.
fn is_plain(tensor: &Tensor) -> bool {
    tensor.dim() > 0 && tensor.f_kind().is_ok() && !tensor.is_sparse() && !tensor.is_mkldnn()
}
