//! Which calls of a sequence are calibrated on, scored, verified and timed.

use super::{Sequences, Step};
use crate::data::{Batch, Feed};

/// A causal model computes the same for a token in either kind of call, so calibration needs single
/// steps only for the branches that they alone take: this many, in each of the first few samples.
const CALIBRATED_STEPS: usize = 2;
const SAMPLES_WITH_STEPS: usize = 4;
/// A text is scored in single steps for its last tokens. A decoder's answer is for all.
const SCORED_STEPS: usize = 8;
/// The tokens in the call that shapes, verification and timing go by.
const EXAMPLE_TOKENS: usize = 64;
/// A stream starts afresh after this many samples.
const STREAM_LENGTH: usize = 32;
/// Calibration holds the state of each call, which can be far larger than the call's tokens.
const MOST_STATE_ELEMENTS: usize = 1 << 28;

impl Sequences {
    /// A sample that cannot be read has one call, which then gives the error.
    fn length(&self, feed: &Feed, position: usize) -> usize {
        match self.protocol.wiring.is_stream() {
            true => STREAM_LENGTH.min(feed.sample_count() - position % feed.sample_count()),
            false => self.script(feed, position).map_or(1, |script| script.ids.len()),
        }
    }

    /// One call for the first tokens, and then one for each of the last `singles`.
    fn steps(&self, length: usize, singles: usize) -> Vec<Step> {
        let protocol = &self.protocol;
        let is_free =
            protocol.convention.tokens_per_call.is_none() && !protocol.state.slots.is_empty();
        let prefill = if is_free { length.saturating_sub(singles).max(1) } else { length };
        [protocol.steps_between(0, prefill), protocol.steps_between(prefill, length)].concat()
    }

    /// For the first `samples`. `steps_of` takes a sequence's position and its length.
    fn batches_with(
        &self,
        feed: &Feed,
        samples: usize,
        steps_of: impl Fn(usize, usize) -> Vec<Step>,
    ) -> Vec<Batch> {
        let is_stream = self.protocol.wiring.is_stream();
        let starts = (0..samples).step_by(if is_stream { STREAM_LENGTH } else { 1 });
        let batches_of = |start: usize| {
            let steps = match () {
                () if feed.serves_encoder => vec![Step::default()],
                () if is_stream => steps_of(start, STREAM_LENGTH.min(samples - start)),
                () => steps_of(start, self.length(feed, start)),
            };
            steps.into_iter().map(move |step| Batch {
                start,
                size: feed.batch_size(),
                samples: 1,
                step,
            })
        };
        starts.flat_map(batches_of).collect()
    }

    pub(super) fn calibration_batches(&self, feed: &Feed, samples: usize) -> Vec<Batch> {
        let sizes = self.protocol.state.slots.iter().map(|slot| {
            let size = |size: &i64| if *size == 0 { self.most_tokens } else { *size as usize };
            slot.first.shape.iter().map(size).product::<usize>()
        });
        let is_whole = self.protocol.convention.tokens_per_call.is_none();
        let most_calls = MOST_STATE_ELEMENTS / (samples * sizes.sum::<usize>()).max(1);
        self.batches_with(feed, samples, |position, length| {
            let singles = if position < SAMPLES_WITH_STEPS { CALIBRATED_STEPS } else { 0 };
            let steps = self.steps(length, singles);
            let stride = if is_whole { 1 } else { steps.len().div_ceil(most_calls.max(2)) };
            steps.into_iter().step_by(stride).collect()
        })
    }

    pub(super) fn scored_batches(&self, feed: &Feed) -> Vec<Batch> {
        self.batches_with(feed, feed.sample_count(), |position, length| {
            let start = || self.script(feed, position).map_or(1, |script| script.start);
            let is_decoder = self.protocol.wiring.is_decoder;
            self.steps(
                length,
                if is_decoder { length.saturating_sub(start()) } else { SCORED_STEPS },
            )
        })
    }

    /// The sample at `position`: a text's first call, or a stream's sample on the state before it.
    pub(super) fn training_batch(&self, feed: &Feed, position: usize) -> Batch {
        let from = if self.protocol.wiring.is_stream() { position % STREAM_LENGTH } else { 0 };
        let start = position - from;
        let step = self.steps(self.length(feed, start), 0)[from];
        Batch { start, size: feed.batch_size(), samples: feed.batch_size(), step }
    }

    /// The first call of the sequence at `position`, which leaves a token for a second one.
    pub(super) fn first_step(&self, feed: &Feed, position: usize) -> Step {
        match feed.serves_encoder {
            true => Step::default(),
            false => self.example_steps(feed, position)[0],
        }
    }

    fn example_steps(&self, feed: &Feed, position: usize) -> Vec<Step> {
        self.steps(self.length(feed, position).min(EXAMPLE_TOKENS + 1), 1)
    }
}

impl Feed {
    /// The call after the [first](Self::batch_of) one of a sequence, if there is one.
    pub fn step_after(&self, first: Batch) -> Option<Batch> {
        let step = *self.steps()?.example_steps(self, first.start).get(1)?;
        Some(Batch { step, ..first })
    }

    /// The first sample that has a second call, as a service would start on it: with a prompt, or a
    /// decoder's start tokens. Nothing unless the model generates with a state.
    pub fn prefill_and_step(&self, size: usize) -> Option<[Batch; 2]> {
        let sequences = self.steps().filter(|_| self.generates() && self.has_state())?;
        (0..self.sample_count()).find_map(|position| {
            let first = self.batch_of(position, size);
            let step = self.step_after(first)?;
            let script = sequences.script(self, position).ok()?;
            let start = sequences.protocol.steps_between(0, script.start)[0];
            let is_decoder = sequences.protocol.wiring.is_decoder;
            Some([Batch { step: if is_decoder { start } else { first.step }, ..first }, step])
        })
    }

    /// The tokens that the model reads before it gives its first one. Sound has none.
    pub fn prompt_tokens(&self, prefill: Batch) -> Option<usize> {
        if !self.steps()?.protocol.wiring.is_decoder {
            return Some(prefill.step.to);
        }
        let (_, source) =
            self.samples().tensors(&[self.sample_at(prefill.start)]).ok()?.into_iter().next()?;
        (!source.is_floating_point()).then(|| source.numel())
    }
}
