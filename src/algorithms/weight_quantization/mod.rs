//! Integer weights under float activations.

mod errors;
mod options;
mod registration;
mod scheme;

pub(super) use options::Options;

use super::equalization::{Equalizer, RoundedLayer};
use super::quantization::Rounding;
use super::selection::{Selection, spared_weights};
use super::{Algorithm, input_scaling, outliers, stacked_weights};
use crate::calibration::rounding::{self, filter_slices, mean_error};
use crate::calibration::{
    Context, Covariance, LayerStatistics, LearnedRounding, Moments, Pass, shift_biases,
};
use crate::error::Result;
use crate::graph::{Constraint, Graph, Layer, Weight};
use crate::ops::Kind;
use crate::plan::{Plan, Reason, Treatment};
use crate::runtime::{Hooks, InsertionPoint};
use crate::search::{self, CostLimit, Variant};
use crate::weights::{Encoding, Grid, straight_through};
use scheme::Scheme;
use tch::Tensor;

const NAME: &str = "weight_quantization";
const SCALE_BITS: u32 = 16;
/// Activation-aware scaling tries these powers of each input's variance.
const SCALING_POWERS: [f64; 3] = [0.125, 0.25, 0.375];
/// It adds a multiplication, so it must cut the error by this factor.
const MIN_SCALING_GAIN: f64 = 1.1;

pub(crate) struct WeightQuantization {
    options: Options,
    selection: Selection,
    /// One for each weight.
    quantizers: Vec<Quantizer>,
}

struct Quantizer {
    scheme: Scheme,
    /// Why it is not the scheme that was asked for, if so.
    exception: Option<Reason>,
    /// Only for training, where the graph holds float weights that are rounded to it.
    grid: Option<Grid>,
}

impl Quantizer {
    fn plain(layer: &Layer, exception: Reason) -> Self {
        Self { scheme: Scheme::plain(row_length(layer)), exception: Some(exception), grid: None }
    }
}

fn row_length(layer: &Layer) -> i64 {
    layer.shape.iter().product::<i64>() / layer.shape[layer.filter_axis()]
}

impl WeightQuantization {
    pub fn new(options: Options) -> Self {
        Self { options, selection: Selection::default(), quantizers: Vec::new() }
    }

    /// The layers whose weights are floats while they train.
    fn shadows(&self) -> impl Iterator<Item = (&Layer, Scheme, &Grid)> {
        let all = self.selection.layers.iter().zip(&self.quantizers);
        all.filter_map(|(layer, quantizer)| {
            Some((layer, quantizer.scheme, quantizer.grid.as_ref()?))
        })
    }

    fn quantizer(&self, graph: &Graph, layer: &Layer, will_train: bool) -> Quantizer {
        let overridden = self.options.scope_overrides.of_layer(graph, layer);
        self.quantizer_of(
            graph,
            layer,
            overridden.map_or(self.options.bits, |changes| changes.bits),
            will_train,
        )
    }

    fn quantizer_of(&self, graph: &Graph, layer: &Layer, bits: u32, will_train: bool) -> Quantizer {
        let length = row_length(layer);
        let scheme = self.options.scheme(bits, length);
        let group_size = scheme.group_size;
        let mut users =
            graph.weight_readers(layer.weight).iter().map(|reader| graph.layer(reader.node));
        let takes_groups = match layer.is_other() {
            // Errors in a recurrent weight add up from step to step.
            true => !will_train && layer.kind != Kind::Recurrent,
            false => users.all(|user| user.is_some_and(|user| user.is_linear_or_convolution())),
        };
        // A last group that falls short is padded. Checkpoints have such a layer in 8 bits.
        let can_pad = length > group_size && !will_train;
        let exception = if scheme == Scheme::plain(length) {
            None
        } else if !takes_groups {
            Some(Reason::SharedWithOtherKind)
        } else if graph.weight(layer.weight).clusters.holds() {
            Some(Reason::HasClusters)
        } else {
            (length % group_size != 0 && !can_pad || bits <= 4 && group_size % 2 == 1)
                .then_some(Reason::UnevenGroups(length))
        };
        exception.map_or(Quantizer { scheme, exception: None, grid: None }, |reason| {
            Quantizer::plain(layer, reason)
        })
    }

    /// One scale cannot serve the weights of channels that come in very different units.
    fn equalize(&self, graph: &mut Graph, context: &Context) -> Result<()> {
        let is_wanted = self.options.equalize_channels == Some(true) && context.training.is_none();
        let Some(feed) = context.calibration.filter(|_| is_wanted) else { return Ok(()) };
        let rounded = |(layer, quantizer): (&Layer, &Quantizer)| RoundedLayer {
            layer: layer.clone(),
            input_steps: None,
            weight_steps: f64::from((1 << quantizer.scheme.bits) - 1),
        };
        let layers = self.selection.layers.iter().zip(&self.quantizers).map(rounded).collect();
        let equalizer = Equalizer {
            context,
            feed,
            samples: self.options.num_init_samples,
            may_fold: false,
            corrects_biases: self.options.measures_layers(),
        };
        equalizer.run(graph, layers).map(drop)
    }

    /// Gives 8 bits to the layers whose error counts most for their size, up to their share.
    fn widen_sensitive(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        let all = self.selection.layers.iter().zip(&mut self.quantizers);
        let is_open = |layer: &Layer| self.options.scope_overrides.of_layer(graph, layer).is_none();
        let narrow: Vec<_> =
            all.filter(|(layer, quantizer)| quantizer.scheme.bits <= 4 && is_open(layer)).collect();
        let trials: Vec<_> =
            narrow.iter().map(|(layer, quantizer)| (*layer, quantizer.scheme)).collect();
        let errors = errors::measure(graph, context, &trials, self.options.num_init_samples)?;

        let size = |layer: &Layer| layer.shape.iter().product::<i64>() as f64;
        let variants = |((layer, _), error): (&(&Layer, Scheme), f64)| {
            vec![Variant { error, cost: 0.0 }, Variant { error: 0.0, cost: size(layer) }]
        };
        let variants: Vec<_> = trials.iter().zip(errors).map(variants).collect();
        let room =
            self.options.sensitive_share * trials.iter().map(|(layer, _)| size(layer)).sum::<f64>();
        let chosen = search::choose(&variants, CostLimit::SpendUpTo(room)).chosen;
        for ((layer, quantizer), _) in
            narrow.into_iter().zip(chosen).filter(|(_, variant)| *variant == 1)
        {
            *quantizer = Quantizer::plain(layer, Reason::Sensitive);
        }
        Ok(())
    }
}

/// Some `rows` of the layer's weight in this many bits, and the bits that each weight then takes with
/// its group's scale and zero point. Nothing if the layer cannot have that width.
pub(super) fn nearest(
    options: &Options,
    graph: &Graph,
    layer: &Layer,
    bits: u32,
    [rows, importance]: [&Tensor; 2],
) -> Result<Option<(Tensor, f64)>> {
    let Quantizer { scheme, exception: None, .. } =
        WeightQuantization::new(options.clone()).quantizer_of(graph, layer, bits, false)
    else {
        return Ok(None);
    };
    let stored = f64::from(bits) + f64::from(SCALE_BITS + bits) / scheme.group_size as f64;
    Ok(Some((scheme.fit(rows, Some(importance))?.round(rows)?, stored)))
}

/// Rounds one weight, and returns its grid.
fn fit_layer(
    graph: &mut Graph,
    layer: &Layer,
    scheme: Scheme,
    statistics: Option<&LayerStatistics>,
    options: &Options,
    will_train: bool,
) -> Result<Grid> {
    // Rounding to nearest keeps equal values equal.
    let measured = statistics.filter(|_| !graph.weight(layer.weight).clusters.holds());
    let mut covariance = measured.map(LayerStatistics::covariance).transpose()?.flatten();
    let mut factors = None;
    if let Some(covariance) = &mut covariance
        && options.activation_aware_scaling == Some(true)
        && layer.kind == Kind::Linear
        && input_scaling::can_scale(graph, layer)
    {
        factors = scaling_factors(scheme, layer, &graph.weight(layer.weight).encoding, covariance)?;
        if let Some(factors) = &factors {
            input_scaling::scale_inputs(graph, std::slice::from_ref(layer), factors)?;
            covariance.divide_inputs(factors)?;
        }
    }
    let stored = graph.weight(layer.weight);
    let uses_gptq = options.weight_rounding == Some(Rounding::Gptq);
    let (quantized, grid) = scheme.round(layer, stored, covariance, uses_gptq)?;
    // The graph holds only the shadow of a weight whose clusters are being learned.
    if stored.clusters == Constraint::Live {
        return Ok(grid);
    }
    let rounded = Encoding::Quantized(quantized);
    let shift = statistics.map(|statistics| {
        mean_error(layer, [&stored.encoding, &rounded], statistics, factors.as_ref())
    });
    let shift = shift.transpose()?;
    match will_train {
        true => graph.set_encoding(layer.weight, Encoding::Dense(rounded.decode()?))?,
        false => store(graph, layer, rounded)?,
    }
    shift_biases(graph, statistics.map(|statistics| statistics.bias_owner(layer)).zip(shift))?;
    Ok(grid)
}

fn store(graph: &mut Graph, layer: &Layer, codes: Encoding) -> Result<()> {
    let weight = graph.weight(layer.weight).with_encoding(codes);
    graph.set_weight(layer.weight, Weight { stays_packed: true, ..weight })
}

/// AWQ: weights that meet large inputs are scaled up, and so get finer steps.
fn scaling_factors(
    scheme: Scheme,
    layer: &Layer,
    weight: &Encoding,
    covariance: &Covariance,
) -> Result<Option<Tensor>> {
    let importance = covariance.importance()?;
    let relative = importance.f_div(&importance.f_median()?)?;
    let mut unscaled_error = 0.0;
    let mut errors = [0.0; SCALING_POWERS.len()];
    for slice in filter_slices(layer, weight)? {
        let rows = slice.decode()?;
        unscaled_error += scheme.error(&rows, &importance)?;
        for (error, power) in errors.iter_mut().zip(SCALING_POWERS) {
            let factors = relative.f_pow_tensor_scalar(power)?;
            *error +=
                scheme.error(&rows.f_mul(&factors)?, &importance.f_div(&factors.f_square()?)?)?;
        }
    }
    let gains = errors
        .into_iter()
        .zip(SCALING_POWERS)
        .filter(|(error, _)| *error < unscaled_error / MIN_SCALING_GAIN);
    let best = gains.min_by(|a, b| a.0.total_cmp(&b.0));
    Ok(best.map(|(_, power)| relative.f_pow_tensor_scalar(power)?.f_squeeze_dim(0)).transpose()?)
}

impl Algorithm for WeightQuantization {
    fn name(&self) -> &str {
        NAME
    }

    fn rounds(&self) -> bool {
        true
    }

    fn restructure(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        self.place(graph, context)?;
        outliers::split_off_at_tied_layers(graph, &self.selection.layers)?;
        self.equalize(graph, context)?;
        match context.training {
            Some(_) => Ok(()),
            None => stacked_weights::flatten(graph, &self.selection.layers),
        }
    }

    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        let scopes = [&self.options.ignored_scopes, &self.options.target_scopes];
        super::scopes::require_matches(graph, context, self.options.scope_overrides.0.keys())?;
        let spared = spared_weights(graph, context);
        let refusal = |layer: &Layer| {
            if spared.contains(&layer.weight) {
                return Some(Reason::FixedTransform);
            }
            let integer = graph.weight(layer.weight).encoding.as_integer()?;
            (integer.bits <= self.options.bits).then_some(Reason::AlreadyNarrow)
        };
        self.selection = Selection::new(graph, context, scopes, refusal)?
            .with_other_layers(graph, context, scopes, refusal);
        self.quantizers = self
            .selection
            .layers
            .iter()
            .map(|layer| self.quantizer(graph, layer, context.training.is_some()))
            .collect();
        Ok(())
    }

    fn fit(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        self.selection.warn_if_empty(NAME);
        if self.options.sensitive_share > 0.0 {
            self.widen_sensitive(graph, context)?;
        }
        let Self { options, selection: Selection { layers, .. }, quantizers } = self;
        let uses_data = options.measures_layers();
        if context.training.is_some() && options.learning_steps > Some(0) {
            tracing::warn!(
                "`learning_steps` has no effect in training, which moves the weights itself"
            );
        }
        if (uses_data || options.learning_steps > Some(0)) && context.calibration.is_none() {
            tracing::warn!(
                "without --data, weights are rounded to nearest, which loses more accuracy"
            );
        }
        let moments = if uses_data { Moments::Covariances } else { Moments::Nothing };
        let pass = Pass {
            stage: "rounding weights",
            context,
            layers,
            moments,
            samples: options.num_init_samples,
        };
        let steps = options.learning_steps.filter(|steps| *steps > 0 && context.training.is_none());
        let learning = steps.zip(context.calibration).map(|both| (both, graph.clone()));
        pass.run_in_order(graph, &Hooks::default(), &mut |graph, at, statistics| {
            let will_train = context.training.is_some();
            let grid = fit_layer(
                graph,
                &layers[at],
                quantizers[at].scheme,
                statistics,
                options,
                will_train,
            )?;
            quantizers[at].grid = will_train.then_some(grid);
            Ok(())
        })?;
        let Some(((steps, feed), float)) = learning else { return Ok(()) };
        let narrow =
            layers.iter().zip(quantizers).filter(|(_, quantizer)| quantizer.scheme.bits <= 4);
        let weights: Vec<_> = narrow.map(|(layer, _)| layer.weight).collect();
        let samples = options.num_init_samples;
        LearnedRounding { context, feed, samples, steps, float: &float, weights: &weights }
            .run(graph)
    }

    fn attach<'a>(&'a self, hooks: &mut Hooks<'a>) {
        for (layer, _, grid) in self.shadows() {
            hooks.add(InsertionPoint::Weight(layer.weight), |weight| {
                let rounded = grid.round(&layer.rows(&weight.f_detach()?)?)?;
                straight_through(&layer.weight_from_rows(&rounded)?, weight)
            });
        }
    }

    fn strip(&self, graph: &mut Graph) -> Result<()> {
        self.shadows().try_for_each(|(layer, scheme, grid)| {
            let values = graph.weight(layer.weight).encoding.decode()?;
            let quantized = rounding::nearest(layer, &values, grid, scheme.bits)?;
            store(graph, layer, Encoding::Quantized(quantized))
        })
    }

    fn describe(&self, graph: &Graph, plan: &mut Plan) {
        let treatment = |id| {
            let weight = graph.layer(id).map(|layer| layer.weight);
            let mut all = self.selection.layers.iter().zip(&self.quantizers);
            match all.find(|(layer, _)| layer.node == id || Some(layer.weight) == weight) {
                Some((_, Quantizer { exception: Some(reason), .. })) => {
                    Treatment::EightBits(reason.clone())
                }
                Some((_, Quantizer { scheme, .. })) => {
                    Treatment::Groups { bits: scheme.bits, size: scheme.group_size }
                }
                None => Treatment::WeightQuantized,
            }
        };
        self.selection.describe(graph, plan, NAME, treatment, Treatment::WeightLeftFloat);
    }
}
