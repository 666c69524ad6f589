//! From the statistics of a layer's inputs and targets to its new weight and bias.

use super::RefitLayer;
use crate::calibration::least_squares::Regression;
use crate::calibration::{Covariance, LayerStatistics, shift_biases};
use crate::error::{Error, Result};
use crate::graph::{Graph, Layer};
use crate::weights::is_finite;
use tch::Tensor;

/// One batch in this many only chooses the damping, before all are fitted on.
const HELD_BACK_ONE_IN: usize = 5;
const FIRST_HELD_BACK: usize = 2;
/// Each damping that is tried takes a Cholesky factor, whose cost is cubic in the inputs.
const MOST_INPUTS_TO_CHOOSE: i64 = 6144;

pub(super) struct Samples {
    pub fitted: LayerStatistics,
    pub held_back: Option<LayerStatistics>,
}

impl Samples {
    pub fn new(
        graph: &Graph,
        layer: &Layer,
        batches: usize,
        empty: impl Fn() -> LayerStatistics,
    ) -> Self {
        let chooses = batches > FIRST_HELD_BACK
            && layer.inputs_per_filter() <= MOST_INPUTS_TO_CHOOSE
            && !graph.weight(layer.weight).zeros.holds();
        Self { fitted: empty(), held_back: chooses.then(empty) }
    }

    pub fn of_batch(&mut self, batch: usize) -> &mut LayerStatistics {
        let is_held_back = batch % HELD_BACK_ONE_IN == FIRST_HELD_BACK;
        self.held_back.as_mut().filter(|_| is_held_back).unwrap_or(&mut self.fitted)
    }
}

pub(super) fn solve(graph: &mut Graph, uses: &[&RefitLayer], samples: Samples) -> Result<()> {
    let mut all =
        [samples.fitted].into_iter().chain(samples.held_back).filter(LayerStatistics::has_samples);
    let Some(mut statistics) = all.next() else { return Ok(()) };
    let held_back = all.next();
    let layer = uses[0].in_graph(graph)?;
    // Only the bias of a clustered weight may change.
    if !graph.weight(layer.weight).clusters.holds() {
        let filters = best_filters(graph, &layer, &statistics, held_back.as_ref())?;
        graph.set_values(layer.weight, layer.weight_from_filters(&filters, layer.groups())?)?;
    }
    held_back.iter().try_for_each(|held_back| statistics.share_means(held_back))?;
    let filters = layer.filters_first(&graph.weight(layer.weight).encoding.decode()?)?;
    let shift = statistics.target_mean()?.f_sub(&statistics.mean_response(&filters)?)?;
    if !is_finite(&shift)? {
        return Err(Error::Torch(
            "the calibration data gives it infinite or NaN values".to_owned(),
        ));
    }
    shift_biases(graph, uses.iter().map(|refit| (refit.layer.node, shift.shallow_clone())))
}

fn best_filters(
    graph: &Graph,
    layer: &Layer,
    statistics: &LayerStatistics,
    held_back: Option<&LayerStatistics>,
) -> Result<Tensor> {
    let stored = graph.weight(layer.weight);
    let filters = layer.filters_first(&stored.encoding.decode()?)?;
    let name = graph.node(layer.node).label();
    let Some(covariance) = statistics.whole_covariance(name, "only its bias is refitted")? else {
        return Ok(filters);
    };
    let columns =
        filters.f_reshape([layer.groups(), -1, layer.inputs_per_filter()])?.f_transpose(1, 2)?;
    let regression = Regression::new(&columns, covariance, statistics)?;
    let held_covariance = held_back.map(LayerStatistics::covariance).transpose()?.flatten();
    let change = match held_back.zip(held_covariance.and_then(Covariance::into_whole)) {
        _ if stored.zeros.holds() => regression.solve_where(&columns.f_ne(0)?)?,
        Some((statistics, covariance)) => {
            let importance = match graph.norm_after(layer) {
                Some((_, norm)) => norm.scale_and_shift(graph)?.0.f_square()?,
                None => Tensor::from(1f32),
            };
            regression
                .solve_with(&Regression::new(&columns, covariance, statistics)?, &importance)?
        }
        None => regression.solve(1.0)?,
    };
    Ok(columns.f_add(&change)?.f_transpose(1, 2)?.f_reshape(filters.size())?)
}
