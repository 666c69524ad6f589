//! Log-mel features, as Whisper computes them.

use std::f64::consts::LN_10;
use tch::{Device, Kind, TchError, Tensor};

/// Slaney's mel scale is linear up to this frequency, and logarithmic above it.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;
/// Above the knee, 27 mels are a factor of 6.4.
const MELS_PER_FACTOR: [f64; 2] = [27.0, 6.4];
/// In powers of ten: what is this much quieter than the loudest bin counts as silence.
const DYNAMIC_RANGE: f64 = 8.0;

/// The lengths count in samples.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) struct LogMel {
    pub bins: u32,
    pub window: u32,
    pub hop: u32,
}

impl LogMel {
    /// With windows of 25 ms, one every 10 ms.
    pub fn usual(bins: u32, rate: u32) -> Self {
        Self { bins, window: rate / 40, hop: rate / 100 }
    }

    /// `[bins, frames]`, with a frame for each whole hop. `waveform` must be at least a window long.
    pub(super) fn of(self, waveform: &Tensor, rate: u32) -> Result<Tensor, TchError> {
        let size = i64::from(self.window);
        let hop = i64::from(self.hop);
        let window = Tensor::f_hann_window(size, (Kind::Float, Device::Cpu))?;
        let centred = waveform.f_unsqueeze(0)?.f_reflection_pad1d([size / 2, size / 2])?;
        let frames = centred.f_squeeze_dim(0)?.f_unfold(0, size, hop)?;
        let frames = frames.f_narrow(0, 0, waveform.size()[0] / hop)?.f_mul(&window)?;
        let power = frames.f_fft_rfft(None, 1, "backward")?.f_abs()?.f_square()?;
        let levels = self.filters(rate)?.f_mm(&power.f_tr()?)?.f_clamp_min(1e-10)?.f_log()?;
        let levels = levels.f_div_scalar(LN_10)?;
        let floor = levels.f_max()?.f_double_value(&[])? - DYNAMIC_RANGE;
        levels.f_clamp_min(floor)?.f_add_scalar(4.0)?.f_div_scalar(4.0)
    }

    /// `[bins, frequencies]`: triangles of equal area, evenly spaced in mels up to half the rate.
    fn filters(self, rate: u32) -> Result<Tensor, TchError> {
        let highest = f64::from(rate) / 2.0;
        let spacing = to_mels(highest) / f64::from(self.bins + 1);
        let corners: Vec<f64> =
            (0..self.bins + 2).map(|at| to_hertz(spacing * f64::from(at))).collect();
        let steps = self.window / 2;
        let triangle = |corners: &[f64]| {
            let (low, peak, high) = (corners[0], corners[1], corners[2]);
            (0..=steps).map(move |at| {
                let hertz = highest * f64::from(at) / f64::from(steps);
                let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
                (height.max(0.0) * 2.0 / (high - low)) as f32
            })
        };
        let weights: Vec<f32> = corners.windows(3).flat_map(triangle).collect();
        Tensor::f_from_slice(&weights)?.f_view([self.bins.into(), -1])
    }
}

fn to_mels(hertz: f64) -> f64 {
    let [mels, factor] = MELS_PER_FACTOR;
    match hertz < KNEE_HERTZ {
        true => KNEE_MELS * hertz / KNEE_HERTZ,
        false => KNEE_MELS + mels * (hertz / KNEE_HERTZ).log(factor),
    }
}

fn to_hertz(pitch: f64) -> f64 {
    let [mels, factor] = MELS_PER_FACTOR;
    match pitch < KNEE_MELS {
        true => KNEE_HERTZ * pitch / KNEE_MELS,
        false => KNEE_HERTZ * factor.powf((pitch - KNEE_MELS) / mels),
    }
}
