//! Runs one config to a written file, and measures that.

use super::configs::draft;
use super::profile::Profile;
use crate::candidate::{Candidate, Settings};
use crate::config::Config;
use crate::error::Result;
use crate::evaluation::time;
use crate::export::Artifact;
use crate::graph::Graph;
use crate::libtorch::release_spare_memory;
use crate::metrics::Quality;
use crate::summary::{Evaluation, Repair};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;
use tracing::subscriber::{NoSubscriber, with_default};

/// A speed-up is the median of this many, so that a busy moment spoils only one.
const TIMINGS: usize = 5;
const TIMING_BUDGET: Duration = Duration::from_secs(1);
const DRAFT_SAMPLES: usize = 8;

pub(super) struct Trial {
    /// Fitted.
    pub candidate: Candidate,
    pub evaluation: Evaluation,
    pub repair: Option<Repair>,
    pub written: Rc<Written>,
    /// By the name of each layer.
    pub weights: HashMap<String, StoredWeight>,
}

/// A file, and the graph that it was made from.
pub(super) struct Written {
    graph: Graph,
    pub artifact: Artifact,
}

pub(super) struct StoredWeight {
    pub bytes: u64,
    pub bits: Option<u32>,
    /// It has no zeros or clusters to keep, and no form of a user's.
    pub is_plain: bool,
}

/// The model that every trial starts from.
pub(super) struct Trials {
    /// No algorithm runs on it.
    pub unfitted: Candidate,
    pub batch_size: usize,
}

impl Trials {
    pub fn run(&self, config: Config) -> Result<Trial> {
        let mut candidate = self.candidate(config)?;
        candidate.fit()?;
        let mut written = Written::new(&candidate, candidate.stripped()?)?;
        let mut evaluation =
            candidate.prepared.score(&written.artifact.file.load(candidate.export_device())?)?;
        let mut repair = None;
        if let Some(limits) = candidate.settings.config.repair()
            && evaluation.level() != Quality::Good
            && let Some(repaired) = candidate.repair(&evaluation, limits)?
        {
            written = Written::new(&candidate, repaired.graph)?;
            evaluation = repaired.evaluation;
            repair = Some(repaired.repair);
        }
        release_spare_memory();
        Ok(Trial {
            weights: written.weights(),
            candidate,
            evaluation,
            repair,
            written: Rc::new(written),
        })
    }

    /// A file with the layers and kernels of `config`, and weights that nobody should use.
    pub fn draft(&self, config: &Config) -> Result<Written> {
        let mut candidate = self.candidate(draft(config)?)?;
        let feeds = &mut candidate.prepared.feeds;
        feeds.calibration = feeds.calibration.take().map(|feed| feed.first(DRAFT_SAMPLES));
        with_default(NoSubscriber::new(), || candidate.fit())?;
        Written::new(&candidate, candidate.stripped()?)
    }

    /// How many times as fast `written` is as `other`, or without one, as the original.
    pub fn speedup(&self, written: &Written, other: Option<&Written>) -> Result<f64> {
        let prepared = &self.unfitted.prepared;
        let device = self.unfitted.export_device();
        let load = |written: &Written| written.artifact.file.load(device);
        let modules =
            [other.map_or_else(|| prepared.original_beside(device), load)?, load(written)?];
        let methods = modules.each_ref().map(|module| prepared.method_of(module));
        let feed = prepared.feeds.example()?;
        let mut ratios = Vec::new();
        prepared.progress.each("timing", 0..TIMINGS, |_| -> Result<()> {
            let times = time(&methods, feed, self.batch_size, TIMING_BUDGET)?;
            ratios.push(times[0].latency.median / times[1].latency.median);
            Ok(())
        })?;
        ratios.sort_by(f64::total_cmp);
        Ok(ratios[TIMINGS / 2])
    }

    pub fn profile(&self, models: [&Written; 2]) -> Result<[Profile; 2]> {
        let prepared = &self.unfitted.prepared;
        let feed = prepared.feeds.example()?.clone().on(self.unfitted.export_device());
        let models = models.map(|written| (&written.graph, &written.artifact.lowered));
        let measure = || Profile::measure(models, prepared.method.body, &feed, self.batch_size);
        prepared.progress.step("timing layers", measure)
    }

    fn candidate(&self, config: Config) -> Result<Candidate> {
        let Candidate { prepared, graph, settings, .. } = &self.unfitted;
        Candidate::new(
            prepared.share()?,
            graph.clone(),
            Settings { config, max_drop: None, ..settings.clone() },
        )
    }
}

impl Written {
    fn new(candidate: &Candidate, mut graph: Graph) -> Result<Self> {
        let artifact =
            candidate.prepared.progress.step("exporting", || candidate.write(&mut graph))?;
        Ok(Self { graph, artifact })
    }

    fn weights(&self) -> HashMap<String, StoredWeight> {
        let graph = &self.graph;
        let layers =
            graph.nodes().into_iter().filter_map(|id| graph.layer(id)).chain(graph.other_layers());
        let describe = |layer: crate::graph::Layer| {
            let weight = graph.weight(layer.weight);
            let stored = StoredWeight {
                bytes: self.artifact.weight_bytes.get(&layer.weight).copied().unwrap_or(0),
                bits: weight.encoding.as_quantized().map(|codes| codes.bits),
                is_plain: !weight.zeros.holds()
                    && !weight.clusters.holds()
                    && weight.encoding.stored_by().is_none(),
            };
            (graph.node(layer.node).name.clone(), stored)
        };
        layers.map(describe).collect()
    }
}

impl Trial {
    pub fn file_bytes(&self) -> u64 {
        self.written.artifact.file.bytes
    }
}
