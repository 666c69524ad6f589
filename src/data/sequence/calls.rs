//! Makes the call for one step, and takes a model through the steps before it.

use super::roles::{Role, is_tensor};
use super::state::{Named, argument_from};
use super::{Protocol, Sequences, Step};
use crate::data::{Batch, Feed};
use crate::error::{Error, Result};
use crate::libtorch::{Module, Type, Value};
use crate::weights::fresh_copy;
use std::sync::PoisonError;
use tch::Device;

/// A model, whatever runs it.
#[derive(Clone, Copy)]
pub(crate) struct Caller<'a> {
    /// Calls the method of this name.
    pub call: &'a dyn Fn(&str, Vec<Value>) -> Result<Value>,
    /// Where the arguments must be.
    pub device: Device,
}

/// What a sample gives all calls of its sequence. In a stream, each step has its own.
pub(super) struct Inputs {
    pub rows: usize,
    /// For [`Wiring::data`](super::Wiring).
    pub data: Vec<Value>,
    pub encoded: Option<Value>,
}

/// Where one model is in a sequence, so that its next step need not start over.
#[derive(Default)]
pub(crate) struct Carried(Option<Paused>);

struct Paused {
    sample: usize,
    /// Where the next step starts.
    next: usize,
    inputs: Inputs,
    state: Named,
}

impl Protocol {
    /// Reads `rows` copies of the sample at `position`, and runs any encoder on them.
    pub(super) fn inputs(
        &self,
        feed: &Feed,
        position: usize,
        rows: usize,
        model: Caller,
    ) -> Result<Inputs> {
        let read = || feed.samples().call(&vec![feed.sample_at(position); rows], model.device);
        let encoded = self.wiring.encoder.as_ref().map(|encoder| {
            let arguments = read()?.into_iter().take(encoder.arguments.len()).collect();
            (model.call)(&encoder.name, arguments)
        });
        Ok(Inputs { rows, encoded: encoded.transpose()?, data: read()? })
    }

    /// For this `step` of the tokens `ids`.
    pub(super) fn arguments(
        &self,
        inputs: &Inputs,
        ids: &[i64],
        step: Step,
        state: &Named,
        device: Device,
    ) -> Result<Vec<Value>> {
        let encoded = || inputs.encoded.clone().ok_or_else(|| Error::internal("no encoder ran"));
        let arguments = self.wiring.method.arguments.iter().zip(&self.wiring.roles);
        let values = arguments.map(|(argument, role)| match *role {
            Role::Data(at) => on(&inputs.data[at], device),
            Role::Encoded(None) => on(&encoded()?, device),
            Role::Encoded(Some(item)) => on(&encoded()?.items()?[item], device),
            Role::State => argument_from(argument, state, device),
            role => self.convention.argument((role, &argument.ty), ids, step, inputs.rows, device),
        });
        values.collect()
    }

    /// An output that a user names may not make up its argument, which would then stay absent.
    pub(super) fn require_fitting_types(&self, state: &Named, device: Device) -> Result<()> {
        for (_, argument) in self.wiring.arguments_for(Role::State) {
            let own =
                state.iter().filter(|(name, _)| name.split('.').next() == Some(&argument.name));
            let placed = argument_from(argument, state, device).and_then(|value| value.tensors(""));
            // A tensor would pass for a list of one.
            let is_bare = state.iter().any(|(name, _)| *name == argument.name);
            if is_bare && !is_tensor(&argument.ty)
                || placed.is_ok_and(|placed| placed.len() != own.count())
            {
                let (name, ty) = (&argument.name, &argument.ty);
                return Err(Error::Model(format!(
                    "the output that is to feed `{name}` is no {ty}"
                )));
            }
        }
        Ok(())
    }

    /// Returns the call's result, and leaves the `state` after it.
    pub(super) fn take_step(
        &self,
        inputs: &Inputs,
        ids: &[i64],
        step: Step,
        state: &mut Named,
        model: Caller,
    ) -> Result<Value> {
        let arguments = self.arguments(inputs, ids, step, state, model.device)?;
        let result = (model.call)(&self.wiring.method.name, arguments)?;
        *state = self.state.next(&result)?;
        Ok(result)
    }

    /// The calls that lead from one place in a sequence to another.
    pub(super) fn steps_between(&self, from: usize, to: usize) -> Vec<Step> {
        let size = match self.convention.tokens_per_call {
            _ if self.wiring.is_stream() => 1,
            Some(size) => size,
            None if from == 0 => to.max(1),
            None => 1,
        };
        (from..to).step_by(size).map(|from| Step { from, to: from + size }).collect()
    }
}

/// The same value, with its tensors on `device`.
fn on(value: &Value, device: Device) -> Result<Value> {
    if value.tensors("")?.iter().all(|(_, tensor)| tensor.device() == device) {
        return Ok(value.clone());
    }
    match value.ty()? {
        Type::Tensor => Ok((&fresh_copy(&value.tensor()?, device)?).into()),
        ty => {
            let items = value.items()?.into_iter().map(|item| on(&item, device));
            Value::container(&ty, items.collect::<Result<_>>()?)
        }
    }
}

impl Sequences {
    /// Takes `model` to just before this step.
    fn catch_up<'a>(
        &self,
        feed: &Feed,
        batch: Batch,
        ids: &[i64],
        model: Caller,
        carried: &'a mut Carried,
    ) -> Result<&'a mut Paused> {
        let protocol = &self.protocol;
        let sample = feed.sample_at(batch.start);
        let is_on_the_way = |paused: &Paused| {
            (paused.sample, paused.inputs.rows) == (sample, batch.size)
                && paused.next <= batch.step.from
        };
        let mut paused = match carried.0.take().filter(is_on_the_way) {
            Some(paused) => paused,
            None => Paused {
                sample,
                next: 0,
                inputs: protocol.inputs(feed, batch.start, batch.size, model)?,
                state: protocol.state.first(batch.size, model.device)?,
            },
        };
        let before = protocol.steps_between(paused.next, batch.step.from);
        for step in before.into_iter().chain([batch.step]) {
            if protocol.wiring.is_stream() {
                paused.inputs =
                    protocol.inputs(feed, batch.start + step.from, batch.size, model)?;
            }
            if step != batch.step {
                protocol.take_step(&paused.inputs, ids, step, &mut paused.state, model)?;
            }
        }
        paused.next = batch.step.from;
        Ok(carried.0.insert(paused))
    }

    /// Lets `work` use the original model, and what that carries.
    pub(super) fn with_teacher<T>(
        &self,
        work: impl FnOnce(Caller, &mut Carried) -> Result<T>,
    ) -> Result<T> {
        let (module, carried) = &mut *self.teacher.lock().unwrap_or_else(PoisonError::into_inner);
        with_module(module, |model| work(model, carried))
    }

    /// The arguments of a call, with the state that the original model has by then.
    pub(super) fn arguments(
        &self,
        feed: &Feed,
        batch: Batch,
        device: Device,
    ) -> Result<Vec<Value>> {
        if let Some(encoder) = self.protocol.wiring.encoder.as_ref().filter(|_| feed.serves_encoder)
        {
            let all =
                feed.samples().call(&vec![feed.sample_at(batch.start); batch.size], device)?;
            return Ok(all.into_iter().take(encoder.arguments.len()).collect());
        }
        let script = self.script(feed, batch.start)?;
        self.with_teacher(|model, carried| {
            let Paused { inputs, state, .. } =
                self.catch_up(feed, batch, &script.ids, model, carried)?;
            self.protocol.arguments(inputs, &script.ids, batch.step, state, device)
        })
    }
}

pub(super) fn with_module<T>(module: &Module, work: impl FnOnce(Caller) -> T) -> T {
    let call = |method: &str, arguments| tch::no_grad(|| module.call(method, arguments));
    work(Caller { call: &call, device: module.device })
}

impl Feed {
    /// What `model` gives for this batch of calls of `method`. In a sequence it runs on its own state,
    /// so that its errors add up as they would in use.
    pub fn run(
        &self,
        method: &str,
        batch: Batch,
        model: Caller,
        carried: &mut Carried,
    ) -> Result<Value> {
        let Some(sequences) = self.steps() else {
            let arguments = self.call_on(batch, model.device)?;
            return (model.call)(method, arguments).map_err(|cause| self.misfit(batch, &cause));
        };
        let script = sequences.script(self, batch.start)?;
        let mut run = || {
            let paused = sequences.catch_up(self, batch, &script.ids, model, carried)?;
            let Paused { inputs, state, next, .. } = paused;
            let result =
                sequences.protocol.take_step(inputs, &script.ids, batch.step, state, model)?;
            *next = batch.step.to;
            Ok(result)
        };
        run().map_err(|cause| self.misfit(batch, &cause))
    }
}
