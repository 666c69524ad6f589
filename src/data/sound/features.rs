//! One sound file as the tensor that a model takes.

use super::file::Recording;
use super::mel::LogMel;
use crate::data::archive::Fault;
use crate::data::media::{Decoder, Extent};
use crate::limits;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use tch::Tensor;

/// Attention over a longer sound would take most of a machine's memory.
const MOST_SECONDS_BY_DEFAULT: u32 = 30;
/// Calibration reads each sample many times, so the first half hour or so of sound is kept.
const MOST_KEPT_VALUES: usize = 1 << 25;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::data) struct SoundFeatures {
    pub rate: u32,
    /// Without it, the model gets waveforms.
    pub mel: Option<LogMel>,
    /// What each sound is cut or padded to. Without it, each keeps its length.
    pub seconds: Option<f64>,
    /// Each waveform gets a mean of 0 and a variance of 1, as wav2vec 2.0's do.
    pub is_standardized: bool,
}

#[derive(Debug)]
pub(super) struct SoundDecoder {
    features: SoundFeatures,
    kept: Mutex<KeptWaveforms>,
}

#[derive(Debug, Default)]
struct KeptWaveforms {
    by_file: HashMap<PathBuf, Vec<f32>>,
    values: usize,
}

impl SoundFeatures {
    /// Says which setting is out of range.
    pub fn check(&self) -> Result<(), String> {
        let (least, most) = limits::SAMPLE_RATES.into_inner();
        if !limits::SAMPLE_RATES.contains(&self.rate) {
            return Err(format!("the sample rate must be from {least} to {most} Hz"));
        }
        if self.seconds.is_some_and(|seconds| !limits::SOUND_SECONDS.contains(&seconds)) {
            let (least, most) = limits::SOUND_SECONDS.into_inner();
            return Err(format!("the duration must be from {least} to {most} seconds"));
        }
        let Some(LogMel { bins, window, hop }) = self.mel else { return Ok(()) };
        if !(1..=limits::MEL_BINS).contains(&bins) {
            return Err(format!("there must be from 1 to {} mel bins", limits::MEL_BINS));
        }
        let overlaps = limits::WINDOW_OVERLAPS;
        if !(2..=self.rate).contains(&window)
            || !(window.div_ceil(overlaps)..=window).contains(&hop)
        {
            return Err(format!(
                "a window of {window} samples with a hop of {hop} is past the limits: a window is at most a second long, and from 1 to {overlaps} hops"
            ));
        }
        Ok(())
    }

    /// How much of each file is read.
    pub(super) fn most_seconds(&self) -> f64 {
        self.seconds.unwrap_or(MOST_SECONDS_BY_DEFAULT.into())
    }

    pub(super) fn extent(&self, recording: &Recording) -> Extent {
        let own = recording.length_at(self.rate) as i64;
        let length = self.padded_length(own);
        match self.mel {
            Some(LogMel { bins, hop, .. }) => {
                let frames = length / i64::from(hop);
                let filled = (own as u64).div_ceil(hop.into()) as i64;
                Extent { shape: vec![bins.into(), frames], filled: vec![filled.min(frames)] }
            }
            None => Extent { shape: vec![length], filled: vec![own.min(length)] },
        }
    }

    fn padded_length(&self, own: i64) -> i64 {
        let fixed = self.seconds.map(|seconds| (seconds * f64::from(self.rate)).round() as i64);
        fixed.unwrap_or(own).max(self.mel.map_or(1, |mel| mel.window.into()))
    }
}

impl SoundDecoder {
    pub fn new(features: SoundFeatures) -> Self {
        Self { features, kept: Mutex::default() }
    }

    fn resampled(&self, path: &Path) -> Result<Tensor, Fault> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(values) = kept.by_file.get(path) {
            return Ok(Tensor::f_from_slice(values)?);
        }
        let recording = Recording::read(path, self.features.most_seconds())?;
        let values = recording.resampled(self.features.rate)?;
        let waveform = Tensor::f_from_slice(&values)?;
        if kept.values + values.len() <= MOST_KEPT_VALUES {
            kept.values += values.len();
            kept.by_file.insert(path.to_owned(), values);
        }
        Ok(waveform)
    }
}

impl Decoder for SoundDecoder {
    fn decode(&self, path: &Path) -> Result<Tensor, Fault> {
        let SoundFeatures { rate, mel, is_standardized, .. } = self.features;
        let whole = self.resampled(path)?;
        let own = whole.numel() as i64;
        let length = self.features.padded_length(own);
        let mut waveform = whole.f_narrow(0, 0, own.min(length))?;
        if is_standardized {
            let deviation = waveform.f_var(false)?.f_add_scalar(1e-7)?.f_sqrt()?;
            waveform = waveform.f_sub(&waveform.f_mean(None)?)?.f_div(&deviation)?;
        }
        let waveform = waveform.f_constant_pad_nd([0, (length - own).max(0)])?;
        Ok(match mel {
            Some(mel) => mel.of(&waveform, rate)?,
            None => waveform,
        })
    }

    fn advice(&self) -> &'static str {
        "the model's own --preprocessor sets the form of the sound, or else --duration and --mel-bins"
    }

    fn lacks_channel_axis(&self) -> bool {
        true
    }
}
