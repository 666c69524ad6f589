//! How a cluster's channels vary, and predict each other, where a consumer reads them.

use super::super::analysis::{Analysis, Channel, TrackedLayer};
use crate::calibration::{Context, Covariance, LayerStatistics, Survey, Watcher, damping};
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer};
use crate::runtime::InsertionPoint;
use std::cell::RefCell;
use std::collections::HashMap;
use tch::{Kind, Tensor};

const ROWS: i64 = 32_768;
/// Low, so that a channel that hardly varies is cheap.
const DAMPING_FLOOR: f64 = 1e-3;

pub(super) struct ConsumerInput<'a> {
    pub cluster: usize,
    pub columns: Columns<'a>,
    /// Otherwise the figures are those of independent channels of one size.
    pub is_reached: bool,
    mean: Tensor,
    pub deviations: Tensor,
    /// The inverse of the channels' correlations.
    pub precision: Tensor,
}

/// The inputs of a layer that hold a cluster's channels.
pub(super) struct Columns<'a> {
    pub layer: &'a Layer,
    /// `[times, channels]`, as a view or a concat can repeat a channel.
    pub positions: Tensor,
}

impl<'a> Columns<'a> {
    fn find(channels: &[Channel], tracked: &'a TrackedLayer, context: &Context) -> Result<Self> {
        let mut all: HashMap<Channel, Vec<i64>> = HashMap::new();
        (0..)
            .zip(&tracked.inputs)
            .for_each(|(at, channel)| all.entry(*channel).or_default().push(at));
        let columns: Vec<i64> =
            channels.iter().flat_map(|channel| &all[channel]).copied().collect();
        let positions =
            Tensor::f_from_slice(&columns)?.f_view([channels.len() as i64, -1])?.f_tr()?;
        Ok(Self {
            layer: &tracked.layer,
            positions: positions.f_contiguous()?.f_to_device(context.device)?,
        })
    }

    pub fn count(&self) -> i64 {
        self.positions.size()[1]
    }

    /// From a tensor shaped like the layer's input to `[samples, positions, channels]`.
    pub fn pick(&self, tensor: &Tensor) -> Result<Tensor> {
        let axis = self.layer.channel_axis(tensor.dim()) as i64;
        let picked = tensor.f_detach()?.f_index_select(axis, &self.positions.f_flatten(0, -1)?)?;
        let samples = if axis > 0 { picked.size()[0] } else { 1 };
        let positions = picked.numel() as i64 / (samples * self.count()).max(1);
        Ok(picked.f_movedim(axis, -1)?.f_reshape([samples, positions, self.count()])?)
    }

    /// `tensor` less `picked`, which is shaped as [`Self::pick`] gives it.
    fn subtract(&self, tensor: &Tensor, picked: &Tensor) -> Result<Tensor> {
        let axis = self.layer.channel_axis(tensor.dim());
        let positions = self.positions.f_flatten(0, -1)?;
        let mut shape = tensor.size();
        shape.remove(axis);
        shape.push(positions.size()[0]);
        let change = picked.f_neg()?.f_reshape(shape)?;
        let moved = tensor.f_movedim(axis as i64, -1)?.f_index_add(-1, &positions, &change)?;
        Ok(moved.f_movedim(-1, axis as i64)?)
    }

    /// The group of the layer that reads each position.
    pub fn groups(&self) -> Result<Tensor> {
        Ok(self
            .positions
            .f_floor_divide_scalar(self.layer.input_channels() / self.layer.groups())?)
    }
}

impl<'a> ConsumerInput<'a> {
    fn new(cluster: usize, columns: Columns<'a>, statistics: &LayerStatistics) -> Result<Self> {
        if !statistics.has_samples() {
            let precision =
                Tensor::f_eye(columns.count(), (Kind::Float, columns.positions.device()))?;
            let deviations = precision.f_diag(0)?;
            let mean = deviations.f_zeros_like()?;
            return Ok(Self { cluster, columns, is_reached: false, mean, deviations, precision });
        }
        // A filter can make up for a channel only with others of its own group.
        let groups = columns.groups()?.f_narrow(0, 0, 1)?;
        let whole = statistics.covariance()?.and_then(Covariance::into_whole);
        let covariance = whole
            .ok_or_else(|| {
                Error::Model(
                    "its channels are too many to be ranked by `output_error`; use `L2`".to_owned(),
                )
            })?
            .f_squeeze_dim(0)?
            .f_mul(&groups.f_tr()?.f_eq_tensor(&groups)?)?;
        let mut variances = covariance.f_diagonal(0, 0, 1)?;
        let damping = damping(&variances.f_unsqueeze(0)?, statistics.rows(), DAMPING_FLOOR)?;
        let deviations = variances.f_add_(&damping.f_squeeze_dim(0)?)?.f_sqrt()?;
        let correlations =
            covariance.f_div(&deviations.f_outer(&deviations)?)?.f_to_kind(Kind::Double)?;
        let precision = correlations.f_linalg_cholesky(false)?.f_cholesky_inverse(false)?;
        let precision = precision.f_to_kind(Kind::Float)?.f_contiguous()?;
        Ok(Self {
            cluster,
            columns,
            is_reached: true,
            mean: statistics.input_mean()?,
            deviations,
            precision,
        })
    }

    /// A hook that puts what the other channels predict in the place of the `gone` ones.
    pub fn predicting(
        &self,
        gone: &[usize],
    ) -> Result<impl Fn(&Tensor) -> Result<Tensor> + use<'_, 'a>> {
        let gone: Vec<i64> = gone.iter().map(|at| *at as i64).collect();
        let gone = Tensor::f_from_slice(&gone)?.f_to_device(self.precision.device())?;
        let rows = self.precision.f_index_select(0, &gone)?;
        let residuals =
            Tensor::f_linalg_solve(&rows.f_index_select(1, &gone)?, &rows, true)?.f_tr()?;
        // It takes the channels as they come, and gives the errors in the same units.
        let residuals = residuals
            .f_div(&self.deviations.f_unsqueeze(1)?)?
            .f_mul(&self.deviations.f_index_select(0, &gone)?)?;
        let lost = Columns {
            layer: self.columns.layer,
            positions: self.columns.positions.f_index_select(1, &gone)?,
        };
        Ok(move |input: &Tensor| {
            lost.subtract(
                input,
                &self.columns.pick(input)?.f_sub(&self.mean)?.f_matmul(&residuals)?,
            )
        })
    }

    /// The part of each channel that all the others cannot predict, in deviations.
    pub fn unpredicted(&self, input: &Tensor) -> Result<Tensor> {
        let scaled = self.columns.pick(input)?.f_sub(&self.mean)?.f_div(&self.deviations)?;
        Ok(scaled.f_matmul(&self.precision)?.f_div(&self.precision.f_diagonal(0, 0, 1)?)?)
    }
}

/// One reading for each consumer of each cluster that is not blocked.
pub(super) fn measure<'a>(
    graph: &Graph,
    analysis: &'a Analysis,
    context: &Context,
    feed: &Feed,
    samples: usize,
) -> Result<Vec<ConsumerInput<'a>>> {
    let batches = feed.batches(samples);
    let mut pending = Vec::new();
    for (index, cluster) in
        analysis.clusters.iter().enumerate().filter(|(_, c)| c.blocked.is_none())
    {
        for (consumer, _) in &cluster.consumers {
            let columns = Columns::find(&cluster.channels, &analysis.layers[*consumer], context)?;
            let kind = crate::ops::Kind::Linear;
            let shape = vec![1, columns.count()];
            let as_linear = Layer { kind, shape, convolution: None, ..columns.layer.clone() };
            pending.push((
                index,
                columns,
                RefCell::new(LayerStatistics::new(&as_linear, ROWS, batches.len(), context.seed)),
            ));
        }
    }
    let mut watchers = Vec::new();
    for (_, columns, statistics) in &pending {
        let point = InsertionPoint::Input(columns.layer.input());
        watchers.push(Watcher::of_all_samples(point, |input| {
            statistics.borrow_mut().add(&columns.pick(input)?, None)
        }));
    }
    Survey { stage: "measuring channels", context, graph, feed, samples, watchers }.run()?;
    let finish =
        |(cluster, columns, statistics): (usize, Columns<'a>, RefCell<LayerStatistics>)| {
            let name = graph.node(columns.layer.node).label();
            ConsumerInput::new(cluster, columns, &statistics.borrow())
                .map_err(|error| error.at(name))
        };
    pending.into_iter().map(finish).collect()
}
