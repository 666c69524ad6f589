//! How well a reranker orders the documents of each query: the normalised discounted cumulative gain.

use super::batch::{BatchScorer, ScoredBatch, nothing_to_score};
use super::scores::Average;
use crate::error::{Error, Result};
use crate::libtorch::to_f64s;
use indexmap::IndexMap;
use tch::Tensor;

pub(super) struct Ndcg {
    /// The number of places that count.
    depth: usize,
    queries: IndexMap<i64, Documents>,
    has_labels: bool,
}

#[derive(Default)]
struct Documents {
    scores: Vec<f64>,
    /// Their labels, or else the reference's scores.
    wanted: Vec<f64>,
}

/// Whether `output` has one score for each sample, or one for "irrelevant" and one for "relevant".
pub(super) fn is_relevance(output: &Tensor) -> bool {
    matches!(output.size()[..], [_] | [_, 1 | 2])
}

fn relevance(output: &Tensor) -> Result<Vec<f64>> {
    match output.size()[..] {
        [_, 2] => to_f64s(&output.f_select(1, 1)?.f_sub(&output.f_select(1, 0)?)?),
        _ if is_relevance(output) => to_f64s(output),
        ref shape => Err(Error::Data(format!(
            "it needs one score for each sample, not the shape {shape:?}; --output chooses another"
        ))),
    }
}

impl Ndcg {
    pub fn new(depth: usize) -> Self {
        Self { depth, queries: IndexMap::new(), has_labels: false }
    }

    /// Nothing if every order is as good as any other.
    fn of_query(&self, Documents { scores, wanted }: &Documents) -> Option<f64> {
        // The reference's first document is worth `depth`, its second one less, and so on.
        let gains = match self.has_labels {
            true => wanted.clone(),
            false => by_place(wanted, |place| self.depth.saturating_sub(place) as f64),
        };
        let discount = |place: usize| match place < self.depth {
            true => 1.0 / (place as f64 + 2.0).log2(),
            false => 0.0,
        };
        let gain_in_order_of = |scores: &[f64]| -> f64 {
            by_place(scores, discount).iter().zip(&gains).map(|(weight, gain)| weight * gain).sum()
        };
        let has_order = gains.iter().any(|gain| *gain != gains[0]);
        has_order.then(|| gain_in_order_of(scores) / gain_in_order_of(&gains))
    }
}

/// For each score, what its place is worth, counted from the highest. Equal scores share theirs.
fn by_place(scores: &[f64], worth: impl Fn(usize) -> f64) -> Vec<f64> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|a, b| scores[*b].total_cmp(&scores[*a]));
    let mut result = vec![0.0; scores.len()];
    let mut first = 0;
    for tied in order.chunk_by(|a, b| scores[*a] == scores[*b]) {
        let mean = (first..first + tied.len()).map(&worth).sum::<f64>() / tied.len() as f64;
        tied.iter().for_each(|at| result[*at] = mean);
        first += tied.len();
    }
    result
}

impl BatchScorer for Ndcg {
    fn add_batch(&mut self, batch: &ScoredBatch) -> Result<()> {
        let fault = |cause: &str| Err(Error::Data(cause.to_owned()));
        let Some(queries) = batch.queries else {
            return fault(
                "it needs each sample's query; give --group-column, or an integer tensor `groups`",
            );
        };
        let scores = relevance(&batch.model.chosen)?;
        let wanted = match batch.labels {
            Some(labels) => to_f64s(labels)?,
            None => relevance(&batch.reference.ok_or_else(nothing_to_score)?.chosen)?,
        };
        self.has_labels = batch.labels.is_some();
        if scores.len() != queries.len() || wanted.len() != queries.len() {
            return fault("it needs one score and at most one label for each sample");
        }
        if self.has_labels && !wanted.iter().all(|label| (0.0..f64::INFINITY).contains(label)) {
            return fault("a label must be a relevance from 0 up");
        }
        for ((query, score), wanted) in queries.iter().zip(scores).zip(wanted) {
            let documents = self.queries.entry(*query).or_default();
            documents.scores.push(score);
            documents.wanted.push(wanted);
        }
        Ok(())
    }

    fn total(&self) -> Result<f64> {
        let mean: Average =
            self.queries.values().filter_map(|query| self.of_query(query)).collect();
        mean.percent().ok_or_else(|| {
            Error::Data("no query has documents that differ in relevance".to_owned())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

    fn ndcg(depth: usize, has_labels: bool, scores: &[f64], wanted: &[f64]) -> Option<f64> {
        let documents = Documents { scores: scores.to_vec(), wanted: wanted.to_vec() };
        Ndcg { has_labels, ..Ndcg::new(depth) }.of_query(&documents)
    }

    #[test]
    fn without_labels_the_gains_follow_the_places_in_the_reference() {
        let found = ndcg(2, false, &[2.0, 3.0, 1.0], &[0.5, -4.0, -9.0]).unwrap();
        let second = 1.0 / 3f64.log2();
        assert!((found - (1.0 + 2.0 * second) / (2.0 + second)).abs() < 1e-12);
    }

    proptest! {
        #![proptest_config(seeded(300))]

        #[test]
        fn it_equals_the_plain_sum_over_sorted_documents(
            documents in prop::collection::vec((-1.0..1.0, 0u8..4), 1..20),
            depth in 1usize..12,
        ) {
            let (scores, labels): (Vec<f64>, Vec<f64>) = documents.iter().map(|(score, label)| (*score, f64::from(*label))).unzip();
            let gain = |keys: &[f64]| -> f64 {
                let mut pairs: Vec<(&f64, &f64)> = keys.iter().zip(&labels).collect();
                pairs.sort_by(|a, b| b.0.total_cmp(a.0));
                (2..).zip(pairs).take(depth).map(|(place, (_, label))| label / f64::from(place).log2()).sum()
            };
            match ndcg(depth, true, &scores, &labels) {
                Some(found) => prop_assert!((found - gain(&scores) / gain(&labels)).abs() < 1e-12),
                None => prop_assert!(labels.iter().all(|label| *label == labels[0])),
            }
            prop_assert!(ndcg(depth, false, &labels, &labels).is_none_or(|own| (own - 1.0).abs() < 1e-12));
        }
    }
}
