//! Learns the codes and the range of each group, block by block, as AutoRound does.
//!
//! GPTQ sees one layer at a time. Here a block of the rounded model, on the inputs that it really
//! gets, follows the gradient towards the float model's output. So layers make up for each other, and
//! for the blocks before. It starts from GPTQ's weights. Those stay unless the learned ones are better
//! on samples that they did not learn from: in each block, and then in the model's output.

use super::blocks::{Block, blocks};
use super::memory::Kept;
use super::walk::Stretch;
use super::{Context, Walk};
use crate::data::{Batch, Feed};
use crate::error::Result;
use crate::graph::{Graph, NodeId, WeightId};
use crate::runtime::{Executor, Frame, Hooks};
use crate::weights::{Encoding, Quantized};
use tch::{Kind, Tensor};

/// One batch in this many is only checked on.
const CHECKED_ONE_IN: usize = 6;
/// Steps go by the gradient's sign, and shrink evenly to nothing. One whose sign never changed would
/// move a code by this many levels in all, and a group's range by this share.
const CODE_TRAVEL: f64 = 1.2;
const RANGE_TRAVEL: f64 = 0.2;

pub(crate) struct LearnedRounding<'a> {
    pub context: &'a Context<'a>,
    pub feed: &'a Feed,
    pub samples: usize,
    /// For each block.
    pub steps: usize,
    /// The graph before these `weights`, which have groups, were rounded.
    pub float: &'a Graph,
    pub weights: &'a [WeightId],
}

/// One weight while it learns.
struct Variable {
    id: WeightId,
    rounded: Quantized,
    /// Its codes before they are rounded.
    codes: Tensor,
    scales: Tensor,
    /// What the graph computes with.
    values: Tensor,
}

/// The batches of one block, paused before it, and the float model's output for each.
struct Lesson<'a, 'b> {
    walk: &'b mut Walk<'a>,
    targets: Vec<Kept>,
    last: NodeId,
}

impl LearnedRounding<'_> {
    pub fn run(&self, graph: &mut Graph) -> Result<()> {
        let Self { context, feed, .. } = *self;
        let hooks = Hooks::default();
        let mut rounded_walk = Walk::new(context, feed, self.samples);
        let mut float_walk = Walk::new(context, feed, self.samples);
        let mut blocks = blocks(graph, context.body);
        blocks.retain(|block| block.nodes.last().is_some_and(|last| self.float.contains(*last)));
        let count = float_walk.batches.len();
        let (total, mut improved) = (blocks.len(), 0);
        let (start, mut checked) = (graph.clone(), Vec::new());
        context.progress.each("learning to round", blocks, |block| -> Result<()> {
            let last = block.nodes[block.nodes.len() - 1];
            let stretch = float_walk.stretch_to(self.float, &hooks, last);
            let target = |batch| {
                let output = float_walk
                    .advance(&stretch, batch, |frame| stretch.executor.run_through(frame, last))?;
                context.memory.keep(output.tensor()?.f_contiguous()?)
            };
            let targets = (0..count).map(target).collect::<Result<_>>()?;
            let lesson = Lesson { walk: &mut rounded_walk, targets, last };
            let learned;
            (learned, checked) = lesson.split()?;
            improved += usize::from(self.improve(graph, &block, lesson, [&learned, &checked])?);
            let stretch = rounded_walk.stretch_to(graph, &hooks, last);
            (0..count).try_for_each(|batch| {
                rounded_walk
                    .advance(&stretch, batch, |frame| stretch.executor.run_past(frame, last))
                    .map(drop)
            })
        })?;
        let checked: Vec<Batch> = checked.iter().map(|at| float_walk.batches[*at]).collect();
        if improved > 0 && self.has_worse_output(graph, &start, &checked)? {
            (*graph, improved) = (start, 0);
        }
        tracing::info!(
            "learned rounding is kept in {improved} of {total} blocks, where it is better on samples that it did not see"
        );
        Ok(())
    }

    /// A block's error counts all directions alike, and the layers after it do not. So blocks that
    /// are each closer to their float selves can still make a worse model.
    fn has_worse_output(&self, learned: &Graph, start: &Graph, batches: &[Batch]) -> Result<bool> {
        let hooks = Hooks::default();
        let outputs = |graph: &Graph, batch: Batch| -> Result<_> {
            let executor = Executor::new(graph, self.context.body, self.context.device, &hooks);
            let tensors = executor.run(self.feed.call(batch)?)?.tensors("output")?.into_iter();
            Ok(tensors.map(|(_, tensor)| tensor).find(Tensor::is_floating_point))
        };
        let mut errors = [0.0; 2];
        for batch in batches {
            let Some(wanted) = outputs(self.float, *batch)? else { continue };
            for (error, graph) in errors.iter_mut().zip([learned, start]) {
                // The number of detections, for one, depends on the weights.
                let found = outputs(graph, *batch)?.filter(|found| found.size() == wanted.size());
                *error += found.map_or(Ok(0.0), |found| self.output_error(&found, &wanted))?;
            }
        }
        Ok(errors[0] > errors[1])
    }

    /// The KL divergence of next tokens, or else the squared error.
    fn output_error(&self, found: &Tensor, wanted: &Tensor) -> Result<f64> {
        let errors = if self.feed.generates() {
            let wanted = wanted.f_log_softmax(-1, Kind::Float)?;
            wanted.f_sub(&found.f_log_softmax(-1, Kind::Float)?)?.f_mul(&wanted.f_exp()?)?
        } else {
            found.f_sub(wanted)?.f_square()?
        };
        Ok(errors.f_nansum(None::<&[i64]>, false, None)?.f_double_value(&[])?)
    }

    /// Returns whether the block has new weights.
    fn improve(
        &self,
        graph: &mut Graph,
        block: &Block,
        mut lesson: Lesson,
        [learned, checked]: [&[usize]; 2],
    ) -> Result<bool> {
        // The block runs many times from one paused state, which it must not write to.
        let writes = block.nodes.iter().any(|id| graph.node(*id).op.writes());
        let layers = block.nodes.iter().filter_map(|id| graph.layer(*id));
        let mut own: Vec<WeightId> = layers.map(|layer| layer.weight).collect();
        own.retain(|id| {
            self.weights.contains(id)
                && graph.weight_readers_under(*id, self.context.body).count() == 1
                && !graph.weight(*id).zeros.holds()
        });
        let mut variables: Vec<Variable> =
            own.iter().filter_map(|id| Variable::new(graph, *id)).collect::<Result<_>>()?;
        if variables.is_empty() || checked.is_empty() || writes {
            return Ok(false);
        }
        let mut trial = graph.clone();
        for Variable { id, values, .. } in &variables {
            trial.set_encoding(*id, Encoding::Dense(values.shallow_clone()))?;
        }
        let before = lesson.total_loss(&trial, checked)?;
        if !self.descend(&trial, &mut lesson, learned, &mut variables)? {
            return Ok(false);
        }
        let finished: Vec<Quantized> =
            variables.iter().map(Variable::finish).collect::<Result<_>>()?;
        for (variable, weight) in variables.iter().zip(finished) {
            trial.set_encoding(variable.id, Encoding::Quantized(weight))?;
        }
        let after = lesson.total_loss(&trial, checked)?;
        tracing::debug!("learned rounding takes a block's error from {before:.4} to {after:.4}");
        if after < before {
            *graph = trial;
        }
        Ok(after < before)
    }

    /// Returns false if the block has no gradient.
    fn descend(
        &self,
        trial: &Graph,
        lesson: &mut Lesson,
        batches: &[usize],
        variables: &mut [Variable],
    ) -> Result<bool> {
        let hooks = Hooks::default();
        let stretch = lesson.walk.stretch_to(trial, &hooks, lesson.last);
        let mut order = batches.to_vec();
        let mut generator = fastrand::Rng::with_seed(self.context.seed);
        for step in 0..self.steps {
            if step % order.len() == 0 {
                generator.shuffle(&mut order);
            }
            let loss = tch::with_grad(|| lesson.loss(&stretch, order[step % order.len()]))?;
            let leaves: Vec<&Tensor> = variables.iter().map(|variable| &variable.values).collect();
            let Ok(gradients) = Tensor::f_run_backward(&[loss], &leaves, false, false) else {
                return Ok(false);
            };
            let share = 2.0 * (self.steps - step) as f64 / (self.steps * (self.steps + 1)) as f64;
            for (variable, gradient) in variables.iter_mut().zip(gradients) {
                variable.step(&gradient, share)?;
            }
        }
        Ok(true)
    }
}

impl Lesson<'_, '_> {
    /// The batches to learn from, and those to check on. A single step among prefills says too little.
    fn split(&self) -> Result<(Vec<usize>, Vec<usize>)> {
        let size = |target: &Kept| Ok(target.load()?.numel());
        let sizes: Vec<usize> = self.targets.iter().map(size).collect::<Result<_>>()?;
        let least = sizes.iter().sum::<usize>() / (8 * sizes.len()).max(1);
        let useful: Vec<usize> = (0..sizes.len()).filter(|at| sizes[*at] > least).collect();
        let checked: Vec<usize> = useful.iter().copied().skip(1).step_by(CHECKED_ONE_IN).collect();
        Ok((useful.into_iter().filter(|at| !checked.contains(at)).collect(), checked))
    }

    fn loss(&mut self, stretch: &Stretch, batch: usize) -> Result<Tensor> {
        let last = self.last;
        let run = |frame: &mut Frame| stretch.executor.run_through(&mut frame.clone(), last);
        let output = self.walk.advance(stretch, batch, run)?.tensor()?;
        let target = self.targets[batch].load()?;
        // Each token counts alike, though a few are a hundred times as large as the others.
        let axes: Vec<i64> =
            if target.dim() > 3 { (1..target.dim() as i64).collect() } else { vec![-1] };
        let energy = |values: &Tensor| values.f_square()?.f_sum_dim_intlist(&axes[..], false, None);
        let sizes = energy(&target)?;
        let floor = sizes.f_median()?.f_clamp_min(1e-20)?;
        Ok(energy(&output.f_sub(&target)?)?.f_div(&sizes.f_maximum(&floor)?)?.f_mean(None)?)
    }

    fn total_loss(&mut self, graph: &Graph, batches: &[usize]) -> Result<f64> {
        let hooks = Hooks::default();
        let stretch = self.walk.stretch_to(graph, &hooks, self.last);
        batches.iter().map(|batch| Ok(self.loss(&stretch, *batch)?.f_double_value(&[])?)).sum()
    }
}

impl Variable {
    fn new(graph: &Graph, id: WeightId) -> Option<Result<Self>> {
        let rounded =
            graph.weight(id).encoding.as_quantized().filter(|weight| weight.grid.has_groups())?;
        let start = || {
            Ok(Self {
                id,
                codes: rounded.codes.f_to_kind(Kind::Float)?,
                scales: rounded.grid.scale.f_to_kind(Kind::Float)?,
                values: rounded.decode()?.f_set_requires_grad(true)?,
                rounded: rounded.clone(),
            })
        };
        Some(start())
    }

    /// Takes this `share` of its whole way.
    fn step(&mut self, gradient: &Tensor, share: f64) -> Result<()> {
        let grid = &self.rounded.grid;
        let mut gradient = grid.in_groups(gradient)?;
        let by_range =
            gradient.f_mul(&grid.in_groups(&self.values)?)?.f_sum_dim_intlist(2, true, None)?;
        self.scales =
            self.scales.f_mul(&by_range.f_sign()?.f_mul_scalar(-share * RANGE_TRAVEL)?.f_exp()?)?;
        let highest = (1 << self.rounded.bits) - 1;
        self.codes = self
            .codes
            .f_add_(&gradient.f_sign_()?.f_mul_scalar_(-share * CODE_TRAVEL)?)?
            .f_clamp_(0, highest)?;
        let mut now = Quantized { codes: self.codes.f_round()?, ..self.rounded.clone() };
        now.grid.scale = self.scales.shallow_clone();
        Ok(self.values.f_copy_(&now.decode()?)?)
    }

    fn finish(&self) -> Result<Quantized> {
        let codes = self.codes.f_round()?.f_to_kind(Kind::Uint8)?;
        let mut weight = Quantized { codes, ..self.rounded.clone() };
        weight.grid.scale = self.scales.f_to_kind(Kind::BFloat16)?;
        Ok(weight)
    }
}
