//! Counts of an activation's values.
//!
//! A value's bin is its `bfloat16` bit pattern. That needs no range in advance, and is exact to
//! 0.4% at any magnitude. Only the bins in use are kept, which are a few in a hundred.

use super::ranges::Distribution;
use crate::error::Result;
use tch::{Kind, Tensor};

const PATTERNS: i64 = 1 << 16;
/// With a row for each channel, this many patterns share a bin, to save memory.
const MERGED_PER_CHANNEL: i64 = 16;
/// With fewer values than one for this many bins, sorting them is cheaper than a count for every bin.
const FEW_VALUES_ONE_IN: i64 = 8;

pub(super) struct Histogram {
    patterns_per_bin: i64,
    bins: Tensor,
    /// `[channels, bins]`
    counts: Tensor,
}

impl Histogram {
    /// Of `rows`, which is `[channels, values]`, together with the `earlier` values.
    pub fn new(rows: &Tensor, per_channel: bool, earlier: Option<&Self>) -> Result<Self> {
        let patterns_per_bin = if per_channel { MERGED_PER_CHANNEL } else { 1 };
        let patterns = rows.f_to_kind(Kind::BFloat16)?.f_view_dtype(Kind::Int16)?;
        let mut bins = patterns.f_to_kind(Kind::Int)?.f_bitwise_and_(PATTERNS - 1)?;
        if per_channel {
            bins = bins.f_floor_divide_scalar(patterns_per_bin)?;
        }
        let width = PATTERNS / patterns_per_bin;
        // A count for every possible bin is far larger than a small activation, and glibc before 2.38
        // does not reuse the hole that each leaves. That would cost half a megabyte for each layer.
        if FEW_VALUES_ONE_IN * bins.size()[1] < width {
            return Self::of_few(&bins, patterns_per_bin, earlier);
        }
        let mut all = count_in_rows(&bins, width)?;
        if let Some(earlier) = earlier {
            all = all.f_index_add_(1, &earlier.bins, &earlier.counts)?;
        }
        let bins = all.f_any_dim(0, false)?.f_nonzero()?.f_squeeze_dim(1)?;
        Ok(Self { patterns_per_bin, counts: all.f_index_select(1, &bins)?, bins })
    }

    /// Finds the bins in use first, and counts only in those. `of_values` has each value's bin.
    fn of_few(of_values: &Tensor, patterns_per_bin: i64, earlier: Option<&Self>) -> Result<Self> {
        let mut named = vec![of_values.f_flatten(0, -1)?.f_to_kind(Kind::Int64)?];
        named.extend(earlier.map(|earlier| earlier.bins.shallow_clone()));
        let (bins, places) = Tensor::f_cat(&named, 0)?.f_internal_unique(true, true)?;
        let values = of_values.numel() as i64;
        let new_places = places.f_narrow(0, 0, values)?.f_view_as(of_values)?;
        let mut counts = count_in_rows(&new_places, bins.size()[0])?;
        if let Some(earlier) = earlier {
            counts =
                counts.f_index_add_(1, &places.f_slice(0, values, None, 1)?, &earlier.counts)?;
        }
        Ok(Self { patterns_per_bin, bins, counts })
    }

    pub fn distribution(&self) -> Result<Distribution> {
        let middles = self
            .bins
            .f_mul_scalar(self.patterns_per_bin)?
            .f_add_scalar(self.patterns_per_bin / 2)?;
        let values = middles
            .f_masked_fill(&self.bins.f_eq(0)?, 0)?
            .f_to_kind(Kind::Int16)?
            .f_view_dtype(Kind::BFloat16)?;
        Ok(Distribution {
            values: values.f_to_kind(Kind::Float)?.f_unsqueeze(0)?,
            counts: self.counts.f_to_kind(Kind::Float)?,
            is_binned: true,
        })
    }
}

/// `[rows, width]`: how often each number below `width` is in each row.
fn count_in_rows(numbers: &Tensor, width: i64) -> Result<Tensor> {
    let rows = numbers.size()[0];
    let mut places = numbers.shallow_clone();
    if rows > 1 {
        let offsets = Tensor::f_arange(rows, (Kind::Int, numbers.device()))?.f_mul_scalar(width)?;
        places = places.f_add(&offsets.f_unsqueeze(1)?)?;
    }
    Ok(places.f_reshape([-1])?.f_bincount::<Tensor>(None, rows * width)?.f_view([rows, width])?)
}

impl Clone for Histogram {
    fn clone(&self) -> Self {
        Self { bins: self.bins.shallow_clone(), counts: self.counts.shallow_clone(), ..*self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{noise, seeded};
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(seeded(40))]

        #[test]
        fn batches_of_any_size_count_as_all_values_at_once(
            sizes in prop::collection::vec(prop_oneof![1i64..300, 9000i64..9100], 1..5),
            per_channel: bool,
        ) {
            let sizes = [&sizes[..], &[9000, 7]].concat();
            let rows = noise(&[if per_channel { 3 } else { 1 }, sizes.iter().sum()], 1);
            let whole = Histogram::new(&rows, per_channel, None).unwrap();
            let mut streamed = None;
            for batch in rows.split_with_sizes(&sizes, 1) {
                streamed = Some(Histogram::new(&batch, per_channel, streamed.as_ref()).unwrap());
            }
            let streamed = streamed.unwrap();
            prop_assert!(streamed.bins.equal(&whole.bins) && streamed.counts.equal(&whole.counts));
            prop_assert_eq!(whole.counts.sum(None).int64_value(&[]), rows.numel() as i64);
        }
    }
}
