//! Gathers all that is asked of one graph in a single walk over the data.
//!
//! Layers' statistics can be far larger than the model. So the graph is cut into blocks whose
//! statistics fit the memory budget, and all batches go through one block before the next begins.

use super::{Context, LayerStatistics, Walk};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{Graph, InPort, NodeId};
use crate::runtime::{Hooks, InsertionPoint, prefer_channels_last};
use std::cell::{Cell, RefCell};
use tch::Tensor;

/// The share of the budget for a block's statistics. The rest holds activations between blocks.
const STATISTICS_SHARE: f64 = 0.75;

pub(crate) struct Survey<'a> {
    pub stage: &'static str,
    pub context: &'a Context<'a>,
    pub graph: &'a Graph,
    pub feed: &'a Feed,
    pub samples: usize,
    pub watchers: Vec<Watcher<'a>>,
}

/// Sees a point's tensors, for statistics that are small enough to last the whole walk.
pub(crate) struct Watcher<'a> {
    pub point: InsertionPoint,
    /// It sees the batches that start within this many samples.
    pub samples: usize,
    pub see: See<'a>,
}

type See<'a> = Box<dyn Fn(&Tensor) -> Result<()> + 'a>;

/// Asks for the statistics of what a layer reads.
pub(super) struct Request {
    pub input: InPort,
    pub samples: usize,
    /// Empty as yet.
    pub statistics: LayerStatistics,
}

impl<'a> Watcher<'a> {
    pub fn of_all_samples(point: InsertionPoint, see: impl Fn(&Tensor) -> Result<()> + 'a) -> Self {
        Self { point, samples: usize::MAX, see: Box::new(see) }
    }
}

impl Survey<'_> {
    pub fn run(&self) -> Result<()> {
        self.run_with::<()>(Vec::new(), |_| Ok(()))
    }

    /// Hands `take` each block's statistics as they are finished, with the tags that they came with.
    /// `requests` are in program order.
    pub(super) fn run_with<T>(
        &self,
        requests: Vec<(T, Request)>,
        mut take: impl FnMut(Vec<(T, LayerStatistics)>) -> Result<()>,
    ) -> Result<()> {
        let watched = self.watchers.iter().map(|watcher| self.node_of(watcher.point));
        let requested =
            requests.iter().map(|(_, request)| self.node_of(InsertionPoint::Input(request.input)));
        let later = |a, b| if self.graph.precedes(a, b) { b } else { a };
        let Some(end) = watched.chain(requested).reduce(later) else { return Ok(()) };

        let mut walk = Walk::new(self.context, self.feed, self.samples);
        let mut blocks = self.blocks(requests).into_iter().peekable();
        while let Some(block) = blocks.next() {
            let is_last = blocks.peek().is_none();
            let last = match block.last() {
                Some((_, request)) if !is_last => {
                    self.node_of(InsertionPoint::Input(request.input))
                }
                _ => end,
            };
            let _reservation = self
                .context
                .memory
                .reserve(block.iter().map(|(_, request)| request.statistics.most_bytes()).sum());
            let (tags, requests): (Vec<T>, Vec<Request>) = block.into_iter().unzip();
            let statistics = self.run_block(&mut walk, requests, last, is_last)?;
            take(tags.into_iter().zip(statistics).collect())?;
        }
        Ok(())
    }

    fn run_block(
        &self,
        walk: &mut Walk,
        requests: Vec<Request>,
        last: NodeId,
        is_last: bool,
    ) -> Result<Vec<LayerStatistics>> {
        let Self { context, graph, .. } = self;
        let gathering = requests
            .into_iter()
            .map(|request| (request.input, request.samples, RefCell::new(request.statistics)));
        let gathering: Vec<_> = gathering.collect();
        let seen = &Cell::new(0);
        let mut hooks = Hooks::default();
        prefer_channels_last(graph, context.body, context.device, &mut hooks);
        for Watcher { point, samples, see } in &self.watchers {
            hooks.watch(
                *point,
                move |tensor| if seen.get() < *samples { see(tensor) } else { Ok(()) },
            );
        }
        for (input, samples, statistics) in &gathering {
            hooks.watch(InsertionPoint::Input(*input), move |tensor| {
                if seen.get() < *samples {
                    statistics.borrow_mut().add(tensor, None)
                } else {
                    Ok(())
                }
            });
        }

        let mut stretch = walk.stretch_to(graph, &hooks, last);
        stretch.is_last = is_last;
        context.progress.each(
            self.stage,
            walk.batches.clone().into_iter().enumerate(),
            |(index, batch)| -> Result<()> {
                seen.set(batch.start);
                walk.advance(&stretch, index, |frame| {
                    stretch
                        .executor
                        .run_past(frame, last)
                        .map_err(|cause| self.feed.misfit(batch, &cause))
                })?;
                Ok(())
            },
        )?;
        drop(stretch);
        drop(hooks);
        Ok(gathering.into_iter().map(|(.., statistics)| statistics.into_inner()).collect())
    }

    /// There is always one block, and a branch or a loop lies wholly in one.
    fn blocks<T>(&self, requests: Vec<(T, Request)>) -> Vec<Vec<(T, Request)>> {
        let limit = (self.context.memory.limit as f64 * STATISTICS_SHARE) as u64;
        let mut blocks = Vec::new();
        let mut block = Vec::new();
        let mut bytes = 0;
        let mut previous = None;
        for (tag, request) in requests {
            let node = self.node_of(InsertionPoint::Input(request.input));
            let size = request.statistics.most_bytes();
            if bytes + size > limit && previous.is_some_and(|previous| previous != node) {
                blocks.push(std::mem::take(&mut block));
                bytes = 0;
            }
            bytes += size;
            previous = Some(node);
            block.push((tag, request));
        }
        blocks.push(block);
        blocks
    }

    /// The node of the method's own block that has run once the point has been passed.
    fn node_of(&self, point: InsertionPoint) -> NodeId {
        let node = match point {
            InsertionPoint::Input(port) => Some(port.node),
            InsertionPoint::Output(port) => Some(port.node),
            InsertionPoint::Weight(_) => None,
        };
        let body = self.context.body;
        let enclosing = node.and_then(|node| self.graph.enclosing(node, body));
        enclosing.or(self.graph.block_output(body)).unwrap_or_else(NodeId::end)
    }
}
