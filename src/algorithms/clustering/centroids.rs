//! k-means on a line, for each row of values at once.

use super::options::Start;
use crate::error::Result;
use tch::{Kind, Tensor};

const ITERATIONS: usize = 60;
/// k-means++ draws from at most this many values of a row, spread evenly over their order.
const MAX_CANDIDATES: i64 = 4096;

/// Sorted rows with running sums, so that a cluster's mean takes two look-ups.
struct Line {
    values: Tensor,
    counts: Tensor,
    /// Both start with a zero.
    count_sums: Tensor,
    value_sums: Tensor,
}

/// `count` rising centroids for each row of `values`, which weigh as much as their `counts`.
pub(super) fn find(
    values: &Tensor,
    counts: &Tensor,
    count: i64,
    start: Start,
    random: &mut fastrand::Rng,
) -> Result<Tensor> {
    let (values, order) = values.f_sort(1, false)?;
    let counts = counts.f_gather(1, &order, false)?;
    let running = |terms: &Tensor| terms.f_cumsum(1, Kind::Double)?.f_constant_pad_nd([1, 0]);
    let line = Line {
        count_sums: running(&counts)?,
        value_sums: running(&values.f_mul(&counts)?)?,
        values,
        counts,
    };
    let mut centroids = line.start(count, start, random)?.f_sort(1, false)?.0;
    for _ in 0..ITERATIONS {
        centroids = line.means_around(&centroids)?;
    }
    Ok(centroids)
}

/// For each of `values`, the position of the nearest of its row's `centroids`, which rise.
pub(super) fn nearest(centroids: &Tensor, values: &Tensor) -> Result<Tensor> {
    position_among(&borders(centroids)?, values)
}

pub(in crate::algorithms) fn borders(centroids: &Tensor) -> Result<Tensor> {
    Ok(centroids
        .f_slice(1, 1, None, 1)?
        .f_add(&centroids.f_slice(1, 0, -1, 1)?)?
        .f_div_scalar(2)?)
}

/// How many of its row's `sorted` values lie below each of `values`.
pub(in crate::algorithms) fn position_among(sorted: &Tensor, values: &Tensor) -> Result<Tensor> {
    Ok(values.f_contiguous()?.f_searchsorted::<Tensor>(
        &sorted.f_contiguous()?,
        false,
        false,
        "left",
        None,
    )?)
}

impl Line {
    fn start(&self, count: i64, start: Start, random: &mut fastrand::Rng) -> Result<Tensor> {
        let rows = self.values.size()[0];
        let device = self.values.device();
        let mut draw = |columns: i64| {
            let shares: Vec<f64> = (0..rows * columns).map(|_| random.f64()).collect();
            Tensor::f_from_slice(&shares)?.f_view([rows, columns])?.f_to_device(device)
        };
        let even = Tensor::f_arange(count, (Kind::Double, device))?.f_unsqueeze(0)?;
        let between_ends = |shares: Tensor| -> Result<Tensor> {
            let (least, most) = self.values.f_aminmax(1, true)?;
            Ok(least.f_add(&most.f_sub(&least)?.f_mul(&shares.f_to_kind(Kind::Float)?)?)?)
        };
        match start {
            Start::Linear if count > 1 => between_ends(even.f_div_scalar(count - 1)?),
            Start::Random => between_ends(draw(count)?),
            Start::Linear | Start::DensityBased => {
                let shares = even.f_add_scalar(0.5)?.f_div_scalar(count)?;
                quantiles(&self.values, &self.count_sums.f_slice(1, 1, None, 1)?, &shares)
            }
            Start::KmeansPlusPlus => {
                let stride = (self.values.size()[1] / MAX_CANDIDATES).max(1);
                let [values, counts] = [
                    self.values.f_slice(1, 0, None, stride)?,
                    self.counts.f_slice(1, 0, None, stride)?,
                ];
                let mut chosen = Vec::new();
                let mut distances = values.f_ones_like()?;
                for at in 0..count {
                    let sums = distances.f_mul(&counts)?.f_cumsum(1, Kind::Double)?;
                    let next = quantiles(&values, &sums, &draw(1)?)?;
                    let to_next = values.f_sub(&next)?.f_square_()?;
                    distances = if at == 0 { to_next } else { distances.f_minimum(&to_next)? };
                    chosen.push(next);
                }
                Ok(Tensor::f_cat(&chosen, 1)?)
            }
        }
    }

    /// One step of Lloyd's algorithm. A centroid that has no values stays where it is.
    fn means_around(&self, centroids: &Tensor) -> Result<Tensor> {
        let inner = position_among(&self.values, &borders(centroids)?)?;
        let ends = inner
            .f_pad([0, 1], "constant", self.values.size()[1] as f64)?
            .f_constant_pad_nd([1, 0])?;
        let within =
            |sums: &Tensor| sums.f_gather(1, &ends, false)?.f_diff::<Tensor>(1, 1, None, None);
        let counts = within(&self.count_sums)?;
        let means = within(&self.value_sums)?.f_div(&counts)?.f_to_kind(Kind::Float)?;
        Ok(means.f_where_self(&counts.f_gt(0)?, centroids)?.f_sort(1, false)?.0)
    }
}

/// The values at which the running `sums` reach these `shares` of their total.
fn quantiles(values: &Tensor, sums: &Tensor, shares: &Tensor) -> Result<Tensor> {
    let positions = position_among(sums, &sums.f_narrow(1, -1, 1)?.f_mul(shares)?)?;
    Ok(values.f_gather(1, &positions.f_clamp_max(values.size()[1] - 1)?, false)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{noise, seeded};
    use proptest::prelude::*;

    const STARTS: [Start; 4] =
        [Start::Linear, Start::Random, Start::DensityBased, Start::KmeansPlusPlus];

    proptest! {
            #![proptest_config(seeded(40))]

            #[test]
            fn each_centroid_is_the_mean_of_the_values_nearest_to_it(
                seed in 0u64..1000,
                count in 1i64..6,
                start in prop::sample::select(&STARTS[..]),
            ) {
                let values = noise(&[3, 60], seed);
    let counts = noise(&[3, 60], seed + 1).relu();
                let found = find(&values, &counts, count, start, &mut fastrand::Rng::with_seed(seed)).unwrap();

                let owners = (values.unsqueeze(2) - found.unsqueeze(1)).abs().argmin(2, false);
                prop_assert_eq!(&nearest(&found, &values).unwrap(), &owners);
                let members = owners.one_hot(count) * counts.unsqueeze(2);
                let pull = (members * (values.unsqueeze(2) - found.unsqueeze(1))).sum_dim_intlist(1, false, None);
                prop_assert!(pull.abs().max().double_value(&[]) < 1e-4);
            }
        }

    #[test]
    fn kmeans_plus_plus_finds_clusters_that_are_already_there() {
        let values = Tensor::from_slice(&[-9.0f32, 0.1, 0.2, 0.1, 0.2, 0.1, 0.3, 0.3]).unsqueeze(0);
        let found = find(
            &values,
            &values.ones_like(),
            4,
            Start::KmeansPlusPlus,
            &mut fastrand::Rng::with_seed(0),
        );
        assert_eq!(found.unwrap(), Tensor::from_slice(&[-9.0f32, 0.1, 0.2, 0.3]).unsqueeze(0));
    }
}
