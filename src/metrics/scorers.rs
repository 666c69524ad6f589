//! The metrics that go by one output alone. Where there are no labels, the reference's answers stand in.

use super::batch::nothing_to_score;
use super::scores::{Average, are_classes_of, are_probabilities, checked_labels, hits};
use super::{ChannelProfile, Noise, Scorer, is_vocabulary};
use crate::data::IGNORED_LABEL;
use crate::error::{Error, Result};
use crate::libtorch::to_f64s;
use tch::{Device, Kind, Reduction, Tensor};

/// The label of unscored pixels in Pascal VOC and Cityscapes.
const VOID_PIXEL: i64 = 255;
const QUERIES_AT_ONCE: i64 = 1024;

fn fault(cause: impl Into<String>) -> Error {
    Error::Data(cause.into())
}

fn require_reference<'a>(output: &Tensor, reference: Option<&'a Tensor>) -> Result<&'a Tensor> {
    let reference = reference.ok_or_else(nothing_to_score)?;
    (reference.size() == output.size())
        .then_some(reference)
        .ok_or_else(|| fault("the two models' outputs differ in shape"))
}

/// The size of `axis`, which must offer a choice.
fn require_width(output: &Tensor, axis: usize) -> Result<i64> {
    output.size().get(axis).copied().filter(|width| *width > 1 && axis > 0).ok_or_else(|| {
fault(format!("an output of shape {:?} has width 1, and would always look perfect; use snr or spearman", output.size()))
})
}

fn misfit(output: &Tensor, labels: &Tensor) -> Error {
    fault(format!(
        "`labels` of shape {:?} do not fit an output of shape {:?}",
        labels.size(),
        output.size()
    ))
}

fn percent(mean: Average) -> Result<f64> {
    mean.percent().ok_or_else(|| fault("no sample has a label to score"))
}

pub(super) fn has_pixel_labels(output: &Tensor, labels: &Tensor) -> bool {
    let shape = output.size();
    let is_integer = labels.f_is_floating_point().is_ok_and(|is_float| !is_float);
    is_integer
        && shape.len() > 3
        && shape[1] > 1
        && labels.size() == [&shape[..1], &shape[2..]].concat()
}

#[derive(Default)]
pub(super) struct TopOne(Average);

impl Scorer for TopOne {
    fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        labels: Option<&Tensor>,
    ) -> Result<()> {
        let axis = if output.dim() > 3 { 1 } else { output.dim().saturating_sub(1) };
        let width = require_width(output, axis)?;
        let rows = output.f_movedim(axis as i64, -1)?.f_reshape([-1, width])?;
        let wanted = match labels {
            Some(labels) if !are_classes_of(labels, &rows) => return Err(misfit(output, labels)),
            Some(labels) => labels.shallow_clone(),
            None => require_reference(output, reference)?.f_argmax(axis as i64, false)?,
        };
        self.0.add(&hits(&rows, &wanted)?)
    }

    fn score(&self) -> Result<f64> {
        percent(self.0)
    }
}

#[derive(Default)]
pub(super) struct Cosine(Average);

impl Scorer for Cosine {
    fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        _: Option<&Tensor>,
    ) -> Result<()> {
        let rows =
            |tensor: &Tensor| tensor.f_to_kind(Kind::Double)?.f_unsqueeze(-1)?.f_flatten(1, -1);
        require_width(&rows(output)?, 1)?;
        self.0.add(&Tensor::f_cosine_similarity(
            &rows(output)?,
            &rows(require_reference(output, reference)?)?,
            1,
            1e-30,
        )?)
    }

    fn score(&self) -> Result<f64> {
        percent(self.0)
    }
}

/// The share of each sample's nearest neighbours by the reference that the model keeps.
pub(super) struct Neighbours {
    count: i64,
    /// The model's and the reference's.
    vectors: [Vec<Tensor>; 2],
}

impl Neighbours {
    pub fn new(count: i64) -> Self {
        Self { count, vectors: Default::default() }
    }
}

impl Scorer for Neighbours {
    fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        _: Option<&Tensor>,
    ) -> Result<()> {
        if output.dim() != 2 {
            return Err(fault(format!(
                "it needs one vector for each sample, not the shape {:?}; --output chooses another",
                output.size()
            )));
        }
        require_width(output, 1)?;
        for (all, rows) in
            self.vectors.iter_mut().zip([output, require_reference(output, reference)?])
        {
            let rows = rows.f_to_kind(Kind::Float)?;
            all.push(rows.f_div(&rows.f_norm_scalaropt_dim(2, [1], true)?.f_clamp_min(1e-30)?)?);
        }
        Ok(())
    }

    fn score(&self) -> Result<f64> {
        let [found, reference] =
            [Tensor::f_cat(&self.vectors[0], 0)?, Tensor::f_cat(&self.vectors[1], 0)?];
        let samples = found.size()[0];
        let mut kept = Average::default();
        if samples - 1 <= self.count {
            return Err(fault(format!(
                "it needs more than {} samples beside each one, and there are {samples} in all",
                self.count
            )));
        }
        for start in (0..samples).step_by(QUERIES_AT_ONCE as usize) {
            let nearest = |all: &Tensor| -> Result<Tensor> {
                let likeness =
                    all.f_slice(0, start, start + QUERIES_AT_ONCE, 1)?.f_mm(&all.f_tr()?)?;
                drop(likeness.f_diagonal(start, 0, 1)?.f_fill_(f64::NEG_INFINITY)?);
                Ok(likeness.f_topk(self.count, 1, true, false)?.1)
            };
            let pairs = nearest(&found)?
                .f_unsqueeze(2)?
                .f_eq_tensor(&nearest(&reference)?.f_unsqueeze(1)?)?;
            kept.add(&pairs.f_any_dim(2, false)?)?;
        }
        percent(kept)
    }
}

/// The model's values, and those whose order they should have.
#[derive(Default)]
pub(super) struct Spearman([Vec<f64>; 2]);

impl Scorer for Spearman {
    fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        labels: Option<&Tensor>,
    ) -> Result<()> {
        let wanted = labels
            .filter(|labels| labels.numel() == output.numel())
            .map_or_else(|| require_reference(output, reference), Ok)?;
        for (all, values) in self.0.iter_mut().zip([output, wanted]) {
            all.extend(to_f64s(values)?);
        }
        Ok(())
    }

    fn score(&self) -> Result<f64> {
        let [found, wanted] = [centred_ranks(&self.0[0]), centred_ranks(&self.0[1])];
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        if dot(&wanted, &wanted) == 0.0 {
            return Err(fault("all samples have the same value, so there is no order to keep"));
        }
        Ok(100.0 * dot(&found, &wanted)
            / (dot(&found, &found) * dot(&wanted, &wanted)).sqrt().max(f64::MIN_POSITIVE))
    }
}

/// Equal values share the mean of their ranks.
fn centred_ranks(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = |value: &f64| {
        let below = sorted.partition_point(|other| other < value);
        let up_to = sorted.partition_point(|other| other <= value);
        ((below + up_to) as f64 - values.len() as f64) / 2.0
    };
    values.iter().map(rank).collect()
}

/// For each class, the pixels that both give it, and those that each gives it.
#[derive(Default)]
pub(super) struct MeanIou(Option<Tensor>);

impl Scorer for MeanIou {
    fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        labels: Option<&Tensor>,
    ) -> Result<()> {
        let classes = require_width(output, 1)?;
        let found = output.f_argmax(1, false)?.f_flatten(0, -1)?;
        let wanted = match labels {
            Some(labels) if labels.numel() != found.numel() || labels.f_is_floating_point()? => {
                return Err(misfit(output, labels));
            }
            Some(labels) if classes > VOID_PIXEL => labels.shallow_clone(),
            Some(labels) => labels
                .f_to_kind(Kind::Int64)?
                .f_masked_fill(&labels.f_eq(VOID_PIXEL)?, IGNORED_LABEL)?,
            None => require_reference(output, reference)?.f_argmax(1, false)?,
        };
        let wanted = checked_labels(&wanted, classes, Device::Cpu)?;
        let is_scored = wanted.f_ne(IGNORED_LABEL)?;
        let count = |values: &Tensor, mask: &Tensor| {
            values.f_masked_select(mask)?.f_bincount::<Tensor>(None, classes)
        };
        let found = Tensor::f_stack(
            &[
                count(&found, &found.f_eq_tensor(&wanted)?)?,
                count(&found, &is_scored)?,
                count(&wanted, &is_scored)?,
            ],
            0,
        )?;
        self.0 =
            Some(self.0.take().map_or(Ok(found.shallow_clone()), |earlier| earlier.f_add(&found))?);
        Ok(())
    }

    fn score(&self) -> Result<f64> {
        let mut mean = Average::default();
        if let Some(counts) = &self.0 {
            let both = counts.f_get(0)?;
            let either = counts.f_get(1)?.f_add(&counts.f_get(2)?)?.f_sub(&both)?;
            mean.add(&both.f_div(&either)?.f_masked_select(&either.f_gt(0)?)?)?;
        }
        percent(mean)
    }
}

#[derive(Default)]
pub(super) struct Perplexity(Average);

impl Scorer for Perplexity {
    fn add(&mut self, output: &Tensor, _: Option<&Tensor>, labels: Option<&Tensor>) -> Result<()> {
        let classes = require_width(output, output.dim().saturating_sub(1))?;
        let labels =
            labels.ok_or_else(|| fault("it needs `labels`, with each position's next token"))?;
        if !are_classes_of(labels, output) {
            return Err(misfit(output, labels));
        }
        let labels = checked_labels(labels, classes, Device::Cpu)?;
        let rows = output.f_to_kind(Kind::Float)?.f_reshape([-1, classes])?;
        let logits =
            if are_probabilities(&rows)? { rows.f_clamp_min(1e-30)?.f_log()? } else { rows };
        let losses = logits.f_cross_entropy_loss::<Tensor>(
            &labels,
            None,
            Reduction::None,
            IGNORED_LABEL,
            0.0,
        )?;
        self.0.add(&losses.f_masked_select(&labels.f_ne(IGNORED_LABEL)?)?)
    }

    fn score(&self) -> Result<f64> {
        Ok((percent(self.0)? / 100.0).exp())
    }
}

/// Of the worst part, where the output has parts of different scales.
#[derive(Default)]
pub(super) struct SignalToNoise {
    whole: Noise,
    profile: ChannelProfile,
}

impl Scorer for SignalToNoise {
    fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        _: Option<&Tensor>,
    ) -> Result<()> {
        // Outputs that a threshold selects cannot be compared where their sizes differ.
        if reference.is_some_and(|reference| reference.size() != output.size()) {
            return Ok(());
        }
        let reference = require_reference(output, reference)?;
        if !is_vocabulary(output) {
            self.profile.add(reference, output)?;
        }
        self.whole.add(reference, output)
    }

    fn score(&self) -> Result<f64> {
        let parts = self.profile.parts();
        Ok(parts.iter().map(|part| part.levels.snr_db).fold(self.whole.decibels(), f64::min))
    }
}
