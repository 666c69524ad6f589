//! The tensors that go from one call's result to the next call's arguments.

use super::StateSpec;
use crate::data::InputSpec;
use crate::data::binding::Binding;
use crate::data::column::{Column, is_float};
use crate::error::{Error, Result};
use crate::libtorch::{Argument, Type, Value};
use crate::weights::fresh_copy;
use indexmap::IndexMap;
use std::fmt;
use tch::{Device, Tensor};

/// Tensors by their dotted names.
pub(super) type Named = Vec<(String, Tensor)>;

#[derive(Clone, Default)]
pub(super) struct State {
    pub slots: Vec<Slot>,
    /// The first call gets `None` or an empty list, and no zeros.
    pub starts_absent: bool,
    /// The first axis that may be the batch's, in each tensor.
    pub batch_axis: Option<usize>,
}

/// One tensor of the state.
#[derive(Clone)]
pub(super) struct Slot {
    /// Its dotted name among the arguments.
    pub name: String,
    /// The first call gets zeros of this shape and type.
    pub first: InputSpec,
    /// The dotted name of the output that feeds it, once that is known.
    pub output: Option<String>,
    /// The axis along which it grows.
    pub growth: Option<usize>,
}

impl Slot {
    pub fn new(name: String, first: InputSpec) -> Self {
        Self { name, first, output: None, growth: None }
    }

    /// Whether `output` could be this tensor after a call.
    fn could_become(&self, output: &Tensor) -> bool {
        let sizes = self.first.shape.iter().zip(output.size());
        output.dim() == self.first.shape.len()
            && output.f_kind().is_ok_and(|kind| kind == self.first.kind)
            && sizes.into_iter().all(|(before, after)| *before == 0 || *before == after)
    }
}

impl State {
    pub fn is_output(&self, name: &str) -> bool {
        self.slots.iter().any(|slot| slot.output.as_deref() == Some(name))
    }

    pub fn first(&self, rows: usize, device: Device) -> Result<Named> {
        let zeros = |slot: &Slot| {
            let mut shape = slot.first.shape.clone();
            let mut sizes = shape.iter_mut().skip(self.batch_axis.unwrap_or(usize::MAX));
            sizes.find(|size| **size == 1).into_iter().for_each(|size| *size = rows as i64);
            Ok((slot.name.clone(), Tensor::f_zeros(shape, (slot.first.kind, device))?))
        };
        self.slots.iter().filter(|_| !self.starts_absent).map(zeros).collect()
    }

    pub fn next(&self, result: &Value) -> Result<Named> {
        let outputs: IndexMap<String, Tensor> = result.tensors("output")?.into_iter().collect();
        let take = |slot: &Slot| match slot.output.as_ref().and_then(|name| outputs.get(name)) {
            Some(tensor) => Ok((slot.name.clone(), tensor.f_detach()?)),
            None => Err(Error::Model(format!("no output feeds `{}`", slot.name))),
        };
        self.slots.iter().map(take).collect()
    }

    /// Gives each slot the output that `specs` name, or else one of its shape, in their order. The
    /// first output is the model's answer, and is taken only if it is named.
    pub fn pair_by_shape(&mut self, result: &Value, specs: &[StateSpec]) -> Result<()> {
        for slot in self.slots.iter_mut().filter(|slot| slot.output.is_none()) {
            slot.output = named_output(specs, &slot.name);
        }
        let mut free = result.tensors("output")?;
        let names =
            free.iter().map(|(name, _)| name.as_str()).take(8).collect::<Vec<_>>().join(", ");
        let is_missing = |name: &&String| free.iter().all(|(known, _)| known != *name);
        if let Some(name) = self.slots.iter().flat_map(|slot| &slot.output).find(is_missing) {
            return Err(Error::Config(format!(
                "--state: the model has no output `{name}`; its first ones are: {names}"
            )));
        }
        free.drain(..free.len().min(1));
        free.retain(|(name, _)| !self.is_output(name));
        // From the last, as a model returns its state after any other outputs.
        for slot in self.slots.iter_mut().rev().filter(|slot| slot.output.is_none()) {
            let at = free.iter().rposition(|(_, output)| slot.could_become(output));
            let missing = || Error::Model(format!("no output has the shape of `{}`", slot.name));
            slot.output = Some(free.remove(at.ok_or_else(missing)?).0);
        }
        Ok(())
    }

    /// The outputs that feed nothing, and differ from one of their shape that does. Where a tensor
    /// grows, its values have shown which output it is.
    pub fn rivals(&self, result: &Value) -> Result<Vec<String>> {
        let taken = self.next(result)?;
        let mut rivals = Vec::new();
        for (name, output) in
            result.tensors("output")?.into_iter().filter(|(name, _)| !self.is_output(name))
        {
            let fits = self
                .slots
                .iter()
                .any(|slot| slot.growth.is_none() && slot.first.shape == output.size());
            let is_same = |(_, state): &(String, Tensor)| state.f_equal(&output).unwrap_or(false);
            rivals.extend((fits && !taken.iter().any(is_same)).then_some(name));
        }
        Ok(rivals)
    }

    /// Tensors like those of `state`, each filled with a number of its own.
    pub fn marked(state: &Named) -> Result<Named> {
        let mark = |(at, (name, tensor)): (usize, &(String, Tensor))| {
            let marked = match is_float(tensor.f_kind()?) {
                true => tensor.f_full_like(marker(at))?,
                false => tensor.shallow_clone(),
            };
            Ok((name.clone(), marked))
        };
        state.iter().enumerate().map(mark).collect()
    }

    /// A cache keeps what it was given. So `result`, of a call on a [marked](Self::marked) state,
    /// tells apart outputs of one shape. Returns whether each slot's mark came back.
    pub fn pair_by_marks(&mut self, result: &Value, specs: &[StateSpec]) -> Result<bool> {
        let outputs = result.tensors("output")?;
        let mut keepers = Vec::new();
        for (at, slot) in self.slots.iter().enumerate() {
            let mut found = Vec::new();
            for (name, output) in outputs.iter().filter(|(_, output)| slot.could_become(output)) {
                // A 16-bit value can equal a mark by chance, but not several do.
                let count = output.f_eq(marker(at))?.f_sum(None)?.f_int64_value(&[])?;
                found.extend((count > 3).then_some(name.clone()));
            }
            keepers.push(if found.len() == 1 { found.pop() } else { None });
        }
        let are_all_kept = keepers.iter().all(Option::is_some);
        if keepers.iter().any(Option::is_some) {
            for (slot, keeper) in self.slots.iter_mut().zip(keepers) {
                slot.output = named_output(specs, &slot.name).or(keeper);
            }
            self.pair_by_shape(result, specs)?;
        }
        Ok(are_all_kept)
    }
}

/// Small, so that it does no harm as a key or a value, and exact in `float16`.
fn marker(slot: usize) -> f64 {
    (1025 + slot) as f64 / 8192.0
}

fn named_output(specs: &[StateSpec], slot: &str) -> Option<String> {
    specs.iter().find_map(|spec| Some(format!("{}{}", spec.output.as_ref()?, spec.rest_of(slot)?)))
}

/// The argument with copies of its tensors among `state`, as a model may write to them.
pub(super) fn argument_from(argument: &Argument, state: &Named, device: Device) -> Result<Value> {
    let column =
        |(name, tensor): &(String, Tensor)| Column::in_memory(name.clone(), tensor.shallow_clone());
    let columns: Vec<Column> = state.iter().map(column).collect::<Result<_>>()?;
    match (Binding::find(&argument.name, &argument.ty, &columns), &argument.ty) {
        (Some(binding), _) => binding.value(&|at| fresh_copy(&state[at].1, device)),
        (None, Type::Optional(_)) => Ok(Value::none()),
        (None, Type::List(_) | Type::Dict(..)) => Value::container(&argument.ty, Vec::new()),
        (None, _) => Err(Error::Model(format!("the shape of `{}` is unknown", argument.name))),
    }
}

/// One clause for each argument, or for the first and the last of many.
impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let alike = self.slots.chunk_by(|a, b| (&a.first, a.growth) == (&b.first, b.growth));
        let clause = |slots: &[Slot]| {
            let link = |slot: &Slot| {
                format!("`{}` feeds `{}`", slot.output.as_deref().unwrap_or_default(), slot.name)
            };
            let links = match slots {
                [first, .., last] if slots.len() > 4 => {
                    format!("{}, and so on until {}", link(first), link(last))
                }
                _ => slots.iter().map(link).collect::<Vec<_>>().join(", "),
            };
            let first = match self.starts_absent {
                true => "absent at first".to_owned(),
                false => format!("zeros of {} at first", slots[0].first),
            };
            match slots[0].growth {
                Some(axis) => format!("{links} ({first}, growing along axis {axis})"),
                None => format!("{links} ({first}, of fixed size)"),
            }
        };
        let mut clauses: Vec<String> = alike.map(clause).collect();
        if clauses.len() > 4 {
            clauses.splice(2..clauses.len() - 1, ["and so on".to_owned()]);
        }
        f.write_str(&clauses.join("; "))
    }
}
