//! The packed layers of all loaded modules. A module holds a tensor with the key of each, so a tensor
//! that is stale or made up gives an error, where a pointer would crash.

use crate::Result;
use crate::convolution::Pointwise;
use crate::depthwise::Depthwise;
use crate::int8::Int8Linear;
use crate::weight_only::{Int4Linear, Int8WeightLinear};
use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, PoisonError, RwLock};

pub enum Layer {
    Int8(Int8Linear),
    Int8Weights(Int8WeightLinear),
    Int4(Int4Linear),
    Pointwise(Pointwise),
    Depthwise(Depthwise),
}

static LAYERS: RwLock<BTreeMap<u64, Arc<Layer>>> = RwLock::new(BTreeMap::new());

/// The key is never 0. It is random, so that one from another process finds nothing.
pub fn keep(layer: Layer) -> u64 {
    let key = RandomState::new().hash_one(()) | 1;
    LAYERS.write().unwrap_or_else(PoisonError::into_inner).insert(key, Arc::new(layer));
    key
}

pub fn find(key: u64) -> Result<Arc<Layer>> {
    let found = LAYERS.read().unwrap_or_else(PoisonError::into_inner).get(&key).cloned();
    found.ok_or_else(|| {
        "this packed weight is gone; a model that is copied or frozen needs the one that was loaded, so load the file again"
            .to_owned()
    })
}

pub fn release(key: u64) {
    let layer = LAYERS.write().unwrap_or_else(PoisonError::into_inner).remove(&key);
    // Freeing it need not hold up other threads.
    drop(layer);
}
