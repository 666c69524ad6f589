//! Exports a graph, verifies the file, and scores it.

use crate::candidate::Candidate;
use crate::error::Result;
use crate::export::{Artifact, Verifier};
use crate::graph::Graph;
use crate::libtorch::{Module, WithoutTf32, release_spare_memory};
use crate::metrics::Quality;
use crate::plan::Optimization;
use crate::prepared::Encoder;
use crate::runtime::{Executor, Hooks};
use crate::summary::{Evaluation, ScoredOn, Verification};

/// A graph, its verified file, and that file's scores.
pub(super) struct Attempt {
    pub stripped: Graph,
    pub artifact: Artifact,
    pub optimizations: Vec<Optimization>,
    pub verification: Verification,
    pub exported: Module,
    pub evaluation: Evaluation,
}

impl Attempt {
    /// A graph whose layers were restored comes with its `scores`, and is its own simulation.
    pub fn new(
        candidate: &Candidate,
        mut stripped: Graph,
        scores: Option<Evaluation>,
    ) -> Result<Self> {
        let prepared = &candidate.prepared;
        let progress = &prepared.progress;
        let device = candidate.export_device();
        let feed = prepared.feeds.example()?;
        let exact = WithoutTf32::on(prepared.device)?;
        let verifier = |stripped, device, simulate| Verifier {
            stripped,
            method: &prepared.method,
            feed,
            most_samples: prepared.most_samples_per_call,
            device,
            simulate,
        };
        let simulation = |arguments| candidate.simulate(arguments);
        let mut simulate = scores.is_none().then_some(&simulation as _);

        candidate.simplify(&mut stripped)?;
        // Another device draws other random numbers, and halved weights give other answers. Then
        // the simulation is compared with the graph as it is now, and the file with the graph.
        let simplified =
            (device != prepared.device || candidate.halves_weights()).then(|| stripped.clone());
        if let Some(simplified) = &simplified {
            verifier(simplified, prepared.device, simulate.take()).verify_graph()?;
        }
        candidate.halve_weights(&mut stripped)?;
        let exportable = progress.step("optimizing", || candidate.exportable(&stripped))?;
        let artifact = progress.step("exporting", || candidate.export(&exportable))?;
        release_spare_memory();

        // The optimized graph is held to the one that it was made from, if nothing earlier is left.
        let hooks = Hooks::default();
        let unoptimized = |arguments| {
            Executor::new(&exportable.stripped, prepared.method.body, device, &hooks).run(arguments)
        };
        if !exportable.optimizations.is_empty() {
            simulate.get_or_insert(&unoptimized);
        }
        let (verification, exported) = progress.step("verifying", || {
            verifier(&exportable.optimized, device, simulate)
                .verify(&artifact.file, &artifact.lowered)
        })?;
        let verification = match &prepared.encoder {
            Some(encoder) => {
                let Encoder { method, example: feed, .. } = encoder;
                let unoptimized = |arguments| {
                    Executor::new(&exportable.stripped, method.body, device, &hooks).run(arguments)
                };
                let verifier =
                    Verifier { method, feed, ..verifier(&exportable.optimized, device, None) };
                let verifier = Verifier { simulate: Some(&unoptimized), ..verifier };
                let (of_encoder, _) = progress
                    .step("verifying", || verifier.verify(&artifact.file, &artifact.lowered))?;
                verification.or_worse(of_encoder)
            }
            None => verification,
        };
        drop(exact);
        tracing::debug!("{verification}");
        let evaluation = scores.map_or_else(|| prepared.score(&exported), Ok)?;
        Ok(Self {
            stripped,
            artifact,
            optimizations: exportable.optimizations,
            verification,
            exported,
            evaluation,
        })
    }

    /// Whether more precision could help. Made-up inputs say too little, and sums that overflow have
    /// another cure.
    pub fn needs_repair(&self, scored_on: ScoredOn) -> bool {
        self.evaluation.level() != Quality::Good
            && scored_on != ScoredOn::MadeUp
            && self.verification.overflow_advice.is_none()
    }
}
