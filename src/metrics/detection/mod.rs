//! A detector's mean average precision, as COCO defines it.

mod layouts;
mod objects;

pub(super) use layouts::lists_objects;

use super::batch::{BatchScorer, ScoredBatch, nothing_to_score};
use super::scores::Average;
use crate::error::{Error, Result};
use layouts::Layout;
use objects::Object;
use std::collections::BTreeMap;
use tch::Tensor;

/// Without labels, what the reference finds with this confidence is taken to be there.
const TRUE_CONFIDENCE: f64 = 0.5;
/// The overlaps that make a match are 0.5, 0.55, and so on to 0.95.
const OVERLAPS: usize = 10;
/// The precision is read at recalls from 0 to 1, in this many steps.
const RECALL_STEPS: u32 = 100;

#[derive(Default)]
pub(super) struct MeanAveragePrecision {
    /// As the first batch shows it.
    layout: Option<Layout>,
    classes: BTreeMap<i64, Class>,
}

#[derive(Default)]
struct Class {
    true_objects: usize,
    /// The confidence of each object that was found, and at each overlap, whether it has a match.
    found: Vec<(f64, [bool; OVERLAPS])>,
}

impl MeanAveragePrecision {
    /// The surest of the `found` come first, and each takes the best of the `truth` that is left.
    fn add_image(&mut self, found: &[Object], truth: &[Object]) {
        truth
            .iter()
            .for_each(|object| self.classes.entry(object.class).or_default().true_objects += 1);
        let mut is_taken = vec![[false; OVERLAPS]; truth.len()];
        for object in found {
            let alike = truth.iter().enumerate().filter(|(_, other)| other.class == object.class);
            let overlaps: Vec<(usize, f64)> =
                alike.map(|(at, other)| (at, object.overlap(other))).collect();
            let has_match = std::array::from_fn(|level| {
                let least = 0.5 + 0.05 * level as f64;
                let open = overlaps
                    .iter()
                    .filter(|(at, overlap)| !is_taken[*at][level] && *overlap >= least);
                let best = open.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(at, _)| *at);
                best.inspect(|at| is_taken[*at][level] = true).is_some()
            });
            self.classes
                .entry(object.class)
                .or_default()
                .found
                .push((object.confidence, has_match));
        }
    }
}

impl Class {
    /// Averaged over the overlaps.
    fn average_precision(&self) -> f64 {
        let mut found = self.found.clone();
        found.sort_by(|a, b| b.0.total_cmp(&a.0));
        let at_level = |level: usize| {
            let mut hits = 0.0;
            let mut curve = Vec::new();
            for (count, (_, has_match)) in (1..).zip(&found) {
                if has_match[level] {
                    hits += 1.0;
                    curve.push((hits / self.true_objects as f64, hits / f64::from(count)));
                }
            }
            // The best precision at this recall or any greater one.
            let precision = |step: u32| {
                let recall = f64::from(step) * (1.0 / f64::from(RECALL_STEPS));
                let reached = curve.iter().filter(|(reached, _)| *reached >= recall);
                reached.map(|(_, precision)| *precision).fold(0.0, f64::max)
            };
            (0..=RECALL_STEPS).map(precision).sum::<f64>() / f64::from(RECALL_STEPS + 1)
        };
        (0..OVERLAPS).map(at_level).sum::<f64>() / OVERLAPS as f64
    }
}

/// `labels` has a row of class, left, top, right and bottom for each object. A negative class is padding.
fn labelled_objects(labels: &Tensor) -> Result<Vec<Vec<Object>>> {
    if !matches!(labels.size()[..], [_, _, 5]) {
        return Err(Error::Data(format!(
            "`labels` have the shape {:?}, and not [images, objects, 5], with a class and four corners for each object",
            labels.size()
        )));
    }
    let of_image = |rows: Tensor| {
        let classes = rows.f_select(1, 0)?;
        layouts::objects(&rows.f_narrow(1, 1, 4)?, &classes.f_ones_like()?, &classes, |own| own)
    };
    labels.f_unbind(0)?.into_iter().map(of_image).collect()
}

impl BatchScorer for MeanAveragePrecision {
    fn add_batch(&mut self, batch: &ScoredBatch) -> Result<()> {
        let layout = match self.layout {
            Some(known) => known,
            None => *self.layout.insert(Layout::of(batch.reference.unwrap_or(batch.model))?),
        };
        // One number for each image is only the subfolder that it lies in.
        let truth = match batch.labels.filter(|labels| labels.dim() > 1) {
            Some(labels) => labelled_objects(labels)?,
            None => {
                let mut all = layout.objects(batch.reference.ok_or_else(nothing_to_score)?)?;
                let is_sure = |object: &Object| object.confidence >= TRUE_CONFIDENCE;
                all.iter_mut().for_each(|objects| objects.retain(is_sure));
                all
            }
        };
        let found = layout.objects(batch.model)?;
        if found.len().min(truth.len()) < batch.samples {
            return Err(Error::Data(format!(
                "the model gives objects for {} of the {} images in a batch; give --batch-size 1",
                found.len(),
                batch.samples
            )));
        }
        let images = found.iter().zip(&truth).take(batch.samples);
        images.for_each(|(found, truth)| self.add_image(found, truth));
        Ok(())
    }

    fn total(&self) -> Result<f64> {
        let present = self.classes.values().filter(|class| class.true_objects > 0);
        let mean: Average = present.map(Class::average_precision).collect();
        mean.percent().ok_or_else(|| {
            Error::Data(format!(
                "no image has a labelled object, or one that the original finds with a confidence of {TRUE_CONFIDENCE}"
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    fn object(right: f64, class: i64, confidence: f64) -> Object {
        Object { corners: [0.0, 0.0, right, 10.0], class, confidence }
    }

    #[rstest]
    #[case::exact(&[object(10.0, 0, 0.9)], 100.0)]
    #[case::overlap_of_0_72(&[object(7.2, 0, 0.9)], 50.0)]
    #[case::other_class(&[object(10.0, 1, 0.9)], 0.0)]
    #[case::after_a_miss(&[object(1.0, 0, 0.9), object(10.0, 0, 0.8)], 50.0)]
    #[case::before_a_duplicate(&[object(10.0, 0, 0.9), object(10.0, 0, 0.8)], 100.0)]
    fn known_precisions(#[case] found: &[Object], #[case] expected: f64) {
        let mut scorer = MeanAveragePrecision::default();
        scorer.add_image(found, &[object(10.0, 0, 1.0)]);
        assert!((scorer.total().unwrap() - expected).abs() < 1e-9);
    }
}
