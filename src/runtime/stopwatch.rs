//! Times each operator of a lowered graph where it stands, with the caches as a real call leaves them.

use crate::error::Result;
use crate::graph::NodeId;
use crate::libtorch::Value;
use std::cell::RefCell;
use std::collections::HashMap;
use std::time::{Duration, Instant};
use tch::Device;

#[derive(Default)]
pub(crate) struct Stopwatch {
    spent: RefCell<HashMap<NodeId, Duration>>,
    /// The results of the nodes that a file runs only on loading.
    loaded: RefCell<HashMap<NodeId, Vec<Value>>>,
}

impl Stopwatch {
    /// What each node has taken since the last time.
    pub fn take(&self) -> HashMap<NodeId, Duration> {
        self.spent.take()
    }

    pub(super) fn time<T>(&self, id: NodeId, device: Device, call: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let outcome = call();
        if let Device::Cuda(index) = device {
            tch::Cuda::synchronize(index as i64);
        }
        *self.spent.borrow_mut().entry(id).or_default() += start.elapsed();
        outcome
    }

    pub(super) fn once(
        &self,
        id: NodeId,
        call: impl FnOnce() -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        if let Some(known) = self.loaded.borrow().get(&id) {
            return Ok(known.clone());
        }
        let values = call()?;
        self.loaded.borrow_mut().insert(id, values.clone());
        Ok(values)
    }
}
