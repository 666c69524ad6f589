//! The data of a run, and which of it serves for what.

use super::Needs;
use super::holdout::FittingData;
use crate::data::{Dataset, Feed};
use crate::error::{Error, Result};
use crate::model::{FeedOptions, Model};
use crate::summary::ScoredOn;

const TRAINING_BATCH_SIZE: usize = 64;
/// Without calibration data, this many training samples stand in.
const BORROWED_SAMPLES: usize = 512;
/// Scores on fitted samples are only a rough check, and not worth a third of the run.
const SCORED_CALIBRATION_SAMPLES: usize = 32;
const UNSHUFFLED_SAMPLES: usize = 256;

/// As the caller gave them.
#[derive(Default)]
pub(crate) struct Datasets {
    pub calibration: Option<Dataset>,
    pub validation: Option<Dataset>,
    pub training: Option<Dataset>,
    pub example: Option<Dataset>,
    pub batch_size: Option<usize>,
}

#[derive(Clone)]
pub(crate) struct Feeds {
    pub calibration: Option<Feed>,
    pub validation: Option<Feed>,
    pub training: Option<Feed>,
    /// Samples that were taken out of the calibration and training data, to score on.
    held_back: Option<Feed>,
    /// The validation samples are among those that are fitted on.
    is_validation_fitted: bool,
    /// Made-up inputs, or why there are none.
    made_up: Result<Feed, String>,
    /// The largest batch to score on.
    pub(super) most_scored_at_once: usize,
}

impl Feeds {
    pub(super) fn new(model: &Model, datasets: Datasets, needs: &Needs, seed: u64) -> Result<Self> {
        let batch_size = datasets
            .batch_size
            .or(needs.training_batch_size.filter(|_| datasets.training.is_some()));
        let will_train = datasets.training.is_some() || needs.has_callers_loop;
        let options = FeedOptions { batch_size, will_train, ..FeedOptions::default() };
        let feed =
            |data: Option<Dataset>| data.map(|data| model.feed_with(data, options)).transpose();
        let size = model.batch_size_within(batch_size.unwrap_or(TRAINING_BATCH_SIZE));
        let calibration = feed(datasets.calibration)?;
        let mut validation = feed(datasets.validation)?;
        let training = feed(datasets.training)?.map(|feed| feed.in_batches_of(size));

        let mut fitting = FittingData { calibration, training };
        // A caller's own loop may train on anything, so no sample is safe from it.
        let needs_own_samples = validation.is_none() && !needs.has_callers_loop;
        let holds_back = needs.holds_back.unwrap_or(needs_own_samples);
        let held_back = if holds_back { fitting.hold_back(seed)? } else { None };
        let unseen = validation.as_ref().map(|feed| fitting.unseen_part(feed)).transpose()?;
        let is_validation_fitted = matches!(unseen, Some(None));
        validation = unseen.flatten().or(validation);
        let FittingData { mut calibration, training } = fitting;

        // A part of the data may have to do, and files are often sorted by class.
        calibration = calibration.map(|feed| {
            if feed.sample_count() > UNSHUFFLED_SAMPLES { feed.shuffled(seed) } else { feed }
        });
        if let Some(training) = &training {
            // Fitting keeps whole batches in its cache, so a training batch would be too large.
            let samples =
                calibration.unwrap_or_else(|| training.shuffled(seed).first(BORROWED_SAMPLES));
            calibration = Some(samples.in_batches_of(size.min(Feed::DEFAULT_BATCH_SIZE)));
            validation = validation.map(|feed| feed.in_batches_of(size));
        }
        let specs = &needs.input_specs;
        let made_up = match feed(datasets.example)? {
            Some(example) => {
                if calibration.is_some() {
                    tracing::warn!("the example input has no effect, as the data shows the shapes");
                }
                Ok(example)
            }
            None if calibration.is_some() || validation.is_some() => Err(String::new()),
            None if !specs.is_empty() => Ok(model.feed(Dataset::from_specs(specs)?, batch_size)?),
            None => model.guess_feed().map_err(|error| error.to_string()),
        };
        Ok(Self {
            calibration,
            validation,
            training,
            held_back,
            is_validation_fitted,
            made_up,
            most_scored_at_once: usize::MAX,
        })
    }

    pub fn holds_back(&self) -> bool {
        self.held_back.is_some()
    }

    /// The inputs that shapes are recorded on, and that the export is verified and timed on.
    pub fn example(&self) -> Result<&Feed> {
        match (&self.calibration, &self.made_up, &self.validation) {
            (Some(feed), ..) | (_, Ok(feed), _) | (.., Some(feed)) => Ok(feed),
            (_, Err(cause), _) => Err(Error::Data(cause.clone())),
        }
    }

    /// The best data to score on, and what it is.
    pub fn evaluation(&self) -> Result<(Feed, ScoredOn)> {
        let (feed, scored_on) = match (&self.validation, &self.held_back, &self.calibration) {
            (Some(feed), ..) if self.is_validation_fitted => {
                (feed.clone(), ScoredOn::FittedValidation)
            }
            (Some(feed), ..) => (feed.clone(), ScoredOn::Validation),
            (_, Some(feed), _) => (feed.clone(), ScoredOn::HeldBack),
            (.., Some(feed)) => (feed.clone().first(SCORED_CALIBRATION_SAMPLES), ScoredOn::Fitted),
            _ => (self.example()?.clone(), ScoredOn::MadeUp),
        };
        let is_too_large = feed.batch_size() > self.most_scored_at_once;
        Ok((
            if is_too_large { feed.in_batches_of(self.most_scored_at_once) } else { feed },
            scored_on,
        ))
    }
}
