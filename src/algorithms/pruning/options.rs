//! The `filter_pruning` section of a config.

use crate::algorithms::scopes::{ScopeOverrides, Scopes};
use crate::algorithms::training::{Curve, Schedule, ScheduleKeys, ScheduleLevels};
use crate::error::first_fault;
use crate::plan::TrainingLength;
use serde::{Deserialize, Serialize};

const DEFAULT_TARGET: f64 = 0.5;
const DEFAULT_PRUNING_STEPS: u64 = 100;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    pub(super) pruning_init: f64,
    pub(super) params: Params,
    pub(super) initializer: Initializer,
    pub(super) ignored_scopes: Scopes,
    pub(super) target_scopes: Scopes,
    #[serde(skip_serializing_if = "ScopeOverrides::is_empty")]
    pub(super) scope_overrides: ScopeOverrides<Override>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Override {
    pub pruning_target: f64,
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
    pub prune_attention_heads: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub prune_through_norms: bool,
    pub refit: bool,
    pub num_init_samples: usize,
    /// These three count epochs.
    num_init_steps: Option<u64>,
    pruning_steps: Option<u64>,
    pruning_freeze_epoch: Option<u64>,
    multistep_pruning_levels: Option<Vec<f64>>,
    #[serde(flatten, skip_deserializing)]
    timing: ScheduleKeys,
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
pub(super) enum Goal {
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
            prune_attention_heads: false,
            prune_through_norms: false,
            refit: true,
            num_init_samples: 512,
            num_init_steps: None,
            pruning_steps: None,
            pruning_freeze_epoch: None,
            multistep_pruning_levels: None,
            timing: ScheduleKeys::default(),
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
    pub(crate) fn complete(&mut self, timing: ScheduleKeys) -> Result<(), String> {
        let params = &mut self.params;
        let counts_epochs = params
            .num_init_steps
            .or(params.pruning_steps)
            .or(params.pruning_freeze_epoch)
            .is_some();
        params.timing = timing;
        params.timing.complete(
            Curve::Exponential,
            params.multistep_pruning_levels.as_deref(),
            counts_epochs,
        )?;
        let levels = params
            .multistep_pruning_levels
            .clone()
            .filter(|_| params.timing.schedule == Some(Curve::Multistep));
        if let Some(last) = levels.iter().flatten().last() {
            *params
                .pruning_flops_target
                .as_mut()
                .unwrap_or_else(|| params.pruning_target.insert(*last)) = *last;
        }
        if levels
            .into_iter()
            .flatten()
            .chain([self.pruning_init])
            .chain(self.scope_overrides.0.values().map(|changes| changes.pruning_target))
            .any(|level| !(0.0..1.0).contains(&level))
        {
            return Err("a pruning level is the share to remove, from 0 to below 1".to_owned());
        }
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
        let is_global = params.all_weights || params.pruning_flops_target.is_some();
        first_fault([
            (params.num_init_samples == 0, "`num_init_samples` must be at least 1"),
            (
                is_global && !self.scope_overrides.is_empty(),
                "`scope_overrides` sets each cluster's level, so `all_weights` and `pruning_flops_target` cannot",
            ),
        ])
    }

    pub(super) fn schedule(&self, length: TrainingLength) -> Schedule {
        let Params { num_init_steps, pruning_steps, pruning_freeze_epoch, .. } = self.params;
        let (Goal::Channels(target) | Goal::Flops(target)) = self.target();
        let levels = ScheduleLevels {
            initial: self.pruning_init,
            target,
            multistep: self.params.multistep_pruning_levels.clone().unwrap_or_default(),
            first_epoch: num_init_steps.unwrap_or(0),
            duration: (
                pruning_steps.map(|steps| steps.saturating_sub(1)),
                DEFAULT_PRUNING_STEPS - 1,
            ),
            freeze_epoch: pruning_freeze_epoch,
        };
        self.params.timing.resolve(levels, length)
    }

    pub(super) fn target(&self) -> Goal {
        let channels = Goal::Channels(self.params.pruning_target.unwrap_or(DEFAULT_TARGET));
        self.params.pruning_flops_target.map_or(channels, Goal::Flops)
    }
}
