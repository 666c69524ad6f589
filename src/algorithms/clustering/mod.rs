//! Weights that share a few values, and so are stored as small indices into a table.

mod adjust;
mod centroids;
mod options;
mod registration;

pub(super) use centroids::{borders, position_among};
use options::Options;

use super::Algorithm;
use super::selection::Selection;
use super::training::{Learning, Trainable, Variables};
use crate::calibration::gptq::{Gptq, RoundedColumn};
use crate::calibration::{
    Context, Covariance, LayerStatistics, Moments, Pass, correct_bias, for_each_filter,
};
use crate::error::{Error, Result};
use crate::graph::{Constraint, Graph, Layer, Weight};
use crate::plan::{Plan, Reason, Treatment};
use crate::runtime::{Hooks, InsertionPoint};
use crate::weights::{Encoding, is_finite, straight_through};
use tch::Tensor;

const NAME: &str = "weight_clustering";
/// How far a shadow weight may start from its centroid, as a share of the way to the next one.
const MAX_LEEWAY: f64 = 0.4;
/// With fewer, a table takes more than two bits for each weight.
const WEIGHTS_PER_CENTROID: i64 = 16;

pub(crate) struct Clustering {
    options: Options,
    selection: Selection,
    /// While they are being learned, the tables of each weight: one row, or one for each filter.
    /// The graph then holds a shadow weight, which says what centroid each element takes.
    tables: Vec<Tensor>,
}

impl Clustering {
    pub fn new(options: Options) -> Self {
        Self { options, selection: Selection::default(), tables: Vec::new() }
    }

    fn cluster_count(&self, graph: &Graph, layer: &Layer) -> i64 {
        let overridden = self.options.scope_overrides.of_layer(graph, layer);
        overridden
            .map_or(self.options.params.number_of_clusters, |changes| changes.number_of_clusters)
    }

    /// A table for each of many short rows, as an `EmbeddingBag` has, would save nothing.
    fn table_count(&self, graph: &Graph, layer: &Layer) -> i64 {
        let params = self.options.params;
        let rows = layer.shape[layer.filter_axis()];
        let row_length = layer.shape.iter().product::<i64>() / rows;
        let are_short = layer.is_other()
            && row_length < WEIGHTS_PER_CENTROID * self.cluster_count(graph, layer);
        if params.cluster_per_channel && !are_short { rows } else { 1 }
    }

    /// Returns the weight's tables.
    fn fit_layer(
        &self,
        graph: &mut Graph,
        layer: &Layer,
        statistics: Option<&LayerStatistics>,
        context: &Context,
    ) -> Result<Tensor> {
        let params = self.options.params;
        let stored = graph.weight(layer.weight);
        let rows = layer.rows(&stored.encoding.decode()?)?;
        if !is_finite(&rows)? {
            return Err(Error::Torch("the weight holds infinite or NaN values".to_owned()));
        }
        let has_zeros = params.preserve_sparsity && stored.encoding.zero_count()? > 0;
        let zeros =
            if has_zeros && !stored.zeros.holds() { Constraint::Fixed } else { stored.zeros };
        let covariance = statistics.map(LayerStatistics::covariance).transpose()?.flatten();
        let mut counts = match &covariance {
            Some(covariance) => for_each_filter(&covariance.importance()?, rows.size()[0])?,
            None => rows.f_ones_like()?,
        };
        if zeros.holds() {
            counts = counts.f_mul(&rows.f_ne(0)?)?;
        }
        let shape = [self.table_count(graph, layer), -1];
        // Zero is one of the clusters where it is kept.
        let count = self.cluster_count(graph, layer) - i64::from(zeros.holds());
        let mut random = fastrand::Rng::with_seed(context.seed ^ layer.node.index() as u64);
        let tables = centroids::find(
            &rows.f_reshape(shape)?,
            &counts.f_reshape(shape)?,
            count,
            params.cluster_centroids_init,
            &mut random,
        )?;

        let borders = centroids::borders(&tables)?;
        let nearest = |values: &Tensor| -> Result<Tensor> {
            let positions = centroids::position_among(&borders, &values.f_reshape(shape)?)?;
            Ok(tables.f_gather(1, &positions, false)?.f_view_as(values)?)
        };
        let mut clustered = match covariance {
            Some(covariance) => Gptq::new(covariance)?
                .round(&rows, zeros.holds(), &|column, _| {
                    let values = nearest(column)?;
                    Ok(RoundedColumn { codes: values.shallow_clone(), values })
                })?
                .f_contiguous()?,
            None if zeros.holds() => nearest(&rows)?.f_mul(&rows.f_ne(0)?)?,
            None => nearest(&rows)?,
        };
        // Training moves the centroids itself.
        let measured = statistics.filter(|_| context.training.is_none() && layer.groups() == 1);
        let covariance = measured.map(LayerStatistics::covariance).transpose()?.flatten();
        if let Some(covariance) = covariance.map(Covariance::into_damped).transpose()?.flatten() {
            let positions = centroids::nearest(&tables, &clustered.f_reshape(shape)?)?;
            let is_free = if zeros.holds() { rows.f_ne(0)? } else { Tensor::from(true) };
            let lost = rows.f_sub(&clustered)?;
            clustered = clustered.f_add(&adjust::shifts(
                &lost,
                &covariance.f_squeeze_dim(0)?,
                &positions,
                count,
                &is_free,
            )?)?;
        }
        let lost = rows.f_sub(&clustered)?;
        let (clusters, values) = match context.training {
            Some(_) => (Constraint::Live, shadow(&clustered, &lost, &tables)?),
            None => (Constraint::Fixed, clustered),
        };
        let encoding = stored.encoding.with_values(layer.weight_from_rows(&values)?)?;
        graph.set_weight(
            layer.weight,
            Weight { zeros, clusters, ..stored.with_encoding(encoding) },
        )?;
        correct_bias(graph, layer, statistics, &lost)?;
        Ok(tables)
    }

    fn live(&self) -> impl Iterator<Item = (&Layer, &Tensor)> {
        self.selection.layers.iter().zip(&self.tables)
    }
}

/// The `count` values, rising, that each of `rows` would get. `importance` has their shape.
pub(super) fn levels(rows: &Tensor, importance: &Tensor, count: i64) -> Result<Tensor> {
    let start = options::Params::default().cluster_centroids_init;
    centroids::find(rows, importance, count, start, &mut fastrand::Rng::with_seed(0))
}

/// The nearest values to the float ones that still take the same centroids.
fn shadow(clustered: &Tensor, lost: &Tensor, tables: &Tensor) -> Result<Tensor> {
    let gaps =
        tables.f_diff::<Tensor>(1, 1, None, None)?.f_pad([1, 1], "constant", f64::INFINITY)?;
    let least_gaps = gaps.f_slice(1, 1, None, 1)?.f_minimum(&gaps.f_slice(1, 0, -1, 1)?)?;
    let positions = centroids::nearest(tables, &clustered.f_reshape([tables.size()[0], -1])?)?;
    let leeway =
        least_gaps.f_gather(1, &positions, false)?.f_view_as(lost)?.f_mul_scalar(MAX_LEEWAY)?;
    Ok(clustered.f_add(&lost.f_clamp_tensor(Some(&leeway.f_neg()?), Some(&leeway))?)?)
}

/// Centroids get the summed gradients of their elements, and the shadow gets each one's own. A
/// shadow is exactly zero only under a mask, which so holds.
fn project(layer: &Layer, tables: &Tensor, shadow: &Tensor) -> Result<Tensor> {
    let tables = tables.f_sort(1, false)?.0;
    let rows = layer.rows(&shadow.f_detach()?)?;
    let positions =
        centroids::nearest(&tables.f_detach()?, &rows.f_reshape([tables.size()[0], -1])?)?;
    let clustered =
        tables.f_gather(1, &positions, false)?.f_view_as(&rows)?.f_mul(&rows.f_ne(0)?)?;
    straight_through(&layer.weight_from_rows(&clustered)?, shadow)
}

fn fix(graph: &mut Graph, layer: &Layer, values: Tensor) -> Result<()> {
    let weight = graph.weight(layer.weight).with_encoding(Encoding::Dense(values));
    graph.set_weight(layer.weight, Weight { clusters: Constraint::Fixed, ..weight })
}

impl Algorithm for Clustering {
    fn name(&self) -> &str {
        NAME
    }

    fn rounds(&self) -> bool {
        true
    }

    fn place(&mut self, graph: &Graph, context: &Context) -> Result<()> {
        let Options { ignored_scopes, target_scopes, scope_overrides, .. } = &self.options;
        super::scopes::require_matches(graph, context, scope_overrides.0.keys())?;
        let refusal = |layer: &Layer| {
            let tables = self.table_count(graph, layer);
            if layer.is_depthwise() {
                return Some(Reason::Depthwise);
            }
            let is_small =
                layer.shape.iter().product::<i64>() / tables <= self.cluster_count(graph, layer);
            is_small.then_some(Reason::TooFewWeights)
        };
        let scopes = [ignored_scopes, target_scopes];
        let layers = Selection::new(graph, context, scopes, refusal)?;
        self.selection = match context.training {
            // Checkpoints have centroids for layers alone.
            Some(_) => layers,
            None => layers.with_other_layers(graph, context, scopes, refusal),
        };
        Ok(())
    }

    fn fit(&mut self, graph: &mut Graph, context: &Context) -> Result<()> {
        self.selection.warn_if_empty(NAME);
        let layers = &self.selection.layers;
        let mut tables: Vec<Tensor> = layers.iter().map(|_| Tensor::new()).collect();
        let pass = Pass {
            stage: "clustering",
            context,
            layers,
            moments: Moments::Covariances,
            samples: Pass::DEFAULT_SAMPLES,
        };
        pass.run_in_order(graph, &Hooks::default(), &mut |graph, at, statistics| {
            self.fit_layer(graph, &layers[at], statistics, context)
                .map(|fitted| tables[at] = fitted)
        })?;
        self.tables = context.training.map(|_| tables).unwrap_or_default();
        Ok(())
    }

    fn attach<'a>(&'a self, hooks: &mut Hooks<'a>) {
        for (layer, tables) in self.live() {
            hooks
                .add(InsertionPoint::Weight(layer.weight), |shadow| project(layer, tables, shadow));
        }
    }

    fn strip(&self, graph: &mut Graph) -> Result<()> {
        self.live().try_for_each(|(layer, tables)| {
            let values = project(layer, tables, &graph.weight(layer.weight).encoding.decode()?)?;
            fix(graph, layer, values)
        })
    }

    fn describe(&self, graph: &Graph, plan: &mut Plan) {
        let params = self.options.params;
        let clustered = |id| {
            let taken = self.selection.layers.iter().find(|layer| layer.node == id).cloned();
            let count =
                taken.or_else(|| graph.layer(id)).map(|layer| self.cluster_count(graph, &layer));
            Treatment::Clustered {
                count: count.unwrap_or(params.number_of_clusters),
                per_filter: params.cluster_per_channel,
            }
        };
        self.selection.describe(graph, plan, NAME, clustered, Treatment::LeftAlone);
    }

    fn as_trainable(&self) -> Option<&dyn Trainable> {
        Some(self)
    }

    fn as_trainable_mut(&mut self) -> Option<&mut dyn Trainable> {
        Some(self)
    }
}

impl Trainable for Clustering {
    fn start_training(
        &mut self,
        graph: &Graph,
        _context: &Context,
        variables: &mut Variables,
    ) -> Result<()> {
        for (layer, tables) in self.selection.layers.iter().zip(&mut self.tables) {
            let name = format!("{NAME}/centroids/{}", graph.weight(layer.weight).name);
            *tables = variables.add(&name, tables, Learning::Weight)?;
        }
        Ok(())
    }

    /// Each shadow takes the clustered values, and learns no more.
    fn release(
        &mut self,
        graph: &mut Graph,
        earlier: &Hooks,
        variables: &mut Variables,
    ) -> Result<()> {
        for (layer, tables) in self.live() {
            let mut shadow = graph.weight(layer.weight).encoding.decode()?;
            let masked =
                earlier.transform(InsertionPoint::Weight(layer.weight), shadow.shallow_clone())?;
            shadow.f_copy_(&project(layer, tables, &masked)?)?;
            variables.freeze(|_, variable| variable.data_ptr() == shadow.data_ptr())?;
            fix(graph, layer, shadow)?;
        }
        self.tables.clear();
        variables.remove(Variables::owned_by(NAME))
    }
}
