//! A model's layers, and what was decided for each.

use crate::runtime::InsertionPoint;
use serde::Serialize;
use std::collections::HashMap;

/// A model's structure, and what a config would do to it.
#[derive(Clone, Debug, Serialize)]
pub struct Inspection {
    pub(crate) model: String,
    pub(crate) class_name: String,
    pub(crate) signature: String,
    pub(crate) example: Vec<String>,
    pub(crate) file_bytes: u64,
    pub(crate) nodes: usize,
    #[serde(flatten)]
    pub(crate) counts: Counts,
    pub(crate) first_layers: Vec<String>,
    pub(crate) last_layers: Vec<String>,
    #[serde(skip)]
    pub(crate) outline: super::Outline,
    #[serde(flatten)]
    pub(crate) plan: Plan,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Counts {
    pub parameters: i64,
    pub filters: i64,
    /// The share of zeros in the layers' weights.
    pub sparsity: f64,
    /// For one sample; absent without an example input.
    pub flops: Option<i64>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Plan {
    pub layers: Vec<LayerReport>,
    pub quantizers: Vec<QuantizerReport>,
    pub pruning_clusters: Vec<ClusterReport>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct LayerReport {
    pub name: String,
    pub operator: &'static str,
    pub weight_shape: Option<Vec<i64>>,
    pub output_shape: Option<Vec<i64>>,
    pub flops: Option<i64>,
    /// How the weight is stored, such as `float` or `int7`.
    pub stored_as: String,
    pub sparsity: f64,
    /// The operators that read its output, past its BatchNorm.
    pub read_by: Vec<String>,
    /// The operator that runs it in the export.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<String>,
    pub decisions: Vec<Decision>,
    #[serde(flatten)]
    pub change: Option<LayerChange>,
    /// The original's filters that it still has, if it lost any.
    #[serde(skip)]
    pub kept_filters: Option<Vec<i64>>,
}

/// A layer of the export beside the original's. A layer that is new has no original.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct LayerChange {
    /// Of its weight in the file. A shared weight counts for its first layer.
    pub bytes: u64,
    pub original_bytes: Option<u64>,
    pub original_flops: Option<i64>,
    /// Of its output on one sample, with the errors of all layers before it.
    pub snr_db: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Decision {
    pub algorithm: String,
    pub decision: String,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct QuantizerReport {
    pub name: String,
    /// `weight`, `activation`, or `concat` for the scale that a concat's inputs share if they can.
    pub kind: &'static str,
    pub bits: u32,
    pub mode: &'static str,
    pub per_channel: bool,
    pub reason: String,
    /// The values that it can represent, once it is fitted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<[f64; 2]>,
    /// Adjacent quantizers, which meet in a layer or share one, have the same number.
    pub group: usize,
    #[serde(skip)]
    pub points: Vec<InsertionPoint>,
}

/// Layers whose filters can only be pruned together.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct ClusterReport {
    pub layers: Vec<String>,
    pub norms: Vec<String>,
    /// The layers that lose inputs with them.
    pub consumers: Vec<String>,
    pub channels: usize,
    /// Absent while that depends on a ranking across clusters that has not been made.
    pub kept: Option<usize>,
    /// Why it is blocked, if it is.
    pub reason: Option<String>,
}

impl Decision {
    /// Whether the algorithm left the layer alone, wholly or in part.
    pub fn falls_short(&self) -> bool {
        self.decision.starts_with("not ")
            || matches!(
                self.decision.as_str(),
                "left alone" | "weight quantized" | "restored to float"
            )
    }
}

impl LayerReport {
    pub fn has_integer_kernel(&self) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| kernel.starts_with("onednn::q"))
    }
}

impl Plan {
    /// The place in `quantizers` of the one at each point.
    pub fn quantizers_by_point(&self) -> HashMap<InsertionPoint, usize> {
        self.quantizers
            .iter()
            .enumerate()
            .flat_map(|(at, own)| own.points.iter().map(move |point| (*point, at)))
            .collect()
    }

    pub fn layer(&mut self, name: &str) -> Option<&mut LayerReport> {
        self.layers.iter_mut().find(|report| report.name == name)
    }

    pub fn decide(&mut self, layer: &str, decision: Decision) {
        if let Some(report) = self.layer(layer) {
            report.decisions.push(decision);
        }
    }
}
