//! Chooses the samples that a result is scored on, so that nothing is fitted on them.

use crate::data::Feed;
use crate::error::Result;
use crate::metrics::MIN_SCORED_SAMPLES;

/// With fewer samples, all are needed for fitting.
pub(crate) const MIN_SAMPLES_TO_SPLIT: usize = 32;
/// Scores on more would be steadier, but take a good part of the run.
const MAX_HELD_BACK: usize = 64;
/// One sample in this many is held back.
const HELD_BACK_ONE_IN: usize = 5;
/// Training data can spare more, and it takes more to tell a trained model from the fitted start.
const MAX_HELD_BACK_FROM_TRAINING: usize = 2000;
const HELD_BACK_FROM_TRAINING_ONE_IN: usize = 25;

/// The data that a model is fitted on.
#[derive(Clone)]
pub(crate) struct FittingData {
    pub calibration: Option<Feed>,
    pub training: Option<Feed>,
}

impl FittingData {
    /// Takes a part out of the calibration data or the training data, whichever gives more, and any
    /// copies of it out of both. Nothing is taken if too little would be left.
    pub fn hold_back(&mut self, seed: u64) -> Result<Option<Feed>> {
        let offers = [(&self.training, true), (&self.calibration, false)].into_iter().filter_map(
            |(feed, is_training)| {
                let feed = feed.as_ref()?;
                Some((feed, count_to_hold_back(feed.sample_count(), is_training)?))
            },
        );
        let Some((source, count)) = offers.max_by_key(|(_, count)| *count) else { return Ok(None) };
        let held_back = source.random_part(count, seed)?;
        let fingerprints = held_back.fingerprints()?;
        let mut rest = self.clone();
        for feed in [&mut rest.calibration, &mut rest.training].into_iter().flatten() {
            let left = feed.without(&fingerprints)?;
            if 2 * left.sample_count() < feed.sample_count() {
                return Ok(None);
            }
            *feed = left;
        }
        *self = rest;
        Ok(Some(held_back))
    }

    /// The samples of `validation` that this data lacks, unless only a few are.
    pub fn unseen_part(&self, validation: &Feed) -> Result<Option<Feed>> {
        let mut unseen = validation.clone();
        for feed in self.calibration.iter().chain(&self.training) {
            unseen = unseen.without(&feed.fingerprints()?)?;
        }
        let shared = validation.sample_count() - unseen.sample_count();
        if shared > 0 && unseen.sample_count() < MIN_SCORED_SAMPLES {
            return Ok(None);
        }
        if shared > 0 {
            tracing::info!(
                "{}: {shared} of its samples are also calibrated or trained on, and are not scored",
                validation.origin()
            );
        }
        Ok(Some(unseen))
    }
}

fn count_to_hold_back(samples: usize, is_training: bool) -> Option<usize> {
    let usual = (samples / HELD_BACK_ONE_IN).clamp(MIN_SCORED_SAMPLES, MAX_HELD_BACK);
    let of_training = (samples / HELD_BACK_FROM_TRAINING_ONE_IN).min(MAX_HELD_BACK_FROM_TRAINING);
    let count = if is_training { usual.max(of_training) } else { usual };
    (samples >= MIN_SAMPLES_TO_SPLIT).then_some(count)
}
