//! Runs the phases, from a loaded model to a verified file.

mod attempt;
mod builder;
mod finish;
mod start;
#[cfg(test)]
mod tests;
mod training;

pub use builder::SessionBuilder;
pub use finish::Compressed;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::prepared::Prepared;
use crate::rewrite::Metadata;
use crate::summary::SearchReport;
use crate::training::{Mode, Trainee};
use std::borrow::Borrow;
use std::fmt;
use tch::{IValue, Tensor};

/// A model that is being compressed. Its calls simulate the result, with autograd.
pub struct Session {
    trainee: Trainee,
    metadata: Metadata,
    search: Option<SearchReport>,
}

impl Session {
    /// Starts to set up a session that compresses `model` as `config` says.
    pub fn builder<'a>(model: &'a Model, config: &Config) -> SessionBuilder<'a> {
        SessionBuilder::new(model, config)
    }

    /// The [metadata](SessionBuilder::metadata) of the nodes that the transforms have left.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Calls a model that takes tensors and returns one.
    pub fn forward_ts<T: Borrow<Tensor>>(&mut self, inputs: &[T], mode: Mode) -> Result<Tensor> {
        let inputs: Vec<IValue> =
            inputs.iter().map(|input| input.borrow().shallow_clone().into()).collect();
        match self.forward_is(&inputs, mode)? {
            IValue::Tensor(output) => Ok(output),
            _ => Err(Error::Model(
                "the model does not return one tensor; use `forward_is`".to_owned(),
            )),
        }
    }

    /// Calls the model. Arguments left out take their defaults.
    pub fn forward_is(&mut self, inputs: &[IValue], mode: Mode) -> Result<IValue> {
        let Prepared { method, device, .. } = &self.trainee.candidate.prepared;
        let arguments =
            method.signature.bind(inputs, &|tensor| Ok(tensor.f_to_device(*device)?))?;
        self.trainee.forward(arguments, mode)?.to_ivalue()
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let candidate = &self.trainee.candidate;
        f.debug_struct("Session")
            .field("model", &candidate.prepared.name)
            .field("export", &candidate.settings.target.name())
            .finish_non_exhaustive()
    }
}
