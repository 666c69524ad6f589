//! Quantization-aware training: every quantizer with a learned range, from its starting step on.

use super::Quantization;
use super::learned::{LearnedAffine, LearnedGrid, Registry};
use super::options::{StartEpochs, Symmetry};
use crate::algorithms::training::{MaskChange, Trainable, Variables};
use crate::calibration::Context;
use crate::error::Result;
use crate::graph::Graph;
use crate::plan::TrainingLength;
use crate::runtime::{Hooks, InsertionPoint};
use tch::Device;

pub(super) struct Training {
    pub step: u64,
    weights_start: u64,
    activations_start: u64,
    /// One for each weight quantizer.
    grids: Vec<LearnedGrid>,
    affines: Vec<LearnedAffine>,
    /// For each activation quantizer, its place in `affines`; a concat's inputs share the concat's.
    affine_of: Vec<usize>,
}

impl Training {
    pub fn new(
        quantization: &Quantization,
        graph: &Graph,
        length: TrainingLength,
        device: Device,
        variables: &mut Variables,
    ) -> Result<Self> {
        let StartEpochs {
            weights_quant_start_epoch: weights,
            activations_quant_start_epoch: activations,
        } = quantization.options.params;
        if length.epochs.is_some_and(|epochs| weights.max(activations) >= epochs) {
            tracing::warn!(
                "training ends before all quantizers start, and the export will still use them"
            );
        }
        let mut registry = Registry {
            variables,
            rate_factor: quantization.options.compression_lr_multiplier,
            device,
        };
        let mut grids = Vec::new();
        let mut affines = Vec::new();
        let mut affine_of = Vec::new();
        for quantizer in &quantization.weights {
            let name = InsertionPoint::Weight(quantizer.layer.weight).name(graph);
            grids.push(LearnedGrid::new(&name, quantizer.fitted()?, &mut registry)?);
        }
        for quantizer in &quantization.activations {
            if let Some((concat, _)) = quantizer.joins.filter(|_| quantizer.has_joined) {
                affine_of.push(affine_of[concat]);
                continue;
            }
            let name = quantizer.points[0].name(graph);
            let is_asymmetric = quantizer.format.mode == Symmetry::Asymmetric;
            affine_of.push(affines.len());
            affines.push(LearnedAffine::new(
                &name,
                quantizer.fitted()?,
                is_asymmetric,
                &mut registry,
            )?);
        }
        let [weights_start, activations_start] =
            [weights, activations].map(|epoch| epoch.saturating_mul(length.steps_per_epoch));
        Ok(Self { step: 0, weights_start, activations_start, grids, affines, affine_of })
    }

    pub fn has_started(&self) -> bool {
        self.step >= self.weights_start.max(self.activations_start)
    }

    pub fn attach<'a>(&'a self, quantization: &'a Quantization, hooks: &mut Hooks<'a>) {
        for (quantizer, learned) in
            quantization.weights.iter().zip(&self.grids).filter(|_| self.step >= self.weights_start)
        {
            hooks.add(InsertionPoint::Weight(quantizer.layer.weight), |weight| {
                quantizer.simulate(weight, &learned.grid()?)
            });
        }
        if self.step >= self.activations_start {
            quantization.token_quantizers.iter().for_each(|quantizer| quantizer.attach(hooks));
        }
        for (quantizer, affine) in quantization
            .activations
            .iter()
            .zip(&self.affine_of)
            .filter(|_| self.step >= self.activations_start)
        {
            let axis = quantizer.format.per_channel.then_some(quantizer.channel_axis as i64);
            for point in &quantizer.points {
                hooks.add(*point, move |tensor| self.affines[*affine].simulate(tensor, axis));
            }
        }
    }

    /// Gives each quantizer the range that it has learned.
    pub fn finish(self, quantization: &mut Quantization) -> Result<()> {
        for (quantizer, learned) in quantization.weights.iter_mut().zip(&self.grids) {
            quantizer.grid = Some(learned.grid()?);
        }
        for (quantizer, affine) in quantization.activations.iter_mut().zip(&self.affine_of) {
            quantizer.affine = Some(self.affines[*affine].affine()?);
        }
        Ok(())
    }
}

impl Trainable for Quantization {
    fn start_training(
        &mut self,
        graph: &Graph,
        context: &Context,
        variables: &mut Variables,
    ) -> Result<()> {
        self.training = context
            .training
            .map(|length| Training::new(self, graph, length, context.device, variables))
            .transpose()?;
        Ok(())
    }

    fn advance(
        &mut self,
        _graph: &Graph,
        _context: &Context,
        step: u64,
    ) -> Result<Option<MaskChange>> {
        self.training.iter_mut().for_each(|training| training.step = step);
        Ok(None)
    }

    fn is_at_target(&mut self) -> Result<bool> {
        Ok(self.training.as_ref().is_none_or(Training::has_started))
    }

    fn finish_training(&mut self) -> Result<()> {
        self.training.take().map_or(Ok(()), |training| training.finish(self))
    }
}
