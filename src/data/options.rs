//! How images and text become tensors.

use std::path::PathBuf;

/// Settings for [`Dataset::open_with`](crate::Dataset::open_with). Those in use are reported as a notice.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DataOptions {
    pub(super) resize: Option<u32>,
    pub(super) crop: Option<u32>,
    pub(super) mean: Option<Vec<f64>>,
    pub(super) std: Option<Vec<f64>>,
    pub(super) tokenizer: Option<PathBuf>,
    pub(super) max_length: Option<usize>,
    pub(super) text_columns: Vec<String>,
    pub(super) label_column: Option<String>,
    pub(super) target_column: Option<String>,
}

impl DataOptions {
    /// The length that an image's shorter side is resized to; by default 256 for a crop of 224.
    pub fn resize(self, pixels: u32) -> Self {
        Self { resize: Some(pixels), ..self }
    }

    /// The side of the square that is then cut from its centre; by default 224.
    pub fn crop(self, pixels: u32) -> Self {
        Self { crop: Some(pixels), ..self }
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
        Self { label_column: Some(name.to_owned()), ..self }
    }

    /// Names the column that holds what an encoder-decoder model should answer.
    pub fn target_column(self, name: &str) -> Self {
        Self { target_column: Some(name.to_owned()), ..self }
    }

    pub(super) fn has_image_settings(&self) -> bool {
        self.resize.or(self.crop).is_some() || self.mean.is_some() || self.std.is_some()
    }

    pub(super) fn has_text_settings(&self) -> bool {
        self.tokenizer.is_some()
            || self.max_length.is_some()
            || self.label_column.is_some()
            || self.target_column.is_some()
            || !self.text_columns.is_empty()
    }
}
