//! Settles how images are prepared. The user's settings go first, then the preprocessor's, then what
//! the model shows, and last what is usual for ImageNet.

use super::pixels::Normalization;
use crate::data::geometry::{Crop, Geometry, Resize, Shape, are_within_limits};
use crate::data::media_input::{MediaInput, PixelRange};
use crate::data::options::DataOptions;
use crate::error::first_fault;
use crate::limits;
use fast_image_resize::ResizeAlg;

const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];
const IMAGENET_RESIZE: u32 = 256;
const IMAGENET_CROP: u32 = 224;
const YOLO_SHAPE: Shape = Shape::square(640);

/// What a preprocessor's file says of images.
#[derive(Clone, Debug)]
pub(in crate::data) struct ImagePreset {
    pub geometry: Geometry,
    pub interpolation: ResizeAlg,
    pub normalization: Normalization,
}

/// Says which setting is out of range, or cannot go with another.
pub(super) fn check(options: &DataOptions) -> Result<(), String> {
    let DataOptions { resize, crop, letterbox, mean, std, .. } = options;
    let is_crop_larger = match (resize, crop.and_then(Crop::shape)) {
        (Some(Resize::Shorter { side, .. }), Some(crop)) => crop.shorter_side() > *side,
        (Some(Resize::Exactly(shape)), Some(crop)) => {
            crop.height > shape.height || crop.width > shape.width
        }
        _ => false,
    };
    let is_malformed = |numbers: &Vec<f64>| {
        !matches!(numbers.len(), 1 | 3) || numbers.iter().any(|value| !value.is_finite())
    };
    first_fault([
        (
            !are_within_limits(resize.unwrap_or(Resize::Keep), crop.unwrap_or(Crop::None)),
            &*format!("--resize and --crop must be from 1 to {}", limits::IMAGE_SIDE),
        ),
        (
            *letterbox && (resize.is_some() || *crop == Some(Crop::None)),
            "--letterbox resizes each image to fit within --crop, so it takes no --resize and no `--crop none`",
        ),
        (is_crop_larger, "--crop cannot be larger than --resize"),
        (mean.iter().chain(std).any(is_malformed), "--mean and --std take one number, or three"),
        (std.iter().flatten().any(|std| *std <= 0.0), "--std must be above 0"),
    ])
}

pub(super) fn geometry(
    options: &DataOptions,
    preset: Option<Geometry>,
    input: &MediaInput,
) -> Geometry {
    let exported = input.exported_image();
    let exported_shape = exported.map(|(shape, _)| shape);
    if options.letterbox {
        let known = [options.crop.and_then(Crop::shape), exported_shape];
        let shape = known.into_iter().flatten().next().or(preset.and_then(Geometry::fixed_shape));
        let shape = shape.unwrap_or(YOLO_SHAPE);
        return Geometry {
            resize: Resize::Within(shape),
            crop: Crop::To(shape),
            rounds_down: false,
        };
    }
    let usual_crop = exported_shape.unwrap_or(Shape::square(IMAGENET_CROP));
    let (resize, crop) = match (options.resize, options.crop, preset) {
        (Some(resize), Some(crop), _) => (resize, crop),
        (None, Some(Crop::To(shape)), _) => (resize_for(shape), Crop::To(shape)),
        (None, Some(Crop::None), _) => {
            (preset.map_or(Resize::Keep, |preset| preset.resize), Crop::None)
        }
        (Some(resize @ Resize::Exactly(_)), None, _) => (resize, Crop::None),
        (Some(resize), None, Some(preset)) => match preset.fixed_shape() {
            Some(shape) => (resize, Crop::To(shape)),
            None => (resize, Crop::None),
        },
        (Some(resize @ Resize::Shorter { side, .. }), None, None) if usual_crop.is_square() => {
            (resize, Crop::To(Shape::square(usual_crop.height.min(side))))
        }
        (Some(resize), None, None) => (resize, Crop::To(usual_crop)),
        // A detector's preprocessor gives many shapes, but its export may take only one.
        (None, None, Some(preset)) => match exported {
            Some((shape, true)) if preset.fixed_shape().is_none() => {
                (Resize::Exactly(shape), Crop::None)
            }
            _ => (preset.resize, preset.crop),
        },
        (None, None, None) => (resize_for(usual_crop), Crop::To(usual_crop)),
    };
    Geometry { resize, crop, rounds_down: preset.is_some() }
}

/// Classifiers, which take squares, are trained without the edges of a photo.
fn resize_for(crop: Shape) -> Resize {
    match crop.is_square() {
        true => {
            Resize::Shorter { side: crop.height * IMAGENET_RESIZE / IMAGENET_CROP, longest: None }
        }
        false => Resize::Covering(crop),
    }
}

/// `range` is what the model takes if it normalises its own input. Nothing if that is `uint8`.
pub(super) fn normalization(
    options: &DataOptions,
    preset: Option<&Normalization>,
    range: Option<PixelRange>,
    is_grey: bool,
) -> Result<Option<Normalization>, &'static str> {
    let grey = |all: [f64; 3]| vec![(all.iter().sum::<f64>() / 3.0 * 1e3).round() / 1e3];
    let (mean, std) = match (range, preset) {
        (Some(PixelRange::Uint8), _) if options.mean.is_none() && options.std.is_none() => {
            return Ok(None);
        }
        (Some(PixelRange::Uint8), _) => {
            return Err("the model takes its images as uint8, so leave out --mean and --std");
        }
        (_, Some(preset)) => (preset.mean.clone(), preset.std.clone()),
        (Some(PixelRange::Unit), _) => (vec![0.0], vec![1.0]),
        (Some(PixelRange::Byte), _) => (vec![0.0], vec![1.0 / 255.0]),
        (None, _) if is_grey => (grey(IMAGENET_MEAN), grey(IMAGENET_STD)),
        (None, _) => (IMAGENET_MEAN.to_vec(), IMAGENET_STD.to_vec()),
    };
    let mean = options.mean.clone().unwrap_or(mean);
    let std = options.std.clone().unwrap_or(std);
    if is_grey && mean.len().max(std.len()) > 1 {
        return Err("the model takes grey images, so --mean and --std take one number");
    }
    Ok(Some(Normalization { mean, std }))
}

/// The flags that give this geometry.
pub(super) fn as_flags(geometry: Geometry, letterbox: bool) -> String {
    let crop = geometry.crop.shape().map_or("none".to_owned(), |shape| shape.to_string());
    let resize = match geometry.resize {
        _ if letterbox => "--letterbox ".to_owned(),
        Resize::Keep | Resize::Covering(_) => String::new(),
        Resize::Shorter { side, longest: None } => format!("--resize {side} "),
        Resize::Shorter { side, longest: Some(longest) } => {
            format!("--resize {side} (the longer side at most {longest}) ")
        }
        Resize::Exactly(Shape { height, width }) => format!("--resize {height}x{width} "),
        Resize::Within(Shape { height, width }) => format!("sizes of at most {height}x{width}, "),
    };
    format!("{resize}--crop {crop}")
}
