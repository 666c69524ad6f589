//! Accuracy against labels, and fidelity to a reference model.

use super::{Noise, is_vocabulary};
use crate::data::IGNORED_LABEL;
use crate::error::{Error, Result};
use tch::{Device, Kind, Tensor};

/// Rows are confident if their entropy is at most this share of that of equal probabilities.
const CONFIDENT_ENTROPY: f64 = 0.7;
/// The deviation within a row, past which its values are measurements rather than logits.
const MAX_LOGIT_DEVIATION: f64 = 15.0;
/// Among up to this many classes, one may well win on nearly all samples.
const FEW_CLASSES: i64 = 32;
/// In nats. Below this, the same few columns lead in every row, as outliers among features do.
const MIN_INFORMATION: f64 = 0.3;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Average {
    total: f64,
    count: f64,
}

impl Average {
    pub fn add(&mut self, values: &Tensor) -> Result<()> {
        self.total += values.f_sum(Kind::Double)?.f_double_value(&[])?;
        self.count += values.numel() as f64;
        Ok(())
    }

    pub fn value(self) -> Option<f64> {
        (self.count > 0.0).then(|| self.total / self.count)
    }

    pub fn percent(self) -> Option<f64> {
        self.value().map(|share| 100.0 * share)
    }
}

impl FromIterator<f64> for Average {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let add = |Self { total, count }, value| Self { total: total + value, count: count + 1.0 };
        values.into_iter().fold(Self::default(), add)
    }
}

/// Whether an output's last axis may be read as classes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reading {
    /// Never.
    Vectors,
    /// If it has two axes, or labels that fit.
    Rows,
    /// At each position.
    Vocabulary,
}

/// Each figure is absent where the outputs or labels do not give it a meaning.
#[derive(Debug, Default)]
pub(crate) struct Scores {
    accuracy: Average,
    reference_accuracy: Average,
    agreement: Average,
    divergence: Average,
    noise: Option<Noise>,
    /// The rest describes the reference's rows.
    are_probabilities: bool,
    entropy: Average,
    deviation: Average,
    /// For each class, its probability summed over rows.
    class_totals: Option<Tensor>,
}

impl Scores {
    pub(super) fn add(
        &mut self,
        output: &Tensor,
        reference: Option<&Tensor>,
        labels: Option<&Tensor>,
        reading: Reading,
    ) -> Result<()> {
        // Outputs that a threshold selects cannot be compared where their sizes differ.
        let reference = reference.filter(|reference| reference.size() == output.size());
        if let Some(reference) = reference {
            self.noise.get_or_insert_default().add(reference, output)?;
        }
        if reading == Reading::Vectors {
            return Ok(());
        }
        let labels = labels.filter(|labels| are_classes_of(labels, output));
        let has_classes = labels.is_some() || reading == Reading::Vocabulary;
        let Some(scores) = class_scores(output, has_classes)? else { return Ok(()) };
        let reference = reference.map(|r| class_scores(r, has_classes)).transpose()?.flatten();
        if let Some(labels) = labels {
            self.accuracy.add(&hits(&scores, labels)?)?;
            if let Some(reference) = &reference {
                self.reference_accuracy.add(&hits(reference, labels)?)?;
            }
        }
        if let Some(reference) = &reference {
            self.agreement
                .add(&scores.f_argmax(1, false)?.f_eq_tensor(&reference.f_argmax(1, false)?)?)?;
            self.add_distributions(reference, &scores)?;
        }
        Ok(())
    }

    /// Rows are logits, unless the reference's are distributions.
    fn add_distributions(&mut self, reference: &Tensor, other: &Tensor) -> Result<()> {
        self.are_probabilities = are_probabilities(reference)?;
        let logs = |rows: &Tensor| {
            let logits = if self.are_probabilities {
                rows.f_clamp_min(1e-30)?.f_log()?
            } else {
                rows.f_clamp_min(-1e30)?
            };
            logits.f_log_softmax(1, None)
        };
        let wanted = logs(reference)?;
        let found = logs(other)?;
        let probabilities = wanted.f_exp()?;
        let expectation =
            |values: &Tensor| probabilities.f_mul(values)?.f_sum_dim_intlist(1, false, None);
        // A row that the original leaves undefined, as it may for padding, has nothing to compare.
        self.divergence
            .add(&expectation(&wanted.f_sub(&found)?)?.f_nan_to_num(0.0, None, None)?)?;
        self.entropy.add(&expectation(&wanted)?.f_neg()?.f_nan_to_num(0.0, None, None)?)?;
        self.deviation.add(&reference.f_std_dim(1, false, false)?)?;
        let totals = probabilities.f_nansum(0, false, Kind::Double)?;
        self.class_totals = Some(match self.class_totals.take() {
            Some(earlier) if earlier.size() == totals.size() => earlier.f_add(&totals)?,
            _ => totals,
        });
        Ok(())
    }

    /// Whether labels, or rows that sum to 1, show that the columns are classes.
    pub(super) fn are_known_classes(&self) -> bool {
        self.are_probabilities || self.accuracy.value().is_some()
    }

    /// Whether the reference's rows, as distributions, favour a few classes.
    pub(super) fn are_confident(&self) -> bool {
        let most = CONFIDENT_ENTROPY * (self.classes() as f64).ln();
        self.entropy.value().is_some_and(|entropy| entropy <= most)
    }

    pub(super) fn look_like_logits(&self) -> bool {
        let information = || {
            let totals = Vec::<f64>::try_from(self.class_totals.as_ref()?).ok()?;
            let all: f64 = totals.iter().sum();
            let shares = totals.iter().map(|total| total / all).filter(|share| *share > 0.0);
            Some(-shares.map(|share| share * share.ln()).sum::<f64>() - self.entropy.value()?)
        };
        self.deviation.value().is_some_and(|deviation| deviation <= MAX_LOGIT_DEVIATION)
            && (self.classes() <= FEW_CLASSES || information() >= Some(MIN_INFORMATION))
    }

    fn classes(&self) -> i64 {
        self.class_totals.as_ref().map_or(1, |totals| totals.size()[0])
    }

    pub fn accuracy(&self) -> Option<f64> {
        self.accuracy.value()
    }

    pub fn reference_accuracy(&self) -> Option<f64> {
        self.reference_accuracy.value()
    }

    pub fn agreement(&self) -> Option<f64> {
        self.agreement.value()
    }

    pub fn kl_divergence(&self) -> Option<f64> {
        self.divergence.value()
    }

    pub fn snr_db(&self) -> Option<f64> {
        self.noise.map(Noise::decibels)
    }
}

/// Whether the rows of a model's output are confident logits over so many classes that most are out of
/// the running in each.
pub(crate) fn are_logits_of_many_classes(rows: &Tensor) -> Result<bool> {
    let mut scores = Scores::default();
    scores.add(rows, Some(rows), None, Reading::Rows)?;
    Ok(scores.classes() > FEW_CLASSES
        && !scores.are_probabilities
        && scores.are_confident()
        && scores.look_like_logits())
}

pub(super) fn are_classes_of(labels: &Tensor, output: &Tensor) -> bool {
    let width = output.size().last().map_or(1, |width| *width as usize);
    labels.f_is_floating_point().is_ok_and(|is_float| !is_float)
        && labels.numel() * width == output.numel()
}

/// One row of scores per prediction, if the last axis can be read as classes.
fn class_scores(output: &Tensor, has_classes: bool) -> Result<Option<Tensor>> {
    let width = output.size().last().copied().unwrap_or(1);
    let has_rows = output.dim() == 2 || output.dim() > 2 && has_classes;
    if !has_rows || width < 2 || output.numel() == 0 || !output.f_is_floating_point()? {
        return Ok(None);
    }
    // A language model's scores are too many to widen.
    let kind = if is_vocabulary(output) { Kind::Float } else { Kind::Double };
    Ok(Some(output.f_to_device(Device::Cpu)?.f_to_kind(kind)?.f_reshape([-1, width])?))
}

/// The labels as one row of `int64`, if each is one of the classes or is ignored.
pub(crate) fn checked_labels(labels: &Tensor, classes: i64, device: Device) -> Result<Tensor> {
    let labels = labels.f_to_kind(Kind::Int64)?.f_reshape([-1])?;
    let is_stray = labels.f_clamp(0, classes - 1)?.f_ne_tensor(&labels)?;
    let stray = labels.f_masked_select(&is_stray.f_logical_and(&labels.f_ne(IGNORED_LABEL)?)?)?;
    if stray.numel() > 0 {
        let label = stray.f_int64_value(&[0])?;
        return Err(Error::Data(format!(
            "a label is {label}, but the model has {classes} classes"
        )));
    }
    Ok(labels.f_to_device(device)?)
}

pub(super) fn hits(scores: &Tensor, labels: &Tensor) -> Result<Tensor> {
    let labels = checked_labels(labels, scores.size()[1], Device::Cpu)?;
    let scored = labels.f_ne(IGNORED_LABEL)?;
    Ok(scores.f_argmax(1, false)?.f_eq_tensor(&labels)?.f_masked_select(&scored)?)
}

pub(crate) fn are_probabilities(rows: &Tensor) -> Result<bool> {
    let sums = rows.f_sum_dim_intlist(1, false, Kind::Float)?;
    Ok(rows.f_min()?.f_double_value(&[])? >= 0.0
        && sums.f_sub_scalar(1)?.f_abs()?.f_max()?.f_double_value(&[])? < 1e-3)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    fn rows(values: &[f64]) -> Tensor {
        Tensor::from_slice(values).view([-1, 2])
    }

    #[rstest]
    fn known_scores(#[values(true, false)] as_logits: bool) {
        let mut reference = rows(&[0.8, 0.2, 0.6, 0.4]);
        let mut output = rows(&[0.8, 0.2, 0.4, 0.6]);
        if as_logits {
            (reference, output) = (reference.log() + 3.0, output.log() - 1.0);
        }
        let mut scores = Scores::default();
        scores
            .add(&output, Some(&reference), Some(&Tensor::from_slice(&[0i64, 0])), Reading::Rows)
            .unwrap();

        assert_eq!(scores.accuracy(), Some(0.5));
        assert_eq!(scores.reference_accuracy(), Some(1.0));
        assert_eq!(scores.agreement(), Some(0.5));
        assert!((scores.kl_divergence().unwrap() - 0.1 * 1.5f64.ln()).abs() < 1e-9);
    }

    #[test]
    fn an_output_of_width_one_gets_only_a_noise_ratio() {
        let output = Tensor::from_slice(&[1.0, 2.0]).view([2, 1]);
        let mut scores = Scores::default();
        scores
            .add(
                &(&output * 1.1),
                Some(&output),
                Some(&Tensor::from_slice(&[0i64, 0])),
                Reading::Rows,
            )
            .unwrap();

        assert_eq!(
            (scores.accuracy(), scores.agreement(), scores.kl_divergence()),
            (None, None, None)
        );
        assert!((scores.snr_db().unwrap() - 20.0).abs() < 1e-6);
    }
}
