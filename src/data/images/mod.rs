//! A folder of images as a column, prepared as the model wants them.

mod file;
mod jpeg;
mod pixels;
mod settings;

pub(super) use pixels::Normalization;
pub(super) use settings::ImagePreset;

use super::callee::Callee;
use super::geometry::Shape;
use super::media::{Extent, Media, MediaFiles};
use super::media_input::PixelRange;
use super::options::DataOptions;
use crate::error::{Error, Result};
use crate::limits;
use fast_image_resize::{FilterType, ResizeAlg};
use pixels::ImageDecoder;
use std::path::PathBuf;
use tch::Kind;

const LETTERBOX_GREY: u8 = 114;
/// A mean above this was surely meant for pixels of up to 255.
const MOST_LIKELY_MEAN: f64 = 10.0;

#[derive(Debug)]
pub(super) struct ImageFolder {
    pub files: MediaFiles,
    /// Of each file.
    shapes: Vec<Shape>,
    options: DataOptions,
    preset: Option<ImagePreset>,
}

impl ImageFolder {
    pub fn open(
        files: MediaFiles,
        options: &DataOptions,
        preset: Option<ImagePreset>,
    ) -> Result<Self> {
        settings::check(options).map_err(Error::Config)?;
        if options.mean.iter().flatten().any(|mean| *mean > MOST_LIKELY_MEAN) {
            tracing::warn!(
                "--mean and --std are for pixels from 0 to 1; divide those for 0 to 255 by 255"
            );
        }
        let shape = |path: &PathBuf| {
            let shape = file::shape(path).map_err(|cause| Error::file(path, cause))?;
            jpeg::warn_if_cut_short(path).map_err(|cause| Error::file(path, cause))?;
            Ok(shape)
        };
        let shapes = files.paths.iter().map(shape).collect::<Result<_>>()?;
        Ok(Self { files, shapes, options: options.clone(), preset })
    }

    pub fn into_media(self, origin: &str, callee: &Callee) -> Result<Media> {
        let Self { files, shapes, options, preset } = self;
        let input = (callee.media_input)();
        let preset = preset.as_ref();
        let geometry = settings::geometry(&options, preset.map(|preset| preset.geometry), &input);
        let shapes: Vec<Shape> = shapes.into_iter().map(|shape| geometry.shape(shape)).collect();
        refuse_oversized(&files.paths, &shapes)?;

        let channels = if input.is_grey { 1 } else { 3 };
        let [height, width] = shapes[0].sides().map(i64::from);
        let range = (callee.pixel_range)([channels, height, width]);
        let preset_normalization = preset.map(|preset| &preset.normalization);
        let normalization =
            settings::normalization(&options, preset_normalization, range, input.is_grey)
                .map_err(|cause| Error::Config(cause.to_owned()))?;
        let is_given = options.mean.is_some() || options.std.is_some() || preset.is_some();
        tracing::info!(
            "{origin}: {} images, with {}{}",
            shapes.len(),
            settings::as_flags(geometry, options.letterbox),
            describe(normalization.as_ref(), range.filter(|_| !is_given))
        );
        let has_mean =
            normalization.iter().flat_map(|values| &values.mean).any(|mean| *mean != 0.0);
        if range.is_some() && has_mean {
            tracing::warn!(
                "the model seems to normalise its own input, so --mean and --std may do that twice"
            );
        }

        let kind = if normalization.is_some() { Kind::Float } else { Kind::Uint8 };
        let bilinear = ResizeAlg::Convolution(FilterType::Bilinear);
        let decoder = ImageDecoder {
            geometry,
            interpolation: preset.map_or(bilinear, |preset| preset.interpolation),
            padding: if options.letterbox { LETTERBOX_GREY } else { 0 },
            is_grey: input.is_grey,
            normalization,
        };
        let extent = |shape: &Shape| {
            let filled = shape.sides().map(i64::from).to_vec();
            Extent { shape: [&[channels], &filled[..]].concat(), filled }
        };
        Ok(Media::new(
            files,
            shapes.iter().map(extent).collect(),
            kind,
            decoder,
            input,
            callee.will_train,
        ))
    }
}

fn refuse_oversized(paths: &[PathBuf], shapes: &[Shape]) -> Result<()> {
    let is_oversized = |shape: &Shape| shape.height.max(shape.width) > limits::IMAGE_SIDE;
    shapes.iter().position(is_oversized).map_or(Ok(()), |at| {
        let Shape { height, width } = shapes[at];
        let limit = limits::IMAGE_SIDE;
        let cause = format!("the model would get it as {height}x{width}, and the limit is {limit} pixels a side; give a smaller --resize, or a --crop");
        Err(Error::file(&paths[at], cause))
    })
}

/// `own_range` is present if the normalization was chosen because the model has its own.
fn describe(normalization: Option<&Normalization>, own_range: Option<PixelRange>) -> String {
    let Some(Normalization { mean, std }) = normalization else {
        return ", as uint8, which the model takes".to_owned();
    };
    let spell = |values: &[f64]| {
        let rounded = values.iter().map(|value| ((value * 1e6).round() / 1e6).to_string());
        rounded.collect::<Vec<_>>().join(",")
    };
    let why = own_range.map_or("", |_| ", as the model normalises its own input");
    format!(" --mean {} --std {}{why}", spell(mean), spell(std))
}
