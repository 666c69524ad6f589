//! Integer weights under float activations.

mod grid;
mod options;

pub(crate) use options::Options;

use super::fitting::{LayerStatistics, Measure, Pass, correct_bias, gptq};
use super::quantization::{Rounding, Symmetry};
use super::selection::Selection;
use super::{Algorithm, Context, input_scaling, outliers, sensitivity};
use crate::encoding::{Encoding, is_finite, straight_through};
use crate::error::{Error, Result};
use crate::graph::{Constraint, Graph, Layer, Weight};
use crate::runtime::{Hooks, InsertionPoint};
use crate::summary::Plan;
use grid::{Grid, Scheme};
use tch::Tensor;

pub(crate) const NAME: &str = "weight_quantization";
const RANKING_SAMPLES: usize = 16;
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
    exception: Option<String>,
    grid: Option<Grid>,
}

impl Quantizer {
    fn plain(layer: &Layer, exception: String) -> Self {
        Self { scheme: Scheme::plain(row_length(layer)), exception: Some(exception), grid: None }
    }

    fn fitted(&self) -> Result<&Grid> {
        self.grid.as_ref().ok_or_else(|| Error::internal("a weight quantizer was not fitted"))
    }
}

fn row_length(layer: &Layer) -> i64 {
    layer.shape.iter().product::<i64>() / layer.shape[layer.filter_axis()]
}

impl WeightQuantization {
    pub fn new(options: Options) -> Self {
        Self { options, selection: Selection::default(), quantizers: Vec::new() }
    }

    fn quantizer(&self, graph: &Graph, layer: &Layer) -> Quantizer {
        let (Options { bits, group_size, mode, .. }, length) = (&self.options, row_length(layer));
        let group_size = group_size.filter(|size| *size != options::WHOLE_FILTER).unwrap_or(length);
        let scheme = Scheme { bits: *bits, group_size, mode: mode.unwrap_or(Symmetry::Symmetric) };
        let mut users =
            graph.weight_readers(layer.weight).iter().map(|reader| graph.layer(reader.node));
        let exception = if scheme == Scheme::plain(length) {
            None
        } else if !users.all(|user| user.is_some_and(|user| user.kernel_family().is_some())) {
            Some("it is not the weight of linear layers or convolutions alone".to_owned())
        } else if graph.weight(layer.weight).clusters.holds() {
            Some("groups would break up its clusters".to_owned())
        } else {
            (length % group_size != 0 || *bits == 4 && group_size % 2 == 1)
                .then(|| format!("its {length} inputs do not divide into even groups"))
        };
        exception.map_or(Quantizer { scheme, exception: None, grid: None }, |reason| {
            Quantizer::plain(layer, reason)
        })
    }

    /// Gives 8 bits to the layers whose error counts most for their size, up to their share.
    fn widen_sensitive(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        let narrow: Vec<usize> =
            (0..self.quantizers.len()).filter(|at| self.quantizers[*at].scheme.bits == 4).collect();
        let layers: Vec<Layer> =
            narrow.iter().map(|at| self.selection.layers[*at].clone()).collect();
        let weight = |layer: &Layer| graph.weight(layer.weight).encoding.decode();
        let round = |(layer, at): (&Layer, &usize)| {
            let rows = layer.rows(&weight(layer)?)?;
            layer.weight_from_rows(&self.quantizers[*at].scheme.fit(&rows, None)?.round(&rows)?)
        };
        let rounded: Vec<Tensor> = layers.iter().zip(&narrow).map(round).collect::<Result<_>>()?;
        let errors: Vec<f64> = match context.calibration {
            Some(feed) => {
                let mut variant = |at: usize, input: &Tensor| {
                    Ok(vec![sensitivity::call_with(
                        graph,
                        layers[at].node,
                        (0, input),
                        Some(&rounded[at]),
                    )?])
                };
                let samples = RANKING_SAMPLES.min(self.options.num_init_samples);
                let each =
                    sensitivity::measure(graph, context, feed, samples, &layers, &mut variant)?;
                each.iter().map(|own| own.iter().sum()).collect()
            }
            None => {
                let relative = |(layer, rounded): (&Layer, &Tensor)| -> Result<f64> {
                    let exact = weight(layer)?;
                    Ok(exact
                        .f_dist(rounded)?
                        .f_div(&exact.f_norm()?.f_clamp_min(1e-30)?)?
                        .f_double_value(&[])?
                        .powi(2))
                };
                layers.iter().zip(&rounded).map(relative).collect::<Result<_>>()?
            }
        };
        let size = |at: usize| rounded[at].numel() as f64;
        let mut order: Vec<usize> = (0..layers.len()).collect();
        order.sort_by(|a, b| (errors[*b] / size(*b)).total_cmp(&(errors[*a] / size(*a))));
        let mut room = self.options.sensitive_share * (0..layers.len()).map(size).sum::<f64>();
        for at in order {
            if size(at) <= room {
                room -= size(at);
                self.quantizers[narrow[at]] =
                    Quantizer::plain(&layers[at], "it is among the most sensitive".to_owned());
            }
        }
        Ok(())
    }
}

/// Rounds one weight, and returns its grid.
fn fit_layer(
    graph: &mut Graph,
    layer: &Layer,
    scheme: Scheme,
    statistics: Option<&LayerStatistics>,
    options: &Options,
) -> Result<Grid> {
    let stored = graph.weight(layer.weight);
    let (mut rows, zeros, clusters) =
        (layer.rows(&stored.encoding.decode()?)?, stored.zeros, stored.clusters);
    if !is_finite(&rows)? {
        return Err(Error::Torch("the weight holds infinite or NaN values".to_owned()));
    }
    let measured = statistics.filter(|own| own.rows() > 0.0 && !clusters.holds());
    let mut covariance = measured.map(LayerStatistics::covariance).transpose()?;
    let mut factors = None;
    if let Some(own) = &mut covariance
        && options.activation_aware_scaling == Some(true)
        && input_scaling::can_scale(graph, layer)
    {
        factors = scaling_factors(scheme, &rows, own)?;
        if let Some(factors) = &factors {
            input_scaling::scale_inputs(graph, std::slice::from_ref(layer), factors)?;
            (rows, *own) = (rows.f_mul(factors)?, own.f_div(&factors.f_outer(factors)?)?);
        }
    }
    let importance = covariance
        .as_ref()
        .map(|own| LayerStatistics::importance(own, rows.size()[0]))
        .transpose()?;
    let grid = scheme.fit(&rows, importance.as_ref())?;
    // The graph holds only the shadow of a weight whose clusters are being learned.
    if clusters == Constraint::Live {
        return Ok(grid);
    }
    let rounded = match covariance
        .zip(measured)
        .filter(|_| options.weight_rounding == Some(Rounding::Gptq))
    {
        Some((covariance, measured)) => {
            gptq::round(&rows, covariance, measured.rows(), zeros.holds(), &grid.column_rounder()?)?
        }
        None => grid.round(&rows)?,
    };
    let lost = rows.f_sub(&rounded)?;
    graph.set_encoding(layer.weight, Encoding::Dense(layer.weight_from_rows(&rounded)?))?;
    // The statistics are of the input before any scaling.
    correct_bias(
        graph,
        layer,
        statistics,
        &factors.map_or(Ok(lost.shallow_clone()), |factors| lost.f_div(&factors))?,
    )?;
    Ok(grid)
}

/// AWQ: weights that meet large inputs are scaled up, and so get finer steps.
fn scaling_factors(scheme: Scheme, rows: &Tensor, covariance: &Tensor) -> Result<Option<Tensor>> {
    let importance = LayerStatistics::importance(covariance, 1)?;
    let mut best = (scheme.error(rows, &importance)? / MIN_SCALING_GAIN, None);
    for power in SCALING_POWERS {
        let factors = importance.f_div(&importance.f_median()?)?.f_pow_tensor_scalar(power)?;
        let error =
            scheme.error(&rows.f_mul(&factors)?, &importance.f_div(&factors.f_square()?)?)?;
        if error < best.0 {
            best = (error, Some(factors.f_squeeze_dim(0)?));
        }
    }
    Ok(best.1)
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
        outliers::split_off_at_tied_layers(graph, &self.selection.layers)
    }

    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        let scopes = [&self.options.ignored_scopes, &self.options.target_scopes];
        let refusal = |layer: &Layer| {
            let integer = graph.weight(layer.weight).encoding.as_integer()?;
            (integer.bits <= self.options.bits)
                .then(|| "its weight is already that narrow".to_owned())
        };
        self.selection =
            Selection::new(graph, context, scopes, refusal)?.with_other_layers(graph, scopes);
        self.quantizers =
            self.selection.layers.iter().map(|layer| self.quantizer(graph, layer)).collect();
        Ok(())
    }

    fn fit(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        self.selection.warn_if_empty(NAME);
        if self.options.sensitive_share > 0.0 {
            self.widen_sensitive(graph, context)?;
        }
        let Self { options, selection: Selection { layers, .. }, quantizers } = self;
        let uses_data = options.weight_rounding == Some(Rounding::Gptq)
            || options.activation_aware_scaling == Some(true);
        if uses_data && context.calibration.is_none() {
            tracing::warn!(
                "without --data, weights are rounded to nearest, which loses more accuracy"
            );
        }
        let measure = if uses_data { Measure::Covariances } else { Measure::Nothing };
        let pass = Pass {
            stage: "rounding weights",
            context,
            hooks: &Hooks::default(),
            measure,
            samples: options.num_init_samples,
        };
        pass.run(graph, layers, |graph, at, statistics| {
            quantizers[at].grid =
                Some(fit_layer(graph, &layers[at], quantizers[at].scheme, statistics, options)?);
            Ok(())
        })
    }

    fn attach<'a>(&'a self, hooks: &mut Hooks<'a>) {
        for (layer, quantizer) in self.selection.layers.iter().zip(&self.quantizers) {
            hooks.add(InsertionPoint::Weight(layer.weight), |weight| {
                let rounded = quantizer.fitted()?.round(&layer.rows(&weight.f_detach()?)?)?;
                straight_through(&layer.weight_from_rows(&rounded)?, weight)
            });
        }
    }

    fn strip(&self, graph: &mut Graph) -> Result<()> {
        self.selection.layers.iter().zip(&self.quantizers).try_for_each(|(layer, quantizer)| {
            let stored = graph.weight(layer.weight);
            let encoding = quantizer.fitted()?.encode(layer, &stored.encoding.decode()?)?;
            graph.set_weight(
                layer.weight,
                Weight { stays_packed: true, ..stored.with_encoding(encoding) },
            )
        })
    }

    fn describe(&self, graph: &Graph, plan: &mut Plan) {
        self.selection.describe(graph, plan, NAME, |id| {
            let weight = graph.layer(id).map(|layer| layer.weight);
            let at = self
                .selection
                .layers
                .iter()
                .position(|layer| layer.node == id || Some(layer.weight) == weight);
            match at.map(|at| &self.quantizers[at]) {
                Some(Quantizer { exception: Some(reason), .. }) => format!("8 bits, as {reason}"),
                Some(Quantizer { scheme, .. }) => {
                    format!("{} bits in groups of {}", scheme.bits, scheme.group_size)
                }
                None => "quantized".to_owned(),
            }
        });
    }
}
