//! An output's size and error, channel by channel.

use super::noise::{decibels, real_values};
use super::parts::{ChannelRange, split_by_scale};
use crate::error::Result;
use crate::libtorch::to_f64s;
use tch::{Kind, Tensor};

/// Bounds the memory that a large output takes in double precision.
const ELEMENTS_AT_ONCE: i64 = 1 << 22;
/// A value this large that both models give exactly is a mask, such as -1e9, and no signal.
const MASK_SIZE: f64 = 1e4;
/// The mean of fewer values than this would take too much of the signal with it.
const MIN_VALUES_FOR_A_MEAN: f64 = 8.0;
/// With a smaller share of its energy in variation, an output is a constant.
const MIN_VARIATION: f64 = 1e-12;

/// Sums over calls, for each axis that may hold an output's channels.
#[derive(Debug, Default)]
pub(crate) struct ChannelProfile {
    /// All values as one channel.
    whole: Sums,
    /// `None` before the first call. An axis drops out when its size changes.
    axes: Option<Vec<Axis>>,
}

#[derive(Debug)]
struct Axis {
    /// 1 or -1.
    index: i64,
    channels: Vec<Sums>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Sums {
    count: f64,
    total: f64,
    energy: f64,
    noise: f64,
    extent: ChannelRange,
}

/// The channels of one scale, in an output that has several.
#[derive(Debug)]
pub(crate) struct OutputPart {
    /// 1 or -1.
    pub axis: i64,
    pub channels: Vec<usize>,
    pub levels: Levels,
}

/// How large a signal is, and how far above its noise.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Levels {
    /// The root mean square of the values without their channels' means.
    pub deviation: f64,
    pub snr_db: f64,
    /// Without those means, which a model that ignored its input would get right too.
    pub centred_snr_db: f64,
}

impl ChannelProfile {
    /// The two tensors have one shape.
    pub fn add(&mut self, reference: &Tensor, other: &Tensor) -> Result<()> {
        if reference.numel() == 0 {
            return Ok(());
        }
        let reference = reference.f_atleast_1d()?;
        let other = other.f_atleast_1d()?;
        let rows = (ELEMENTS_AT_ONCE * reference.size()[0] / reference.numel() as i64).max(1);
        let pieces = reference.f_split(rows, 0)?.into_iter().zip(other.f_split(rows, 0)?);
        for (reference, other) in pieces {
            self.add_rows(&real_values(&reference)?, &real_values(&other)?)?;
        }
        Ok(())
    }

    fn add_rows(&mut self, reference: &Tensor, other: &Tensor) -> Result<()> {
        let shape = reference.size();
        let width = |index: i64| shape[index.rem_euclid(shape.len() as i64) as usize] as usize;
        let axes = self.axes.get_or_insert_with(|| {
            let indices = [1, -1].into_iter().take(shape.len() - 1);
            indices
                .map(|index| Axis { index, channels: vec![Sums::default(); width(index)] })
                .collect()
        });
        axes.retain(|axis| shape.len() > 1 && axis.channels.len() == width(axis.index));

        let is_mask =
            reference.f_eq_tensor(other)?.f_logical_and(&reference.f_abs()?.f_ge(MASK_SIZE)?)?;
        let is_left_out = is_mask.f_logical_or(&reference.f_isnan()?)?;
        let values = reference.f_nan_to_num(0.0, 0.0, 0.0)?.f_masked_fill(&is_left_out, 0)?;
        let errors = reference.f_sub(other)?.f_masked_fill(&is_left_out, 0)?.f_square()?;
        let elements = [is_left_out.f_logical_not()?, values, errors];
        for axis in axes.iter_mut() {
            let columns = |tensor: &Tensor| {
                Ok(tensor.f_movedim(axis.index, -1)?.f_reshape([-1, width(axis.index) as i64])?)
            };
            let sums = Sums::of_columns(&elements, columns)?;
            axis.channels.iter_mut().zip(sums).for_each(|(total, more)| total.add(&more));
        }
        let as_one_column = |tensor: &Tensor| Ok(tensor.f_reshape([-1, 1])?);
        self.whole.add(&Sums::of_columns(&elements, as_one_column)?[0]);
        Ok(())
    }

    /// Of the output as a whole.
    pub fn levels(&self) -> Levels {
        let by_axis = self.axes.iter().flatten().map(|axis| Levels::of(&axis.channels));
        let lesser = |a: Levels, b: Levels| if b.deviation < a.deviation { b } else { a };
        by_axis.fold(Levels::of(&[self.whole]), lesser)
    }

    /// Empty if the whole output is of one scale.
    pub fn parts(&self) -> Vec<OutputPart> {
        let splits = self.axes.iter().flatten().map(Axis::parts);
        splits.into_iter().find(|parts| parts.len() > 1).unwrap_or_default()
    }
}

impl Axis {
    fn parts(&self) -> Vec<OutputPart> {
        let extents: Vec<ChannelRange> = self.channels.iter().map(|sums| sums.extent).collect();
        let part = |channels: Vec<usize>| {
            let members: Vec<Sums> = channels.iter().map(|at| self.channels[*at]).collect();
            OutputPart { axis: self.index, channels, levels: Levels::of(&members) }
        };
        split_by_scale(&extents).into_iter().map(part).collect()
    }
}

impl Sums {
    /// `columns` lays a tensor out with one column for each channel.
    fn of_columns(
        [is_counted, values, errors]: &[Tensor; 3],
        columns: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<Vec<Self>> {
        let values = columns(values)?;
        let sum = |rows: &Tensor| rows.f_sum_dim_intlist(0, false, Kind::Double);
        let figures = [
            sum(&columns(is_counted)?)?,
            sum(&values)?,
            sum(&values.f_square()?)?,
            sum(&columns(errors)?)?,
            values.f_amin(0, false)?,
            values.f_amax(0, false)?,
        ];
        let figures = to_f64s(&Tensor::f_stack(&figures, 1)?)?;
        let sums = |&[count, total, energy, noise, low, high]: &[f64; 6]| Self {
            count,
            total,
            energy,
            noise,
            extent: ChannelRange { low, high },
        };
        Ok(figures.as_chunks().0.iter().map(sums).collect())
    }

    fn add(&mut self, more: &Self) {
        self.count += more.count;
        self.total += more.total;
        self.energy += more.energy;
        self.noise += more.noise;
        self.extent.low = self.extent.low.min(more.extent.low);
        self.extent.high = self.extent.high.max(more.extent.high);
    }

    fn variation(&self) -> f64 {
        if self.count < MIN_VALUES_FOR_A_MEAN {
            return self.energy;
        }
        (self.energy - self.total.powi(2) / self.count).max(0.0)
    }
}

impl Levels {
    fn of(channels: &[Sums]) -> Self {
        let noise = channels.iter().map(|sums| sums.noise).sum();
        let energy = channels.iter().map(|sums| sums.energy).sum();
        let variation: f64 = channels.iter().map(Sums::variation).sum();
        let signal = if variation > MIN_VARIATION * energy { variation } else { energy };
        let count: f64 = channels.iter().map(|sums| sums.count).sum();
        Self {
            deviation: (signal / count.max(1.0)).sqrt(),
            snr_db: decibels(energy, noise),
            centred_snr_db: decibels(signal, noise),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{decibels, noise, seeded};
    use proptest::prelude::*;
    use rstest::rstest;

    fn profile(reference: &Tensor, other: &Tensor) -> ChannelProfile {
        let mut profile = ChannelProfile::default();
        for (reference, other) in reference.split(5, 0).iter().zip(other.split(5, 0)) {
            profile.add(reference, &other).unwrap();
        }
        profile
    }

    proptest! {
        #![proptest_config(seeded(32))]
        #[test]
        fn sums_over_calls_give_the_ratios_of_all_rows(
            rows in 8i64..40, width in 1i64..6, offset in -50.0..50.0f64, seed in 0u64..100,
        ) {
            let reference = noise(&[rows, width], seed) + offset;
            let other = &reference + noise(&[rows, width], seed + 1) * 0.1;
            let mean = reference.mean_dim(0, true, None);

            let Levels { deviation, snr_db: plain, centred_snr_db: centred } = profile(&reference, &other).levels();
            prop_assert!((deviation - (&reference - &mean).std(false).double_value(&[])).abs() < 1e-3);
            prop_assert!((plain - decibels(&other, &reference)).abs() < 0.01);
            prop_assert!((centred - decibels(&(&other - &mean), &(&reference - &mean))).abs() < 0.01);
        }
    }

    #[rstest]
    fn boxes_do_not_hide_the_error_of_scores(#[values(1, -1)] axis: i64) {
        let boxes = noise(&[20, 4, 50], 1) * 100.0;
        let scores = noise(&[20, 8, 50], 2).sigmoid();
        let joined = |scores: &Tensor| Tensor::cat(&[&boxes, scores], 1).movedim(1, axis);

        let profile = profile(&joined(&scores), &joined(&(&scores * 0.5)));
        let [first, second] = &profile.parts()[..] else { panic!("{:?}", profile.parts()) };
        assert!(profile.levels().snr_db > 40.0);
        assert_eq!((first.axis, &first.channels[..]), (axis, &[0, 1, 2, 3][..]));
        assert!((second.levels.snr_db - 6.02).abs() < 0.01, "{second:?}");
    }

    #[rstest]
    fn a_mask_is_no_signal(#[values(-1e9, f64::NEG_INFINITY)] mask: f64) {
        let values = noise(&[40, 6], 1);
        let masked = |tensor: &Tensor| tensor.masked_fill(&values.gt(0.5), mask);
        let levels = profile(&masked(&values), &masked(&(&values * 1.1))).levels();
        assert!((levels.snr_db - 20.0).abs() < 0.01, "{levels:?}");
    }
}
