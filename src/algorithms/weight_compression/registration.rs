//! How a config's entry becomes a [`WeightCompression`] that runs as an algorithm.

use super::{Host, WeightCompression};
use crate::algorithms::scopes::{ScopeOverrides, Scopes};
use crate::algorithms::{Entry, Section, Stage};
use crate::error::{Error, Result};
use crate::json::typed;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use std::sync::Arc;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Options {
    params: serde_json::Map<String, Json>,
    pub ignored_scopes: Scopes,
    pub target_scopes: Scopes,
    /// Other `params`, in the place of all of those.
    #[serde(skip_serializing_if = "ScopeOverrides::is_empty")]
    scope_overrides: ScopeOverrides<Json>,
}

#[derive(Clone)]
pub(super) struct Configured {
    pub algorithm: String,
    pub options: Options,
    pub method: Arc<dyn WeightCompression>,
    pub overrides: ScopeOverrides<Arc<dyn WeightCompression>>,
}

impl Configured {
    /// With the settings for the layer of this name.
    pub fn method_for(&self, name: &str) -> &dyn WeightCompression {
        self.overrides.get(name).unwrap_or(&self.method).as_ref()
    }
}

pub(in crate::algorithms) fn read<T: WeightCompression + DeserializeOwned + 'static>(
    mut entry: Entry,
) -> Result<Section> {
    let options: Options = entry.options()?;
    let method =
        read_method::<T>(options.params.clone().into(), &format!("{}.params", entry.place))?;
    let mut overrides = ScopeOverrides::default();
    for (scope, params) in &options.scope_overrides.0 {
        let place = format!("{}.scope_overrides.{}", entry.place, String::from(scope.clone()));
        overrides.0.insert(scope.clone(), read_method::<T>(params.clone(), &place)?);
    }
    let stage = if method.factorises() { Stage::Factorise } else { Stage::ReplaceWeights };
    let section = Section::new(&entry, stage, &options)?;
    let configured = Configured { algorithm: entry.name, options, method, overrides };
    Ok(section.running(move || Host::new(configured.clone())))
}

fn read_method<T: WeightCompression + DeserializeOwned + 'static>(
    params: Json,
    place: &str,
) -> Result<Arc<dyn WeightCompression>> {
    let method: T = typed(params.clone(), place)?;
    // A user's type need not refuse unknown keys itself.
    let mut unknown = None;
    let _: Result<T, _> = serde_ignored::deserialize(params, |key| unknown = Some(key.to_string()));
    match unknown {
        Some(key) => Err(Error::Config(format!("{place}: unknown key `{key}`"))),
        None => Ok(Arc::new(method)),
    }
}
