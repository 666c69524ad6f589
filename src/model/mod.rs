//! A model file, loaded.

mod inputs;
mod media;

pub(crate) use inputs::FeedOptions;

use crate::data::{SequenceOptions, StateSpec, decoder_method};
use crate::error::{Error, Result, suggestion};
use crate::export::{self};
use crate::graph::Graph;
use crate::import;
use crate::import::ModelFile;
use crate::libtorch::{Argument, Literal, Module, Signature, Value, require_device};
use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use tch::{Device, IValue};

pub(crate) const FORWARD: &str = "forward";

/// A TorchScript or `torch.export` model. Compressing it never changes it.
pub struct Model {
    pub(crate) module: Module,
    /// Why the model cannot be compressed, if so; it can still be scored and timed.
    graph: Result<Graph, String>,
    pub(crate) path: PathBuf,
    pub(crate) name: String,
    pub(crate) file_bytes: u64,
    method: String,
    /// Values for the arguments that data does not give.
    arguments: HashMap<String, Literal>,
    sequence: SequenceOptions,
    pub(crate) device: Device,
}

impl Model {
    /// Loads a TorchScript or `.pt2` file onto `device`, where calibration and scoring will run.
    pub fn load(path: impl AsRef<Path>, device: Device) -> Result<Self> {
        let path = path.as_ref();
        require_device(device)?;
        let (module, mut graph) = match import::open(path, device)? {
            ModelFile::TorchScript(module, graph) => (Some(module), graph),
            ModelFile::Exported(graph) => (None, Ok(graph)),
        };
        let may_train = module.as_ref().is_none_or(|module| module.was_training);
        let mut is_switched = false;
        graph = graph.and_then(|mut graph| {
            is_switched = import::prepare(&mut graph, device, may_train)?;
            Ok(graph)
        });
        if is_switched || may_train && module.is_some() {
            tracing::warn!(
                "{} was saved in training mode, and is switched to eval mode",
                path.display()
            );
        }
        // The graph stands in for code that cannot run as it is.
        let mut module = match (module, &graph) {
            (Some(module), _) if !module.embedded_graph.is_empty() => module,
            (Some(module), Ok(graph)) if !is_switched && !graph.names_other_device(device) => {
                module
            }
            (_, Ok(graph)) => {
                export::runnable(graph, device).map_err(|cause| Error::file(path, cause))?
            }
            (module, Err(cause)) => module.ok_or_else(|| Error::file(path, cause))?,
        };
        if graph.as_ref().is_ok_and(Graph::has_state) {
            module.mark_stateful();
        }
        let has_forward = module.signatures.iter().any(|method| method.name == FORWARD);
        let decoder = decoder_method(&module.signatures).filter(|_| !has_forward);
        let method = decoder.map_or(FORWARD, |decoder| &decoder.name).to_owned();
        Ok(Self {
            module,
            sequence: SequenceOptions::default(),
            arguments: HashMap::new(),
            graph: graph.map_err(|error| error.to_string()),
            path: std::path::absolute(path).map_err(|error| Error::file(path, error))?,
            name: path.display().to_string(),
            file_bytes: path.metadata().map_err(|error| Error::file(path, error))?.len(),
            method,
            device,
        })
    }

    /// Chooses the method that data goes to, instead of `forward`. A model without one that has methods
    /// to encode and to decode goes by the latter.
    pub fn with_method(self, name: &str) -> Result<Self> {
        let model = Self { method: name.to_owned(), ..self };
        model.signature()?;
        Ok(model)
    }

    /// Gives an argument of that method which is no tensor, for every call that data makes.
    pub fn with_argument(mut self, name: &str, value: impl Into<IValue>) -> Result<Self> {
        let argument = self.argument(name)?;
        let value =
            Value::from_ivalue(&value.into(), &argument.ty, &|tensor| Ok(tensor.shallow_clone()));
        let literal = value.and_then(|value| Literal::from_value(&value)).ok().flatten();
        let misfit = || {
            Error::Config(format!(
                "the value for `{name}` must be of type {}, and hold no tensor",
                argument.ty
            ))
        };
        let literal = literal.ok_or_else(misfit)?;
        self.arguments.insert(name.to_owned(), literal);
        Ok(self)
    }

    /// Says that an argument is state, which an output of the call before feeds, for a model where
    /// that is not found. It is written `ARGUMENT[=OUTPUT][:SHAPE]`, such as `past=1:1x3x0x64`. The
    /// shape is that of each of its tensors at the first call, for one sample.
    pub fn with_state(mut self, spec: &str) -> Result<Self> {
        let spec: StateSpec = spec.parse()?;
        if !self.argument(spec.root())?.ty.holds_tensors() {
            return Err(Error::Config(format!(
                "`{}` holds no tensor, so it is no state",
                spec.root()
            )));
        }
        self.sequence.state.push(spec);
        Ok(self)
    }

    /// The tokens that a decoder's answers start with. By default they are those that the model's
    /// file names, or else the tokenizer's padding.
    pub fn with_start_tokens(mut self, ids: &[i64]) -> Self {
        self.sequence.start_tokens = ids.to_vec();
        self
    }

    fn argument(&self, name: &str) -> Result<&Argument> {
        let Signature { name: method, arguments, .. } = self.signature()?;
        arguments.iter().find(|argument| argument.name == name).ok_or_else(|| {
            let hint = suggestion(name, arguments.iter().map(|argument| argument.name.as_str()));
            Error::Config(format!("`{method}` has no argument `{name}`{hint}"))
        })
    }

    /// Leaves a method out of what is exported.
    pub fn without_method(mut self, name: &str) -> Result<Self> {
        if name == self.method {
            return Err(Error::Config(format!(
                "`{name}` is the method that data goes to, and cannot be dropped"
            )));
        }
        self.graph()?.method(name)?;
        self.graph.iter_mut().for_each(|graph| graph.remove_method(name));
        Ok(self)
    }

    /// Lifts the checks of sizes that came from a `.pt2`: its fixed axes, ranges and guards. At other
    /// sizes the model then does what it did for the example, which is right only if no size was
    /// built into it.
    pub fn with_any_size(mut self) -> Result<Self> {
        if let Some(graph) = self.graph.as_mut().ok().filter(|graph| graph.has_size_checks()) {
            graph.lift_size_checks()?;
            self.module.set_attribute(export::CHECKS_SIZES, false.into())?;
        }
        Ok(self)
    }

    pub(crate) fn graph(&self) -> Result<&Graph> {
        self.graph.as_ref().map_err(|cause| Error::Model(format!("{}: {cause}", self.name)))
    }

    pub(crate) fn signature(&self) -> Result<&Signature> {
        let all = &self.module.signatures;
        all.iter().find(|signature| signature.name == self.method).ok_or_else(|| {
            let known: Vec<&str> = all.iter().map(|signature| signature.name.as_str()).collect();
            let Self { name, method, .. } = self;
            let known = known.join(", ");
            Error::Model(format!(
                "{name} has no method `{method}`; choose with --method from: {known}"
            ))
        })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model")
            .field("name", &self.name)
            .field("method", &self.method)
            .finish_non_exhaustive()
    }
}
