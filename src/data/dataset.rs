//! The public dataset type.

use super::column::Column;
use super::example::InputSpec;
use super::folder::{self, FolderListing};
use super::images::ImageFolder;
use super::media::MediaFiles;
use super::numpy::Unpacked;
use super::options::DataOptions;
use super::part::Part;
use super::preprocessor;
use super::sound::SoundFolder;
use super::text::Text;
use crate::error::{Error, Result};
use crate::libtorch::GivenCall;
use std::path::Path;
use tch::{IValue, Tensor};

/// A sequence of calls of a model, to calibrate it or to score it.
#[derive(Debug)]
pub struct Dataset {
    /// What messages call it.
    pub(super) origin: String,
    pub(super) source: Source,
}

#[derive(Debug)]
pub(super) enum Source {
    Parts(Vec<Part>),
    Images(ImageFolder),
    Sound(SoundFolder),
    Text(Text),
    Calls(Vec<GivenCall>),
}

impl Dataset {
    /// Opens a safetensors, `.npz` or `.npy` file laid out as for [`Self::from_tensors`], a folder of
    /// those, or a folder of images or of sound. Samples are read as they are needed.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, &DataOptions::default())
    }

    /// Like [`Self::open`], with settings for images and sound. With a tokenizer, it also opens plain lines of
    /// text, JSON Lines, CSV and TSV.
    pub fn open_with(path: impl AsRef<Path>, options: &DataOptions) -> Result<Self> {
        let path = path.as_ref();
        let mut unpacked = Unpacked::default();
        let origin = path.display().to_string();
        let listing = match options.tokenizer {
            _ if path.is_dir() => folder::list(path, options.tokenizer.is_some())?,
            Some(_) if !folder::holds_tensors(path) => FolderListing::Text(vec![path.to_owned()]),
            _ => FolderListing::Tensors(vec![path.to_owned()]),
        };
        let source = match (listing, &options.tokenizer) {
            (FolderListing::Images(files), _) => {
                let preset = options.preprocessor.as_deref().map(preprocessor::for_images);
                let files = MediaFiles::new(path, files);
                Source::Images(ImageFolder::open(files, options, preset.transpose()?)?)
            }
            (FolderListing::Sound(files), _) => Source::Sound(SoundFolder {
                preset: options.preprocessor.as_deref().map(preprocessor::for_sound).transpose()?,
                files: MediaFiles::new(path, files),
                options: options.clone(),
            }),
            (FolderListing::Text(files), Some(tokenizer)) => {
                Source::Text(Text::open(&origin, &files, tokenizer, options)?)
            }
            (FolderListing::Tensors(files) | FolderListing::Text(files), _) => Source::Parts(
                files.iter().map(|file| Part::open(file, &mut unpacked)).collect::<Result<_>>()?,
            ),
        };
        let is_images = matches!(source, Source::Images(_));
        let is_sound = matches!(source, Source::Sound(_));
        let is_text = matches!(source, Source::Text(_));
        let idle_settings = [
            (
                options.has_image_settings() && !is_images,
                "images, so --resize, --crop, --letterbox, --mean and --std have",
            ),
            (
                options.has_sound_settings() && !is_sound,
                "sound, so --sample-rate, --mel-bins and --duration have",
            ),
            (
                options.preprocessor.is_some() && !is_images && !is_sound,
                "images or sound, so --preprocessor has",
            ),
            (options.has_text_settings() && !is_text, "text, so --tokenizer and its settings have"),
        ];
        for (_, settings) in idle_settings.iter().filter(|(is_idle, _)| *is_idle) {
            tracing::warn!("{origin} holds no {settings} no effect on it");
        }
        Ok(Self { origin, source })
    }

    /// One tensor per argument of the model, by name, with samples along axis 0, and optionally
    /// `labels`, and `groups` with the number of each sample's query. A lone tensor fits the only required argument whatever its name. The items of
    /// lists, tuples and dicts have dotted names: `past.0`, `features.input_ids`.
    pub fn from_tensors<S: Into<String>>(
        tensors: impl IntoIterator<Item = (S, Tensor)>,
    ) -> Result<Self> {
        let columns =
            tensors.into_iter().map(|(name, tensor)| Column::in_memory(name.into(), tensor));
        Self::from_columns("the dataset".to_owned(), columns.collect::<Result<_>>()?)
    }

    /// The arguments of each call in order. Calls are made as they are, so they may differ in shape.
    pub fn from_calls(calls: impl IntoIterator<Item = Vec<IValue>>) -> Result<Self> {
        let calls: Vec<_> = calls.into_iter().map(GivenCall).collect();
        if calls.is_empty() {
            return Err(Error::Data("the dataset has no calls".to_owned()));
        }
        Ok(Self { origin: "the dataset".to_owned(), source: Source::Calls(calls) })
    }

    /// Made-up values, to show a model's input shapes where there is no data. Each input is
    /// written `[NAME=]1x3x224x224[:f32]`; those without a name take the arguments in order.
    pub fn example<S: AsRef<str>>(inputs: impl IntoIterator<Item = S>) -> Result<Self> {
        let specs: Result<Vec<InputSpec>> =
            inputs.into_iter().map(|s| s.as_ref().parse()).collect();
        Self::from_specs(&specs?)
    }

    pub(crate) fn from_specs(specs: &[InputSpec]) -> Result<Self> {
        let origin = "the example input".to_owned();
        let columns: Vec<Column> = specs
            .iter()
            .enumerate()
            .map(|(position, spec)| spec.fill(position))
            .collect::<Result<_>>()?;

        Self::from_columns(origin, columns)
    }

    fn from_columns(origin: String, columns: Vec<Column>) -> Result<Self> {
        Ok(Self { source: Source::Parts(vec![Part::new(origin.clone(), columns)?]), origin })
    }

    /// The number of samples, or of calls for a dataset made of calls.
    pub fn sample_count(&self) -> usize {
        match &self.source {
            Source::Parts(parts) => parts.iter().map(|part| part.rows().unwrap_or(1)).sum(),
            Source::Images(images) => images.files.paths.len(),
            Source::Sound(sound) => sound.files.paths.len(),
            Source::Text(text) => text.tokens.count(),
            Source::Calls(calls) => calls.len(),
        }
    }
}
