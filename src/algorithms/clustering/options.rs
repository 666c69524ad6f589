//! The `weight_clustering` section of a config.

use crate::algorithms::scopes::{ScopeOverrides, Scopes};
use crate::error::first_fault;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    pub(super) params: Params,
    pub(super) ignored_scopes: Scopes,
    pub(super) target_scopes: Scopes,
    #[serde(skip_serializing_if = "ScopeOverrides::is_empty")]
    pub(super) scope_overrides: ScopeOverrides<Override>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Override {
    pub number_of_clusters: i64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Params {
    pub number_of_clusters: i64,
    pub cluster_centroids_init: Start,
    pub cluster_per_channel: bool,
    pub preserve_sparsity: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Start {
    Linear,
    Random,
    DensityBased,
    KmeansPlusPlus,
}

impl Default for Params {
    fn default() -> Self {
        Self {
            number_of_clusters: 16,
            cluster_centroids_init: Start::KmeansPlusPlus,
            cluster_per_channel: false,
            preserve_sparsity: false,
        }
    }
}

impl Options {
    pub(crate) fn check(&self) -> Result<(), String> {
        let overridden = self.scope_overrides.0.values().map(|changes| changes.number_of_clusters);
        first_fault([(
            overridden
                .chain([self.params.number_of_clusters])
                .any(|count| !(2..=256).contains(&count)),
            "`number_of_clusters` must be from 2 to 256",
        )])
    }
}
