//! Integer weights and activations.

mod activations;
mod calibration;

mod format;
mod hardware;
mod hawq;
mod headroom;
mod histogram;
mod layers;
mod learned;
mod observer;
mod options;
mod placement;
mod precision;
mod ranges;
mod registration;
mod report;
mod rounding;
mod settings;
mod token_quantizers;
mod token_scales;
mod training;
mod weights;

pub(super) use options::{Rounding, Symmetry};

use super::equalization::{Equalizer, RoundedLayer, ScaledOutputs};
use super::{Algorithm, TargetDevice, outliers, scopes, stacked_weights};
use crate::algorithms::training::Trainable;
use crate::calibration::Context;
use crate::error::Result;
use crate::graph::{Graph, Layer, NodeId};
use crate::plan::{Plan, Reason, Treatment};
use crate::runtime::{Hooks, InsertionPoint, prefer_channels_last};
use crate::targets::InputScales;
use crate::weights::Encoding;
use activations::ActivationQuantizer;
use calibration::RangeCalibration;
use format::Format;
use layers::{Choice, LayerPlanner};
use options::{Options, Role};
use rounding::{LayerInputs, round_weights};
use std::collections::HashSet;
use tch::Tensor;
use token_quantizers::TokenQuantizer;
use training::Training;
use weights::WeightQuantizer;

pub(super) const NAME: &str = "quantization";

const LEAST_FINE_BITS: u32 = 7;

pub(crate) struct Quantization {
    options: Options,
    target: Option<TargetDevice>,
    choices: Vec<Choice>,
    weights: Vec<WeightQuantizer>,
    activations: Vec<ActivationQuantizer>,
    token_quantizers: Vec<TokenQuantizer>,
    scaled_outputs: ScaledOutputs,
    training: Option<Training>,
    /// For training, the graph holds float weights that hooks round. Otherwise it holds the codes.
    has_shadows: bool,
}

impl Quantization {
    pub fn new(options: Options, target: Option<TargetDevice>) -> Self {
        Self {
            options,
            target,
            choices: Vec::new(),
            weights: Vec::new(),
            activations: Vec::new(),
            token_quantizers: Vec::new(),
            scaled_outputs: ScaledOutputs::default(),
            training: None,
            has_shadows: false,
        }
    }

    /// Returns the layers whose inputs are to be quantized.
    fn plan_layers(&mut self, graph: &Graph, context: &Context) -> Result<Vec<Layer>> {
        let options = &self.options;
        let device = self.target;
        scopes::require_matches(graph, context, options.scopes())?;
        options
            .initializer
            .precision
            .iter()
            .try_for_each(|precision| precision.require_matches(graph))?;
        (self.choices, self.weights) = LayerPlanner { graph, options, device, context }.plan()?;
        let full = self
            .choices
            .iter()
            .filter(|choice| choice.treatment == Treatment::WeightAndInputQuantized);
        Ok(full.filter_map(|choice| graph.layer(choice.node)).collect())
    }

    /// Whether rounding leaves the layers' inputs so nearly as they are that the float model's can
    /// stand for them.
    fn is_fine(&self) -> bool {
        let weights = self.weights.iter().map(|quantizer| quantizer.format);
        let activations = self.activations.iter().map(|quantizer| quantizer.format);
        let tokens = self.token_quantizers.iter().map(|quantizer| quantizer.format);
        weights
            .chain(activations)
            .chain(tokens)
            .all(|format| format.stored_bits() >= LEAST_FINE_BITS)
    }

    fn drop_unreached(&mut self, graph: &Graph) {
        let mut positions = Vec::new();
        let mut lost = HashSet::new();
        for mut quantizer in std::mem::take(&mut self.activations) {
            positions.push(self.activations.len());
            quantizer.joins = quantizer
                .joins
                .filter(|_| quantizer.has_joined)
                .map(|(concat, is_alone)| (positions[concat], is_alone));
            match quantizer.affine {
                Some(_) => self.activations.push(quantizer),
                None => lost.extend(quantizer.points.iter().map(|point| point.name(graph))),
            }
        }
        for choice in self.choices.iter_mut().filter(|choice| {
            !lost.is_empty() && choice.treatment == Treatment::WeightAndInputQuantized
        }) {
            if placement::input_names(graph, crate::graph::InPort::first(choice.node))
                .iter()
                .any(|name| lost.contains(name))
            {
                (choice.treatment, choice.reason) = (Treatment::WeightQuantized, Reason::Unreached);
            }
        }
    }

    /// Nothing for a layer whose input has a scale for each channel, and so is even already.
    fn rounded_layer(&self, graph: &Graph, layer: &Layer) -> Option<RoundedLayer> {
        let weight =
            self.weights.iter().find(|quantizer| quantizer.layer.weight == layer.weight)?.format;
        let input =
            self.options.format(Role::Activations, &placement::input_names(graph, layer.input()));
        let [input_steps, weight_steps] =
            [input, weight].map(|format| f64::from((1 << format.stored_bits()) - 1));
        (!input.per_channel).then(|| RoundedLayer {
            layer: layer.clone(),
            input_steps: Some(input_steps),
            weight_steps,
        })
    }

    fn rounded_layers(&self) -> Vec<Layer> {
        self.weights.iter().map(|quantizer| quantizer.layer.clone()).collect()
    }

    /// Evens out the tokens, and then the channels, of the inputs of `layers`.
    fn smooth(&mut self, graph: &mut Graph, context: &Context, layers: &[Layer]) -> Result<()> {
        outliers::split_off_at_tied_layers(graph, &self.rounded_layers())?;
        let Some(feed) = context.calibration else { return Ok(()) };
        let equalizer = Equalizer {
            context,
            feed,
            samples: self.options.range(Role::Activations, "").num_init_samples,
            may_fold: self.weights.iter().all(|quantizer| quantizer.format.per_channel),
            corrects_biases: true,
        };
        if !equalizer.is_restrained() {
            outliers::split_off_peaks(graph, context, feed, layers)?;
        }
        let mut layers: Vec<RoundedLayer> =
            layers.iter().filter_map(|layer| self.rounded_layer(graph, layer)).collect();
        let is_calibrated = |layer: &&Layer| token_symmetry(context, layer).is_none();
        if !equalizer.is_restrained() {
            token_scales::add_after_activations(
                graph,
                context,
                feed,
                layers.iter().map(|rounded| &rounded.layer).filter(is_calibrated),
            )?;
            // Those with token scales have lost their biases.
            for RoundedLayer { layer, .. } in &mut layers {
                layer.bias = graph.operand(layer.bias_port()).weight();
            }
        }
        let nodes: Vec<NodeId> = layers
            .iter()
            .map(|rounded| &rounded.layer)
            .filter(is_calibrated)
            .map(|layer| layer.node)
            .collect();
        self.scaled_outputs = equalizer.run(graph, layers)?;
        if equalizer.is_restrained() {
            return Ok(());
        }
        token_scales::add_for_heavy_tails(graph, context, feed, &nodes)
    }
}

/// The values, rising, that each of `rows` would get in this many bits. `importance` has their shape.
pub(super) fn levels(layer: &Layer, bits: u32, [rows, importance]: [&Tensor; 2]) -> Result<Tensor> {
    let quantizer = WeightQuantizer {
        layer: layer.clone(),
        format: Format { bits, ..Options::default().format(Role::Weights, &[]) },
        range: Default::default(),
        reason: String::new(),
        grid: None,
    };
    let highest = (1 << (bits - 1)) - 1;
    let codes = Tensor::f_arange_start(-highest, highest + 1, (tch::Kind::Float, rows.device()))?;
    Ok(quantizer.choose_grid(rows, Some(importance))?.scale.f_mul(&codes)?)
}

/// Nothing unless the layer's kernel finds a scale for each token by itself.
fn token_symmetry(context: &Context, layer: &Layer) -> Option<Symmetry> {
    match context.target.kernel(layer).ok()?.input_scales {
        InputScales::Calibrated => None,
        InputScales::PerToken { is_symmetric: true } => Some(Symmetry::Symmetric),
        InputScales::PerToken { is_symmetric: false } => Some(Symmetry::Asymmetric),
    }
}

fn attach_activations<'a>(
    quantizers: &'a [ActivationQuantizer],
    token_quantizers: &'a [TokenQuantizer],
    hooks: &mut Hooks<'a>,
) {
    token_quantizers.iter().for_each(|quantizer| quantizer.attach(hooks));
    for quantizer in quantizers {
        for point in &quantizer.points {
            hooks.add(*point, |tensor| quantizer.simulate(tensor));
        }
    }
}

impl Algorithm for Quantization {
    fn name(&self) -> &str {
        NAME
    }

    fn rounds(&self) -> bool {
        true
    }

    fn restructure(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        let layers = self.plan_layers(graph, context)?;
        if self.options.smooth_quant {
            self.smooth(graph, context, &layers)?;
        }
        if context.training.is_none() {
            stacked_weights::flatten(graph, &self.rounded_layers())?;
        }
        let layers = self.plan_layers(graph, context)?;
        let options = &self.options;
        let device = self.target;
        if let Some(precision) = options
            .initializer
            .precision
            .as_ref()
            .filter(|precision| precision.method != precision::WidthMethod::Manual)
        {
            if layers.is_empty() {
                tracing::warn!(
                    "`initializer.precision` has no effect, as no layer has a quantized input"
                );
            }
            let chosen = hawq::Hawq { graph, context, options, precision, device, layers: &layers }
                .choose()?;
            self.options
                .initializer
                .precision
                .iter_mut()
                .for_each(|precision| precision.chosen.clone_from(&chosen));
        }
        Ok(())
    }

    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        let mut layers = self.plan_layers(graph, context)?;
        let options = &self.options;
        let device = self.target;
        let by_token = layers
            .iter()
            .filter_map(|layer| Some((layer.clone(), token_symmetry(context, layer)?)))
            .collect();
        layers.retain(|layer| token_symmetry(context, layer).is_none());
        self.token_quantizers = TokenQuantizer::place(graph, options, by_token);
        self.activations = placement::Placer::place(graph, context, options, device, &layers)?;

        for choice in self
            .choices
            .iter_mut()
            .filter(|choice| choice.treatment == Treatment::WeightAndInputQuantized)
        {
            let name = placement::input_names(graph, crate::graph::InPort::first(choice.node));
            let is_calibrated = layers.iter().any(|layer| layer.node == choice.node);
            if is_calibrated && options.format(Role::Activations, &name).per_channel {
                choice.reason = Reason::InputScaledPerChannel;
            }
        }
        Ok(())
    }

    fn fit(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        if self.choices.iter().all(|choice| choice.treatment == Treatment::NotQuantized) {
            tracing::warn!(
                "no layer can be quantized; `tchpress inspect` gives each layer's reason"
            );
        }
        self.has_shadows = context.training.is_some();
        let float = graph.clone();
        let ranges = RangeCalibration::new(
            &self.activations,
            &float,
            context,
            rounding::samples(&self.weights),
        )?;
        let survey = ranges.survey();
        let is_one_walk = self.is_fine() && survey.is_some();
        match &survey {
            Some(survey) if is_one_walk => round_weights(
                &mut self.weights,
                graph,
                LayerInputs::Surveyed(survey),
                &self.options,
                context,
            )?,
            Some(survey) => survey.run()?,
            None => {}
        }
        drop(survey);
        ranges.finish(&mut self.activations)?;
        self.drop_unreached(graph);
        if is_one_walk {
            return Ok(());
        }
        let mut hooks = Hooks::default();
        attach_activations(&self.activations, &self.token_quantizers, &mut hooks);
        prefer_channels_last(graph, context.body, context.device, &mut hooks);
        round_weights(
            &mut self.weights,
            graph,
            LayerInputs::Rounded(&hooks),
            &self.options,
            context,
        )
    }

    fn attach<'a>(&'a self, hooks: &mut Hooks<'a>) {
        if let Some(training) = &self.training {
            return training.attach(self, hooks);
        }
        attach_activations(&self.activations, &self.token_quantizers, hooks);
        for quantizer in self.weights.iter().filter(|_| self.has_shadows) {
            hooks.add(InsertionPoint::Weight(quantizer.layer.weight), |weight| {
                quantizer.simulate(weight, quantizer.fitted()?)
            });
        }
    }

    fn strip(&self, graph: &mut Graph) -> Result<()> {
        for quantizer in self.weights.iter().filter(|_| self.has_shadows) {
            let id = quantizer.layer.weight;
            graph.set_encoding(
                id,
                Encoding::Quantized(quantizer.encode(&graph.weight(id).encoding.decode()?)?),
            )?;
        }
        self.token_quantizers.iter().try_for_each(|quantizer| quantizer.strip(graph))?;
        let device = graph.device();
        self.activations.iter().try_for_each(|quantizer| quantizer.strip(graph, device))
    }

    fn describe(&self, graph: &Graph, plan: &mut Plan) {
        report::describe(self, graph, plan);
        self.scaled_outputs.describe(graph, plan);
    }

    fn as_trainable(&self) -> Option<&dyn Trainable> {
        Some(self)
    }

    fn as_trainable_mut(&mut self) -> Option<&mut dyn Trainable> {
        Some(self)
    }
}
