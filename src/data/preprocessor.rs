//! Reads the settings for images or sound from a Hugging Face `preprocessor_config.json`.

use super::geometry::{Crop, Geometry, Resize, Shape, are_within_limits};
use super::images::{ImagePreset, Normalization};
use super::sound::{LogMel, SoundFeatures, USUAL_SAMPLE_RATE};
use super::text_file::read_text;
use crate::error::{Error, Result};
use crate::json::{parse_json, typed};
use crate::limits;
use fast_image_resize::{FilterType, ResizeAlg};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};
use std::path::Path;

/// The steps that are done here, and those that leave the model's input as it is.
const KNOWN_STEPS: &str = "do_resize do_center_crop do_rescale do_normalize do_pad do_convert_rgb \
    do_convert_annotations do_reduce_labels";
/// Settings that change the model's input in ways that are not done here.
const UNSUPPORTED_KEYS: &str = "pad_size size_divisor size_divisibility keep_aspect_ratio \
    rescale_offset include_top image_grid_pinpoints max_pixels max_num_patches num_mel_bins preemphasis";
/// For these processors, a `size` that is one number is the shorter side. For others it is a square.
const SHORTER_SIDE_PROCESSORS: [&str; 7] =
    ["CLIP", "Bit", "Detr", "Yolos", "MobileNet", "MobileViT", "ConvNext"];
/// From this size on, ConvNeXT's processor stretches an image and crops nothing.
const CONVNEXT_STRETCHES_FROM: u32 = 384;

#[derive(Deserialize)]
#[serde(untagged)]
enum Size {
    Side(u32),
    Pair([u32; 2]),
    Exact { height: u32, width: u32 },
    Shorter { shortest_edge: u32, longest_edge: Option<u32> },
    Within { max_height: u32, max_width: u32 },
    Longer { longest_edge: u32 },
}

#[derive(Deserialize)]
#[serde(untagged)]
enum PerChannel {
    All(f64),
    Each([f64; 3]),
    Grey([f64; 1]),
}

/// A step that the file does not mention is done if its settings are there.
#[derive(Deserialize)]
struct ImageKeys {
    image_processor_type: Option<String>,
    feature_extractor_type: Option<String>,
    do_resize: Option<bool>,
    size: Option<Size>,
    max_size: Option<u32>,
    crop_pct: Option<f64>,
    /// As PIL numbers its filters.
    resample: Option<u8>,
    do_center_crop: Option<bool>,
    crop_size: Option<Size>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<PerChannel>,
    image_std: Option<PerChannel>,
}

#[derive(Deserialize)]
struct SoundKeys {
    feature_extractor_type: Option<String>,
    sampling_rate: Option<u32>,
    feature_size: Option<u32>,
    n_fft: Option<u32>,
    hop_length: Option<u32>,
    chunk_length: Option<f64>,
    do_normalize: Option<bool>,
}

pub(super) fn for_images(path: &Path) -> Result<ImagePreset> {
    let signs = ["image_processor_type", "image_mean", "size"];
    let keys: ImageKeys = read(path, "image_processor", "images", &signs)?;
    keys.preset().map_err(|cause| Error::file(path, cause))
}

pub(super) fn for_sound(path: &Path) -> Result<SoundFeatures> {
    let keys: SoundKeys = read(path, "feature_extractor", "sound", &["sampling_rate"])?;
    keys.features().map_err(|cause| Error::file(path, cause))
}

/// A `processor_config.json` has the same keys, under `section`. One of `signs` must be among them.
fn read<T: DeserializeOwned>(path: &Path, section: &str, data: &str, signs: &[&str]) -> Result<T> {
    let text = read_text(path, limits::CONFIG_BYTES)?;
    let json = parse_json(&text).map_err(|cause| Error::file(path, cause))?;
    let keys = json.get(section).filter(|part| part.is_object()).unwrap_or(&json);
    let Some(entries) = keys.as_object().filter(|_| signs.iter().any(|sign| !keys[sign].is_null()))
    else {
        let cause = format!(
            "it has no settings for {data}, such as `{}`; give the model's preprocessor_config.json",
            signs[0]
        );
        return Err(Error::file(path, cause));
    };
    if let Some(key) = unsupported_key(entries) {
        return Err(Error::file(path, unsupported(&format!("`{key}`"))));
    }
    typed(keys.clone(), "").map_err(|cause| Error::file(path, cause))
}

fn unsupported_key(entries: &Map<String, Json>) -> Option<&String> {
    let is_among = |keys: &str, key: &str| keys.split_whitespace().any(|known| known == key);
    let mut in_use = entries.iter().filter(|(_, value)| !value.is_null() && **value != false);
    let found = in_use.find(|(key, _)| {
        is_among(UNSUPPORTED_KEYS, key) || key.starts_with("do_") && !is_among(KNOWN_STEPS, key)
    });
    found.map(|(key, _)| key)
}

fn unsupported(what: &str) -> String {
    format!(
        "tchpress does not do what {what} asks for; save the processor's output as tensors, and give those as the data"
    )
}

impl Size {
    fn as_shape(&self) -> Option<Shape> {
        match *self {
            Self::Side(side) => Some(Shape::square(side)),
            Self::Pair([height, width]) | Self::Exact { height, width } => {
                Some(Shape { height, width })
            }
            _ => None,
        }
    }
}

impl PerChannel {
    fn divided_by(&self, divisor: f64) -> Vec<f64> {
        match *self {
            Self::All(value) | Self::Grey([value]) => vec![value / divisor],
            Self::Each(values) => values.map(|value| value / divisor).to_vec(),
        }
    }
}

impl ImageKeys {
    fn preset(&self) -> Result<ImagePreset, String> {
        let geometry = self.geometry()?;
        if !are_within_limits(geometry.resize, geometry.crop) {
            return Err(format!("its sizes must be from 1 to {}", limits::IMAGE_SIDE));
        }
        let interpolation = match self.resample {
            Some(0) => ResizeAlg::Nearest,
            Some(1) => ResizeAlg::Convolution(FilterType::Lanczos3),
            Some(2) | None => ResizeAlg::Convolution(FilterType::Bilinear),
            Some(3) => ResizeAlg::Convolution(FilterType::CatmullRom),
            Some(4) => ResizeAlg::Convolution(FilterType::Box),
            Some(5) => ResizeAlg::Convolution(FilterType::Hamming),
            Some(other) => return Err(format!("`resample` is {other}, and must be from 0 to 5")),
        };
        Ok(ImagePreset { geometry, interpolation, normalization: self.normalization()? })
    }

    fn geometry(&self) -> Result<Geometry, String> {
        let geometry = |resize, crop| Ok(Geometry { resize, crop, rounds_down: true });
        let crop = match self.crop_size.as_ref().filter(|_| self.do_center_crop != Some(false)) {
            Some(size) => {
                Crop::To(size.as_shape().ok_or("`crop_size` needs a height and a width")?)
            }
            None if self.do_center_crop == Some(true) => {
                return Err("`do_center_crop` needs a `crop_size`".to_owned());
            }
            None => Crop::None,
        };
        if self.do_resize == Some(false) {
            return geometry(Resize::Keep, crop);
        }
        let name = self.image_processor_type.as_ref().or(self.feature_extractor_type.as_ref());
        let name = name.map_or("", String::as_str);
        let keeps_proportions = self.max_size.is_some()
            || self.crop_pct.is_some()
            || SHORTER_SIDE_PROCESSORS.iter().any(|known| name.contains(known));
        let resize = match *self.size.as_ref().ok_or("it has no `size` to resize to")? {
            Size::Side(side) if keeps_proportions => {
                Resize::Shorter { side, longest: self.max_size }
            }
            Size::Side(side) => Resize::Exactly(Shape::square(side)),
            Size::Pair([height, width]) | Size::Exact { height, width } => {
                Resize::Exactly(Shape { height, width })
            }
            Size::Shorter { shortest_edge, longest_edge } => {
                Resize::Shorter { side: shortest_edge, longest: longest_edge }
            }
            Size::Within { max_height, max_width } => {
                Resize::Within(Shape { height: max_height, width: max_width })
            }
            Size::Longer { longest_edge } => Resize::Within(Shape::square(longest_edge)),
        };
        match (resize, self.crop_pct) {
            (_, None) => geometry(resize, crop),
            (Resize::Shorter { side: side @ CONVNEXT_STRETCHES_FROM.., .. }, _)
                if name.contains("ConvNext") =>
            {
                geometry(Resize::Exactly(Shape::square(side)), Crop::None)
            }
            (Resize::Shorter { side, .. }, Some(share)) => {
                let larger =
                    Resize::Shorter { side: (f64::from(side) / share) as u32, longest: None };
                geometry(larger, Crop::To(crop.shape().unwrap_or(Shape::square(side))))
            }
            _ => Err(unsupported("`crop_pct` with this `size`")),
        }
    }

    /// The file's mean and deviation are of rescaled pixels, and ours of pixels from 0 to 1.
    fn normalization(&self) -> Result<Normalization, String> {
        let white = match self.do_rescale {
            Some(false) => 255.0,
            _ => self.rescale_factor.map_or(1.0, |factor| 255.0 * factor),
        };
        let (mean, std) = match (self.do_normalize, &self.image_mean, &self.image_std) {
            (Some(false), ..) | (None, None, None) => (vec![0.0], vec![1.0 / white]),
            (_, Some(mean), Some(std)) => (mean.divided_by(white), std.divided_by(white)),
            _ => return Err("`do_normalize` needs `image_mean` and `image_std`".to_owned()),
        };
        let is_valid = white > 0.0 && std.iter().all(|std| *std > 0.0 && std.is_finite());
        is_valid
            .then_some(Normalization { mean, std })
            .ok_or("`image_std` and `rescale_factor` must be above 0".to_owned())
    }
}

impl SoundKeys {
    fn features(&self) -> Result<SoundFeatures, String> {
        let rate = self.sampling_rate.unwrap_or(USUAL_SAMPLE_RATE);
        let name = self.feature_extractor_type.as_deref();
        let features = match (name, self.feature_size) {
            (Some("WhisperFeatureExtractor"), bins) => {
                let mel = LogMel {
                    bins: bins.unwrap_or(80),
                    window: self.n_fft.unwrap_or(400),
                    hop: self.hop_length.unwrap_or(160),
                };
                let seconds = Some(self.chunk_length.unwrap_or(30.0));
                SoundFeatures { rate, mel: Some(mel), seconds, is_standardized: false }
            }
            (_, Some(1)) => {
                let by_default = name == Some("Wav2Vec2FeatureExtractor");
                let is_standardized = self.do_normalize.unwrap_or(by_default);
                SoundFeatures { rate, mel: None, seconds: None, is_standardized }
            }
            // Each of the other extractors has a spectrogram of its own.
            _ => return Err(unsupported(name.unwrap_or("this `feature_size`"))),
        };
        features.check().map(|()| features)
    }
}
