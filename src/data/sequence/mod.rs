//! Models that are called again and again: those that generate with a cache, encoder-decoder
//! models, and streaming models with a recurrent state.
//!
//! A sample is then a sequence of calls, and a [`Batch`] is one [`Step`] of it. `roles` says what
//! each argument is for, `discovery` finds the `state` and the `convention` by trying, `script` gives
//! a sample's tokens, `schedule` cuts them into steps, and `calls` makes those.

mod calls;
mod convention;
mod discovery;
mod first_state;
mod roles;
mod schedule;
mod script;
mod state;

pub(crate) use calls::{Caller, Carried};
pub(super) use roles::{Given, Wiring};
pub(crate) use roles::{decoder_method, encoder_of, has_state_argument};

use super::feed::{Batch, Calls, Feed, Sequencing, Step};
use super::state_spec::StateSpec;
use crate::error::Result;
use crate::libtorch::{Module, Signature, Value};
use convention::Convention;
use script::{DecoderTokens, Script};
use state::State;
use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tch::{Device, Tensor};

/// How a model is taken through a sequence.
#[derive(Clone)]
struct Protocol {
    wiring: Wiring,
    state: State,
    convention: Convention,
}

pub(super) struct Sequences {
    protocol: Protocol,
    /// The longest sequence that the model takes.
    most_tokens: usize,
    scores: Option<Scores>,
    answer_output: String,
    /// Outputs that could feed the state as well as those that do.
    rival_outputs: Vec<String>,
    is_inconsistent: bool,
    decoder_tokens: DecoderTokens,
    /// The original model, whose state a call gets unless another model carries its own.
    teacher: Mutex<(Module, Carried)>,
    /// By the sample's number, as they are first needed.
    scripts: Mutex<HashMap<usize, Arc<Script>>>,
}

/// For which of a call's tokens a model scores the next one.
#[derive(Clone, Copy, PartialEq)]
enum Scores {
    EachToken,
    LastToken,
}

impl Sequencing for Sequences {
    fn is_stream(&self) -> bool {
        self.protocol.wiring.is_stream()
    }

    fn generates(&self) -> bool {
        self.scores.is_some()
    }

    fn signature(&self, feed: &Feed) -> &Signature {
        let wiring = &self.protocol.wiring;
        wiring.encoder.as_ref().filter(|_| feed.serves_encoder).unwrap_or(&wiring.method)
    }

    fn batches(&self, feed: &Feed, purpose: Calls) -> Vec<Batch> {
        match purpose {
            Calls::Calibrated(samples) => self.calibration_batches(feed, samples),
            Calls::Scored => self.scored_batches(feed),
        }
    }

    fn example_step(&self, feed: &Feed, position: usize) -> Step {
        self.first_step(feed, position)
    }

    fn trained_on(&self, feed: &Feed, position: usize) -> Batch {
        self.training_batch(feed, position)
    }

    fn call(&self, feed: &Feed, batch: Batch, device: Device) -> Result<Vec<Value>> {
        self.arguments(feed, batch, device)
    }

    fn labels(&self, feed: &Feed, batch: Batch) -> Result<Option<Tensor>> {
        self.labels_of(feed, batch)
    }
}

impl Feed {
    /// The dotted name of the first output that is no state.
    pub fn answer_output(&self) -> Option<&str> {
        self.steps().map(|sequences| sequences.answer_output.as_str())
    }

    /// Whether the model scores a token differently in a step than in a prefill.
    pub fn has_inconsistent_steps(&self) -> bool {
        self.steps().is_some_and(|sequences| sequences.is_inconsistent)
    }

    /// Whether its calls are steps, with a state that goes from each to the next.
    pub fn has_state(&self) -> bool {
        self.steps().is_some_and(|sequences| !sequences.protocol.state.slots.is_empty())
    }

    /// Whether the output of this dotted name only goes back into the model.
    pub fn is_state(&self, output: &str) -> bool {
        self.steps().is_some_and(|sequences| {
            sequences.protocol.state.is_output(output) && output != sequences.answer_output
        })
    }

    /// The method that runs once before the steps, if there is one, and a feed of its calls.
    pub fn encoder(&self) -> Option<(&str, Self)> {
        let encoder = self.steps()?.protocol.wiring.encoder.as_ref()?;
        let mut feed = self.clone();
        feed.serves_encoder = true;
        Some((&encoder.name, feed))
    }

    fn steps(&self) -> Option<&Sequences> {
        let sequences: &dyn Any = self.sequences.as_deref().filter(|_| !self.serves_encoder)?;
        sequences.downcast_ref()
    }
}
