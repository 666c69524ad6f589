//! Measures, in one pass, how channels vary at their consumers, and how much the model's output
//! depends on each consumer's output.

use super::analysis::{Analysis, Cluster, TrackedLayer};
use crate::algorithms::Context;
use crate::algorithms::fitting::LayerStatistics;
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer};
use crate::libtorch::Value;
use crate::ops::Kind as OpKind;
use crate::runtime::{Executor, Hooks, InsertionPoint};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use tch::{Kind, Tensor};

/// A backward pass costs two forward ones, and gradients settle on fewer samples than covariances.
const GRADIENT_SAMPLES: usize = 64;
const MIN_ROWS: i64 = 32_768;
const MAX_GRADIENT_ROWS: i64 = 4096;
/// Above this many filters, only the diagonal of the gradients' moments would fit.
const MAX_FILTERS: i64 = 8192;

pub(super) struct Measurements {
    /// For each cluster, one per consumer; none for a blocked cluster.
    pub readings: Vec<Vec<Reading>>,
    /// By layer: an error `e` in its filters gives a squared output error of `eᵀ G e`.
    pub gradients: HashMap<usize, Tensor>,
}

/// One cluster's channels as one consumer reads them.
pub(super) struct Reading {
    pub layer: usize,
    /// `[times, channels]`: the consumer's inputs that hold each channel.
    pub columns: Tensor,
    statistics: RefCell<LayerStatistics>,
}

impl Reading {
    fn new(
        cluster: &Cluster,
        layer: usize,
        tracked: &TrackedLayer,
        batches: usize,
        context: &Context,
    ) -> Result<Self> {
        let mut columns: HashMap<usize, Vec<i64>> = HashMap::new();
        (0..)
            .zip(&tracked.inputs)
            .for_each(|(at, channel)| columns.entry(*channel).or_default().push(at));
        let columns: Vec<i64> =
            cluster.channels.iter().flat_map(|channel| &columns[channel]).copied().collect();
        let count = cluster.channels.len() as i64;
        let as_linear = Layer {
            kind: OpKind::Linear,
            shape: vec![1, count],
            convolution: None,
            ..tracked.layer.clone()
        };
        Ok(Self {
            layer,
            columns: Tensor::f_from_slice(&columns)?
                .f_view([count, -1])?
                .f_tr()?
                .f_contiguous()?
                .f_to_device(context.device)?,
            statistics: LayerStatistics::new(&as_linear, MIN_ROWS, batches, context.seed).into(),
        })
    }

    fn observe(&self, layer: &Layer, input: &Tensor) -> Result<()> {
        let axis = layer.channel_axis(input.dim()) as i64;
        let own = input.f_detach()?.f_index_select(axis, &self.columns.f_flatten(0, -1)?)?;
        self.statistics.borrow_mut().add(&own.f_movedim(axis, -1)?, None)
    }

    pub fn covariance(&self) -> Result<Tensor> {
        Ok(self.statistics.borrow().covariance()?.f_squeeze_dim(0)?)
    }

    pub fn rows(&self) -> f64 {
        self.statistics.borrow().rows()
    }
}

pub(super) fn measure(
    graph: &Graph,
    analysis: &Analysis,
    context: &Context,
    feed: &Feed,
    samples: usize,
) -> Result<Measurements> {
    let batches = feed.batches(samples);
    let readings_of = |cluster: &Cluster| {
        let consumers = cluster.consumers.iter().filter(|_| cluster.blocked.is_none());
        consumers
            .map(|&(at, _)| Reading::new(cluster, at, &analysis.layers[at], batches.len(), context))
            .collect()
    };
    let readings: Vec<Vec<Reading>> =
        analysis.clusters.iter().map(readings_of).collect::<Result<_>>()?;
    let consumers: BTreeSet<usize> =
        readings.iter().flatten().map(|reading| reading.layer).collect();
    let mut gradients =
        Gradients { analysis, sums: HashMap::new(), drawn: context.seed % 1000, failure: None };
    let mut seen = 0;
    context.progress.each("measuring channels", batches, |batch| -> Result<()> {
        let (probes, mut hooks) = (RefCell::new(Vec::new()), Hooks::default());
        for reading in readings.iter().flatten() {
            let layer = &analysis.layers[reading.layer].layer;
            hooks.watch(InsertionPoint::Input(layer.input()), move |input| {
                reading.observe(layer, input)
            });
        }
        for &at in consumers.iter().filter(|_| seen < GRADIENT_SAMPLES) {
            let probes = &probes;
            hooks.add(InsertionPoint::Output(analysis.layers[at].layer.output()), move |output| {
                let zero = Tensor::f_zeros([1], (Kind::Float, output.device()))?
                    .f_set_requires_grad(true)?;
                let probe = zero.f_expand_as(output)?;
                probes.borrow_mut().push((at, probe.shallow_clone()));
                Ok(output.f_add(&probe)?)
            });
        }
        seen += batch.samples;
        tch::with_grad(|| {
            let result =
                Executor::new(graph, context.body, context.device, &hooks).run(feed.call(batch)?);
            gradients.add(&result.map_err(|cause| feed.misfit(batch, &cause))?, &probes.borrow());
            Ok(())
        })
    })?;
    Ok(Measurements { gradients: gradients.finish()?, readings })
}

/// The second moments of the gradients of random sums of the outputs.
struct Gradients<'a> {
    analysis: &'a Analysis,
    sums: HashMap<usize, Tensor>,
    /// How many random signs have been used.
    drawn: u64,
    failure: Option<Error>,
}

impl Gradients<'_> {
    fn add(&mut self, result: &Value, probes: &[(usize, Tensor)]) {
        if self.failure.is_none() && !probes.is_empty() {
            self.failure = self.differentiate(result, probes).err();
        }
    }

    fn differentiate(&mut self, result: &Value, probes: &[(usize, Tensor)]) -> Result<()> {
        let mut terms = Vec::new();
        for (_, output) in
            result.tensors("output")?.into_iter().filter(|(_, output)| output.requires_grad())
        {
            // Each output counts alike, whatever its unit.
            let finite = output.f_nan_to_num(0.0, 0.0, 0.0)?;
            let size = finite.f_detach()?.f_square()?.f_mean(None)?.f_sqrt()?.f_clamp_min(1e-20)?;
            terms.push(finite.f_mul(&self.signs(&output)?)?.f_sum(Kind::Float)?.f_div(&size)?);
        }
        if terms.is_empty() {
            return Err(Error::Model("no output is a smooth function of the layers".to_owned()));
        }
        let inputs: Vec<&Tensor> = probes.iter().map(|(_, probe)| probe).collect();
        // libtorch refuses a gradient for a probe that the sum does not reach.
        for probe in &inputs {
            terms.push(probe.f_narrow(0, 0, 0)?.f_sum(Kind::Float)?);
        }
        let total = Tensor::f_stack(&terms, 0)?.f_sum(Kind::Float)?;
        for ((at, _), gradient) in
            probes.iter().zip(Tensor::f_run_backward(&[total], &inputs, false, false)?)
        {
            let layer = &self.analysis.layers[*at].layer;
            if layer.filters() > MAX_FILTERS {
                continue;
            }
            let rows = gradient
                .f_movedim(layer.channel_axis(gradient.dim()) as i64, -1)?
                .f_reshape([-1, layer.filters()])?;
            // An odd stride does not keep meeting the same column of an image.
            let stride = (rows.size()[0] / MAX_GRADIENT_ROWS) | 1;
            let rows = rows.f_slice(0, None, None, stride)?.f_nan_to_num(0.0, 0.0, 0.0)?;
            let moments = rows.f_tr()?.f_mm(&rows)?.f_mul_scalar(stride)?;
            let sum = self
                .sums
                .remove(at)
                .map_or(Ok(moments.shallow_clone()), |sum| sum.f_add(&moments))?;
            self.sums.insert(*at, sum);
        }
        Ok(())
    }

    /// A chirp's signs look random, and leave the caller's random state alone.
    fn signs(&mut self, like: &Tensor) -> Result<Tensor> {
        let start = self.drawn as i64 % (1 << 24);
        self.drawn += like.numel() as u64;
        let steps = Tensor::f_arange_start(
            start,
            start + like.numel() as i64,
            (Kind::Double, like.device()),
        )?;
        Ok(steps.f_square()?.f_sin()?.f_sign()?.f_to_kind(like.f_kind()?)?.f_view_as(like)?)
    }

    fn finish(self) -> Result<HashMap<usize, Tensor>> {
        if let Some(cause) = self.failure {
            tracing::warn!(
                "the model has no gradient ({cause}), so channels are ranked by the error at their consumers"
            );
            return Ok(HashMap::new());
        }
        // Few samples leave directions that only seem not to matter, so the diagonal counts twice.
        let steady = |(at, sum): (usize, Tensor)| Ok((at, sum.f_add(&sum.f_diag(0)?.f_diag(0)?)?));
        self.sums.into_iter().map(steady).collect()
    }
}
