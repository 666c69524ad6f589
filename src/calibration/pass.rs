//! Visits weights, each with the statistics of its layer's inputs.

use super::statistics::SpilledStatistics;
use super::survey::Request;
use super::{Context, Covariance, LayerStatistics, Survey, Walk, shift_biases};
use crate::error::Result;
use crate::graph::{BlockId, Graph, InPort, Layer, NodeId, OutPort};
use crate::ops::Kind;
use crate::runtime::Hooks;
use indexmap::IndexMap;
use std::collections::HashMap;
use tch::Tensor;

const MIN_ROWS: i64 = 8192;
const ROWS_PER_INPUT: i64 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moments {
    Nothing,
    Means,
    Covariances,
}

/// Fits the layer at a position among the pass's. It gets no statistics without data, nor for a
/// shared weight: fitting that to one use would harm the others. The exception is an embedding, which
/// gets those of an output layer that is tied to it, as that suffers far more from its errors.
pub(crate) type Fit<'a> =
    &'a mut dyn FnMut(&mut Graph, usize, Option<&LayerStatistics>) -> Result<()>;

pub(crate) struct Pass<'a> {
    pub stage: &'static str,
    pub context: &'a Context<'a>,
    /// In program order, one for each weight.
    pub layers: &'a [Layer],
    pub moments: Moments,
    pub samples: usize,
}

/// A position among the pass's layers, and the layer whose inputs are measured for it.
type Measured = (usize, Layer);

/// Linear layers that read one value share statistics, as an attention's queries, keys and values do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum InputKey {
    Value(OutPort),
    Port(InPort),
}

impl Pass<'_> {
    pub const DEFAULT_SAMPLES: usize = 256;

    /// Measures each layer once those before it are fitted, on the inputs that it will really get
    /// under `hooks`.
    pub fn run_in_order(&self, graph: &mut Graph, hooks: &Hooks, fit: Fit) -> Result<()> {
        let context = self.context;
        // The others come first, as a later layer's input may depend on any of them.
        let measured = self.fit_unmeasured(graph, fit)?;
        let Some(feed) = context.calibration else { return Ok(()) };
        let (outermost, nested): (Vec<Measured>, Vec<Measured>) =
            measured.into_iter().partition(|(_, layer)| graph.block_of(layer.node) == context.body);
        // A run cannot pause in a branch or a loop.
        if !nested.is_empty() {
            let present = graph.clone();
            let survey = Survey {
                stage: "calibrating",
                context,
                graph: &present,
                feed,
                samples: self.samples,
                watchers: Vec::new(),
            };
            self.fit_surveyed(graph, &survey, nested, fit)?;
        }

        let mut walk = Walk::new(context, feed, self.samples);
        let mut last: Option<(InputKey, LayerStatistics)> = None;
        self.each(outermost, |(at, layer)| {
            let layer = &layer;
            let source = InputKey::of(graph, layer);
            if last.as_ref().is_none_or(|(known, _)| *known != source) {
                drop(last.take());
                let mut statistics = self.statistics(layer, walk.batches.len());
                let _reservation = context.memory.reserve(statistics.most_bytes());
                walk.visit(graph, hooks, layer.input(), |input| statistics.add(input, None))?;
                last = Some((source, statistics));
            }
            self.fit_one(graph, at, last.as_ref().map(|(_, statistics)| statistics), fit)
        })
    }

    /// Measures all layers in the graph of `survey`, in the same walk as its watchers. That suits
    /// a fit which changes later inputs very little, and other candidates can use the measurements.
    pub fn run_on_survey(&self, graph: &mut Graph, survey: &Survey, fit: Fit) -> Result<()> {
        let measured = self.fit_unmeasured(graph, fit)?;
        self.fit_surveyed(graph, survey, measured, fit)
    }

    /// Returns the other layers, in program order.
    fn fit_unmeasured(&self, graph: &mut Graph, fit: Fit) -> Result<Vec<Measured>> {
        let Context { body, calibration, training, .. } = *self.context;
        let is_measured = |layer: &Layer| {
            layer.is_linear_or_convolution()
                && graph.body_of(layer.node) == body
                && graph.twins(layer).is_some()
        };
        let mut measured = Vec::new();
        let mut others = Vec::new();
        for (at, layer) in self.layers.iter().enumerate() {
            // A checkpoint has no bias for such a layer.
            let tied = || tied_output_layer(graph, layer, body).filter(|_| training.is_none());
            let found = is_measured(layer).then(|| layer.clone()).or_else(tied);
            match found.filter(|_| calibration.is_some() && self.moments != Moments::Nothing) {
                Some(layer) => measured.push((at, layer)),
                None => others.push(at),
            }
        }
        let order: HashMap<NodeId, usize> = graph.nodes_under(body).into_iter().zip(0..).collect();
        measured.sort_by_key(|(_, layer)| order.get(&layer.node).copied());
        self.each(others, |at| self.fit_one(graph, at, None, fit))?;
        Ok(measured)
    }

    fn fit_surveyed(
        &self,
        graph: &mut Graph,
        survey: &Survey,
        measured: Vec<Measured>,
        fit: Fit,
    ) -> Result<()> {
        let mut readers: IndexMap<InputKey, Vec<Measured>> = IndexMap::new();
        for (at, layer) in measured {
            readers.entry(InputKey::of(survey.graph, &layer)).or_default().push((at, layer));
        }
        let cache = self.context.measured_on(survey.graph)?;
        let key = |source: InputKey| (source, self.moments, self.samples, survey.samples);
        let is_known =
            |source: &InputKey| cache.get(&key(*source), |_: &SpilledStatistics| ()).is_some();
        let (known, unknown): (Vec<InputKey>, Vec<InputKey>) =
            readers.keys().copied().partition(is_known);
        let mut fit_readers = |source: InputKey, statistics: &LayerStatistics| {
            readers[&source]
                .iter()
                .try_for_each(|(at, _)| self.fit_one(graph, *at, Some(statistics), fit))
        };

        self.each(known, |source| {
            let statistics = cache.get(&key(source), SpilledStatistics::load).transpose()?;
            statistics.map_or(Ok(()), |statistics| fit_readers(source, &statistics))
        })?;
        let batches = survey.feed.batches(self.samples).len();
        let request = |source: InputKey| {
            let (_, layer) = &readers[&source][0];
            (
                source,
                Request {
                    input: layer.input(),
                    samples: self.samples,
                    statistics: self.statistics(layer, batches),
                },
            )
        };
        survey.run_with(unknown.into_iter().map(request).collect(), |block| {
            self.each(block, |(source, mut statistics)| {
                statistics.flush()?;
                cache.put(&key(source), || statistics.spill(self.context.memory))?;
                fit_readers(source, &statistics)
            })
        })
    }

    fn each<T>(&self, items: Vec<T>, step: impl FnMut(T) -> Result<()>) -> Result<()> {
        if items.is_empty() { Ok(()) } else { self.context.progress.each(self.stage, items, step) }
    }

    fn fit_one(
        &self,
        graph: &mut Graph,
        at: usize,
        statistics: Option<&LayerStatistics>,
        fit: Fit,
    ) -> Result<()> {
        let layer = &self.layers[at];
        let name = graph.node(layer.node).name.clone();
        let statistics = statistics.filter(|statistics| statistics.has_samples());
        let inputs = statistics.map_or(0, LayerStatistics::inputs_per_filter);
        let width = Covariance::block_width(inputs);
        if width < inputs && statistics.is_some_and(|statistics| statistics.rows() > 0.0) {
            tracing::info!(
                "{name} has {inputs} inputs, so their covariance is kept in blocks of {width}"
            );
        }
        fit(graph, at, statistics).map_err(|error| error.at(&name))
    }

    fn statistics(&self, layer: &Layer, batches: usize) -> LayerStatistics {
        let rows = match self.moments {
            Moments::Covariances => MIN_ROWS.max(ROWS_PER_INPUT * layer.inputs_per_filter()),
            _ => 0,
        };
        LayerStatistics::new(layer, rows, batches, self.context.seed)
    }
}

/// The linear layer of `body` that is tied to `embedding`, if its weight has no other kind of use.
fn tied_output_layer(graph: &Graph, embedding: &Layer, body: BlockId) -> Option<Layer> {
    let readers = graph.weight_readers_under(embedding.weight, body);
    let mut others = readers.filter(|reader| graph.kind(reader.node) != Kind::Embedding);
    let only = others.next().filter(|_| others.next().is_none())?;
    let layer = graph.layer(only.node)?;
    let fits = (embedding.kind, layer.kind) == (Kind::Embedding, Kind::Linear);
    (fits && layer.weight_port() == only).then_some(layer)
}

impl InputKey {
    fn of(graph: &Graph, layer: &Layer) -> Self {
        let input = graph.operand(layer.input());
        let shared =
            input.value().filter(|_| layer.kind == Kind::Linear && !graph.is_pinned(input));
        shared.map_or(Self::Port(layer.input()), Self::Value)
    }
}

/// Gives the bias the mean output of the part of the weight that was `lost`.
///
/// Only this layer's own error is taken out. Matching the float model's means as well would
/// spread the errors of a few active positions over all, and that grows from layer to layer.
pub(crate) fn correct_bias(
    graph: &mut Graph,
    layer: &Layer,
    statistics: Option<&LayerStatistics>,
    lost: &Tensor,
) -> Result<()> {
    let Some(statistics) = statistics else { return Ok(()) };
    shift_biases(graph, [(statistics.bias_owner(layer), statistics.mean_response(lost)?)])
}
