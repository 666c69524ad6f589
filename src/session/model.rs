//! A model file, loaded.

use crate::data::{Dataset, Feed};
use crate::error::{Error, Result};
use crate::export::{self, Export};
use crate::graph::Graph;
use crate::import;
use crate::libtorch::{Module, Signature, require_device};
use std::fmt;
use std::path::{Path, PathBuf};
use tch::Device;

/// A TorchScript model. Compressing it never changes it.
pub struct Model {
    pub(super) module: Module,
    /// Why the model cannot be compressed, if so; it can still be scored and timed.
    graph: Result<Graph, String>,
    pub(super) path: PathBuf,
    pub(super) name: String,
    pub(super) file_bytes: u64,
    method: String,
    pub(super) device: Device,
}

impl Model {
    /// Loads a TorchScript file onto `device`, where calibration and scoring will run.
    pub fn load(path: impl AsRef<Path>, device: Device) -> Result<Self> {
        let path = path.as_ref();
        require_device(device)?;
        let mut module = import::load_module(path, device)?;
        let mut graph = import::read_graph(&module, device);
        if let Ok(graph) = &mut graph
            && import::switch_to_eval(graph)?
        {
            tracing::warn!(
                "{} was saved in training mode, and is switched to eval mode",
                path.display()
            );
            module =
                Module::from_archive(&export::build(graph, Export::Portable)?.archive, device)?;
        }
        Ok(Self {
            module,
            graph: graph.map_err(|error| error.to_string()),
            path: std::path::absolute(path).map_err(|error| Error::file(path, error))?,
            name: path.display().to_string(),
            file_bytes: path.metadata().map_err(|error| Error::file(path, error))?.len(),
            method: "forward".to_owned(),
            device,
        })
    }

    /// Chooses the method that data goes to, instead of `forward`.
    pub fn with_method(self, name: &str) -> Result<Self> {
        let model = Self { method: name.to_owned(), ..self };
        model.signature()?;
        Ok(model)
    }

    pub(super) fn graph(&self) -> Result<&Graph> {
        self.graph.as_ref().map_err(|cause| Error::Model(format!("{}: {cause}", self.name)))
    }

    pub(super) fn signature(&self) -> Result<&Signature> {
        let all = &self.module.signatures;
        all.iter().find(|signature| signature.name == self.method).ok_or_else(|| {
            let known: Vec<&str> = all.iter().map(|signature| signature.name.as_str()).collect();
            let (Self { name, method, .. }, known) = (self, known.join(", "));
            Error::Model(format!(
                "{name} has no method `{method}`; choose with --method from: {known}"
            ))
        })
    }

    pub(super) fn feed(&self, dataset: Dataset, batch_size: Option<usize>) -> Result<Feed> {
        Feed::new(dataset, &self.module, self.signature()?, self.device, batch_size)
    }

    /// Made-up inputs of the first likely shape on which the model runs.
    pub(super) fn guess_feed(&self) -> Result<Feed> {
        let mut graph = self.graph()?.clone();
        import::normalize(&mut graph)?;
        for specs in import::likely_inputs(&graph, graph.method(&self.signature()?.name)?) {
            if let Ok(feed) =
                Dataset::from_specs(&specs).and_then(|example| self.feed(example, None))
            {
                let shapes: Vec<String> = specs.iter().map(ToString::to_string).collect();
                tracing::info!(
                    "no input was given, so {} is assumed; --input sets another",
                    shapes.join(", ")
                );
                return Ok(feed);
            }
        }
        Err(Error::Data(format!(
            "{}: the shapes of its inputs are unknown; give --data or --input",
            self.name
        )))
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
