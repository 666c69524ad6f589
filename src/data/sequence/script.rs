//! The tokens that a model is taken through for one sample.

use super::roles::DATA_MASK;
use super::state::Named;
use super::{Protocol, Scores, Sequences, Step};
use crate::data::callee::Callee;
use crate::data::{Batch, Feed, IGNORED_LABEL};
use crate::error::{Error, Result};
use crate::libtorch::Value;
use serde_json::Value as Json;
use std::sync::{Arc, PoisonError};
use tch::{Device, Kind, Tensor};

/// The file of Hugging Face's that may travel in a model's archive.
const GENERATION_CONFIG: &str = "generation_config.json";
/// An answer that the model writes itself ends after this many tokens.
const MOST_GENERATED: usize = 32;

#[derive(Default)]
pub(super) struct Script {
    /// Empty for a stream.
    pub ids: Vec<i64>,
    /// For each of those, the token that follows.
    labels: Vec<i64>,
    /// How many of them a decoder starts with.
    pub start: usize,
}

/// What a decoder's answers start and end with, and those that the data has.
#[derive(Default)]
pub(super) struct DecoderTokens {
    pub start: Vec<i64>,
    end: Vec<i64>,
    /// For each sample of a text.
    pub targets: Option<Vec<Vec<i64>>>,
}

impl DecoderTokens {
    /// The user's word goes first, then the model's file, and then its tokenizer.
    pub fn new(callee: &Callee, feed: &Feed, targets: Option<Vec<Vec<i64>>>) -> Self {
        let file = callee.graph.and_then(|graph| graph.extra_files.get(GENERATION_CONFIG));
        let config: Json =
            file.and_then(|file| serde_json::from_slice(file).ok()).unwrap_or_default();
        let listed = |key: &str| match &config[key] {
            Json::Array(items) => items.iter().map(Json::as_i64).collect(),
            other => other.as_i64().map(|id| vec![id]),
        };
        let samples = feed.samples();
        let tokens = samples.tokens();
        let given = Some(callee.sequence.start_tokens.clone());
        let start = [given, listed("decoder_start_token_id")].into_iter().flatten();
        let start = start.into_iter().find(|ids| !ids.is_empty());
        // T5 and Marian start with their padding.
        let padding = tokens.map_or(0, |tokens| tokens.padding.pad_id.into());
        let end = listed("eos_token_id").or_else(|| Some(vec![tokens?.end_of_text?.into()]));
        Self { start: start.unwrap_or(vec![padding]), end: end.unwrap_or_default(), targets }
    }
}

impl Script {
    /// `answer` is shifted behind `start`, so that each of its tokens is the label of the one before.
    fn of_answer(start: &[i64], answer: &[i64]) -> Self {
        // Whisper's labels have their own start.
        let has_start = start.len() > 1 && answer.len() > 1 && answer[0] == start[0];
        let (start, answer) = if has_start { answer.split_at(1) } else { (start, answer) };
        let mut ids = [start, answer].concat();
        let mut labels = [&vec![IGNORED_LABEL; start.len() - 1], answer].concat();
        ids.truncate(labels.len().max(start.len()));
        labels.resize(ids.len(), IGNORED_LABEL);
        Self { ids, labels, start: start.len() }
    }

    fn of_text(ids: Vec<i64>) -> Self {
        let labels = ids.iter().skip(1).copied().chain([IGNORED_LABEL]).collect();
        Self { ids, labels, start: 1 }
    }
}

/// The first row of a matrix of integers.
fn first_row(tokens: &Tensor) -> Result<Vec<i64>> {
    Ok(Vec::try_from(tokens.f_get(0)?.f_flatten(0, -1)?.f_to_kind(Kind::Int64)?)?)
}

/// The scores for the next token, if the model gives any.
pub(super) fn scores_in(protocol: &Protocol, result: &Value) -> Result<Tensor> {
    Ok(answer_in(protocol, result)?.1)
}

/// The first output that is no state, with its name.
pub(super) fn answer_in(protocol: &Protocol, result: &Value) -> Result<(String, Tensor)> {
    let mut outputs = result.tensors("output")?.into_iter();
    let first = outputs.find(|(name, _)| !protocol.state.is_output(name));
    // A recurrent cell's state may be all that it gives.
    let only = || result.tensors("output").ok()?.into_iter().next();
    first.or_else(only).ok_or_else(|| Error::Model("it returns no tensor".to_owned()))
}

impl Sequences {
    /// For the sample at this `position` of the feed.
    pub(super) fn script(&self, feed: &Feed, position: usize) -> Result<Arc<Script>> {
        let sample = feed.sample_at(position);
        let scripts = || self.scripts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = scripts().get(&sample) {
            return Ok(known.clone());
        }
        let mut script = self.read_script(feed, position)?;
        script.ids.truncate(self.most_tokens);
        // A model of fixed length takes only whole calls.
        let multiple = self.protocol.convention.tokens_per_call.unwrap_or(1);
        script.labels.truncate(script.ids.len());
        let filler = script.ids.last().copied().unwrap_or(0);
        script.ids.resize(script.ids.len().next_multiple_of(multiple), filler);
        script.labels.resize(script.ids.len(), IGNORED_LABEL);
        Ok(scripts().entry(sample).or_insert(Arc::new(script)).clone())
    }

    fn read_script(&self, feed: &Feed, position: usize) -> Result<Script> {
        let wiring = &self.protocol.wiring;
        let sample = feed.sample_at(position);
        if wiring.is_stream() {
            return Ok(Script::default());
        }
        if let Some(source) = wiring.token_source {
            let data = feed.samples().call(&[sample], Device::Cpu)?;
            let mut ids = first_row(&data[source].tensor()?)?;
            let mask = wiring.data.arguments.iter().rposition(|a| a.name == DATA_MASK);
            if let Some(mask) =
                mask.filter(|_| !wiring.is_decoder).and_then(|at| data[at].as_tensor())
            {
                let real = ids.iter().zip(first_row(&mask)?).filter(|(_, flag)| *flag != 0);
                let real: Vec<i64> = real.map(|(id, _)| *id).collect();
                ids = if real.is_empty() { ids } else { real };
            }
            return Ok(Script::of_text(ids));
        }
        let DecoderTokens { start, targets, .. } = &self.decoder_tokens;
        let answer = match (targets, self.labelled_answer(feed, sample)?) {
            (Some(targets), _) => targets[sample].clone(),
            (None, Some(labels)) => labels,
            (None, None) => self.generate(feed, position)?,
        };
        Ok(Script::of_answer(start, &answer))
    }

    /// The data's `labels`, if they are rows of tokens.
    pub(super) fn labelled_answer(&self, feed: &Feed, sample: usize) -> Result<Option<Vec<i64>>> {
        let labels = feed.samples().labels(&[sample])?;
        let labels = labels.filter(|labels| labels.dim() == 2 && !labels.is_floating_point());
        let is_token = |id: &i64| *id != IGNORED_LABEL;
        labels
            .map(|labels| Ok(first_row(&labels)?.into_iter().filter(is_token).collect()))
            .transpose()
    }

    /// The original model's answer, with its likeliest token at each step.
    fn generate(&self, feed: &Feed, position: usize) -> Result<Vec<i64>> {
        let protocol = &self.protocol;
        let DecoderTokens { start, end, .. } = &self.decoder_tokens;
        let rows = feed.batch_size();
        let length = (start.len() + MOST_GENERATED).min(self.most_tokens + 1);
        self.with_teacher(|model, _| {
            let inputs = protocol.inputs(feed, position, rows, model)?;
            let mut ids = start.clone();
            // Before the call that has the last token.
            let mut state: Named = protocol.state.first(rows, model.device)?;
            let mut done = 0;
            while ids.len() < length && ids[start.len()..].last().is_none_or(|id| !end.contains(id))
            {
                let size = protocol.convention.tokens_per_call;
                let mut padded = ids.clone();
                padded.resize(ids.len().next_multiple_of(size.unwrap_or(1)), ids[0]);
                let mut best = 0;
                for step in protocol.steps_between(done, padded.len()) {
                    let mut next =
                        state.iter().map(|(n, t)| (n.clone(), t.shallow_clone())).collect();
                    let result = protocol.take_step(&inputs, &padded, step, &mut next, model)?;
                    let choices = scores_in(protocol, &result)?.f_argmax(-1, true)?;
                    let choices = first_row(&choices)?;
                    best = choices[(ids.len() - 1 - step.from).min(choices.len() - 1)];
                    if step.to <= ids.len() && !protocol.state.slots.is_empty() {
                        (state, done) = (next, step.to);
                    }
                }
                ids.push(best);
            }
            Ok(ids.split_off(start.len()))
        })
    }

    /// The next tokens for a model that generates, and the data's labels for a stream.
    pub(super) fn labels_of(&self, feed: &Feed, batch: Batch) -> Result<Option<Tensor>> {
        let Step { from, to } = batch.step;
        if self.protocol.wiring.is_stream() {
            return feed.samples().labels(&vec![feed.sample_at(batch.start + from); batch.size]);
        }
        let Some(scores) = self.scores.filter(|_| !feed.serves_encoder) else { return Ok(None) };
        let from = if scores == Scores::LastToken { to - 1 } else { from };
        let labels = Tensor::f_from_slice(&self.script(feed, batch.start)?.labels[from..to])?;
        Ok(Some(labels.f_repeat([batch.size as i64, 1])?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case::t5(&[0], &[7, 8, 1], &[0, 7, 8], &[7, 8, 1])]
    #[case::prompt(&[5, 6], &[7, 1], &[5, 6, 7], &[-100, 7, 1])]
    #[case::own_start(&[5, 6], &[5, 9, 7], &[5, 9], &[9, 7])]
    #[case::empty(&[0], &[], &[0], &[-100])]
    fn an_answer_is_shifted_behind_the_start(
        #[case] start: &[i64],
        #[case] answer: &[i64],
        #[case] ids: &[i64],
        #[case] labels: &[i64],
    ) {
        let script = Script::of_answer(start, answer);
        assert_eq!((&script.ids[..], &script.labels[..]), (ids, labels));
    }
}
