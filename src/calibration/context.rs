//! What a pass over the data needs to know of its run.

use super::{Cache, GraphCache, MemoryBudget};
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::{BlockId, Graph, NodeId, WeightId};
use crate::plan::TrainingLength;
use crate::summary::Reporter;
use crate::targets::Target;
use tch::Device;

pub(crate) struct Context<'a> {
    /// The method to compress.
    pub body: BlockId,
    /// The bodies of an encoder and its decoder, if both get data. Each has its own algorithms.
    pub encoder_and_decoder: Option<[BlockId; 2]>,
    /// As it was written, to say where a fault is.
    pub config: &'a serde_json::Value,
    /// The model before any algorithm changed it.
    pub reference: &'a Graph,
    pub calibration: Option<&'a Feed>,
    /// Inputs of the right shapes, even if they are made up.
    pub example: Option<&'a Feed>,
    /// The output that is scored, if one was chosen.
    pub output: Option<&'a str>,
    pub device: Device,
    pub seed: u64,
    pub training: Option<TrainingLength>,
    /// Some algorithm will make weights sparse, cluster them, or store them in its own way.
    pub constrains_weights: bool,
    /// The config has `repair`.
    pub repairs: bool,
    /// Sensitivity counts the logits of a classifier by their probabilities, as a search needs to weigh
    /// early layers against late ones. Otherwise all count alike.
    pub weighs_classes: bool,
    pub target: &'static dyn Target,
    pub progress: &'a Reporter,
    pub memory: &'a MemoryBudget,
    pub cache: &'a Cache,
    /// The largest batch whose results are small enough to keep several of.
    pub most_samples_per_call: usize,
}

impl Context<'_> {
    /// Whether the layer at this node is for this context's algorithms. An encoder has those whose
    /// weights the decoder does not read, and the decoder has all others.
    pub fn owns(&self, graph: &Graph, node: NodeId, weight: Option<WeightId>) -> bool {
        let Some([encoder, decoder]) = self.encoder_and_decoder else { return true };
        let is_under = |body| match weight {
            Some(weight) => graph.weight_readers_under(weight, body).next().is_some(),
            None => graph.body_of(node) == body,
        };
        (is_under(encoder) && !is_under(decoder)) == (self.body == encoder)
    }

    /// The nodes with weights that it [owns](Self::owns), those of its own method first.
    pub fn weighted_nodes(&self, graph: &Graph) -> Vec<NodeId> {
        let mut nodes = graph.weighted_nodes(self.body);
        nodes.retain(|id| self.owns(graph, *id, graph.layer(*id).map(|layer| layer.weight)));
        nodes
    }

    /// What earlier candidates have measured on `graph` with the calibration data.
    pub fn measured_on(&self, graph: &Graph) -> Result<GraphCache> {
        match self.training {
            // The weights are others at every step.
            Some(_) => Ok(GraphCache::default()),
            None => self.cache.of(graph, self.body),
        }
    }

    pub fn require_example(&self) -> Result<&Feed> {
        self.example.ok_or_else(|| {
            Error::Data(
                "the shapes of the model's inputs are unknown; give --data or --input".to_owned(),
            )
        })
    }

    pub fn require_calibration(&self, purpose: &str, alternative: &str) -> Result<&Feed> {
        self.calibration.ok_or_else(|| {
            Error::Data(format!("{purpose} needs calibration data: give --data, or {alternative}"))
        })
    }
}
