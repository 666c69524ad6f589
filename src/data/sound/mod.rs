//! A folder of sound as a column of waveforms or log-mel features.

mod features;
mod file;
mod mel;

pub(super) use features::SoundFeatures;
pub(super) use mel::LogMel;

use super::callee::Callee;
use super::media::{Media, MediaFiles};
use super::media_input::MediaInput;
use super::options::DataOptions;
use crate::error::{Error, Result};
use features::SoundDecoder;
use file::Recording;
use std::ops::RangeInclusive;
use tch::Kind;

pub(super) const USUAL_SAMPLE_RATE: u32 = 16_000;
/// An axis of fewer is more likely to hold channels, and one of more, time.
const LIKELY_MEL_BINS: RangeInclusive<i64> = 8..=256;

#[derive(Debug)]
pub(super) struct SoundFolder {
    pub files: MediaFiles,
    pub options: DataOptions,
    /// What a preprocessor's file says.
    pub preset: Option<SoundFeatures>,
}

impl SoundFolder {
    /// Decodes each file once, as only that tells its length and whether it is whole.
    pub fn into_media(self, origin: &str, callee: &Callee) -> Result<Media> {
        let input = (callee.media_input)();
        let features = self.features(&input);
        features.check().map_err(|cause| Error::Config(format!("{origin}: {cause}")))?;
        let mut extents = Vec::new();
        let mut cut = 0;
        for path in &self.files.paths {
            let recording = Recording::read(path, features.most_seconds())
                .map_err(|cause| Error::file(path, cause))?;
            if recording.is_damaged {
                tracing::warn!(
                    "{}: the file is damaged or cut short, so a part of its sound is missing",
                    path.display()
                );
            }
            cut += usize::from(recording.has_more);
            extents.push(features.extent(&recording));
        }
        tracing::info!("{origin}: {} sounds, {}", extents.len(), describe(&features, cut));
        Ok(Media::new(
            self.files,
            extents,
            Kind::Float,
            SoundDecoder::new(features),
            input,
            callee.will_train,
        ))
    }

    /// The user's settings go first, then the preprocessor's, and then the shape that the model was
    /// exported with.
    fn features(&self, input: &MediaInput) -> SoundFeatures {
        let DataOptions { sample_rate, mel_bins, duration, .. } = self.options;
        let preset = self.preset;
        let rate = sample_rate.or(preset.map(|preset| preset.rate)).unwrap_or(USUAL_SAMPLE_RATE);
        let exported_bins = match input.axes[..] {
            [_, .., bins, _] if LIKELY_MEL_BINS.contains(&bins.example) => {
                Some(bins.example as u32)
            }
            _ => None,
        };
        let mel = match (preset.and_then(|preset| preset.mel), mel_bins) {
            (Some(mel), bins) => Some(LogMel { bins: bins.unwrap_or(mel.bins), ..mel }),
            (None, bins) => {
                let bins = bins.or(exported_bins.filter(|_| preset.is_none()));
                bins.map(|bins| LogMel::usual(bins, rate))
            }
        };
        let exported_seconds = input.axes.last().filter(|axis| axis.is_fixed).map(|axis| {
            axis.example as f64 * f64::from(mel.map_or(1, |mel| mel.hop)) / f64::from(rate)
        });
        SoundFeatures {
            rate,
            mel,
            seconds: duration.or(preset.and_then(|preset| preset.seconds)).or(exported_seconds),
            is_standardized: preset.is_some_and(|preset| preset.is_standardized),
        }
    }
}

/// `cut` is the number of files that are longer than what is read.
fn describe(features: &SoundFeatures, cut: usize) -> String {
    let form = match features.mel {
        Some(mel) => format!("as log-mel features, with --mel-bins {}", mel.bins),
        None if features.is_standardized => "as waveforms of unit variance, with".to_owned(),
        None => "as waveforms, with".to_owned(),
    };
    let duration = features.seconds.map(|seconds| format!(" --duration {seconds}"));
    let cuts = match cut {
        0 => String::new(),
        _ => format!("; {cut} of them are cut after {} seconds", features.most_seconds()),
    };
    format!("{form} --sample-rate {}{}{cuts}", features.rate, duration.unwrap_or_default())
}
