//! Tries each way to round or thin out a weight on a few of its filters.

use super::weights::{Quantizer, WeightMethods, WeightRequest};
use super::{Reduction, Rounding, RoundingOffer, WeightOffer};
use crate::algorithms::{clustering, quantization, weight_quantization};
use crate::calibration::gptq::{Gptq, RoundedColumn};
use crate::calibration::{Covariance, LayerStatistics, for_each_filter, solve_masked};
use crate::error::{Error, Result};
use crate::graph::Graph;
use tch::{Kind, Tensor};

const FILTERS: i64 = 32;
const BITS: [u32; 5] = [6, 5, 4, 3, 2];
const GROUPED_BITS: [u32; 4] = [8, 4, 3, 2];
const CLUSTERS: [i64; 4] = [32, 16, 8, 4];
const MOST_LEVELS: i64 = 64;
const SPARSITIES: [f64; 3] = [0.5, 0.75, 0.875];
/// A filter's scale is a `float32`.
const SCALE_BYTES: f64 = 4.0;
/// The variance of rounding to 8 bits, for weights of at most 1.
const EIGHT_BIT_VARIANCE: f64 = 1.0 / (127.0 * 127.0 * 12.0);

/// Some of a weight's filters, each scaled to a largest magnitude of 1, and what each form loses of them.
pub(super) struct TriedForms {
    rows: Tensor,
    /// How much an error in each element matters.
    importance: Tensor,
    roundings: Vec<(RoundingOffer, Tensor)>,
    sparsities: Vec<(f64, Tensor)>,
}

impl TriedForms {
    /// `all` are the weight's rows, and `statistics` those of its layer's inputs.
    pub fn new(
        graph: &Graph,
        request: &WeightRequest,
        methods: &WeightMethods,
        all: &Tensor,
        statistics: Option<&LayerStatistics>,
    ) -> Result<Self> {
        let layer = &request.layer;
        let covariance =
            || Ok::<_, Error>(statistics.map(LayerStatistics::covariance).transpose()?.flatten());
        let some = |rows: &Tensor| {
            rows.f_slice(0, None, None, (all.size()[0] / FILTERS).max(1))?.f_contiguous()
        };
        let rows = some(all)?;
        let importance = match covariance()? {
            Some(covariance) => some(&for_each_filter(&covariance.importance()?, all.size()[0])?)?,
            None => rows.f_ones_like()?,
        };
        let rows = rows.f_div(&rows.f_abs()?.f_amax(1, true)?.f_clamp_min(1e-30)?)?;
        let mut tried = Self { rows, importance, roundings: Vec::new(), sparsities: Vec::new() };
        // The filters of a grouped layer read different inputs, which a few of them cannot stand for.
        let covariance = || Ok::<_, Error>(covariance()?.filter(|_| layer.groups() == 1));
        let is_offered = |bits: &u32| methods.bits && request.bits.is_some_and(|now| *bits <= now);
        let offer = |rounding, bits_per_weight, bytes_per_filter| RoundingOffer {
            rounding,
            error: 0.0,
            bits_per_weight,
            bytes_per_filter,
        };
        let both = [&tried.rows, &tried.importance];

        if let Quantizer::WeightsOnly(keys) = &methods.quantizer {
            let mut options: weight_quantization::Options =
                crate::json::typed(keys.clone(), "compression")?;
            options.complete().map_err(Error::Config)?;
            for bits in GROUPED_BITS.into_iter().filter(is_offered) {
                if let Some((rounded, stored)) =
                    weight_quantization::nearest(&options, graph, layer, bits, both)?
                {
                    tried.roundings.push((
                        offer(Rounding::Bits(bits), stored, 0.0),
                        rounded.f_sub(&tried.rows)?,
                    ));
                }
            }
            // Groups have zero points, which leave neither few values nor zeros.
            return Ok(tried);
        }
        let mut tables = Vec::new();
        for bits in BITS.into_iter().filter(is_offered) {
            tables.push((
                offer(Rounding::Bits(bits), bits.into(), SCALE_BYTES),
                quantization::levels(layer, bits, both)?,
            ));
        }
        let name = &graph.node(layer.node).name;
        if !layer.is_depthwise()
            && !layer.is_other()
            && methods.clusters.as_ref().is_some_and(|scope| scope.has(name))
        {
            let entry_bytes = if request.bits.is_some() { 1.0 } else { 4.0 };
            for count in CLUSTERS.into_iter().filter(|count| *count < tried.rows.size()[1]) {
                let offer = offer(
                    Rounding::Clusters(count),
                    count.ilog2().into(),
                    SCALE_BYTES + entry_bytes * count as f64,
                );
                tables.push((offer, clustering::levels(&tried.rows, &tried.importance, count)?));
            }
        }
        tried.round_to(tables, covariance()?)?;
        if layer.is_linear_or_convolution()
            && methods.sparsity.as_ref().is_some_and(|scope| scope.has(name))
            && let Some(covariance) =
                covariance()?.map(Covariance::into_damped).transpose()?.flatten()
        {
            for level in SPARSITIES {
                tried.sparsities.push((level, tried.lost_to_sparsity(level, &covariance)?));
            }
        }
        Ok(tried)
    }

    /// Each table has the values that each filter may take. One pass of GPTQ serves all of them.
    fn round_to(
        &mut self,
        tables: Vec<(RoundingOffer, Tensor)>,
        covariance: Option<Covariance>,
    ) -> Result<()> {
        if tables.is_empty() {
            return Ok(());
        }
        let padded = |(_, table): &(RoundingOffer, Tensor)| {
            table.f_pad([0, MOST_LEVELS - table.size()[1]], "constant", f64::from(f32::MAX / 4.0))
        };
        let levels = Tensor::f_cat(&tables.iter().map(padded).collect::<Result<Vec<_>, _>>()?, 0)?;
        let borders = clustering::borders(&levels)?;
        let nearest = |values: &Tensor| {
            Ok::<_, Error>(levels.f_gather(
                1,
                &clustering::position_among(&borders, values)?,
                false,
            )?)
        };
        let rows = self.rows.f_repeat([tables.len() as i64, 1])?;
        let rounded = match covariance {
            Some(covariance) => Gptq::new(covariance)?.round(&rows, false, &|column, _| {
                let values = nearest(column)?;
                Ok(RoundedColumn { codes: values.shallow_clone(), values })
            })?,
            None => nearest(&rows)?,
        };
        let lost = rounded.f_sub(&rows)?.f_chunk(tables.len() as i64, 0)?;
        self.roundings.extend(tables.into_iter().map(|(offer, _)| offer).zip(lost));
        Ok(())
    }

    /// Once the remaining weights have made up for the smallest ones. `covariance` is `[1, d, d]`.
    fn lost_to_sparsity(&self, level: f64, covariance: &Tensor) -> Result<Tensor> {
        let columns = self.rows.f_tr()?.f_unsqueeze(0)?;
        let sizes = columns.f_abs()?;
        let last = ((level * columns.size()[1] as f64) as i64).max(1);
        let is_kept = sizes.f_gt_tensor(&sizes.f_kthvalue(last, 1, true)?.0)?;
        let lost = columns.f_masked_fill(&is_kept, 0)?;
        let made_up = solve_masked(covariance, &covariance.f_bmm(&lost)?, &is_kept)?;
        Ok(lost.f_sub(&made_up)?.f_squeeze_dim(0)?.f_tr()?)
    }

    /// The errors in the layer's output, as multiples of that of the nearest of 8 bits. GPTQ hides its
    /// errors where its own samples do not look, so the `covariance` should be that of others.
    pub fn judge(self, covariance: Option<Tensor>) -> Result<WeightOffer> {
        let covariance = covariance
            .filter(|all| all.size()[0] == 1)
            .map(|all| all.f_squeeze_dim(0))
            .transpose()?;
        let total = |values: &Tensor| values.f_sum(Kind::Double)?.f_double_value(&[]);
        let unit = EIGHT_BIT_VARIANCE
            * match &covariance {
                Some(covariance) => {
                    total(&covariance.f_diagonal(0, 0, 1)?)? * self.rows.size()[0] as f64
                }
                None => total(&self.importance)?,
            };
        let error = |lost: &Tensor| -> Result<f64> {
            let weighted = covariance
                .as_ref()
                .map_or_else(|| lost.f_mul(&self.importance), |all| lost.f_mm(all))?;
            Ok(total(&weighted.f_mul(lost)?)?.max(0.0) / unit.max(f64::MIN_POSITIVE))
        };
        let mut offer = WeightOffer::default();
        for (rounding, lost) in &self.roundings {
            offer.roundings.push(RoundingOffer { error: error(lost)?, ..*rounding });
        }
        for (level, lost) in &self.sparsities {
            offer.reductions.push((Reduction::Sparsity(*level), error(lost)?));
        }
        Ok(offer)
    }
}
