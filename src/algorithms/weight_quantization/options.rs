//! The `weight_quantization` section of a config.

use super::scheme::Scheme;
use crate::algorithms::quantization::{Rounding, Symmetry};
use crate::algorithms::scopes::{ScopeOverrides, Scopes};
use crate::error::first_fault;
use serde::{Deserialize, Serialize};

/// A `group_size` that stands for a whole filter.
const WHOLE_FILTER: i64 = -1;
const DEFAULT_GROUP_SIZE: i64 = 32;
const DEFAULT_LEARNING_STEPS: usize = 200;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    pub(super) bits: u32,
    pub(super) group_size: Option<i64>,
    pub(super) mode: Option<Symmetry>,
    pub(super) weight_rounding: Option<Rounding>,
    pub(super) activation_aware_scaling: Option<bool>,
    pub(super) equalize_channels: Option<bool>,
    /// Absent for 4 and 8 bits unless it is given, so that stored configs stay as they are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) learning_steps: Option<usize>,
    pub(super) sensitive_share: f64,
    pub(super) num_init_samples: usize,
    pub(super) ignored_scopes: Scopes,
    pub(super) target_scopes: Scopes,
    #[serde(skip_serializing_if = "ScopeOverrides::is_empty")]
    pub(super) scope_overrides: ScopeOverrides<Override>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Override {
    pub bits: u32,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            bits: 8,
            group_size: None,
            mode: None,
            weight_rounding: None,
            activation_aware_scaling: None,
            equalize_channels: None,
            learning_steps: None,
            sensitive_share: 0.0,
            num_init_samples: 256,
            ignored_scopes: Scopes::default(),
            target_scopes: Scopes::default(),
            scope_overrides: ScopeOverrides::default(),
        }
    }
}

impl Options {
    /// Whether rounding goes by the statistics of the layers' inputs, where there is data.
    pub(super) fn measures_layers(&self) -> bool {
        self.weight_rounding == Some(Rounding::Gptq) || self.activation_aware_scaling == Some(true)
    }

    /// For filters of this `length`. A width on the other side of 4 than `bits` has its own defaults.
    pub(super) fn scheme(&self, bits: u32, length: i64) -> Scheme {
        match (bits <= 4, self.bits <= 4) {
            (false, true) => Scheme::plain(length),
            (true, false) => {
                Scheme { bits, group_size: DEFAULT_GROUP_SIZE, mode: Symmetry::Asymmetric }
            }
            _ => Scheme {
                bits,
                group_size: self.group_size.filter(|size| *size != WHOLE_FILTER).unwrap_or(length),
                mode: self.mode.unwrap_or(Symmetry::Symmetric),
            },
        }
    }

    /// Checks what needs no model, and fills in the defaults that depend on `bits`.
    pub(crate) fn complete(&mut self) -> Result<(), String> {
        let is_narrow = (2..=4).contains(&self.bits);
        if self.bits < 4 {
            self.learning_steps.get_or_insert(DEFAULT_LEARNING_STEPS);
        }
        let group_size = *self.group_size.get_or_insert(if is_narrow {
            DEFAULT_GROUP_SIZE
        } else {
            WHOLE_FILTER
        });
        self.mode.get_or_insert(if is_narrow { Symmetry::Asymmetric } else { Symmetry::Symmetric });
        self.weight_rounding.get_or_insert(if is_narrow {
            Rounding::Gptq
        } else {
            Rounding::Nearest
        });
        // Who asks for no scaling gets none of either kind.
        self.equalize_channels.get_or_insert(self.activation_aware_scaling != Some(false));
        self.activation_aware_scaling.get_or_insert(is_narrow);
        let mut widths =
            self.scope_overrides.0.values().map(|changes| changes.bits).chain([self.bits]);
        first_fault([
            (widths.any(|bits| !matches!(bits, 2..=4 | 8)), "`bits` must be 2, 3, 4 or 8"),
            (
                group_size != WHOLE_FILTER && (group_size < 2 || group_size % 2 == 1),
                "`group_size` must be even, or -1 for whole filters",
            ),
            (!(0.0..=1.0).contains(&self.sensitive_share), "`sensitive_share` must be from 0 to 1"),
            (!is_narrow && self.sensitive_share > 0.0, "`sensitive_share` is for 4 bits or fewer"),
            (
                !is_narrow && self.learning_steps > Some(0),
                "`learning_steps` is for 4 bits or fewer",
            ),
            (self.num_init_samples == 0, "`num_init_samples` must be at least 1"),
        ])
    }
}
