//! Scoring an export against the original.

use super::Prepared;
use crate::calibration::Reservation;
use crate::data::{Batch, Carried, Feed};
use crate::error::Result;
use crate::evaluation::LoadedMethod;
use crate::libtorch::{Module, Value};
use crate::summary::Evaluation;
use crate::weights::byte_size;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use tch::Device;

/// The original's results may take one part in this many of the memory budget.
const BUDGET_PARTS: u64 = 4;

/// On the batches that results are scored on. The default one keeps nothing.
#[derive(Clone, Default)]
pub(super) struct OriginalResults(Option<Arc<Mutex<KeptResults>>>);

#[derive(Default)]
struct KeptResults {
    by_batch: HashMap<Batch, (Value, Reservation)>,
    bytes: u64,
}

impl Prepared {
    /// For a caller that will score several exports.
    pub fn keep_original_results(&mut self) {
        self.original_results.0.get_or_insert_default();
    }

    /// The method that data goes to, in the original or an export.
    pub fn method_of<'a>(&'a self, module: &'a Module) -> LoadedMethod<'a> {
        LoadedMethod { module, method: &self.method.signature.name }
    }

    /// The original, to be timed beside an export that runs on `device`.
    pub fn original_beside(&self, device: Device) -> Result<Module> {
        if device != Device::Cpu || self.original.device == device {
            return self.original.copy();
        }
        crate::export::stand_in(&self.reference, device)
    }

    pub fn score(&self, export: &Module) -> Result<Evaluation> {
        let feed = &self.feeds.evaluation()?.0;
        let exported =
            |batch, carried: &mut Carried| self.method_of(export).run_on(feed, batch, carried);
        self.evaluator.score(
            &exported,
            Some(&|batch, carried| self.original_result(feed, batch, carried)),
            feed,
            &self.progress,
        )
    }

    fn original_result(&self, feed: &Feed, batch: Batch, carried: &mut Carried) -> Result<Value> {
        let mut run = || self.method_of(&self.original).run_on(feed, batch, carried);
        // A result would keep its whole cache.
        let Some(kept) = self.original_results.0.as_ref().filter(|_| !feed.has_state()) else {
            return run();
        };
        let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((known, _)) = kept.by_batch.get(&batch) {
            return Ok(known.clone());
        }
        let result = run()?;
        let bytes: u64 =
            result.tensors("")?.iter().map(|(_, tensor)| byte_size(tensor) as u64).sum();
        if kept.bytes + bytes <= self.memory.limit / BUDGET_PARTS {
            kept.bytes += bytes;
            kept.by_batch.insert(batch, (result.clone(), self.memory.reserve(bytes)));
        }
        Ok(result)
    }
}
