//! One config applied to a prepared model: its graph, and the algorithms that change it.

mod budget;
mod exporting;
mod repair;
mod restore;
mod transforms;

pub(crate) use restore::Restorer;
pub(crate) use transforms::surviving_metadata;

use crate::algorithms::{Algorithm, constraints};
use crate::calibration::Context;
use crate::config::Config;
use crate::error::Result;
use crate::graph::{Graph, Node};
use crate::import::{EXAMPLE_BATCH_SIZE, record_examples};
use crate::libtorch::{AllocatorMode, Value, release_spare_memory};
use crate::plan::TrainingLength;
use crate::prepared::Prepared;
use crate::rewrite::{DropActivationQuantizers, rewrite};
use crate::runtime::Hooks;
use crate::targets::Target;

pub(crate) struct Candidate {
    pub prepared: Prepared,
    pub settings: Settings,
    pub graph: Graph,
    /// In the order in which they run.
    pub algorithms: Vec<Box<dyn Algorithm>>,
    /// A search set the amounts in its config, so they are not the user's to change.
    pub is_searched: bool,
    /// The same again for an encoder that is a method of its own, or else none.
    encoder_algorithms: Vec<Box<dyn Algorithm>>,
    /// The graph before rounding, from which layers are restored or blamed. `None` in training.
    unrounded: Option<Graph>,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub config: Config,
    pub target: &'static dyn Target,
    pub training: Option<TrainingLength>,
    /// In points of the metric.
    pub max_drop: Option<f64>,
}

impl Settings {
    fn context<'a>(&'a self, prepared: &'a Prepared) -> Context<'a> {
        Context {
            body: prepared.method.body,
            encoder_and_decoder: prepared.bodies().try_into().ok(),
            config: self.config.source(),
            reference: &prepared.reference,
            calibration: prepared.feeds.calibration.as_ref(),
            example: prepared.feeds.example().ok(),
            output: prepared.evaluator.output.as_deref(),
            device: prepared.device,
            seed: prepared.seed,
            training: self.training,
            constrains_weights: self
                .config
                .sections()
                .iter()
                .any(|section| section.stage.constrains_weights()),
            repairs: self.config.repair().is_some(),
            weighs_classes: false,
            target: self.target,
            progress: &prepared.progress,
            memory: &prepared.memory,
            cache: &prepared.cache,
            most_samples_per_call: prepared.most_samples_per_call,
        }
    }

    fn encoder_context<'a>(&'a self, prepared: &'a Prepared) -> Option<Context<'a>> {
        let encoder = prepared.encoder.as_ref()?;
        Some(Context {
            body: encoder.method.body,
            calibration: encoder.calibration.as_ref(),
            example: Some(&encoder.example),
            output: None,
            ..self.context(prepared)
        })
    }
}

impl Candidate {
    /// `graph` is the prepared one, perhaps transformed. No algorithm has run yet.
    pub fn new(mut prepared: Prepared, mut graph: Graph, settings: Settings) -> Result<Self> {
        let is_foreign = |quantizer: &Node| !settings.target.keeps_quantizer(quantizer);
        rewrite(&mut graph, &[&DropActivationQuantizers(&is_foreign)])?;
        if settings.max_drop.is_some() {
            prepared.keep_original_results();
        }
        let algorithms = constraints::around(settings.config.algorithms());
        let encoder_algorithms = match prepared.encoder {
            Some(_) => constraints::around(settings.config.algorithms()),
            None => Vec::new(),
        };
        Ok(Self {
            prepared,
            settings,
            graph,
            algorithms,
            is_searched: false,
            encoder_algorithms,
            unrounded: None,
        })
    }

    pub fn all_algorithms(&self) -> impl Iterator<Item = &Box<dyn Algorithm>> {
        self.encoder_algorithms.iter().chain(&self.algorithms)
    }

    /// Takes each algorithm through one phase, in the encoder and then in the other method.
    fn run_phase(
        &mut self,
        mut phase: impl FnMut(&mut dyn Algorithm, &mut Graph, &Context) -> Result<()>,
    ) -> Result<()> {
        let context = self.settings.context(&self.prepared);
        let encoder = self.settings.encoder_context(&self.prepared);
        for (at, algorithm) in self.algorithms.iter_mut().enumerate() {
            if let Some(context) = &encoder {
                phase(self.encoder_algorithms[at].as_mut(), &mut self.graph, context)?;
            }
            phase(algorithm.as_mut(), &mut self.graph, &context)?;
        }
        Ok(())
    }

    pub fn context(&self) -> Context<'_> {
        self.settings.context(&self.prepared)
    }

    /// The parts that a phase works on.
    pub fn parts(&mut self) -> (&mut [Box<dyn Algorithm>], &mut Graph, Context<'_>) {
        (&mut self.algorithms, &mut self.graph, self.settings.context(&self.prepared))
    }

    /// Has the algorithms decide where to act, without reading weights or data.
    pub fn place(&mut self) -> Result<()> {
        self.run_phase(|algorithm, graph, context| algorithm.place(graph, context))
    }

    /// Restructures the graph, places the algorithms, and fits them.
    pub fn fit(&mut self) -> Result<()> {
        let _allocator = self.graph.expands_weights().then(AllocatorMode::releasing);
        self.run_phase(|algorithm, graph, context| algorithm.restructure(graph, context))?;
        self.place()?;
        let mut unrounded = None;
        self.run_phase(|algorithm, graph, context| {
            if context.training.is_none() && algorithm.rounds() {
                unrounded.get_or_insert_with(|| graph.clone());
            }
            algorithm.fit(graph, context)
        })?;
        self.unrounded = unrounded;
        release_spare_memory();
        Ok(())
    }

    /// Computes what an export would.
    pub fn simulate(&self, arguments: Vec<Value>) -> Result<Value> {
        self.simulate_with(Hooks::default(), arguments)
    }

    /// The algorithms' hooks come after the given ones.
    pub fn simulate_with<'a>(
        &'a self,
        mut hooks: Hooks<'a>,
        arguments: Vec<Value>,
    ) -> Result<Value> {
        self.algorithms.iter().for_each(|algorithm| algorithm.attach(&mut hooks));
        self.prepared.executor(&self.graph, &hooks).run(arguments)
    }

    /// The graph with all hooks made permanent.
    pub fn stripped(&self) -> Result<Graph> {
        self.stripped_of(|_| true)
    }

    /// After training, that is the graph without its quantizers and clusters.
    pub fn before_rounding(&self) -> Result<Graph> {
        self.unrounded.clone().map_or_else(|| self.stripped_of(|algorithm| !algorithm.rounds()), Ok)
    }

    fn stripped_of(&self, counts: impl Fn(&dyn Algorithm) -> bool) -> Result<Graph> {
        let mut graph = self.graph.clone();
        graph.detach_weights()?;
        let algorithms = || self.all_algorithms().filter(|algorithm| counts(algorithm.as_ref()));
        algorithms().try_for_each(|algorithm| algorithm.strip(&mut graph))?;
        algorithms().try_for_each(|algorithm| algorithm.shrink(&mut graph))?;
        record_examples(
            &mut graph,
            self.prepared.method.body,
            self.prepared.feeds.example()?,
            EXAMPLE_BATCH_SIZE,
        )?;
        Ok(graph)
    }
}
