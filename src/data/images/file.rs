//! One image file as pixels, resized and cropped.

use crate::data::archive::Fault;
use crate::data::geometry::{Geometry, Shape};
use crate::limits;
use fast_image_resize::images::Image;
use fast_image_resize::{PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader};
use std::path::Path;
use tch::Tensor;

/// The decoders' messages are full of their internal names, so only the kind of failure is kept.
fn explain(cause: ImageError, summary: &str) -> String {
    let detail = match cause {
        ImageError::Unsupported(_) => "its format or its encoding is not supported".to_owned(),
        ImageError::Limits(_) => "it is past the limit on memory".to_owned(),
        ImageError::IoError(cause) if cause.raw_os_error().is_some() => cause.to_string(),
        _ => "it is cut short or cannot be decoded".to_owned(),
    };
    format!("{summary}: {detail}")
}

/// Reads only the header.
fn open(path: &Path) -> Result<impl ImageDecoder + use<>, Fault> {
    let mut reader = ImageReader::open(path)?.with_guessed_format()?;
    let mut allowed = image::Limits::no_limits();
    allowed.max_alloc = Some(8 * limits::IMAGE_PIXELS);
    reader.limits(allowed);
    let decoder = reader
        .into_decoder()
        .map_err(|cause| explain(cause, "it is not a whole JPEG, PNG or WebP image"))?;
    match decoder.dimensions() {
        (width, height)
            if (1..=limits::IMAGE_PIXELS).contains(&(u64::from(width) * u64::from(height))) =>
        {
            Ok(decoder)
        }
        (width, height) => Err(format!(
            "it has {width}x{height} pixels, and the limit is {}",
            limits::IMAGE_PIXELS
        )
        .into()),
    }
}

/// Its shape once it is upright. Only the header is read.
pub(super) fn shape(path: &Path) -> Result<Shape, Fault> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let mut decoder = open(path)?;
    let (width, height) = decoder.dimensions();
    Ok(match decoder.orientation() {
        Ok(Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH) => {
            Shape { height: width, width: height }
        }
        _ => Shape { height, width },
    })
}

/// `uint8`, as `[3, height, width]`, with `padding` around an image that does not fill that.
/// Transparency is dropped.
pub(super) fn read(
    path: &Path,
    geometry: Geometry,
    interpolation: ResizeAlg,
    padding: u8,
) -> Result<Tensor, Fault> {
    let mut decoder = open(path)?;
    let orientation = decoder.orientation();
    let mut image = DynamicImage::from_decoder(decoder)
        .map_err(|cause| explain(cause, "the image is damaged"))?;
    orientation.into_iter().for_each(|orientation| image.apply_orientation(orientation));
    let shape = Shape { height: image.height(), width: image.width() };
    let pixels = image.into_rgb8().into_raw();
    let source = Image::from_vec_u8(shape.width, shape.height, pixels, PixelType::U8x3)?;

    // Only the part that is kept is resized.
    let [down, across] = geometry.spans(shape);
    let [top, height] = down.source;
    let [left, width] = across.source;
    let options = ResizeOptions::new().resize_alg(interpolation).crop(left, top, width, height);
    let mut resized = Image::new(across.length, down.length, PixelType::U8x3);
    Resizer::new().resize(&source, &mut resized, &options)?;

    let whole = geometry.shape(shape);
    let margins = [(across, whole.width), (down, whole.height)]
        .map(|(span, side)| [span.offset, side - span.offset - span.length].map(i64::from));
    Ok(Tensor::f_from_slice(resized.buffer())?
        .f_view([down.length.into(), across.length.into(), 3])?
        .f_permute([2, 0, 1])?
        .f_pad(margins.concat(), "constant", f64::from(padding))?)
}
