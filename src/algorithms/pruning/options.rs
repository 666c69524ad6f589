//! The `filter_pruning` section of a config.

use crate::algorithms::scopes::Scopes;
use serde::{Deserialize, Serialize};

const DEFAULT_TARGET: f64 = 0.5;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    pub(super) params: Params,
    pub(super) initializer: Initializer,
    pub(super) ignored_scopes: Scopes,
    pub(super) target_scopes: Scopes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Params {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pruning_target: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pruning_flops_target: Option<f64>,
    pub filter_importance: Importance,
    pub all_weights: bool,
    pub prune_first_conv: bool,
    pub prune_downsample_convs: bool,
    pub refit: bool,
    pub num_init_samples: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Importance {
    #[serde(rename = "L1")]
    L1,
    #[serde(rename = "L2")]
    L2,
    GeometricMedian,
    OutputError,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Initializer {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub batchnorm_adaptation: Option<Adaptation>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Adaptation {
    pub num_bn_adaptation_samples: usize,
}

/// The share to remove.
#[derive(Clone, Copy, Debug)]
pub(super) enum Target {
    Channels(f64),
    Flops(f64),
}

impl Default for Params {
    fn default() -> Self {
        Self {
            pruning_target: None,
            pruning_flops_target: None,
            filter_importance: Importance::L2,
            all_weights: false,
            prune_first_conv: false,
            prune_downsample_convs: false,
            refit: true,
            num_init_samples: 512,
        }
    }
}

impl Default for Adaptation {
    fn default() -> Self {
        Self { num_bn_adaptation_samples: 2000 }
    }
}

impl Options {
    /// Checks what needs no model, and fills in the defaults that depend on other keys.
    pub(crate) fn complete(&mut self) -> Result<(), String> {
        let params = &mut self.params;
        let (key, share) = match (params.pruning_target, params.pruning_flops_target) {
            (Some(_), Some(_)) => {
                return Err("give `pruning_target` or `pruning_flops_target`, not both".to_owned());
            }
            (_, Some(share)) => ("pruning_flops_target", share),
            _ => ("pruning_target", *params.pruning_target.get_or_insert(DEFAULT_TARGET)),
        };
        if !(0.0..1.0).contains(&share) {
            return Err(format!("`{key}` is the share to remove, from 0 to below 1, not {share}"));
        }
        if params.num_init_samples == 0 {
            return Err("`num_init_samples` must be at least 1".to_owned());
        }
        Ok(())
    }

    pub(super) fn target(&self) -> Target {
        let channels = Target::Channels(self.params.pruning_target.unwrap_or(DEFAULT_TARGET));
        self.params.pruning_flops_target.map_or(channels, Target::Flops)
    }
}
