//! A model's layers, and what was decided for each.

use super::{Reason, StoredAs, Treatment};
use crate::runtime::InsertionPoint;
use serde::Serialize;
use std::collections::HashMap;

#[derive(Clone, Debug, Default, Serialize)]
pub(crate) struct Plan {
    pub layers: Vec<LayerReport>,
    pub quantizers: Vec<QuantizerReport>,
    pub pruning_clusters: Vec<ClusterReport>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub residual_blocks: Vec<BlockReport>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct LayerReport {
    pub name: String,
    pub operator: &'static str,
    pub weight_shape: Option<Vec<i64>>,
    pub output_shape: Option<Vec<i64>>,
    pub flops: Option<i64>,
    pub stored_as: StoredAs,
    pub sparsity: f64,
    /// The operators that read its output, past its BatchNorm.
    pub read_by: Vec<String>,
    /// The operator that runs it in the export.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<KernelUse>,
    pub decisions: Vec<Decision>,
    #[serde(flatten)]
    pub change: Option<LayerChange>,
    /// The original's filters that it still has, if it lost any.
    #[serde(skip)]
    pub kept_filters: Option<Vec<i64>>,
    /// What each channel of its output is divided by, if the layers after it make up for that.
    #[serde(skip)]
    pub output_factors: Option<Vec<f32>>,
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
    #[serde(rename = "decision")]
    pub treatment: Treatment,
    pub reason: Reason,
}

/// The operator that runs a layer in an export.
#[derive(Clone, Debug, Serialize)]
#[serde(transparent)]
pub(crate) struct KernelUse {
    pub operator: String,
    #[serde(skip)]
    pub is_integer: bool,
    /// It multiplies floats with weights that stay packed.
    #[serde(skip)]
    pub has_4_bit_weights: bool,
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

/// A residual block that may be removed.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct BlockReport {
    /// The node that adds its branch to its input.
    pub sum: String,
    pub layers: Vec<String>,
    /// Absent while that depends on a ranking that has not been made.
    pub is_removed: Option<bool>,
}

impl LayerReport {
    pub fn has_4_bit_kernel(&self) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| kernel.has_4_bit_weights)
    }

    pub fn has_integer_kernel(&self) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| kernel.is_integer)
    }
}

impl Plan {
    /// The place in `quantizers` of the one at each point.
    pub fn quantizers_by_point(&self) -> HashMap<InsertionPoint, usize> {
        self.quantizers
            .iter()
            .enumerate()
            .flat_map(|(at, quantizer)| quantizer.points.iter().map(move |point| (*point, at)))
            .collect()
    }

    pub fn layer(&mut self, name: &str) -> Option<&mut LayerReport> {
        self.layers.iter_mut().find(|report| report.name == name)
    }

    pub fn decide(&mut self, layer: &str, algorithm: &str, treatment: Treatment, reason: Reason) {
        if let Some(report) = self.layer(layer) {
            report.decisions.push(Decision { algorithm: algorithm.to_owned(), treatment, reason });
        }
    }
}
