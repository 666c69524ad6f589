//! The `search` key of a config.

use crate::error::{Error, Result};
use crate::json::typed;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SearchOptions {
    /// What it may choose among.
    pub methods: Vec<SearchMethod>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SearchMethod {
    Blocks,
    Rank,
    /// Attention's heads too.
    Channels,
    Sparsity,
    Clusters,
    Bits,
}

impl SearchMethod {
    pub const ALL: [Self; 6] =
        [Self::Blocks, Self::Rank, Self::Channels, Self::Sparsity, Self::Clusters, Self::Bits];
}

impl Default for SearchOptions {
    fn default() -> Self {
        Self { methods: SearchMethod::ALL.into() }
    }
}

impl SearchOptions {
    /// `true` stands for all methods.
    pub(super) fn read(json: Json) -> Result<Option<Self>> {
        let options: Self = match json {
            Json::Null | Json::Bool(false) => return Ok(None),
            Json::Bool(true) => Self::default(),
            json => typed(json, "search")?,
        };
        if options.methods.is_empty() {
            return Err(Error::Config("search.methods: give at least one".to_owned()));
        }
        Ok(Some(options))
    }
}
