//! The outputs of the usual detectors as objects.

use super::objects::{MOST_PER_IMAGE, Object, corners_of, surest, without_duplicates};
use crate::error::{Error, Result};
use crate::libtorch::to_f64s;
use crate::metrics::batch::Outputs;
use tch::{Device, Kind, Tensor};

/// Of YOLO's thousands of boxes, only the surest are worth suppressing.
const MOST_CANDIDATES: usize = 3000;
const LEAST_CONFIDENCE: f64 = 0.001;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layout {
    /// DETR's logits as `[images, queries, classes]`, whose last class is "no object", and its boxes as
    /// `[images, queries, 4]`, by their centres.
    Detr,
    /// The same with a sigmoid for each class, as in Deformable DETR and RT-DETR.
    SigmoidDetr,
    /// `[images, 4 + classes, boxes]`, from YOLOv8 on.
    Yolo,
    /// `[images, boxes, 5 + classes]`, with the objectness in fifth place, as in YOLOv5.
    YoloWithObjectness,
    /// `[images, boxes, 6]` with corners, confidence and class, from a YOLO that needs no suppression.
    EndToEndYolo,
    /// `boxes`, `scores` and `labels` for each image.
    Torchvision,
}

impl Layout {
    pub fn of(outputs: &Outputs) -> Result<Self> {
        if !torchvision_images(outputs).is_empty() {
            return Ok(Self::Torchvision);
        }
        if let Some([logits, _]) = detr_tensors(outputs) {
            // Most queries find nothing, so "no object" leads. Under sigmoids, every mean is negative.
            let means = to_f64s(&logits.f_mean_dim(&[0, 1][..], false, Kind::Double)?)?;
            let has_no_object = means.split_last().is_some_and(|(last, others)| {
                *last > 0.0 && !others.is_empty() && others.iter().all(|mean| mean < last)
            });
            return Ok(if has_no_object { Self::Detr } else { Self::SigmoidDetr });
        }
        let chosen = &outputs.chosen;
        let has_class_numbers = || {
            let last = chosen.f_select(2, -1)?;
            last.f_round()?.f_equal(&last)
        };
        match chosen.size()[..] {
            [_, _, 6] if has_class_numbers()? => Ok(Self::EndToEndYolo),
            [_, values @ (5..), boxes] if values < boxes => Ok(Self::Yolo),
            [_, _, (6..)] => Ok(Self::YoloWithObjectness),
            _ => Err(unknown_layout(outputs)),
        }
    }

    /// For each image, the surest first.
    pub fn objects(self, outputs: &Outputs) -> Result<Vec<Vec<Object>>> {
        let chosen = &outputs.chosen;
        let of_each = |all: &Tensor, read: &dyn Fn(Tensor) -> Result<Vec<Object>>| {
            floats(all)?.f_unbind(0)?.into_iter().map(read).collect()
        };
        match self {
            Self::Detr | Self::SigmoidDetr => {
                let [logits, boxes] =
                    detr_tensors(outputs).ok_or_else(|| unknown_layout(outputs))?;
                let rows = Tensor::f_cat(&[floats(boxes)?, floats(logits)?], 2)?;
                of_each(&rows, &|rows| detr(&rows, self == Self::Detr))
            }
            Self::Yolo => of_each(&chosen.f_transpose(1, 2)?, &|rows| yolo(&rows, false)),
            Self::YoloWithObjectness => of_each(chosen, &|rows| yolo(&rows, true)),
            Self::EndToEndYolo => of_each(chosen, &|rows| {
                let found =
                    objects(&rows, &rows.f_select(1, 4)?, &rows.f_select(1, 5)?, |own| own)?;
                Ok(surest(found, MOST_PER_IMAGE))
            }),
            Self::Torchvision => (torchvision_images(outputs).into_iter())
                .map(|[boxes, scores, classes]| {
                    Ok(surest(objects(boxes, scores, classes, |own| own)?, MOST_PER_IMAGE))
                })
                .collect(),
        }
    }
}

/// Whether there is a dict with `boxes` for each image, as torchvision's detectors give.
pub(in crate::metrics) fn lists_objects(outputs: &Outputs) -> bool {
    outputs.name.ends_with(".0.boxes") && !torchvision_images(outputs).is_empty()
}

fn unknown_layout(outputs: &Outputs) -> Error {
    let shapes: Vec<String> =
        outputs.all.iter().take(4).map(|(_, tensor)| format!("{:?}", tensor.size())).collect();
    Error::Data(format!(
        "outputs of shape {} are not those of DETR, YOLO or torchvision's detectors",
        shapes.join(", ")
    ))
}

fn floats(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.f_to_device(Device::Cpu)?.f_to_kind(Kind::Double)?)
}

/// The first four columns of `boxes` are what `corners` takes.
pub(super) fn objects(
    boxes: &Tensor,
    confidences: &Tensor,
    classes: &Tensor,
    corners: fn([f64; 4]) -> [f64; 4],
) -> Result<Vec<Object>> {
    let boxes = to_f64s(&boxes.f_narrow(1, 0, 4)?)?;
    let rows = boxes.as_chunks().0.iter().zip(to_f64s(confidences)?).zip(to_f64s(classes)?);
    let rows =
        rows.filter(|((_, confidence), class)| *confidence >= LEAST_CONFIDENCE && *class >= 0.0);
    Ok(rows
        .map(|((own, confidence), class)| Object {
            corners: corners(*own),
            class: class as i64,
            confidence,
        })
        .collect())
}

/// Each row has a box and then its logits.
fn detr(rows: &Tensor, has_no_object: bool) -> Result<Vec<Object>> {
    let logits = rows.f_slice(1, 4, None, 1)?;
    if has_no_object {
        let (confidences, classes) =
            logits.f_softmax(1, None)?.f_slice(1, 0, -1, 1)?.f_max_dim(1, false)?;
        return Ok(surest(objects(rows, &confidences, &classes, corners_of)?, MOST_PER_IMAGE));
    }
    // One query may be among the surest for several classes.
    let width = logits.size()[1];
    let count = MOST_PER_IMAGE.min(logits.numel()) as i64;
    let (confidences, places) =
        logits.f_sigmoid()?.f_flatten(0, -1)?.f_topk(count, 0, true, true)?;
    let boxes = rows.f_index_select(0, &places.f_floor_divide_scalar(width)?)?;
    objects(&boxes, &confidences, &places.f_remainder(width)?, corners_of)
}

fn yolo(rows: &Tensor, has_objectness: bool) -> Result<Vec<Object>> {
    let (mut confidences, classes) =
        rows.f_slice(1, 4 + i64::from(has_objectness), None, 1)?.f_max_dim(1, false)?;
    if has_objectness {
        confidences = confidences.f_mul(&rows.f_select(1, 4)?)?;
    }
    let found = objects(rows, &confidences, &classes, corners_of)?;
    Ok(without_duplicates(surest(found, MOST_CANDIDATES)))
}

/// The logits and the boxes. Either may have a width of 4, so names go first, and then their order.
fn detr_tensors(outputs: &Outputs) -> Option<[&Tensor; 2]> {
    let of_queries = || {
        let all = outputs.all.iter().map(|(name, tensor)| (name.as_str(), tensor));
        all.filter(|(_, tensor)| tensor.dim() == 3 && tensor.is_floating_point())
    };
    let with_four = || of_queries().filter(|(_, tensor)| tensor.size()[2] == 4);
    let (boxes_name, boxes) = with_four()
        .find(|(name, _)| name.contains("box"))
        .or_else(|| with_four().take(2).last())?;
    let (_, logits) = of_queries()
        .find(|(name, tensor)| *name != boxes_name && tensor.size()[..2] == boxes.size()[..2])?;
    Some([logits, boxes])
}

/// The boxes, scores and classes of each image. They lie together in a dict or a tuple.
fn torchvision_images(outputs: &Outputs) -> Vec<[&Tensor; 3]> {
    fn container(name: &str) -> &str {
        name.rsplit_once('.').map_or("", |(container, _)| container)
    }
    fn image(members: &[(String, Tensor)]) -> Option<[&Tensor; 3]> {
        let tensors = || members.iter().map(|(_, tensor)| tensor);
        let boxes = tensors().find(|tensor| matches!(tensor.size()[..], [_, 4]))?;
        let column = |is_float: bool| {
            tensors().find(|tensor| {
                tensor.size() == boxes.size()[..1] && tensor.is_floating_point() == is_float
            })
        };
        Some([boxes, column(true)?, column(false)?])
    }
    outputs.all.chunk_by(|a, b| container(&a.0) == container(&b.0)).filter_map(image).collect()
}
