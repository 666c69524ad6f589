//! How images, sound and text become tensors.

use super::geometry::{Crop, Resize, Shape};
use std::path::PathBuf;

/// Settings for [`Dataset::open_with`](crate::Dataset::open_with). Those in use are reported as a notice.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DataOptions {
    pub(super) preprocessor: Option<PathBuf>,
    pub(super) resize: Option<Resize>,
    pub(super) crop: Option<Crop>,
    pub(super) letterbox: bool,
    pub(super) mean: Option<Vec<f64>>,
    pub(super) std: Option<Vec<f64>>,
    pub(super) sample_rate: Option<u32>,
    pub(super) mel_bins: Option<u32>,
    pub(super) duration: Option<f64>,
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) max_length: Option<usize>,
    pub(super) text_columns: Vec<String>,
    pub(super) label_columns: Vec<String>,
    pub(super) target_column: Option<String>,
    pub(super) group_column: Option<String>,
}

impl DataOptions {
    /// A Hugging Face model's `preprocessor_config.json`, which has the settings for its images or
    /// its sound. A setting that is made here as well takes precedence.
    pub fn preprocessor(self, path: impl Into<PathBuf>) -> Self {
        Self { preprocessor: Some(path.into()), ..self }
    }

    /// The length that an image's shorter side is resized to; by default 256 for a crop of 224.
    pub fn resize(self, pixels: u32) -> Self {
        Self { resize: Some(Resize::Shorter { side: pixels, longest: None }), ..self }
    }

    /// Stretches each image to this shape. Nothing is then cropped, unless a crop is set.
    pub fn resize_to(self, height: u32, width: u32) -> Self {
        Self { resize: Some(Resize::Exactly(Shape { height, width })), ..self }
    }

    /// The side of the square that is then cut from its centre. By default the crop has the shape that
    /// the model was exported with, or else a side of 224.
    pub fn crop(self, pixels: u32) -> Self {
        self.crop_to(pixels, pixels)
    }

    /// Like [`Self::crop`], for a crop that is no square.
    pub fn crop_to(self, height: u32, width: u32) -> Self {
        Self { crop: Some(Crop::To(Shape { height, width })), ..self }
    }

    /// Keeps each image whole and in its own proportions, for a model that takes any size.
    pub fn without_crop(self) -> Self {
        Self { crop: Some(Crop::None), ..self }
    }

    /// Fits each whole image inside the crop's shape and fills the rest with grey, as YOLO does.
    pub fn letterbox(self) -> Self {
        Self { letterbox: true, ..self }
    }

    /// What is taken off pixels from 0 to 1, for all channels or for each. By default ImageNet's,
    /// unless the model normalises its own input.
    pub fn mean(self, values: &[f64]) -> Self {
        Self { mean: Some(values.to_vec()), ..self }
    }

    /// What they are then divided by, with the same default.
    pub fn std(self, values: &[f64]) -> Self {
        Self { std: Some(values.to_vec()), ..self }
    }

    /// The rate that sound is resampled to; by default 16,000 Hz.
    pub fn sample_rate(self, hertz: u32) -> Self {
        Self { sample_rate: Some(hertz), ..self }
    }

    /// Gives the model log-mel features with this many bins, computed as Whisper's are, in place of
    /// waveforms. By default that follows the shape that the model was exported with.
    pub fn mel_bins(self, bins: u32) -> Self {
        Self { mel_bins: Some(bins), ..self }
    }

    /// Cuts each sound to this length, or pads it with silence. By default a sound keeps its own
    /// length of up to 30 seconds, unless the model was exported for one length.
    pub fn duration(self, seconds: f64) -> Self {
        Self { duration: Some(seconds), ..self }
    }

    /// A `tokenizer.json` of Hugging Face's, which text needs.
    pub fn tokenizer(self, path: impl Into<PathBuf>) -> Self {
        Self { tokenizer: Some(path.into()), ..self }
    }

    /// The most tokens in a sample; by default the tokenizer's limit, or 512.
    pub fn max_length(self, tokens: usize) -> Self {
        Self { max_length: Some(tokens), ..self }
    }

    /// Names the column that holds the text, by its header or its number from 1. A second one makes pairs.
    pub fn text_column(mut self, name: &str) -> Self {
        self.text_columns.push(name.to_owned());
        self
    }

    /// Names the column that holds the labels.
    pub fn label_column(self, name: &str) -> Self {
        self.label_columns(&[name])
    }

    /// Names a column of 0 and 1 for each class of a multi-label model, in the order of its outputs.
    pub fn label_columns<S: AsRef<str>>(self, names: &[S]) -> Self {
        Self { label_columns: names.iter().map(|name| name.as_ref().to_owned()).collect(), ..self }
    }

    /// Names the column that holds what an encoder-decoder model should answer.
    pub fn target_column(self, name: &str) -> Self {
        Self { target_column: Some(name.to_owned()), ..self }
    }

    /// Names the column that tells which rows belong to one query, for the metric `ndcg@K`.
    pub fn group_column(self, name: &str) -> Self {
        Self { group_column: Some(name.to_owned()), ..self }
    }

    pub(super) fn has_image_settings(&self) -> bool {
        self.resize.is_some()
            || self.crop.is_some()
            || self.letterbox
            || self.mean.is_some()
            || self.std.is_some()
    }

    pub(super) fn has_sound_settings(&self) -> bool {
        self.sample_rate.or(self.mel_bins).is_some() || self.duration.is_some()
    }

    pub(super) fn has_text_settings(&self) -> bool {
        self.tokenizer.is_some()
            || self.max_length.is_some()
            || self.named_columns().next().is_some()
    }

    /// The columns of a table that were asked for.
    pub(super) fn named_columns(&self) -> impl Iterator<Item = &String> {
        let single = self.target_column.iter().chain(&self.group_column);
        self.text_columns.iter().chain(&self.label_columns).chain(single)
    }
}
