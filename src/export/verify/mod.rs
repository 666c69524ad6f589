//! Checks an archive, loaded afresh, against the simulation. `docs/exports.md` gives the reasoning.

mod comparison;
mod steps;
#[cfg(test)]
mod tests;
mod tipping;

pub(crate) use comparison::Comparison;

use super::emit::{self, Destination};
use super::{ExportedFile, Store};
use crate::data::{Batch, Feed};
use crate::error::{Error, Result};
use crate::graph::{Graph, Method};
use crate::libtorch::{Module, Value, release_spare_memory};
use crate::runtime::{Executor, Hooks};
use crate::summary::Verification;
use crate::targets::Overflow;
use crate::targets::lowering::{Lowered, Recording, is_activation_quantizer};
use comparison::Closeness;
use steps::Steps;
use tch::Device;

/// Unlike any size that a model is likely to have been traced with.
const LARGE_BATCH: usize = 7;
/// TorchScript optimises a method after its first call.
const CALLS_PER_BATCH: usize = 2;

pub(crate) struct Verifier<'a> {
    pub stripped: &'a Graph,
    pub method: &'a Method,
    pub feed: &'a Feed,
    /// The largest batch whose results are small enough to keep.
    pub most_samples: usize,
    /// Where the stripped graph lies, and where the file is to run.
    pub device: Device,
    /// `None` if the stripped graph is its own simulation.
    pub simulate: Option<Run<'a>>,
}

type Run<'a> = &'a dyn Fn(Vec<Value>) -> Result<Value>;

/// What a copy of the file that records its probes gave.
struct Replay {
    /// For each batch.
    results: Vec<Value>,
    /// How its steps compare with the stripped graph's.
    closeness: Result<Closeness>,
}

impl Verifier<'_> {
    /// `file` was emitted from `lowered`. Also returns the file's module, in the state that it is loaded in.
    pub fn verify(&self, file: &ExportedFile, lowered: &Lowered) -> Result<(Verification, Module)> {
        // The replay comes first, so that its module and the file's are never in memory together.
        let rounds_activations = self.has_quantizers() || lowered.is_narrow();
        let replay = rounds_activations.then(|| self.replay(lowered)).transpose()?;
        release_spare_memory();
        let load = || file.load(self.device).map_err(failed);
        let module = load()?;
        let calls = self.batches().into_iter().flat_map(|batch| [batch; CALLS_PER_BATCH]);
        let exported =
            calls.map(|batch| self.call(&module, &load, batch)).collect::<Result<Vec<_>>>()?;
        Ok((self.judge(&exported, replay, lowered)?, module))
    }

    /// Checks the stripped graph alone against the simulation.
    pub fn verify_graph(&self) -> Result<()> {
        let Some(simulate) = self.simulate else { return Ok(()) };
        let stripped = self.run_stripped(&Hooks::default())?;
        let link = self.compare(&self.for_each_batch(simulate)?, &stripped)?;
        if !self.has_quantizers() {
            return link.judge().map(drop);
        }
        if tipping::can_jump(self.stripped, self.method.body, false) {
            return Ok(());
        }
        self.judge_links(&[link], &stripped, &[])
    }

    fn has_quantizers(&self) -> bool {
        let graph = self.stripped;
        graph.nodes().into_iter().any(|id| is_activation_quantizer(graph.node(id)))
    }

    fn judge(
        &self,
        exported: &[Value],
        replay: Option<Replay>,
        lowered: &Lowered,
    ) -> Result<Verification> {
        let simulated = match self.simulate {
            Some(simulate) => self.for_each_batch(simulate)?,
            None => self.run_stripped(&Hooks::default())?,
        };
        let whole = self.compare(&simulated, exported)?;
        let mut batch_sizes: Vec<usize> =
            self.batches().iter().rev().map(|batch| batch.size).collect();
        batch_sizes.dedup();
        let verified = |Closeness { snr_db, floor_db }, batch_sizes| {
            Ok(Verification {
                batch_sizes,
                snr_db,
                floor_db: Some(floor_db),
                overflow_advice: None,
            })
        };
        let Some(replay) = replay else {
            let closeness = whole.judge()?;
            if whole.sizes_varied() {
                let replay = self.replay(lowered)?;
                self.require_same_first_call(&replay, exported).and(replay.closeness)?;
            }
            return verified(closeness, batch_sizes);
        };
        self.require_same_first_call(&replay, exported)?;
        let mut overflow = None;
        let closeness = replay.closeness.or_else(|error| {
            // Overflow explains a difference only if none is left without it.
            let Overflow { exact, warning, advice } =
                lowered.target.overflow(&lowered.graph)?.ok_or(error)?;
            overflow = Some((warning, advice));
            self.replay(&Lowered { graph: exact, ..lowered.clone() })?.closeness
        })?;
        if !whole.passes_any_tipping() {
            self.require_only_tipping(&simulated, &replay.results, exported, lowered)?;
        }
        if let Some((warning, advice)) = overflow {
            tracing::warn!("{warning}");
            return Ok(Verification {
                batch_sizes,
                snr_db: whole.least_decibels(),
                floor_db: None,
                overflow_advice: Some(advice),
            });
        }
        verified(closeness, batch_sizes)
    }

    /// Runs `lowered` as a file would, and follows it step by step with the stripped graph.
    fn replay(&self, lowered: &Lowered) -> Result<Replay> {
        let (graph, probes) = lowered.recording(&self.method.signature.name)?;
        let follows_device = lowered.target.follows_device();
        let build = || {
            let source = emit::emit(
                &graph,
                Store::default(),
                follows_device,
                Destination::Memory(self.device),
            )?;
            source.to_module(self.device).map_err(failed)
        };
        let module = build()?;
        let mut steps = Steps::new(self.stripped, &probes, lowered.tolerance_db());
        let mut results = Vec::new();
        let mut followed = Ok(());
        for batch in self.batches() {
            let recording = Recording::read(&self.call(&module, &build, batch)?, &probes)?;
            self.reseed();
            followed = followed.and_then(|()| {
                let arguments = self.feed.call_on(batch, self.device)?;
                steps.follow(self.method.body, self.device, arguments, &recording)
            });
            results.push(recording.result);
        }
        Ok(Replay { results, closeness: followed.and_then(|()| steps.judge()) })
    }

    /// Ties the replay to the file: until TorchScript optimises them, their arithmetic is the same.
    fn require_same_first_call(&self, replay: &Replay, exported: &[Value]) -> Result<()> {
        let mut comparison = Comparison::of_equal_sizes(self.stripped);
        comparison.add(&replay.results[0], &exported[0])?;
        comparison.judge().map(drop)
    }

    /// The replay leaves two links open, where floats may differ in their last bit: from the
    /// simulation to the stripped graph, and from the file's first call to its later ones.
    fn require_only_tipping(
        &self,
        simulated: &[Value],
        replayed: &[Value],
        exported: &[Value],
        lowered: &Lowered,
    ) -> Result<()> {
        let is_narrow = lowered.is_narrow();
        if tipping::can_jump(self.stripped, self.method.body, is_narrow) {
            return Ok(());
        }
        let stripped = self.run_stripped(&Hooks::default())?;
        let links = [self.compare(simulated, &stripped)?, self.compare(replayed, exported)?];
        self.judge_links(&links, &stripped, if is_narrow { replayed } else { &[] })
    }

    /// `stripped` are that graph's results. `in_16_bits` are the lowered one's, if it computes so:
    /// each of those roundings can tip too.
    fn judge_links(
        &self,
        links: &[Comparison],
        stripped: &[Value],
        in_16_bits: &[Value],
    ) -> Result<()> {
        if links.iter().all(Comparison::passes_any_tipping) {
            return Ok(());
        }
        let mut tipping = Comparison::new(self.stripped);
        let shifted = tipping::SHIFTS
            .map(|shift| self.run_stripped(&tipping::shifting(self.stripped, shift)));
        for tipped in shifted.into_iter().chain([Ok(in_16_bits.to_vec())]) {
            for (expected, found) in stripped.iter().zip(&tipped?) {
                // Tipping can change even the outputs' structure, or make them infinite.
                if tipping.add(expected, found).is_err() {
                    return Ok(());
                }
            }
        }
        links.iter().try_for_each(|link| link.judge_tipped(&tipping))
    }

    /// `expected` has a result for each batch, and `found` one or more.
    fn compare(&self, expected: &[Value], found: &[Value]) -> Result<Comparison> {
        let mut comparison = Comparison::new(self.stripped);
        for (expected, calls) in expected.iter().zip(found.chunks(found.len() / expected.len())) {
            calls.iter().try_for_each(|found| comparison.add(expected, found))?;
        }
        Ok(comparison)
    }

    fn run_stripped(&self, hooks: &Hooks) -> Result<Vec<Value>> {
        let executor = Executor::new(self.stripped, self.method.body, self.device, hooks);
        self.for_each_batch(&|arguments| executor.run(arguments))
    }

    fn for_each_batch(&self, run: Run) -> Result<Vec<Value>> {
        let call = |batch| {
            self.reseed();
            run(self.feed.call_on(batch, self.device)?)
        };
        self.batches().into_iter().map(call).collect()
    }

    /// Calls `module`, or if the model has state, a fresh one.
    fn call(
        &self,
        module: &Module,
        fresh: &dyn Fn() -> Result<Module>,
        batch: Batch,
    ) -> Result<Value> {
        let fresh = self.stripped.has_state().then(fresh).transpose()?;
        self.reseed();
        let arguments = self.feed.call_on(batch, self.device)?;
        fresh
            .as_ref()
            .unwrap_or(module)
            .call(&self.method.signature.name, arguments)
            .map_err(failed)
    }

    fn reseed(&self) {
        if self.stripped.is_random() {
            tch::manual_seed(0);
        }
    }

    /// The largest comes first, since the file's first call is checked the most closely.
    fn batches(&self) -> Vec<Batch> {
        // A batch of sequences has copies of one sample.
        let most = if self.feed.has_sequences() { 2 } else { self.most_samples.max(2) };
        let sizes = [1, LARGE_BATCH.min(most)];
        let sizes = if self.feed.is_dynamic() { &sizes[..] } else { &sizes[..1] };
        let batches = sizes.iter().enumerate().rev();
        let firsts = batches.map(|(start, size)| self.feed.batch_of(start, *size));
        // A single step may take other kernels than a prefill.
        firsts.flat_map(|first| [first].into_iter().chain(self.feed.step_after(first))).collect()
    }
}

fn failed(cause: Error) -> Error {
    Error::Verification(cause.to_string())
}
