//! Single weights, N:M patterns or blocks set to zero.

mod masks;
mod options;
mod registration;
mod scores;
mod training;

use options::{Options, SparsityMethod};

use super::Algorithm;
use super::input_scaling::unscaled;
use super::selection::Selection;
use super::training::{Scheduler, add_missing_biases};
use crate::algorithms::training::Trainable;
use crate::calibration::{Context, Refit, RefitLayer};
use crate::error::Result;
use crate::graph::{Constraint, Graph, Layer, Weight};
use crate::plan::{Plan, Reason, Treatment};
use crate::runtime::{Hooks, InsertionPoint};
use tch::Tensor;

const REFIT_SAMPLES: usize = 512;

pub(crate) struct Sparsity {
    method: SparsityMethod,
    options: Options,
    /// Replaces the target of the options.
    level: Option<f64>,
    selection: Selection,
    /// In training, one of each for each weight; scores only where they are learned.
    masks: Vec<Tensor>,
    scores: Vec<Tensor>,
    scheduler: Option<Scheduler>,
}

impl Sparsity {
    pub fn new(method: SparsityMethod, options: Options) -> Self {
        Self {
            method,
            options,
            level: None,
            selection: Selection::default(),
            masks: Vec::new(),
            scores: Vec::new(),
            scheduler: None,
        }
    }

    fn weights(&self, graph: &Graph) -> Result<Vec<Tensor>> {
        self.selection
            .layers
            .iter()
            .map(|layer| graph.weight(layer.weight).encoding.decode())
            .collect()
    }

    fn masks_at(&self, graph: &Graph, level: f64) -> Result<Vec<Tensor>> {
        let weights = self.weights(graph)?;
        let Some(params) = &self.options.params else {
            return weights
                .iter()
                .map(|weight| Ok(weight.f_ne(0)?.f_to_kind(tch::Kind::Float)?))
                .collect();
        };
        let score = |(at, layer)| match self.scores.get(at) {
            Some(learned) => Ok((layer, Tensor::f_detach(learned)?)),
            None => Ok((
                layer,
                masks::magnitudes(
                    &unscaled(graph, layer, &weights[at])?,
                    params.weight_importance,
                )?,
            )),
        };
        let scored = self.selection.layers.iter().enumerate().map(score);
        let own_level = |layer: &Layer| {
            let target = self.options.scope_overrides.of_layer(graph, layer)?.sparsity_target;
            // It follows the schedule in proportion.
            Some(target * (level / params.target()).min(1.0))
        };
        let (alone, pooled): (Vec<_>, Vec<_>) = scored
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .partition(|(layer, _)| own_level(layer).is_some());
        let mut alone = alone.chunks(1);
        let mut pooled = masks::choose(&pooled, level, params)?.into_iter();
        let mut all = Vec::new();
        for layer in &self.selection.layers {
            match own_level(layer) {
                Some(level) => {
                    all.extend(masks::choose(alone.next().unwrap_or_default(), level, params)?)
                }
                None => all.extend(pooled.next()),
            }
        }
        Ok(all)
    }

    fn apply(&self, graph: &mut Graph, masks: &[Tensor], zeros: Constraint) -> Result<()> {
        for (layer, mask) in self.selection.layers.iter().zip(masks) {
            let stored = graph.weight(layer.weight);
            graph.set_weight(
                layer.weight,
                Weight { zeros, ..stored.with_encoding(stored.encoding.masked(mask)?) },
            )?;
        }
        Ok(())
    }

    /// The schedule, while scores are still being learned.
    fn learning(&self) -> Result<Option<&Scheduler>> {
        let Some(scheduler) = self.scheduler.as_ref().filter(|_| !self.scores.is_empty()) else {
            return Ok(None);
        };
        Ok((!scheduler.is_frozen()?).then_some(scheduler))
    }
}

impl Algorithm for Sparsity {
    fn name(&self) -> &str {
        self.method.name()
    }

    fn set_level(&mut self, level: f64) {
        self.level = Some(level);
    }

    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        let Options { ignored_scopes, target_scopes, params, scope_overrides, .. } = &self.options;
        super::scopes::require_matches(graph, context, scope_overrides.0.keys())?;
        let refusal = |layer: &Layer| {
            let run = params.as_ref()?.pattern?.run;
            (masks::run_axis_length(layer) % run != 0).then_some(Reason::UnevenRuns(run))
        };
        self.selection = Selection::new(graph, context, [ignored_scopes, target_scopes], refusal)?;
        Ok(())
    }

    /// Goes to the target in one shot, or with training, to where the schedule starts.
    fn fit(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        self.selection.warn_if_empty(self.method.name());
        let zeros = if context.training.is_some() { Constraint::Live } else { Constraint::Fixed };
        let Some(params) = &self.options.params else {
            return self.apply(graph, &self.masks_at(graph, 0.0)?, zeros);
        };
        if self.method == SparsityMethod::RegularizationBased && context.training.is_none() {
            tracing::warn!(
                "`rb_sparsity` learns its masks, so without --train they are chosen by magnitude"
            );
        }
        let level = context
            .training
            .and_then(|length| self.options.schedule(length))
            .map_or(self.level.unwrap_or(params.target()), |schedule| schedule.level(0));
        let dense = graph.clone();
        self.apply(graph, &self.masks_at(graph, level)?, zeros)?;
        let Some(feed) = context.calibration else { return Ok(()) };
        if level == 0.0 {
            let refitted_later = self.selection.users().filter(|_| context.training.is_some());
            return add_missing_biases(graph, context, refitted_later);
        }
        let users = self.selection.users().filter_map(|id| graph.layer(id));
        let layers: Vec<RefitLayer> = users.map(RefitLayer::whole).collect();
        Refit { reference: &dense, context, feed, samples: REFIT_SAMPLES }.run(graph, &layers)
    }

    fn attach<'a>(&'a self, hooks: &mut Hooks<'a>) {
        let is_training = hooks.is_training;
        for (at, (layer, mask)) in self.selection.layers.iter().zip(&self.masks).enumerate() {
            hooks.add(InsertionPoint::Weight(layer.weight), move |weight| {
                match is_training && self.learning()?.is_some() {
                    true => Ok(weight.f_mul(&scores::draw_mask(&self.scores[at])?)?),
                    false => Ok(weight.f_mul(mask)?),
                }
            });
        }
    }

    fn strip(&self, graph: &mut Graph) -> Result<()> {
        self.apply(graph, &self.masks, Constraint::Fixed)
    }

    fn describe(&self, graph: &Graph, plan: &mut Plan) {
        let treatment = if self.method == SparsityMethod::Constant {
            Treatment::ZerosKept
        } else {
            Treatment::Sparse
        };
        self.selection.describe(
            graph,
            plan,
            self.name(),
            |_| treatment.clone(),
            Treatment::LeftAlone,
        );
    }

    fn as_trainable(&self) -> Option<&dyn Trainable> {
        Some(self)
    }

    fn as_trainable_mut(&mut self) -> Option<&mut dyn Trainable> {
        Some(self)
    }
}
