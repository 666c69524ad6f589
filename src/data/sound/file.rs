//! One sound file as a waveform with one channel.

use crate::data::archive::Fault;
use crate::limits;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{
    Async, FixedAsync, Resampler, SincInterpolationParameters, SincInterpolationType,
    WindowFunction,
};
use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use symphonia::core::errors::Error as DecodingError;
use symphonia::core::formats::TrackType;
use symphonia::core::io::MediaSourceStream;

/// The length of the resampling filter. It passes about nine tenths of the band.
const FILTER_TAPS: usize = 128;
const RESAMPLED_AT_ONCE: usize = 1024;

/// As the file has it, but for the channels, which are averaged.
pub(super) struct Recording {
    pub values: Vec<f32>,
    pub rate: u32,
    /// The file goes on past what was asked for.
    pub has_more: bool,
    /// The file ends before its header says, or has parts that cannot be decoded.
    pub is_damaged: bool,
}

/// The decoders' messages are full of their internal names, so only the kind of failure is kept.
fn explain(cause: DecodingError) -> String {
    let detail = match cause {
        DecodingError::IoError(cause) if cause.raw_os_error().is_some() => cause.to_string(),
        DecodingError::Unsupported(_) => "its format or its encoding is not supported".to_owned(),
        _ => "it is cut short or cannot be decoded".to_owned(),
    };
    format!("it is not a whole WAV, FLAC or MP3 file: {detail}")
}

impl Recording {
    /// The first `seconds` of a file, whose format is told by its content.
    pub fn read(path: &Path, seconds: f64) -> Result<Self, Fault> {
        let source = MediaSourceStream::new(Box::new(File::open(path)?), Default::default());
        let mut reader = symphonia::default::get_probe()
            .probe(&Default::default(), source, Default::default(), Default::default())
            .map_err(explain)?;
        let track = reader.default_track(TrackType::Audio).ok_or("it holds no sound")?;
        let codec = track.codec_params.as_ref().and_then(|codec| codec.audio());
        let codec = codec.ok_or("it holds no sound")?;
        let rate = codec.sample_rate.unwrap_or_default();
        if !limits::SAMPLE_RATES.contains(&rate) {
            let (least, most) = limits::SAMPLE_RATES.into_inner();
            return Err(format!(
                "its sample rate is {rate} Hz, and must be from {least} to {most}"
            )
            .into());
        }
        let mut decoder = symphonia::default::get_codecs()
            .make_audio_decoder(codec, &Default::default())
            .map_err(explain)?;
        // A WAV file that was written to a pipe has a huge number in place of its length.
        let promised = track.num_frames.filter(|frames| *frames < 1 << 27);

        let most = (seconds * f64::from(rate)).ceil() as usize;
        let mut values = Vec::new();
        let mut interleaved = Vec::<f32>::new();
        let mut is_damaged = false;
        while values.len() <= most {
            let packet = match reader.next_packet() {
                Ok(Some(packet)) => packet,
                Ok(None) => break,
                Err(DecodingError::IoError(cause)) if cause.kind() == ErrorKind::UnexpectedEof => {
                    break;
                }
                Err(cause) => return Err(explain(cause).into()),
            };
            match decoder.decode(&packet) {
                Ok(decoded) => {
                    decoded.copy_to_vec_interleaved(&mut interleaved);
                    let channels = decoded.spec().channels().count().max(1);
                    let mean = |frame: &[f32]| frame.iter().sum::<f32>() / channels as f32;
                    values.extend(interleaved.chunks(channels).map(mean));
                }
                Err(_) => is_damaged = true,
            }
        }
        let has_more = values.len() > most;
        // An MP3 file's length may be an estimate.
        let is_short = promised.is_some_and(|frames| (values.len() as f64) < 0.9 * frames as f64);
        values.truncate(most);
        if values.is_empty() {
            return Err("it holds no sound that can be decoded".into());
        }
        if values.iter().any(|value| !value.is_finite()) {
            return Err("its sound has NaN or infinity".into());
        }
        Ok(Self { values, rate, has_more, is_damaged: is_damaged || is_short && !has_more })
    }

    /// The number of values that [`Self::resampled`] gives.
    pub fn length_at(&self, rate: u32) -> usize {
        (self.values.len() as u64 * u64::from(rate)).div_ceil(self.rate.into()) as usize
    }

    pub fn resampled(self, rate: u32) -> Result<Vec<f32>, Fault> {
        if rate == self.rate {
            return Ok(self.values);
        }
        let ratio = f64::from(rate) / f64::from(self.rate);
        // The filter's length counts in the file's samples, so it grows with their number.
        let taps = FILTER_TAPS * self.rate.div_ceil(rate) as usize;
        let filter = SincInterpolationParameters {
            interpolation: SincInterpolationType::Linear,
            ..SincInterpolationParameters::new(taps, WindowFunction::BlackmanHarris)
        };
        let mut resampler =
            Async::<f32>::new_sinc(ratio, 1.0, &filter, RESAMPLED_AT_ONCE, 1, FixedAsync::Input)?;
        let count = self.values.len();
        let input = InterleavedSlice::new(&self.values, 1, count)?;
        let mut values = resampler.process_all(&input, count, None)?.take_data();
        values.resize(self.length_at(rate), 0.0);
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;
    use std::f64::consts::TAU;

    fn tone(hertz: f64, rate: u32, count: usize) -> Vec<f32> {
        (0..count).map(|at| (TAU * hertz * at as f64 / f64::from(rate)).sin() as f32).collect()
    }

    fn resampled(hertz: f64, from: u32, to: u32) -> Vec<f32> {
        let values = tone(hertz, from, from as usize / 10);
        Recording { values, rate: from, has_more: false, is_damaged: false }.resampled(to).unwrap()
    }

    /// Of the middle, which the silence around it does not reach.
    fn amplitude(values: &[f32], hertz: f64, rate: u32) -> f64 {
        let middle = &values[values.len() / 4..3 * values.len() / 4];
        let step = TAU * hertz / f64::from(rate);
        let part = |wave: fn(f64) -> f64| -> f64 {
            (0..)
                .zip(middle)
                .map(|(at, value)| wave(step * f64::from(at)) * f64::from(*value))
                .sum()
        };
        2.0 * part(f64::sin).hypot(part(f64::cos)) / middle.len() as f64
    }

    #[test]
    fn a_tone_past_the_new_band_leaves_no_alias() {
        let values = resampled(9_000.0, 44_100, 16_000);
        assert!(amplitude(&values, 7_000.0, 16_000) < 1e-3);
    }

    proptest! {
        #![proptest_config(seeded(12))]

        #[test]
        fn a_tone_keeps_its_pitch_and_its_loudness(from in 8_000u32..50_000, to in 8_000u32..50_000, share in 0.1..0.4) {
            let hertz = share * f64::from(from.min(to));
            let values = resampled(hertz, from, to);
            prop_assert!(values.len().abs_diff(to as usize / 10) <= 7);
            prop_assert!((amplitude(&values, hertz, to) - 1.0).abs() < 0.02);
        }
    }
}
