//! The phases from stripping to a verified archive.

use super::Session;
use super::attempt::Attempt;
use crate::candidate::{Candidate, surviving_metadata};
use crate::config::Config;
use crate::error::Result;
use crate::evaluation::{time, timed_batch};
use crate::export::{Artifact, ExportedFile};
use crate::libtorch::{AllocatorMode, release_spare_memory};
use crate::metrics::VERDICT_TARGET;
use crate::prepared::Prepared;
use crate::report;
use crate::rewrite::Metadata;
use crate::summary::{Figures, SearchReport, Summary};
use crate::training::TrainingRecord;
use std::fmt;
use std::path::Path;
use std::time::Duration;

const LATENCY_BUDGET: Duration = Duration::from_millis(500);

/// An exported model that has been loaded afresh and verified.
pub struct Compressed {
    file: ExportedFile,
    summary: Summary,
    config: Config,
    metadata: Metadata,
}

impl Compressed {
    /// Writes the TorchScript file. One that is already there stays whole if this fails.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.file.save(path.as_ref())
    }

    /// The [metadata](crate::SessionBuilder::metadata) of the nodes that the export has.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The config that gives this file from the same model, data and options. After a search it is the
    /// one that was chosen, and needs no target.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// What compressing did to size, speed and accuracy.
    pub fn summary(&self) -> &Summary {
        &self.summary
    }
}

impl Compressed {
    fn new(
        candidate: &Candidate,
        record: TrainingRecord,
        search: Option<SearchReport>,
        metadata: &Metadata,
    ) -> Result<Self> {
        let Candidate { prepared, settings, .. } = candidate;
        let Prepared { method, progress, .. } = prepared;
        let scored_on = prepared.feeds.evaluation()?.1;
        let rounded = candidate.stripped()?;
        let _allocator = rounded.expands_weights().then(AllocatorMode::releasing);
        let mut budget = None;
        let mut attempt = match settings.max_drop {
            Some(max_drop) => {
                let trial = candidate.meet_budget(&rounded, max_drop)?;
                budget = Some(trial.budget);
                Attempt::new(candidate, trial.graph, Some(trial.evaluation))?
            }
            None => Attempt::new(candidate, rounded, None)?,
        };
        let mut repair = None;
        if let Some(limits) = settings.config.repair()
            && budget.is_none()
            && attempt.needs_repair(scored_on)
            && let Some(repaired) = candidate.repair(&attempt.evaluation, limits)?
        {
            drop(attempt);
            repair = Some(repaired.repair);
            attempt = Attempt::new(candidate, repaired.graph, Some(repaired.evaluation))?;
        }
        let Attempt { stripped, artifact, optimizations, verification, exported, mut evaluation } =
            attempt;
        let Artifact { file, lowered, weight_bytes } = artifact;

        let example = prepared.feeds.example()?;
        let batch_size = search.as_ref().map_or(1, |search| search.batch_size);
        let batch = timed_batch(example, batch_size);
        let original = prepared.original_beside(exported.device)?;
        let methods = [&original, &exported].map(|module| prepared.method_of(module));
        let times =
            progress.step("timing", || time(&methods, example, batch_size, LATENCY_BUDGET))?;
        let latency = [times[0].latency, times[1].latency];
        let devices = [original.device, exported.device];
        // A file that is made for a GPU need not be fast without one.
        let is_fair =
            devices[0] == devices[1] && (devices[1].is_cuda() || !settings.target.is_for_gpu());
        let is_slower = is_fair && latency[1].is_clearly_slower_than(latency[0]);
        // Describing the layers, and finding those to blame, take memory of their own.
        drop((original, exported));
        release_spare_memory();

        let (mut plan, counts, counted) = report::describe(candidate, &stripped)?;
        report::note_restored(&mut plan, &stripped, budget.as_ref(), repair.as_ref());
        plan.layers
            .iter_mut()
            .for_each(|layer| layer.kernel = lowered.kernels.get(&layer.name).cloned());
        let (original, original_counts, _) = report::describe(candidate, &prepared.reference)?;
        report::layer_changes::record(candidate, &stripped, &weight_bytes, &original, &mut plan)?;
        let left_float = report::left_float::measure(&counted, &prepared.bodies(), &plan);
        drop(counted);
        let before = Figures::new(
            prepared.file_bytes,
            devices[0],
            latency[0],
            times[0].generation,
            evaluation.reference_accuracy,
            original_counts,
        );
        let after = Figures::new(
            file.bytes,
            devices[1],
            latency[1],
            times[1].generation,
            evaluation.accuracy,
            counts,
        );

        let verdict = candidate.verdict(&evaluation, scored_on, &verification, &stripped, &plan)?;
        evaluation.verdict = Some(verdict.clone());
        let summary = Summary {
            model: prepared.name.clone(),
            export: settings.target.name(),
            float_type: lowered.float_type,
            only_stores_16_bits: candidate.halves_weights() && !settings.target.is_for_gpu(),
            before,
            after,
            latency_batch_size: batch.size,
            is_slower,
            scored_on,
            evaluation,
            optimizations,
            verification,
            training: record.history,
            fitted_start: record.fitted_start,
            budget,
            repair,
            search,
            left_float,
            signature: method.signature.clone(),
            example: example.specs(batch)?,
            plan,
            verdict,
        };
        let config = settings.config.clone();
        Ok(Self { file, summary, config, metadata: surviving_metadata(metadata, &stripped) })
    }
}

impl fmt::Debug for Compressed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Compressed").field("file_bytes", &self.file.bytes).finish_non_exhaustive()
    }
}

impl Session {
    /// Exports the model, verifies the export, and measures it against the original. A bad
    /// [verdict](Summary::verdict) is a warning; NaN or infinity where the original is finite is an error.
    pub fn finish(self) -> Result<Compressed> {
        let compressed = self.finish_without_warnings()?;
        for warning in compressed.summary.warnings() {
            tracing::warn!(target: VERDICT_TARGET, "{warning}");
        }
        Ok(compressed)
    }

    pub(crate) fn finish_without_warnings(self) -> Result<Compressed> {
        let _guard = tch::no_grad_guard();
        let (candidate, record) = self.trainee.finish()?;
        Compressed::new(&candidate, record, self.search, &self.metadata)
    }
}
