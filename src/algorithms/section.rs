//! An algorithm as a config has set it up.

use super::distillation::Distillation;
use super::{Algorithm, Entry};
use crate::error::{Error, Result};
use serde::Serialize;
use serde_json::Value as Json;
use std::fmt;
use std::sync::Arc;

/// Algorithms run in this order, and within a stage by their names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    RemoveBlocks,
    /// Splits layers, which all later stages can then compress.
    Factorise,
    Prune,
    /// Stores weights in a form that cannot be cut.
    ReplaceWeights,
    Sparsify,
    Cluster,
    Quantize,
    /// Changes no graph.
    Loss,
    /// Acts on the stripped graph.
    Export,
}

impl Stage {
    pub fn rounds(self) -> bool {
        matches!(self, Self::Cluster | Self::Quantize)
    }

    pub fn constrains_weights(self) -> bool {
        matches!(self, Self::ReplaceWeights | Self::Sparsify | Self::Cluster)
    }
}

#[derive(Clone, Serialize)]
pub(crate) struct Section {
    #[serde(rename = "algorithm")]
    pub name: String,
    /// With their defaults filled in.
    #[serde(flatten)]
    options: Json,
    #[serde(skip)]
    pub stage: Stage,
    #[serde(skip)]
    make: Option<Arc<dyn Fn() -> Box<dyn Algorithm> + Send + Sync>>,
    /// An algorithm that may not be listed beside it.
    #[serde(skip)]
    pub replaces: Option<&'static str>,
    /// Whether it has a level that training can raise and lower.
    #[serde(skip)]
    pub has_level: bool,
    #[serde(skip)]
    pub learns_masks: bool,
    /// Whether the export stores its float weights in 16 bits.
    #[serde(skip)]
    pub halves_weights: bool,
    /// A loss against the float model, for training.
    #[serde(skip)]
    pub distillation: Option<Distillation>,
}

impl Section {
    pub fn new(entry: &Entry, stage: Stage, options: &impl Serialize) -> Result<Self> {
        Ok(Self {
            name: entry.name.clone(),
            options: serde_json::to_value(options)
                .map_err(|error| Error::internal(error.to_string()))?,
            stage,
            make: None,
            replaces: None,
            has_level: false,
            learns_masks: false,
            halves_weights: false,
            distillation: None,
        })
    }

    /// `make` is called for each candidate.
    pub fn running<A: Algorithm + 'static>(
        self,
        make: impl Fn() -> A + Send + Sync + 'static,
    ) -> Self {
        Self { make: Some(Arc::new(move || Box::new(make()))), ..self }
    }

    pub fn algorithm(&self) -> Option<Box<dyn Algorithm>> {
        self.make.as_ref().map(|make| make())
    }
}

impl fmt::Debug for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple(&self.name).field(&self.options).finish()
    }
}
