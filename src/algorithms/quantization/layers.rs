//! Which layers are quantized, and why.

use super::hardware::OperatorClass;
use super::options::{Options, OverflowFix, Role};
use super::weights::WeightQuantizer;
use crate::algorithms::selection::{float_layer, other_layers, spared_weights};
use crate::algorithms::{TargetDevice, input_scaling};
use crate::calibration::Context;
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer, Node, NodeId};
use crate::libtorch::Literal;
use crate::ops::Kind;
use crate::plan::{Reason, Treatment};
use crate::runtime::InsertionPoint;
use std::collections::HashSet;

pub(super) struct Choice {
    pub node: NodeId,
    pub treatment: Treatment,
    pub reason: Reason,
}

pub(super) struct LayerPlanner<'a> {
    pub graph: &'a Graph,
    pub options: &'a Options,
    pub device: Option<TargetDevice>,
    pub context: &'a Context<'a>,
}

pub(super) fn operator_of(layer: &Layer) -> OperatorClass {
    match layer.kind {
        _ if layer.is_depthwise() => OperatorClass::Depthwise,
        kind if Kind::LAYERS.contains(&kind) => OperatorClass::Dense,
        _ => OperatorClass::Other,
    }
}

impl LayerPlanner<'_> {
    pub fn plan(&self) -> Result<(Vec<Choice>, Vec<WeightQuantizer>)> {
        let graph = self.graph;
        let first_layers = graph.first_of(self.context.body, &Kind::WEIGHTED);
        let spared = spared_weights(graph, self.context);
        let mut choices = Vec::new();
        let mut quantizers = Vec::<WeightQuantizer>::new();
        let mut taken = HashSet::new();
        for node in self.context.weighted_nodes(graph) {
            let (treatment, reason) = match self.quantizable(node) {
                Err(reason) => (Treatment::NotQuantized, reason),
                Ok(layer) if spared.contains(&layer.weight) => {
                    (Treatment::NotQuantized, Reason::FixedTransform)
                }
                Ok(layer) => {
                    let float_input =
                        self.why_input_stays_float(&layer, first_layers.contains(&node));
                    if taken.insert(layer.weight) {
                        let quantizer = self.weight_quantizer(layer, &first_layers)?;
                        // A weight from an earlier run is rounded again only if it is too wide.
                        let integer = graph.weight(quantizer.layer.weight).encoding.as_integer();
                        let is_narrow = integer
                            .is_some_and(|weight| weight.bits <= quantizer.format.stored_bits());
                        quantizers.extend((!is_narrow).then_some(quantizer));
                    }
                    match float_input {
                        Some(reason) => (Treatment::WeightQuantized, reason),
                        None => (Treatment::WeightAndInputQuantized, Reason::HasIntegerKernel),
                    }
                }
            };
            choices.push(Choice { node, treatment, reason });
        }
        for layer in other_layers(graph, self.context) {
            let node = layer.node;
            let name = format!("{}|WEIGHT", graph.node(layer.node).name);
            let refusal = self.options.exclusion(Role::Weights, &name);
            let (treatment, reason) = match refusal {
                Some(why) => (Treatment::NotQuantized, Reason::Excluded(why)),
                None if Kind::WEIGHTED.contains(&graph.kind(node)) => {
                    (Treatment::WeightQuantized, Reason::Computed)
                }
                None => (Treatment::WeightQuantized, Reason::NoIntegerKernel),
            };
            choices.retain(|choice| choice.node != node);
            choices.push(Choice { node, treatment, reason });
            let encoding = &graph.weight(layer.weight).encoding;
            if refusal.is_none()
                && encoding.as_integer().is_none()
                && encoding.stored_by().is_none()
            {
                quantizers.push(self.weight_quantizer(layer, &first_layers)?);
            }
        }
        Ok((choices, quantizers))
    }

    fn quantizable(&self, node: NodeId) -> Result<Layer, Reason> {
        let graph = self.graph;
        let layer = float_layer(graph, node)?;
        let excluded = |user: NodeId| {
            self.options.exclusion(Role::Weights, &format!("{}|WEIGHT", graph.node(user).name))
        };
        if let Some(reason) = excluded(node) {
            return Err(Reason::Excluded(reason));
        }
        let mut users = graph.weight_readers(layer.weight).iter().map(|reader| reader.node);
        match users
            .find(|user| Kind::WEIGHTED.contains(&graph.kind(*user)) && excluded(*user).is_some())
        {
            Some(user) => Err(Reason::SharedWithFloat(graph.node(user).name.clone())),
            None => Ok(layer),
        }
    }

    fn why_input_stays_float(&self, layer: &Layer, is_first: bool) -> Option<Reason> {
        let graph = self.graph;
        let example = graph.example(graph.operand(layer.input()));
        let name = InsertionPoint::Input(layer.input()).name(graph);
        let mut users =
            graph.weight_readers(layer.weight).iter().filter_map(|reader| graph.layer(reader.node));
        let reason = if let Err(reason) = self.context.target.kernel(layer) {
            reason
        } else if self.own_quantizer(layer).is_some() {
            Reason::InputAlreadyQuantized
        } else if graph.body_of(layer.node) != self.context.body {
            Reason::OtherMethod
        } else if example.is_none() && graph.block_of(layer.node) != self.context.body {
            Reason::Unreached
        } else if example.is_none_or(|example| example.kind != tch::Kind::Float) {
            Reason::InputNotFloat32
        } else if layer.convolution.is_some()
            && example.is_some_and(|e| e.shape.len() != layer.shape.len())
        {
            Reason::NoBatchAxis
        } else if users.any(|user| user.filter_axis() != 0) {
            Reason::SharedWithTransposed
        } else if is_first && !self.options.quantize_inputs {
            Reason::ModelInputsStayFloat
        } else {
            return self
                .options
                .exclusion(Role::Activations, &name)
                .map(Reason::ExcludedForActivations);
        };
        Some(reason)
    }

    /// The one that the model already has before the layer.
    fn own_quantizer(&self, layer: &Layer) -> Option<&Node> {
        input_scaling::sources(self.graph, layer.input())
            .map(|source| self.graph.node(source.node))
            .find(|node| node.kind() == Kind::FakeQuantize)
    }

    fn weight_quantizer(&self, layer: Layer, first_layers: &[NodeId]) -> Result<WeightQuantizer> {
        let graph = self.graph;
        let users: Vec<Layer> =
            graph.weight_readers(layer.weight).iter().filter_map(|r| graph.layer(r.node)).collect();
        let names = |user: &Layer| [format!("{}|WEIGHT", graph.node(user.node).name)];
        // An override on any layer that shares the weight counts.
        let plain = self.options.format(Role::Weights, &[]);
        let format_of = |user: &Layer| self.options.format(Role::Weights, &names(user));
        let overridden =
            users.iter().chain([&layer]).map(format_of).find(|format| *format != plain);
        let mut format = overridden.unwrap_or(plain);
        TargetDevice::check(self.device, operator_of(&layer), Role::Weights, format)
            .map_err(|fault| Error::Config(format!("{}: {fault}", graph.node(layer.node).name)))?;

        let code_limit = |user: &Layer| {
            let limit = self.context.target.kernel(user).ok()?.code_limit?;
            let is_first = first_layers.contains(&user.node);
            let is_covered = match self.options.overflow_fix {
                OverflowFix::Enable => true,
                OverflowFix::FirstLayerOnly => is_first,
                OverflowFix::Disable => false,
            };
            let may_overflow = match self.own_quantizer(user) {
                Some(quantizer) => {
                    let largest = quantizer.literal("quant_max").and_then(Literal::as_int);
                    largest.is_none_or(|largest| largest > limit.harmless_input)
                }
                None => self.why_input_stays_float(user, is_first).is_none(),
            };
            (is_covered && may_overflow).then_some(limit)
        };
        let mut reason = "a layer's weight".to_owned();
        let strictest = users.iter().filter_map(code_limit).min_by_key(|limit| limit.largest);
        // The widest codes of this many bits would reach the limit.
        if let Some(limit) = strictest.filter(|limit| 1 << (format.bits - 1) > limit.largest) {
            format.code_limit = Some(limit.largest);
            reason += &format!(", in {} bits so that {}", format.stored_bits(), limit.purpose);
        }
        let names = names(&layer);
        let range = self.options.overridden_range(Role::Weights, &names);
        let range = range.unwrap_or_else(|| self.options.range(Role::Weights, &names[0]));
        Ok(WeightQuantizer { layer, format, range, reason, grid: None })
    }
}
