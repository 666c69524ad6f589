//! Room above the largest calibration value, which new data will exceed the sooner the fewer values
//! there were.

use crate::error::Result;
use crate::libtorch::to_f64s;
use tch::Tensor;

/// The tail's decay is measured on this many of the largest samples.
const TAIL_SAMPLES: i64 = 8;
/// As a share of the largest value.
const MOST_HEADROOM: f64 = 0.5;
/// Rounding errors average out in the next layer, while a clipped value is missed where it counts.
const CLIPPING_WEIGHT: f64 = 100.0;

/// The headroom at which finer steps and less clipping balance, if the tail of the samples' `peaks` is
/// exponential. The range is `span` wide, has `steps` steps, and has seen this many `values`.
pub(super) fn estimate(peaks: &Tensor, span: f64, steps: f64, values: f64) -> Result<f64> {
    let peaks = peaks.f_flatten(0, -1)?;
    let count = peaks.size()[0].min(TAIL_SAMPLES + 1);
    let top = to_f64s(&peaks.f_topk(count, 0, true, true)?.0)?;
    let Some((threshold, tail @ [largest, ..])) = top.split_last() else { return Ok(0.0) };
    let decay = tail.iter().map(|peak| peak - threshold).sum::<f64>() / tail.len() as f64;
    let ratio = 12.0 * CLIPPING_WEIGHT * decay * steps * steps / (values * span);
    Ok(if ratio > 1.0 { (decay * ratio.ln()).min(MOST_HEADROOM * largest.max(0.0)) } else { 0.0 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case::few_values(&[4.0, 3.9, 3.8], 1e3, 0.15 * (180.0f64 * 65025.0 / 4e3).ln())]
    #[case::many_values(&[4.0, 3.9, 3.8], 1e8, 0.0)]
    #[case::bounded(&[4.0, 4.0, 4.0], 1e3, 0.0)]
    #[case::one_outlier(&[4.0, 0.1, 0.1], 1e3, 2.0)]
    #[case::one_sample(&[4.0], 1e3, 0.0)]
    fn known_headrooms(#[case] peaks: &[f64], #[case] values: f64, #[case] expected: f64) {
        let found = estimate(&Tensor::from_slice(peaks), 4.0, 255.0, values).unwrap();
        assert!((found - expected).abs() < 1e-9, "{found}");
    }
}
