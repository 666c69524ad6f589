//! An HTTP service that finds objects with DETR. `docs/walkthrough-detector.md` makes its model.
//!
//!     cargo run --release --example detector -- detr.int8.pt 127.0.0.1:8080
//!     curl --data-binary @photo.jpg 127.0.0.1:8080/detect

mod common;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Json, Router, routing::post};
use common::Refusal;
use image::imageops::{FilterType, resize};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage};
use serde::Serialize;
use std::io::Cursor;
use std::sync::Arc;
use tch::{CModule, Device, IValue, Kind, TchError, Tensor};

// These four are from the model's preprocessor_config.json.
const SHORTEST_EDGE: f64 = 800.0;
const LONGEST_EDGE: f64 = 1333.0;
const IMAGE_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const IMAGE_STD: [f32; 3] = [0.229, 0.224, 0.225];

const LEAST_CONFIDENCE: f32 = 0.5;
/// A small file can claim a size that would fill the memory.
const LONGEST_UPLOAD: u32 = 8192;

#[derive(Serialize)]
struct Object {
    class: i64,
    confidence: f32,
    /// Left, top, right and bottom, in pixels of the upright image.
    r#box: [u32; 4],
}

fn read_image(bytes: &[u8]) -> Result<RgbImage, ImageError> {
    let mut limits = Limits::default();
    (limits.max_image_width, limits.max_image_height) =
        (Some(LONGEST_UPLOAD), Some(LONGEST_UPLOAD));
    let mut reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format()?;
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    // Cameras store a photo sideways, with a note of how to turn it.
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// The width and height that Hugging Face's processor resizes to, with its way of rounding.
fn resized(width: u32, height: u32) -> [u32; 2] {
    let (short, long) = (f64::from(width.min(height)), f64::from(width.max(height)));
    let exact = SHORTEST_EDGE.min(LONGEST_EDGE * short / long);
    if exact.round_ties_even() == short {
        return [width, height];
    }
    let (short, long) = (exact.round_ties_even().max(1.0) as u32, (exact * long / short) as u32);
    if width < height { [short, long] } else { [long, short] }
}

/// The model's `pixel_values`, as `[1, 3, height, width]`.
fn pixel_values(image: &RgbImage) -> Result<Tensor, TchError> {
    let [width, height] = resized(image.width(), image.height());
    // `Triangle` is bilinear interpolation.
    let image = resize(image, width, height, FilterType::Triangle);
    let pixels = Tensor::f_from_slice(&image)?.f_view([1, height.into(), width.into(), 3])?;
    let pixels = pixels.f_to_kind(Kind::Float)? / 255.0;
    let pixels = (pixels - Tensor::from_slice(&IMAGE_MEAN)) / Tensor::from_slice(&IMAGE_STD);
    pixels.f_permute([0, 3, 1, 2])?.f_contiguous()
}

/// Each of DETR's queries gives one object or none, so no overlapping boxes need to be removed.
fn objects(outputs: &[(IValue, IValue)], size: (u32, u32)) -> Result<Vec<Object>, TchError> {
    let output = |name: &str| {
        let found = outputs.iter().find_map(|pair| match pair {
            (IValue::String(key), IValue::Tensor(batch)) if key == name => Some(batch),
            _ => None,
        });
        let batch = found.ok_or_else(|| TchError::Kind(format!("there is no output `{name}`")))?;
        batch.f_get(0)?.f_to_device(Device::Cpu)
    };
    // The last class means "no object". It counts in the softmax, but is never the answer.
    let chances = output("logits")?.f_softmax(1, Kind::Float)?.f_slice(1, 0, -1, 1)?;
    let (confidences, classes) = chances.f_max_dim(1, false)?;
    let (confidences, classes) = (Vec::<f32>::try_from(confidences)?, Vec::try_from(classes)?);
    let boxes = Vec::<Vec<f32>>::try_from(output("pred_boxes")?)?;

    let pixel = |fraction: f32, side: u32| (fraction.clamp(0.0, 1.0) * side as f32).round() as u32;
    let mut objects = Vec::new();
    for ((confidence, class), row) in confidences.into_iter().zip(classes).zip(boxes) {
        // A row is a centre, a width and a height, as fractions of the image.
        if let [x, y, width, height] = row[..]
            && confidence >= LEAST_CONFIDENCE
        {
            let [left, right] = [x - width / 2.0, x + width / 2.0].map(|x| pixel(x, size.0));
            let [top, bottom] = [y - height / 2.0, y + height / 2.0].map(|y| pixel(y, size.1));
            objects.push(Object { class, confidence, r#box: [left, top, right, bottom] });
        }
    }
    objects.sort_by(|a, b| b.confidence.total_cmp(&a.confidence));
    Ok(objects)
}

struct Detector {
    model: CModule,
    device: Device,
}

impl Detector {
    fn run(&self, image: &RgbImage) -> Result<Vec<Object>, TchError> {
        let pixels = pixel_values(image)?.f_to_device(self.device)?;
        let (_, _, height, width) = pixels.size4()?;
        // The mask has zeros where a batch is padded, and one image needs no padding.
        let mask = Tensor::f_ones([1, height, width], (Kind::Int64, self.device))?;
        let inputs = [mask, pixels].map(IValue::Tensor);
        let outputs: Vec<_> = tch::no_grad(|| self.model.forward_is(&inputs))?.try_into()?;
        objects(&outputs, image.dimensions())
    }
}

fn unreadable(error: ImageError) -> Refusal {
    let why = match error {
        ImageError::Limits(_) => format!("send an image of at most {LONGEST_UPLOAD} pixels a side"),
        _ => "send the bytes of a whole JPEG, PNG or WebP image".to_owned(),
    };
    (StatusCode::UNPROCESSABLE_ENTITY, why)
}

async fn detect(
    State(detector): State<Arc<Detector>>,
    body: Bytes,
) -> Result<Json<Vec<Object>>, Refusal> {
    common::in_turn(move || {
        let image = read_image(&body).map_err(unreadable)?;
        detector.run(&image).map_err(|error| common::cannot_run("this image", error))
    })
    .await
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("give a model file, an address, and `cpu` or `cuda`")?;
    let (address, device) = common::address_and_device(arguments)?;
    let detector = Arc::new(Detector { model: common::load(path, device)?, device });
    common::serve(&address, Router::new().route("/detect", post(detect)).with_state(detector)).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use image::{ImageFormat, Rgb};
    use rstest::rstest;

    #[rstest]
    #[case([640, 480], [1066, 800])]
    #[case([300, 1000], [400, 1333])]
    #[case([50, 50], [800, 800])]
    #[case([1334, 400], [1334, 400])]
    fn sizes_are_the_processors(#[case] size: [u32; 2], #[case] wanted: [u32; 2]) {
        assert_eq!(resized(size[0], size[1]), wanted);
    }

    #[test]
    fn each_channel_is_normalised() -> Result<(), TchError> {
        let pixels = pixel_values(&RgbImage::from_pixel(100, 1, Rgb([255, 0, 51])))?;
        assert_eq!(pixels.size(), [1, 3, 13, 1333]);
        let wanted = Tensor::from_slice(&[2.2489f32, -2.0357, -0.9156]).view([3, 1, 1]);
        assert!(pixels.allclose(&wanted, 0.0, 1e-3, false));
        Ok(())
    }

    #[test]
    fn confident_queries_become_boxes_in_pixels() -> Result<(), TchError> {
        let output = |name: &str, rows: &[&[f32]]| {
            (IValue::String(name.to_owned()), Tensor::from_slice2(rows).unsqueeze(0).into())
        };
        let chances = [[0.6f32, 0.1, 0.3], [0.1, 0.1, 0.8], [0.05, 0.9, 0.05]];
        let [likely, nothing, sure] = chances.map(|row| row.map(f32::ln));
        let outputs = [
            output("pred_boxes", &[&[0.9, 0.1, 0.4, 0.4], &[0.5; 4], &[0.5, 0.5, 0.2, 0.4]]),
            output("logits", &[&likely, &nothing, &sure]),
        ];
        let found = objects(&outputs, (200, 100))?;
        let boxes: Vec<_> = found.iter().map(|object| (object.class, object.r#box)).collect();
        assert_eq!(boxes, [(1, [80, 30, 120, 70]), (0, [140, 0, 200, 30])]);
        assert!((found[0].confidence - 0.9).abs() < 1e-5);
        Ok(())
    }

    #[test]
    fn only_whole_images_of_a_fair_size_are_read() {
        let png = |width| {
            let mut file = Cursor::new(Vec::new());
            RgbImage::new(width, 2).write_to(&mut file, ImageFormat::Png).unwrap();
            file.into_inner()
        };
        let why = |bytes: &[u8]| unreadable(read_image(bytes).unwrap_err()).1;
        assert_eq!(read_image(&png(3)).unwrap().dimensions(), (3, 2));
        assert!(why(b"").contains("whole") && why(&png(3)[..40]).contains("whole"));
        assert!(why(&png(LONGEST_UPLOAD + 1)).contains("8192 pixels"));
    }
}
