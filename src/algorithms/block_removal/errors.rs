//! How much removing each block changes the model's output.
//!
//! A refit of the later layers can take over the part of a branch that is linear in its input. So each
//! branch is replaced by the best such map, and the model runs on other samples.

use crate::calibration::sensitivity::{Change, output_errors, split_for_trials};
use crate::calibration::{Context, Covariance, LayerStatistics, Regression, Survey, Watcher};
use crate::data::Feed;
use crate::error::Result;
use crate::graph::{Graph, Layer, ResidualBlock};
use crate::ops::Kind;
use crate::runtime::InsertionPoint;
use std::cell::RefCell;
use tch::Tensor;

const ROWS: i64 = 16_384;
const FITTED_SAMPLES: usize = 128;

/// The statistics of a block's input and its branch's output, with the channels last.
struct LinearPart {
    /// The first of the branch's layers, which says where the channels lie.
    layer: Layer,
    statistics: RefCell<LayerStatistics>,
    /// The block's input in the call that is under way.
    skip: RefCell<Tensor>,
}

/// For each of the `blocks`, which are in program order, the squared error in one sample's output.
pub(super) fn measure(
    graph: &Graph,
    context: &Context,
    feed: &Feed,
    blocks: &[ResidualBlock],
) -> Result<Vec<f64>> {
    let [fitted, checked] = split_for_trials(graph, context, feed, blocks.len());
    let batches = fitted.batches(FITTED_SAMPLES).len();
    let parts: Vec<Option<LinearPart>> =
        blocks.iter().map(|block| LinearPart::new(graph, context, block, batches)).collect();

    let mut watchers = Vec::new();
    for (block, part) in blocks.iter().zip(&parts) {
        let Some(part) = part else { continue };
        watchers.push(Watcher::of_all_samples(InsertionPoint::Output(block.skip), |skip| {
            part.remember(skip)
        }));
        watchers.push(Watcher::of_all_samples(InsertionPoint::Input(block.branch), |branch| {
            part.add(branch)
        }));
    }
    Survey {
        stage: "measuring blocks",
        context,
        graph,
        feed: &fitted,
        samples: FITTED_SAMPLES,
        watchers,
    }
    .run()?;

    let mut changes = Vec::new();
    for (block, part) in blocks.iter().zip(&parts) {
        let mut change = Change::new(graph, context, block.sum());
        change.hooks.add(InsertionPoint::Input(block.branch), |branch| Ok(branch.f_zeros_like()?));
        if let Some(predict) = part.as_ref().map(LinearPart::solve).transpose()?.flatten() {
            change.hooks.add(InsertionPoint::Input(block.skip_input()), predict);
        }
        changes.push(change);
    }
    output_errors(graph, context, &checked, "trying removals", &changes)
}

impl LinearPart {
    fn new(
        graph: &Graph,
        context: &Context,
        block: &ResidualBlock,
        batches: usize,
    ) -> Option<Self> {
        let layer = graph.layer(block.layers[0])?;
        let shape = graph.shape(&block.skip.into())?;
        let width = layer.input_channels();
        (shape.get(layer.channel_axis(shape.len())) == Some(&width)).then_some(())?;
        let as_linear =
            Layer { kind: Kind::Linear, shape: vec![width; 2], convolution: None, ..layer.clone() };
        let statistics = LayerStatistics::new(&as_linear, ROWS, batches, context.seed);
        Some(Self { layer, statistics: statistics.into(), skip: Tensor::new().into() })
    }

    fn channels_last(&self, values: &Tensor) -> Result<Tensor> {
        Ok(values.f_movedim(self.layer.channel_axis(values.dim()) as i64, -1)?)
    }

    fn remember(&self, skip: &Tensor) -> Result<()> {
        *self.skip.borrow_mut() = self.channels_last(skip)?;
        Ok(())
    }

    fn add(&self, branch: &Tensor) -> Result<()> {
        let skip = self.skip.take();
        let branch = self.channels_last(branch)?;
        // The two may broadcast in another call than the example.
        if skip.size() != branch.size() {
            return Ok(());
        }
        self.statistics.borrow_mut().add(&skip, Some(&branch))
    }

    /// A function from the block's input to the sum that the linear part gives.
    fn solve(&self) -> Result<Option<impl Fn(&Tensor) -> Result<Tensor>>> {
        let statistics = self.statistics.borrow();
        let Some(covariance) = statistics.covariance()?.and_then(Covariance::into_whole) else {
            return Ok(None);
        };
        let map =
            Regression::new(&covariance.f_zeros_like()?, covariance, &statistics)?.solve(1.0)?;
        let map = map.f_squeeze_dim(0)?;
        let bias = statistics.target_mean()?.f_sub(&statistics.mean_response(&map.f_tr()?)?)?;
        Ok(Some(move |skip: &Tensor| {
            let branch = self.channels_last(skip)?.f_matmul(&map)?.f_add_(&bias)?;
            Ok(skip.f_add(&branch.f_movedim(-1, self.layer.channel_axis(skip.dim()) as i64)?)?)
        }))
    }
}
