//! The `block_removal` section of a config.

use super::{BlockRemoval, NAME};
use crate::algorithms::registry::Registration;
use crate::algorithms::scopes::Scopes;
use crate::algorithms::{Entry, Section, Stage};
use crate::error::{Result, first_fault};
use serde::{Deserialize, Serialize};

inventory::submit!(Registration { name: NAME, read });

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    pub(super) params: Params,
    pub(super) ignored_scopes: Scopes,
    pub(super) target_scopes: Scopes,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Params {
    /// Absent for all that are in scope.
    pub number_of_blocks: Option<usize>,
    pub refit: bool,
    pub num_init_samples: usize,
}

impl Default for Params {
    fn default() -> Self {
        Self { number_of_blocks: None, refit: true, num_init_samples: 512 }
    }
}

fn read(mut entry: Entry) -> Result<Section> {
    let options: Options = entry.options()?;
    let Params { number_of_blocks, num_init_samples, .. } = options.params;
    first_fault([
        (
            number_of_blocks.is_none() && options.target_scopes.0.is_empty(),
            "give `params.number_of_blocks`, or name the blocks in `target_scopes`",
        ),
        (number_of_blocks == Some(0), "`number_of_blocks` must be at least 1"),
        (num_init_samples == 0, "`num_init_samples` must be at least 1"),
    ])
    .map_err(|cause| entry.fault(cause))?;
    let section = Section::new(&entry, Stage::RemoveBlocks, &options)?;
    Ok(section.running(move || BlockRemoval::new(options.clone())))
}
