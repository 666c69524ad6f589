//! The sections of the three sparsity algorithms.

use crate::algorithms::scopes::{ScopeOverrides, Scopes};
use crate::algorithms::training::{Curve, Schedule, ScheduleKeys, ScheduleLevels};
use crate::error::first_fault;
use crate::plan::TrainingLength;
use serde::{Deserialize, Serialize};

const DEFAULT_TARGET: f64 = 0.5;
const DEFAULT_TARGET_EPOCH: u64 = 90;
const DEFAULT_FREEZE_EPOCH: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SparsityMethod {
    Magnitude,
    /// Each weight learns a score for being kept.
    RegularizationBased,
    /// Keeps the zeros that are there.
    Constant,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) sparsity_init: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) params: Option<Params>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) compression_lr_multiplier: Option<f64>,
    pub(super) ignored_scopes: Scopes,
    pub(super) target_scopes: Scopes,
    #[serde(skip_serializing_if = "ScopeOverrides::is_empty")]
    pub(super) scope_overrides: ScopeOverrides<Override>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Override {
    pub sparsity_target: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Params {
    sparsity_target: Option<f64>,
    sparsity_target_epoch: Option<u64>,
    sparsity_freeze_epoch: Option<u64>,
    multistep_sparsity_levels: Option<Vec<f64>>,
    pub(super) sparsity_level_setting_mode: Reach,
    pub(super) weight_importance: WeightImportance,
    pub(super) pattern: Option<KeptOfRun>,
    /// Filters by inputs.
    pub(super) block_size: Option<[i64; 2]>,
    #[serde(flatten, skip_deserializing)]
    timing: ScheduleKeys,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Reach {
    #[default]
    Global,
    Local,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum WeightImportance {
    Abs,
    #[default]
    NormedAbs,
}

/// Written `2:4`: this many stay of each run of that many input channels.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct KeptOfRun {
    pub kept: i64,
    pub run: i64,
}

impl SparsityMethod {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Magnitude => "magnitude_sparsity",
            Self::RegularizationBased => "rb_sparsity",
            Self::Constant => "const_sparsity",
        }
    }
}

impl Options {
    /// Checks what needs no model, and fills in the defaults that depend on other keys.
    pub(crate) fn complete(
        &mut self,
        method: SparsityMethod,
        timing: ScheduleKeys,
    ) -> Result<(), String> {
        if method != SparsityMethod::RegularizationBased
            && self.compression_lr_multiplier.take().is_some()
        {
            tracing::warn!(
                "{}: `compression_lr_multiplier` has no effect, as no mask is learned",
                method.name()
            );
        }
        if method == SparsityMethod::Constant {
            let is_bare = self.params.is_none()
                && self.sparsity_init.is_none()
                && self.scope_overrides.is_empty();
            return is_bare.then_some(()).ok_or("`const_sparsity` takes only scopes".to_owned());
        }
        let initial = *self.sparsity_init.get_or_insert(0.0);
        let params = self.params.get_or_insert_default();
        params.timing = timing;
        let default = if method == SparsityMethod::Magnitude {
            Curve::Polynomial
        } else {
            Curve::Exponential
        };
        let counts_epochs = params.sparsity_target_epoch.or(params.sparsity_freeze_epoch).is_some();
        params.timing.complete(
            default,
            params.multistep_sparsity_levels.as_deref(),
            counts_epochs,
        )?;
        let multistep = params
            .multistep_sparsity_levels
            .clone()
            .filter(|_| params.timing.schedule == Some(Curve::Multistep));
        let of_pattern =
            params.pattern.map(|KeptOfRun { kept, run }| 1.0 - kept as f64 / run as f64);
        let target = multistep
            .iter()
            .flatten()
            .last()
            .copied()
            .or(params.sparsity_target)
            .or(of_pattern)
            .unwrap_or(DEFAULT_TARGET);
        params.sparsity_target = Some(target);
        let overridden = self.scope_overrides.0.values().map(|changes| changes.sparsity_target);
        let mut levels = multistep.into_iter().flatten().chain([initial, target]).chain(overridden);
        let faults = [
            (
                levels.any(|level| !(0.0..1.0).contains(&level)),
                "a sparsity level is the share of zeros, from 0 to below 1",
            ),
            (
                of_pattern.is_some_and(|level| (level - target).abs() > 1e-3),
                "`pattern` already sets the target",
            ),
            (
                !self.scope_overrides.is_empty()
                    && (method != SparsityMethod::Magnitude
                        || params.pattern.is_some()
                        || target == 0.0),
                "`scope_overrides` is for `magnitude_sparsity` with no `pattern`, and a `sparsity_target` above 0",
            ),
            (
                params.pattern.is_some() && params.block_size.is_some(),
                "give `pattern` or `block_size`, not both",
            ),
            (
                params.block_size.iter().flatten().any(|size| !(1..=4096).contains(size)),
                "`block_size` must be from 1 to 4096",
            ),
            (
                method != SparsityMethod::Magnitude
                    && (params.pattern.is_some() || params.block_size.is_some()),
                "`pattern` and `block_size` are for `magnitude_sparsity`",
            ),
            (
                self.compression_lr_multiplier.is_some_and(|factor| factor < 0.0),
                "`compression_lr_multiplier` cannot be negative",
            ),
        ];
        first_fault(faults)
    }

    /// Nothing for constant sparsity.
    pub(super) fn schedule(&self, length: TrainingLength) -> Option<Schedule> {
        let params = self.params.as_ref()?;
        let freeze = params
            .sparsity_freeze_epoch
            .unwrap_or(DEFAULT_FREEZE_EPOCH.max(params.sparsity_target_epoch.unwrap_or(0)));
        let levels = ScheduleLevels {
            initial: self.sparsity_init.unwrap_or(0.0),
            target: params.target(),
            multistep: params.multistep_sparsity_levels.clone().unwrap_or_default(),
            first_epoch: 0,
            duration: (params.sparsity_target_epoch, DEFAULT_TARGET_EPOCH),
            freeze_epoch: Some(freeze),
        };
        Some(params.timing.resolve(levels, length))
    }
}

impl Params {
    pub(super) fn target(&self) -> f64 {
        self.sparsity_target.unwrap_or(DEFAULT_TARGET)
    }

    pub(super) fn gives_freeze(&self) -> bool {
        self.sparsity_freeze_epoch.is_some()
    }
}

impl TryFrom<String> for KeptOfRun {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let numbers = text
            .split_once(':')
            .and_then(|(kept, run)| Some((kept.parse().ok()?, run.parse().ok()?)));
        let pattern = numbers
            .filter(|(kept, run)| 0 < *kept && kept < run)
            .map(|(kept, run)| Self { kept, run });
        pattern.ok_or_else(|| {
            format!("`{text}` is not a pattern such as 2:4, which keeps 2 of every 4")
        })
    }
}

impl From<KeptOfRun> for String {
    fn from(KeptOfRun { kept, run }: KeptOfRun) -> Self {
        format!("{kept}:{run}")
    }
}
