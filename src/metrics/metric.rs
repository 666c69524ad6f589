//! The one score that a model is judged by.

use super::batch::{BatchScorer, ScoredBatch, Scorer};
use super::detection::{MeanAveragePrecision, lists_objects};
use super::is_vocabulary;
use super::multi_label::{F1, are_multi_hot};
use super::ranking::{Ndcg, is_relevance};
use super::scorers::{
    Cosine, MeanIou, Neighbours, Perplexity, SignalToNoise, Spearman, TopOne, has_pixel_labels,
};
use super::scores::{are_classes_of, are_probabilities};
use crate::error::{Error, Result};
use serde::Serialize;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use tch::Tensor;

/// What a model is scored by. Parse one of `top1`, `f1`, `ndcg@K`, `map`, `cosine`, `recall@K`,
/// `spearman`, `miou`, `perplexity` and `snr`, or make your own.
#[derive(Clone)]
pub struct Metric {
    name: String,
    unit: Unit,
    subject: Subject,
    start: Arc<dyn Fn() -> Box<dyn BatchScorer> + Send + Sync>,
}

/// What a metric takes the output for.
#[derive(Clone, Copy, PartialEq)]
enum Subject {
    /// It may be class scores under a softmax.
    Any,
    /// Embeddings or plain scores.
    Vectors,
    /// A sigmoid's input or output for each class.
    MultiLabel,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Unit {
    Percent,
    Points,
    Perplexity,
    Decibels,
}

/// A metric's result.
#[derive(Clone, Debug, Serialize, serde::Deserialize)]
pub(crate) struct Score {
    pub name: String,
    pub unit: Unit,
    pub score: f64,
    pub reference_score: Option<f64>,
}

impl Metric {
    /// `start` gives a fresh scorer for each model that is scored.
    pub fn custom<S: Scorer + 'static>(
        name: &str,
        start: impl Fn() -> S + Send + Sync + 'static,
    ) -> Self {
        Self::new(name, Unit::Points, start)
    }

    fn new<S: BatchScorer + 'static>(
        name: &str,
        unit: Unit,
        start: impl Fn() -> S + Send + Sync + 'static,
    ) -> Self {
        let start = Arc::new(move || -> Box<dyn BatchScorer> { Box::new(start()) });
        Self { name: name.to_owned(), unit, subject: Subject::Any, start }
    }

    fn of_vectors<S: BatchScorer + 'static>(
        name: &str,
        start: impl Fn() -> S + Send + Sync + 'static,
    ) -> Self {
        Self { subject: Subject::Vectors, ..Self::new(name, Unit::Percent, start) }
    }

    /// The metric of a model that is trained with a sigmoid for each class.
    pub(crate) fn multi_label() -> Self {
        Self { subject: Subject::MultiLabel, ..Self::new("f1", Unit::Percent, F1::default) }
    }

    pub(crate) fn is_multi_label(&self) -> bool {
        self.subject == Subject::MultiLabel
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The metric for a user who named none.
    fn default_for(batch: &ScoredBatch) -> Result<Self> {
        let outputs = batch.reference.unwrap_or(batch.model);
        if batch.queries.is_some() && is_relevance(&outputs.chosen) {
            "ndcg@10".parse()
        } else if lists_objects(outputs) {
            // Its first output has the boxes of only one image.
            "map".parse()
        } else {
            Self::fitting(&outputs.chosen, batch.labels)
        }
    }

    /// The one that suits the output and the labels; where that is unclear, the signal to noise.
    fn fitting(output: &Tensor, labels: Option<&Tensor>) -> Result<Self> {
        let is_float = output.f_is_floating_point()? && output.numel() > 0;
        let has_rows = is_float && matches!(output.size()[..], [_, (2..)]);
        let is_unit = || -> Result<bool> {
            Ok(output
                .f_norm_scalaropt_dim(2, [1], false)?
                .f_sub_scalar(1)?
                .f_abs()?
                .f_max()?
                .f_double_value(&[])?
                < 1e-2)
        };
        let name = match labels.filter(|_| is_float) {
            Some(labels) if has_pixel_labels(output, labels) => "miou",
            Some(labels) if has_rows && are_multi_hot(labels, output.size()[1])? => "f1",
            Some(labels) if are_classes_of(labels, output) && is_vocabulary(output) => "perplexity",
            Some(labels)
                if has_rows && !are_probabilities(output)? && is_unit()? && labels.dim() == 1 =>
            {
                "cosine"
            }
            Some(labels) if are_classes_of(labels, output) && labels.numel() < output.numel() => {
                "top1"
            }
            Some(labels)
                if labels.f_is_floating_point()?
                    && labels.dim() <= 2
                    && labels.size()[0] as usize == output.numel() =>
            {
                "spearman"
            }
            _ if has_rows && are_probabilities(output)? => "top1",
            _ if has_rows && is_unit()? => "cosine",
            _ => "snr",
        };
        name.parse()
    }
}

impl FromStr for Metric {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let depth = |prefix: &str| {
            text.strip_prefix(prefix)?.parse::<u32>().ok().filter(|depth| *depth > 0)
        };
        Ok(match (text, depth("recall@"), depth("ndcg@")) {
            ("top1", ..) => Self::new(text, Unit::Percent, TopOne::default),
            ("f1", ..) => Self::multi_label(),
            ("map", ..) => Self::new(text, Unit::Percent, MeanAveragePrecision::default),
            ("cosine", ..) => Self::of_vectors(text, Cosine::default),
            ("spearman", ..) => Self::of_vectors(text, Spearman::default),
            ("miou", ..) => Self::new(text, Unit::Percent, MeanIou::default),
            ("perplexity", ..) => Self::new(text, Unit::Perplexity, Perplexity::default),
            ("snr", ..) => Self::new(text, Unit::Decibels, SignalToNoise::default),
            (_, Some(count), _) => Self::of_vectors(text, move || Neighbours::new(count.into())),
            (.., Some(depth)) => Self::of_vectors(text, move || Ndcg::new(depth as usize)),
            _ => {
                return Err(Error::Config(format!(
                    "`{text}` is not a metric: use top1, f1, ndcg@K, map, cosine, recall@K, spearman, miou, perplexity or snr, with a K such as 10"
                )));
            }
        })
    }
}

impl fmt::Debug for Metric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Metric").field(&self.name).finish()
    }
}

impl Score {
    pub fn of_noise(decibels: f64) -> Self {
        Self {
            name: "snr".to_owned(),
            unit: Unit::Decibels,
            score: decibels,
            reference_score: None,
        }
    }

    /// The points that the model is worse than its reference.
    pub fn drop(&self) -> Option<f64> {
        Some(self.merit(self.reference_score?) - self.merit(self.score))
    }

    /// A `score` on a scale where higher is better. Noise counts in percent of the signal.
    pub fn merit(&self, score: f64) -> f64 {
        match self.unit {
            Unit::Percent | Unit::Points => score,
            Unit::Perplexity => -score,
            Unit::Decibels => 100.0 - 100.0 * 10f64.powf(-score / 20.0),
        }
    }
}

/// A metric under way, for a model and its reference.
pub(crate) struct Scoring {
    metric: Metric,
    of_model: Box<dyn BatchScorer>,
    reference: Option<Box<dyn BatchScorer>>,
}

impl Scoring {
    /// Without a `metric`, the first batch decides.
    pub fn new(metric: Option<&Metric>, batch: &ScoredBatch) -> Result<Self> {
        let metric = metric.cloned().map_or_else(|| Metric::default_for(batch), Ok)?;
        Ok(Self { of_model: (metric.start)(), reference: None, metric })
    }

    pub fn add(&mut self, batch: &ScoredBatch) -> Result<()> {
        self.of_model.add_batch(batch).map_err(|error| self.fault(&error))?;
        if let Some(reference) = batch.reference {
            let scorer = self.reference.get_or_insert_with(|| (self.metric.start)());
            scorer
                .add_batch(&ScoredBatch { model: reference, ..*batch })
                .map_err(|error| self.fault(&error))?;
        }
        Ok(())
    }

    /// Whether it takes the output for something other than class scores.
    pub fn is_for_vectors(&self) -> bool {
        self.metric.subject != Subject::Any
    }

    pub fn finish(&self) -> Result<Score> {
        let score = |scorer: &dyn BatchScorer| scorer.total().map_err(|error| self.fault(&error));
        let reference_score = self.reference.as_deref().map(score).transpose()?;
        Ok(Score {
            name: self.metric.name.clone(),
            unit: self.metric.unit,
            score: score(self.of_model.as_ref())?,
            reference_score,
        })
    }

    fn fault(&self, cause: &Error) -> Error {
        Error::Data(format!("the metric {}: {cause}", self.metric.name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::metrics::Outputs;
    use crate::testing::noise;
    use rstest::rstest;
    use tch::{Device, Kind};

    fn score(
        name: &str,
        output: &Tensor,
        reference: Option<&Tensor>,
        labels: Option<&Tensor>,
    ) -> Result<Score> {
        let outputs = |tensor: &Tensor| Outputs {
            name: "output".to_owned(),
            chosen: tensor.shallow_clone(),
            all: vec![("output".to_owned(), tensor.shallow_clone())],
        };
        let (model, reference) = (&outputs(output), reference.map(outputs));
        let samples = output.size()[0] as usize;
        let batch =
            ScoredBatch { model, reference: reference.as_ref(), labels, queries: None, samples };
        let mut scoring = Scoring::new(Some(&name.parse()?), &batch)?;
        scoring.add(&batch)?;
        scoring.finish()
    }

    fn rows(values: &[f32], shape: &[i64]) -> Tensor {
        Tensor::from_slice(values).view(shape)
    }

    #[rstest]
    #[case(&[4, 10], Some((&[4][..], Kind::Int64)), "top1")]
    #[case(&[4, 6, 9], Some((&[4, 6][..], Kind::Int64)), "top1")]
    #[case(&[4, 6, 2000], Some((&[4, 6][..], Kind::Int64)), "perplexity")]
    #[case(&[4, 3, 5, 5], Some((&[4, 5, 5][..], Kind::Int64)), "miou")]
    #[case(&[4, 1], Some((&[4][..], Kind::Float)), "spearman")]
    #[case(&[4, 1], Some((&[4][..], Kind::Int64)), "snr")]
    #[case(&[4, 10], Some((&[4, 10][..], Kind::Int64)), "f1")]
    #[case(&[4, 10], None, "snr")]
    fn the_default_fits_the_output(
        #[case] shape: &[i64],
        #[case] labels: Option<(&[i64], Kind)>,
        #[case] name: &str,
    ) {
        let labels = labels.map(|(shape, kind)| Tensor::zeros(shape, (kind, Device::Cpu)));
        assert_eq!(Metric::fitting(&noise(shape, 1), labels.as_ref()).unwrap().name, name);
    }

    #[rstest]
    #[case("top1", &[2, 2], &[1.0, 0.0, 1.0, 0.0], &[1.0, 0.0, 0.0, 1.0], 50.0)]
    #[case("cosine", &[2, 2], &[3.0, 4.0, 0.0, 2.0], &[1.0, 0.0, 0.0, 1.0], 80.0)]
    #[case("spearman", &[4, 1], &[1.0, 2.0, 2.0, 9.0], &[1.0, 2.0, 3.0, 4.0], 94.868)]
    #[case("miou", &[1, 2, 1, 3], &[1.0, 1.0, 0.0, 0.0, 0.0, 1.0], &[1.0, 0.0, 0.0, 0.0, 1.0, 1.0], 50.0)]
    #[case("recall@1", &[3, 2], &[1.0, 0.0, 1.0, 0.9, 0.9, 1.0], &[1.0, 0.0, 1.0, 0.1, 0.0, 1.0], 66.667)]
    #[case("f1", &[2, 2], &[2.0, 1.0, -1.0, 3.0], &[2.0, -1.0, -1.0, 0.2], 80.0)]
    #[case("f1", &[2, 2], &[0.9, 0.6, 0.1, 0.4], &[0.9, 0.2, 0.1, 0.7], 50.0)]
    #[case("snr", &[1, 2], &[1.1, 2.2], &[1.0, 2.0], 20.0)]
    fn known_scores(
        #[case] name: &str,
        #[case] shape: &[i64],
        #[case] output: &[f32],
        #[case] reference: &[f32],
        #[case] expected: f64,
    ) {
        let found = score(name, &rows(output, shape), Some(&rows(reference, shape)), None).unwrap();
        assert!((found.score - expected).abs() < 1e-2, "{found:?}");
        let drop = if name == "snr" { 10.0 } else { 100.0 - expected };
        assert!((found.drop().unwrap() - drop).abs() < 1e-2, "{found:?}");
    }

    #[test]
    fn perplexity_skips_ignored_labels() {
        let output = rows(&[0.5, 0.5, 0.875, 0.125, 0.1, 0.9], &[1, 3, 2]).log();
        let labels = Tensor::from_slice(&[0i64, 1, -100]).view([1, 3]);
        assert!(
            (score("perplexity", &output, None, Some(&labels)).unwrap().score - 4.0).abs() < 1e-4
        );
    }

    #[rstest]
    #[case("top1", &[4, 1], "always look perfect")]
    #[case("cosine", &[4, 1], "always look perfect")]
    #[case("miou", &[4, 1, 2, 2], "always look perfect")]
    #[case("recall@4", &[4, 3], "more than 4 samples")]
    #[case("perplexity", &[4, 2, 3], "needs `labels`")]
    #[case("ndcg@10", &[4, 1], "--group-column")]
    #[case("map", &[4, 3], "not those of DETR")]
    #[case("recall@0", &[4, 3], "is not a metric")]
    fn a_metric_that_does_not_fit_is_refused(
        #[case] name: &str,
        #[case] shape: &[i64],
        #[case] cause: &str,
    ) {
        let error =
            score(name, &noise(shape, 1), Some(&noise(shape, 2)), None).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
