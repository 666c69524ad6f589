//! Keeps the calibration runs paused at the layer that is being fitted.

use super::{LayerStatistics, Needs};
use crate::algorithms::Context;
use crate::data::{Batch, Feed};
use crate::error::Result;
use crate::graph::{Graph, Layer, NodeId};
use crate::runtime::{Executor, Frame, Hooks};
use std::collections::HashMap;

const CACHE_BYTES: usize = 768 << 20;

/// Each batch runs once through the changed model and once through the reference. A batch joins
/// when the cache has room for it from there to the end. So early layers, whose activations are
/// large and rich in positions, see fewer samples than late ones.
pub(crate) struct Driver<'a> {
    context: &'a Context<'a>,
    feed: &'a Feed,
    batches: Vec<Batch>,
    /// How many batches the cache holds at each layer.
    capacity: HashMap<NodeId, usize>,
    runs: Vec<Run>,
}

struct Run {
    changed: Frame,
    reference: Frame,
}

impl<'a> Driver<'a> {
    /// `layers` are those that will be visited, in program order.
    pub fn new(
        context: &'a Context<'a>,
        feed: &'a Feed,
        samples: usize,
        layers: &[NodeId],
    ) -> Result<Self> {
        let (batches, hooks) = (feed.batches(samples), Hooks::default());
        let executor = Executor::new(context.reference, context.body, context.device, &hooks);
        let mut frame = executor.start(feed.call(batches[0])?)?;
        let mut sizes = Vec::new();
        for &layer in layers {
            executor.run_until(&mut frame, layer)?;
            let before = frame.bytes();
            executor.run_through(&mut frame, layer)?;
            sizes.push(before + frame.bytes());
        }
        let (mut capacity, mut peak) = (HashMap::new(), 1);
        for (layer, size) in layers.iter().zip(sizes).rev() {
            peak = size.max(peak);
            capacity.insert(*layer, (CACHE_BYTES / peak).clamp(1, batches.len()));
        }
        Ok(Self { context, feed, batches, capacity, runs: Vec::new() })
    }

    /// The moments of the layer's input in `graph` with `hooks`, and of its output in the
    /// reference. Only this layer and later ones may have changed since the last call.
    pub fn statistics(
        &mut self,
        graph: &Graph,
        hooks: &Hooks,
        layer: &Layer,
        needs: Needs,
    ) -> Result<LayerStatistics> {
        let Context { body, device, reference, seed, .. } = *self.context;
        let no_hooks = Hooks::default();
        let changed = Executor::new(graph, body, device, hooks);
        let reference = Executor::new(reference, body, device, &no_hooks);
        let count = self.capacity.get(&layer.node).copied().unwrap_or(1);
        let mut statistics = LayerStatistics::new(layer, needs, count, seed);
        for (index, batch) in self.batches.iter().take(count).enumerate() {
            if index == self.runs.len() {
                self.runs.push(Run {
                    changed: changed.start(self.feed.call(*batch)?)?,
                    reference: reference.start(self.feed.call(*batch)?)?,
                });
            }
            let run = &mut self.runs[index];
            changed.run_until(&mut run.changed, layer.node)?;
            let input = changed.read(&mut run.changed, layer.input())?.tensor()?;
            let target = reference.run_through(&mut run.reference, layer.node)?.tensor()?;
            statistics.add(&input, &target)?;
        }
        Ok(statistics)
    }
}
