//! Finds how a model is taken through a sequence, by trying it on the first sample.

use super::calls::{Inputs, with_module};
use super::convention::Convention;
use super::roles::{Role, Wiring, sounds_like_state};
use super::script::{DecoderTokens, answer_in, scores_in};
use super::state::State;
use super::{Caller, Protocol, Scores, Sequences, Step, first_state};
use crate::data::Feed;
use crate::data::callee::Callee;
use crate::data::conversions::conversions;
use crate::data::samples::{Layout, Samples};
use crate::error::{Error, Result};
use crate::libtorch::{Argument, Type};
use crate::ops::Kind;
use std::sync::{Arc, Mutex};

/// More than one, so that scores for each token differ in shape from those for the last.
const TRIED_TOKENS: usize = 3;
/// A decoder's answer, and a text for a model that takes one token at a time, are cut to this.
const MOST_STEPS: usize = 64;
/// A step may differ from the same token in a prefill by this share, as a compressed model's does.
const STEP_TOLERANCE: f64 = 0.2;

/// One model on the first sample of one feed.
struct Trial<'a> {
    callee: &'a Callee<'a>,
    feed: &'a Feed,
    model: Caller<'a>,
}

impl Feed {
    /// Each sample is a sequence. `targets` are a decoder's answers, if a text has any.
    pub(in crate::data) fn of_sequences(
        origin: String,
        samples: Samples,
        callee: &Callee,
        wiring: Wiring,
        targets: Option<Vec<Vec<i64>>>,
    ) -> Result<Self> {
        let mut feed = Self::of_one_sample_at_a_time(origin, samples, callee.module.device);
        let sequences = with_module(callee.module, |model| {
            let mut protocol = feed.find_protocol(callee, wiring, model)?;
            let is_dynamic = Trial { callee, feed: &feed, model }.allow_batches(&mut protocol);
            feed.set_dynamic(is_dynamic);
            Trial { callee, feed: &feed, model }.finish(protocol, targets)
        })?;
        feed.sequences = Some(Arc::new(sequences));
        Ok(feed)
    }

    /// Checks the data, and says what was found.
    pub(in crate::data) fn confirmed(
        self,
        callee: &Callee,
        batch_size: Option<usize>,
    ) -> Result<Self> {
        let wiring = self.steps().map(|sequences| &sequences.protocol.wiring);
        if wiring.is_some_and(|wiring| wiring.is_decoder && wiring.token_source.is_none())
            && !self.generates()
        {
            return Err(Error::Data(format!(
                "{}: the model's first output has no score for each token, so the data must have the decoder's tokens",
                self.origin()
            )));
        }
        if batch_size.is_some_and(|size| size != self.batch_size()) {
            tracing::warn!("the batch size has no effect, as sequences run one at a time");
        }
        if !callee.sequence.start_tokens.is_empty()
            && wiring.is_some_and(|wiring| !wiring.is_decoder)
        {
            tracing::warn!("--start-token has no effect, as the model has no decoder");
        }
        self.tell_sequences()?;
        self.refuse_harmful_nan(callee)?;
        Ok(self)
    }

    fn find_protocol(
        &mut self,
        callee: &Callee,
        wiring: Wiring,
        model: Caller,
    ) -> Result<Protocol> {
        let conversions = conversions(&self.samples(), callee.floats);
        let has_rows = self.samples().parts.iter().all(|part| part.rows().is_some());
        let layouts = [Layout::Rows, Layout::Sample].into_iter().skip(usize::from(!has_rows));
        let mut failure = None;
        for layout in layouts.take(if self.samples().parts.len() > 1 { 2 } else { 1 }) {
            for rows in [1].into_iter().chain(callee.example_batch_size.filter(|size| *size > 1)) {
                for conversion in &conversions {
                    self.arrange_sequences(layout, *conversion, rows);
                    match (Trial { callee, feed: self, model }).find(&wiring) {
                        Ok(protocol) => return Ok(protocol),
                        Err(Error::Config(fault)) => return Err(Error::Config(fault)),
                        Err(cause) => drop(failure.get_or_insert(cause)),
                    }
                }
            }
        }
        Err(self.explain(
            callee,
            &wiring,
            failure.unwrap_or_else(|| Error::internal("nothing was tried")),
        ))
    }

    fn explain(&self, callee: &Callee, wiring: &Wiring, cause: Error) -> Error {
        let origin = self.origin();
        let state = wiring.arguments_for(Role::State).next();
        let Some((_, Argument { name, ty, .. })) =
            state.or(wiring.arguments_for(Role::Tokens).next())
        else {
            return cause;
        };
        let samples = self.samples();
        let names: Vec<&str> = samples.columns().map(|column| column.name.as_str()).collect();
        let given = match samples.tokens() {
            Some(_) => "which text does not give".to_owned(),
            None => format!("but the tensors are: {}", names.join(", ")),
        };
        let trial = match state {
            Some(_) if !callee.sequence.state.is_empty() => "Trying it as --state says".to_owned(),
            Some(_) => format!(
                "If an output feeds it, say so with --state {name}=OUTPUT:SHAPE. Trying it as state"
            ),
            None => "Trying it as a decoder's tokens".to_owned(),
        };
        Error::Data(format!(
            "{origin}: the model needs `{name}` ({ty}), {given}. {trial} failed: {cause}"
        ))
    }

    fn tell_sequences(&self) -> Result<()> {
        let Some(sequences) = self.steps() else { return Ok(()) };
        let Protocol { wiring, state, .. } = &sequences.protocol;
        let origin = self.origin();
        if let Some(encoder) = &wiring.encoder {
            tracing::info!(
                "{origin}: it goes to `{}`, whose result goes to `{}`",
                encoder.name,
                wiring.method.name
            );
        }
        if !state.slots.is_empty() {
            tracing::info!("{origin}: the model carries a state: {state}");
        }
        if let (Some(rival), Some(slot)) = (sequences.rival_outputs.first(), state.slots.first()) {
            tracing::warn!(
                "`{rival}` has the shape of the state too; if that is the state, say so as in --state {}={rival}",
                slot.name
            );
        }
        if sequences.is_inconsistent {
            tracing::warn!(
                "the model scores a token differently in a step than in a prefill; check how it was exported, and the state that was found"
            );
        }
        if sequences.scores == Some(Scores::LastToken)
            && sequences.protocol.convention.tokens_per_call != Some(1)
        {
            tracing::info!(
                "{origin}: the model scores only the last token of a call, so only those count"
            );
        }
        if wiring.is_stream() {
            tracing::info!("{origin}: its samples are taken as consecutive parts of a stream");
        }
        let DecoderTokens { start, targets, .. } = &sequences.decoder_tokens;
        if wiring.is_decoder && wiring.token_source.is_none() {
            let answers = match targets.is_some()
                || sequences.labelled_answer(self, self.sample_at(0))?.is_some()
            {
                true => "the data's answers",
                false => "what the original model generates",
            };
            tracing::info!(
                "{origin}: the decoder gets {answers}, after the tokens {start:?}; --start-token sets others"
            );
        } else if targets.is_some() {
            tracing::warn!(
                "{origin}: the model has no decoder, so the column of targets is not used"
            );
        }
        Ok(())
    }
}

/// Any vocabulary has these.
fn trial_tokens(count: usize) -> Vec<i64> {
    (0..count as i64).map(|at| (at + 1) % 3).collect()
}

impl Trial<'_> {
    fn inputs(&self, protocol: &Protocol, rows: usize) -> Result<Inputs> {
        protocol.inputs(self.feed, 0, rows, self.model)
    }

    fn find(&self, wiring: &Wiring) -> Result<Protocol> {
        let conventions = |state: &State| Convention::candidates(self.callee, wiring, state);
        let state = State::default();
        let blank = Protocol { wiring: wiring.clone(), convention: conventions(&state)[0], state };
        let inputs = self.inputs(&blank, self.feed.batch_size())?;
        let mut failures = Vec::new();
        for state in first_state::candidates(self.callee, &blank, &inputs) {
            for convention in conventions(&state) {
                let mut protocol = Protocol { state: state.clone(), convention, ..blank.clone() };
                match self.pair(&mut protocol, &inputs) {
                    Ok(()) => return Ok(protocol),
                    Err(Error::Config(fault)) => return Err(Error::Config(fault)),
                    Err(cause) => failures.push((state.starts_absent, cause)),
                }
            }
        }
        // That of the likeliest trial which had shapes says most.
        let failure = failures.into_iter().min_by_key(|(is_absent, _)| *is_absent);
        Err(failure.map_or(Error::Model("its shape is unknown".to_owned()), |(_, cause)| cause))
    }

    /// A first and a second call, and tokens for them.
    fn two_steps(protocol: &Protocol) -> ([Step; 2], Vec<i64>) {
        let size = protocol.convention.tokens_per_call;
        let middle = size.unwrap_or(TRIED_TOKENS);
        let end = middle + size.unwrap_or(1);
        ([Step { from: 0, to: middle }, Step { from: middle, to: end }], trial_tokens(end))
    }

    /// Finds which output feeds each tensor of the state, and how that grows.
    fn pair(&self, protocol: &mut Protocol, inputs: &Inputs) -> Result<()> {
        let specs = &self.callee.sequence.state;
        let ([first, second], ids) = Self::two_steps(protocol);
        let call = |protocol: &Protocol, step, state| {
            let arguments = protocol.arguments(inputs, &ids, step, &state, self.model.device)?;
            (self.model.call)(&protocol.wiring.method.name, arguments)
        };
        let result = call(protocol, first, protocol.state.first(inputs.rows, self.model.device)?)?;
        if !protocol.wiring.roles.contains(&Role::State) {
            // A trace may have the length of its example built in.
            let is_fixed = protocol.convention.tokens_per_call.is_some();
            let longer = Step { from: 0, to: second.to };
            return if is_fixed { Ok(()) } else { call(protocol, longer, Vec::new()).map(drop) };
        }
        if protocol.state.starts_absent {
            protocol.state.slots =
                first_state::from_result(self.callee, &protocol.wiring, &result)?;
        }
        protocol.state.pair_by_shape(&result, specs)?;
        protocol.require_fitting_types(&protocol.state.next(&result)?, self.model.device)?;
        let marked = call(protocol, second, State::marked(&protocol.state.next(&result)?)?)?;
        let keeps_marks = protocol.state.pair_by_marks(&marked, specs)?;
        // A second input that the data lacks by mistake can have the shape of some output too.
        let is_sure = |(_, argument): (usize, &Argument)| {
            sounds_like_state(argument)
                || argument.ty != Type::Tensor
                || specs.iter().any(|spec| spec.root() == argument.name)
        };
        if !keeps_marks && !protocol.wiring.arguments_for(Role::State).all(is_sure) {
            return Err(Error::Model("nothing but its shape says that it is".to_owned()));
        }

        let before = protocol.state.next(&result)?;
        let after = protocol.state.next(&call(protocol, second, protocol.state.next(&result)?)?)?;
        let is_stream = protocol.wiring.is_stream();
        for ((slot, (_, before)), (_, after)) in
            protocol.state.slots.iter_mut().zip(before).zip(after)
        {
            slot.growth = before.size().iter().zip(after.size()).position(|(a, b)| *a != b);
            let is_given =
                specs.iter().any(|spec| spec.first.is_some() && spec.rest_of(&slot.name).is_some());
            // Zeros would be taken for earlier tokens.
            if slot.growth.is_some_and(|axis| slot.first.shape[axis] > 0) && !is_given {
                return Err(Error::Model(format!("`{}` grows, but cannot start empty", slot.name)));
            }
            // Such as the last frames before a convolution, which were tried as none.
            if slot.growth.is_none() && is_stream {
                slot.first.shape = after.size();
            }
        }
        scores_in(protocol, &result).map(drop)
    }

    /// Runs these steps from the start, and gives the last one's scores.
    fn play(&self, protocol: &Protocol, rows: usize, steps: &[Step]) -> Result<tch::Tensor> {
        let inputs = self.inputs(protocol, rows)?;
        let ids = trial_tokens(steps.last().map_or(0, |last| last.to));
        let mut state = protocol.state.first(rows, self.model.device)?;
        let mut scores = Err(Error::internal("a sequence has no steps"));
        for step in steps {
            scores = scores_in(
                protocol,
                &protocol.take_step(&inputs, &ids, *step, &mut state, self.model)?,
            );
        }
        scores
    }

    /// Returns whether the model takes any batch size, and if so, finds the state's axis for that.
    fn allow_batches(&self, protocol: &mut Protocol) -> bool {
        let (steps, _) = Self::two_steps(protocol);
        let steps = &steps[..if protocol.state.slots.is_empty() { 1 } else { 2 }];
        for axis in (0..3).filter(|_| self.feed.batch_size() == 1) {
            protocol.state.batch_axis = Some(axis);
            if self.play(protocol, 2, steps).is_ok() {
                return true;
            }
        }
        protocol.state.batch_axis = None;
        false
    }

    fn finish(&self, protocol: Protocol, targets: Option<Vec<Vec<i64>>>) -> Result<Sequences> {
        let is_stream = protocol.wiring.is_stream();
        let decoder_tokens = DecoderTokens::new(self.callee, self.feed, targets);
        let scores = if is_stream { None } else { self.scores(&protocol, &decoder_tokens.start)? };
        let ([first, _], ids) = Self::two_steps(&protocol);
        let inputs = self.inputs(&protocol, self.feed.batch_size())?;
        let mut state = protocol.state.first(inputs.rows, self.model.device)?;
        let result = protocol.take_step(&inputs, &ids, first, &mut state, self.model)?;
        let is_named = self.callee.sequence.state.iter().any(|spec| spec.output.is_some());
        Ok(Sequences {
            answer_output: answer_in(&protocol, &result)?.0,
            rival_outputs: if is_named { Vec::new() } else { protocol.state.rivals(&result)? },
            is_inconsistent: scores.is_some() && self.is_inconsistent(&protocol)?,
            most_tokens: if is_stream { 1 } else { self.most_tokens(&protocol) },
            scores,
            decoder_tokens,
            protocol,
            teacher: Mutex::new((self.callee.teacher.copy()?, Default::default())),
            scripts: Mutex::default(),
        })
    }

    /// Nothing unless its first output has a score for each token of the vocabulary.
    fn scores(&self, protocol: &Protocol, start: &[i64]) -> Result<Option<Scores>> {
        let rows = self.feed.batch_size();
        let ([first, _], _) = Self::two_steps(protocol);
        let scores = self.play(protocol, rows, &[first])?;
        let Some(&width) = scores.size().last().filter(|_| scores.dim() > 1) else {
            return Ok(None);
        };
        if !self.is_vocabulary(protocol, width) || !scores.is_floating_point() {
            return Ok(None);
        }
        if let Some(id) =
            start.iter().find(|id| protocol.wiring.is_decoder && !(0..width).contains(*id))
        {
            return Err(Error::Config(format!(
                "the start token {id} is not among the model's {width}"
            )));
        }
        let is_each = scores.numel() as i64 == (rows * first.to) as i64 * width;
        Ok(Some(if is_each { Scores::EachToken } else { Scores::LastToken }))
    }

    /// Whether the last token's probabilities differ between a step and a prefill.
    fn is_inconsistent(&self, protocol: &Protocol) -> Result<bool> {
        if protocol.convention.tokens_per_call.is_some() || protocol.state.slots.is_empty() {
            return Ok(false);
        }
        let last = |steps: &[Step]| -> Result<tch::Tensor> {
            let all = self.play(protocol, self.feed.batch_size(), steps)?.f_flatten(0, -2)?;
            Ok(all.f_get(-1)?.f_softmax(0, tch::Kind::Float)?)
        };
        let ([first, second], _) = Self::two_steps(protocol);
        let whole = last(&[Step { from: 0, to: second.to }])?;
        let distance = last(&[first, second])?.f_sub(&whole)?.f_abs()?.f_sum(None)?;
        Ok(distance.f_double_value(&[])? > STEP_TOLERANCE)
    }

    /// A table may have a few rows more or fewer than there are scores.
    fn is_vocabulary(&self, protocol: &Protocol, width: i64) -> bool {
        let tables = self.callee.graph.into_iter().flat_map(|graph| {
            let body = graph.method(&protocol.wiring.method.name).map(|method| method.body);
            let nodes = body.map(|body| graph.nodes_under(body)).unwrap_or_default();
            let embeddings = nodes.into_iter().filter(|id| graph.kind(*id) == Kind::Embedding);
            embeddings.filter_map(|id| graph.shape(graph.node(id).argument("weight")?))
        });
        let known = self.feed.samples().tokens().map(|tokens| tokens.vocabulary as i64);
        let mut sizes = tables.map(|shape| shape[0]).chain(known);
        sizes.any(|size| (size - width).abs() <= size / 20)
    }

    /// The longest sample's length, halved until the model takes it. A buffer may be full before.
    fn most_tokens(&self, protocol: &Protocol) -> usize {
        let size = protocol.convention.tokens_per_call;
        if let Some(size) = size.filter(|_| protocol.state.slots.is_empty()) {
            return size;
        }
        let samples = self.feed.samples();
        let longest = match samples.tokens() {
            Some(tokens) => tokens.samples.iter().map(Vec::len).max(),
            None => samples.columns().filter_map(|c| Some(*c.shape.get(1)? as usize)).max(),
        };
        drop(samples);
        let wanted = match protocol.wiring.is_decoder {
            true => MOST_STEPS,
            false => longest.unwrap_or(1).min(size.map_or(usize::MAX, |size| size * MOST_STEPS)),
        };
        let size = size.unwrap_or(1);
        let mut length = wanted;
        let takes = |length| {
            self.play(protocol, self.feed.batch_size(), &protocol.steps_between(0, length)).is_ok()
        };
        while length > size && !takes(length) {
            length = length.div_ceil(size).next_power_of_two() / 2 * size;
        }
        if length < wanted {
            tracing::info!(
                "{}: sequences are cut to {length} tokens, as the model fails on {wanted}",
                self.feed.origin()
            );
        }
        length
    }
}
