//! Weight compression algorithms by name.

use super::{Config, sections, typed};
use crate::algorithms::low_rank::{self, LowRank};
use crate::algorithms::weight_compression::WeightCompression;
use crate::error::{Error, Result};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use std::any::TypeId;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

/// From `params` and their place in the config.
pub(super) type Maker = fn(Json, &str) -> Result<Arc<dyn WeightCompression>>;
type Registry = IndexMap<String, (TypeId, Maker)>;

fn registry() -> MutexGuard<'static, Registry> {
    static KNOWN: LazyLock<Mutex<Registry>> = LazyLock::new(|| {
        Mutex::new(
            [(low_rank::NAME.to_owned(), (TypeId::of::<LowRank>(), make::<LowRank> as Maker))]
                .into(),
        )
    });
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn find(name: &str) -> Option<Maker> {
    registry().get(name).map(|(_, maker)| *maker)
}

pub(super) fn names() -> Vec<String> {
    registry().keys().cloned().collect()
}

fn make<T: WeightCompression + DeserializeOwned + 'static>(
    params: Json,
    place: &str,
) -> Result<Arc<dyn WeightCompression>> {
    let method: T = typed(params.clone(), place)?;
    let mut unknown = None;
    let _: Result<T, _> = serde_ignored::deserialize(params, |key| unknown = Some(key.to_string()));
    unknown.map_or(Ok(Arc::new(method)), |key| {
        Err(Error::Config(format!("{place}: unknown key `{key}`")))
    })
}

impl Config {
    /// Lets configs that this process reads from now on list `"algorithm": name`. A `T` is read from
    /// the section's `params`; `ignored_scopes` and `target_scopes` work as for any algorithm.
    pub fn register<T: WeightCompression + DeserializeOwned + 'static>(name: &str) -> Result<()> {
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
            return Err(Error::Config(format!(
                "`{name}` cannot name an algorithm: use letters, digits, `_` and `-`"
            )));
        }
        // Checkpoints keep their own tensors under the last two.
        let is_reserved = sections::built_in().chain(["model", "kept"]).any(|known| known == name);
        let (own, mut known) = (TypeId::of::<T>(), registry());
        if is_reserved || known.entry(name.to_owned()).or_insert((own, make::<T>)).0 != own {
            return Err(Error::Config(format!("the name `{name}` is taken")));
        }
        Ok(())
    }
}
