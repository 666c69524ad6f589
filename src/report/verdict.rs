//! The verdict on a candidate's result, given what its scores were taken on.

use crate::candidate::Candidate;
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::metrics::Verdict;
use crate::plan::Plan;
use crate::prepared::MIN_SAMPLES_TO_SPLIT;
use crate::summary::{Evaluation, ScoredOn, Verification};

impl Candidate {
    /// `stripped` is the result's graph, and `plan` describes it. NaN is an error.
    pub(crate) fn verdict(
        &self,
        evaluation: &Evaluation,
        scored_on: ScoredOn,
        verification: &Verification,
        stripped: &Graph,
        plan: &Plan,
    ) -> Result<Verdict> {
        let non_finite = evaluation.non_finite_output();
        let mut verdict = evaluation.judge();
        if scored_on == ScoredOn::MadeUp {
            verdict = Verdict::unmeasured("the inputs are made up; give --data or --val");
        } else if let Some(doubt) = self.doubt(scored_on) {
            verdict = verdict.doubted(doubt);
        }
        if let Some(advice) = verification.overflow_advice.filter(|_| verdict.is_bad()) {
            verdict.reasons.push("the sums of its 8-bit weights overflow on this CPU".to_owned());
            verdict.advice.push(advice.to_owned());
        } else if verdict.is_bad() || non_finite.is_some() {
            let blame = match non_finite {
                Some(_) => self.blame_for_non_finite(stripped),
                None => self.blame(stripped, plan),
            };
            match blame {
                Ok(blame) => (verdict.blamed_layers, verdict.advice) = (blame.layers, blame.advice),
                // The result stands without it.
                Err(cause) => tracing::warn!("the layers to blame could not be found: {cause}"),
            }
        }
        match non_finite {
            Some(fault) => Err(Error::Verification(format!("{fault}.{}", verdict.remedies()))),
            None => Ok(verdict),
        }
    }

    /// Why the scores may be better than on the data that the model will get.
    fn doubt(&self, scored_on: ScoredOn) -> Option<String> {
        if self.prepared.feeds.example().is_ok_and(Feed::has_inconsistent_steps) {
            return Some(
                "the original scores a token differently in a step than in a prefill".to_owned(),
            );
        }
        let has_few = |count| count < MIN_SAMPLES_TO_SPLIT;
        match (scored_on, &self.prepared.data_fault) {
            (ScoredOn::Validation | ScoredOn::MadeUp, _) | (ScoredOn::HeldBack, None) => None,
            (ScoredOn::FittedValidation, _) => Some(
                "the validation samples were also calibrated or trained on; give --val other ones"
                    .to_owned(),
            ),
            (_, Some(fault)) => Some(format!("the scores are on calibration data that {fault}")),
            (ScoredOn::Fitted, None) => Some(
                match self.prepared.feeds.calibration.as_ref().map(|feed| feed.sample_count()) {
                    Some(count) if has_few(count) => format!(
                        "{count} samples are too few to hold some back; give {MIN_SAMPLES_TO_SPLIT} or more, or --val"
                    ),
                    _ => "no samples could be kept out of the fitting; give --val".to_owned(),
                },
            ),
        }
    }
}
