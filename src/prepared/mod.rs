//! A model and its data, made ready once for any number of candidates.

mod data_checks;
mod feeds;
mod holdout;
mod scoring;

pub(crate) use feeds::{Datasets, Feeds};
pub(crate) use holdout::MIN_SAMPLES_TO_SPLIT;

use crate::calibration::{Cache, MemoryBudget};
use crate::data::{Feed, InputSpec};
use crate::error::{Error, Result};
use crate::evaluation::Evaluator;
use crate::export::Comparison;
use crate::graph::{BlockId, Graph, Method};
use crate::import::{self, EXAMPLE_BATCH_SIZE};
use crate::libtorch::{Module, Value};
use crate::metrics::{Metric, OutputTraits};
use crate::model::Model;
use crate::optimize::with_zeroed_padding;
use crate::runtime::{Executor, Hooks};
use crate::scratch::Scratch;
use crate::summary::Reporter;
use scoring::OriginalResults;
use std::path::PathBuf;
use tch::Device;

/// Scoring and verification hold several copies of a call's result, so batches are kept to this.
const MOST_RESULT_ELEMENTS: u64 = 1 << 23;

pub(crate) struct Prepared {
    pub original: Module,
    /// It, and the graph, were changed to give zeros at padded positions.
    pub zeroes_padding: bool,
    pub name: String,
    pub path: PathBuf,
    pub file_bytes: u64,
    pub device: Device,
    pub method: Method,
    /// The method that runs before it, for an encoder-decoder model that has two.
    pub encoder: Option<Encoder>,
    /// The graph as it was imported.
    pub reference: Graph,
    /// The 16-bit type of the model's weights, which the graph computes in `float32` instead.
    pub narrow_kind: Option<tch::Kind>,
    pub feeds: Feeds,
    /// What seems wrong with the calibration data.
    pub data_fault: Option<String>,
    /// The largest batch whose results are small enough to keep several of.
    pub most_samples_per_call: usize,
    pub evaluator: Evaluator,
    pub seed: u64,
    pub progress: Reporter,
    pub scratch: Scratch,
    pub memory: MemoryBudget,
    pub cache: Cache,
    original_results: OriginalResults,
    pub needs: Needs,
}

#[derive(Clone)]
pub(crate) struct Encoder {
    pub method: Method,
    pub calibration: Option<Feed>,
    pub example: Feed,
}

/// What a caller chooses for all candidates alike.
#[derive(Default)]
pub(crate) struct Setup {
    pub datasets: Datasets,
    pub evaluator: Evaluator,
    pub seed: u64,
    pub progress: Reporter,
    pub memory: Option<u64>,
    pub scratch: Scratch,
    /// Padded rows of the outputs are to be zero.
    pub zeroes_padding: bool,
}

/// What a candidate asks of the preparation. Candidates with equal needs can share one.
#[derive(Clone, PartialEq)]
pub(crate) struct Needs {
    /// Some algorithm will run, and those need `float32`.
    pub widens: bool,
    pub training_batch_size: Option<usize>,
    /// Inputs to make up, if there is no data.
    pub input_specs: Vec<InputSpec>,
    /// Whether to hold samples back for scoring, if a checkpoint has settled that.
    pub holds_back: Option<bool>,
    pub has_callers_loop: bool,
}

impl Prepared {
    /// Enough to describe the model. It need not have data.
    pub fn for_inspection(model: &Model, setup: Setup, needs: Needs) -> Result<Self> {
        Self::import(model, setup, needs, false)
    }

    /// Also finds now what would otherwise fail only after the model is compressed.
    pub fn for_export(model: &Model, setup: Setup, needs: Needs) -> Result<Self> {
        let mut prepared = Self::import(model, setup, needs, true)?;
        let original = model.loaded_method()?;
        if let (None, Some(feed)) = (&prepared.evaluator.metric, &prepared.feeds.training)
            && (prepared.evaluator)
                .has_multi_hot_labels(&|batch, _| original.run(feed, batch), feed)?
        {
            tracing::info!(
                "{}: a sample can have several classes, so training is multi-label and the metric is f1",
                feed.origin()
            );
            prepared.evaluator.metric = Some(Metric::multi_label());
        }
        let feed = &prepared.feeds.evaluation()?.0;
        prepared.evaluator.check(&|batch, _| original.run(feed, batch), feed)?;
        Ok(prepared)
    }

    fn import(model: &Model, setup: Setup, needs: Needs, will_export: bool) -> Result<Self> {
        let Setup { datasets, evaluator, seed, progress, memory, scratch, zeroes_padding } = setup;
        let mut graph = model.graph()?.clone();
        let method = graph.method(&model.signature()?.name)?.clone();
        let has_batch_size = datasets.batch_size.is_some();
        let mut feeds = Feeds::new(model, datasets, &needs, seed)?;
        let will_train = feeds.training.is_some() || needs.has_callers_loop;
        let encoder = feeds.example().ok().and_then(Feed::encoder).map(|(name, example)| {
            let calibration = feeds.calibration.as_ref().and_then(|feed| Some(feed.encoder()?.1));
            Ok::<_, Error>(Encoder { method: graph.method(name)?.clone(), calibration, example })
        });
        let encoder = encoder.transpose()?;
        if will_train && encoder.is_some() {
            return Err(Error::Config(
                "training needs a model whose encoder and decoder run in one call".to_owned(),
            ));
        }
        let example = feeds.example().ok().map(|feed| (method.body, feed));
        import::normalize(&mut graph, example, will_train)?;
        if will_export {
            model.tell_fixed_axes();
            require_faithful(model, &graph, &method, feeds.example()?)?;
            if let Some(Encoder { method, example, .. }) = &encoder {
                require_faithful(model, &graph, method, example)?;
            }
        }
        let zeroed =
            zeroes_padding.then(|| with_zeroed_padding(&mut graph, method.body, feeds.example()?));
        let zeroed = zeroed.transpose()?.flatten();
        let narrow_kind = if needs.widens { import::widen(&mut graph)? } else { None };

        let samples =
            feeds.example().map_or(1, |feed| feed.batch_of(0, EXAMPLE_BATCH_SIZE).size as u64);
        let most_samples_per_call = (MOST_RESULT_ELEMENTS * samples
            / graph.result_elements(method.body).max(1))
        .max(1) as usize;
        if !has_batch_size {
            feeds.most_scored_at_once = most_samples_per_call;
        }
        let limit = memory.unwrap_or_else(|| MemoryBudget::default_limit(model.file_bytes));
        Ok(Self {
            zeroes_padding: zeroed.is_some(),
            original: zeroed.map_or_else(|| model.module.copy(), Ok)?,
            name: model.name.clone(),
            path: model.path.clone(),
            file_bytes: model.file_bytes,
            device: model.device,
            method,
            encoder,
            evaluator: Evaluator { traits: OutputTraits::of(&graph), ..evaluator },
            reference: graph,
            narrow_kind,
            feeds,
            data_fault: None,
            most_samples_per_call,
            seed,
            progress,
            memory: MemoryBudget::new(limit, scratch.clone()),
            scratch,
            cache: Cache::default(),
            original_results: OriginalResults::default(),
            needs,
        })
    }

    /// Of the methods that data reaches.
    pub fn bodies(&self) -> Vec<BlockId> {
        self.encoder.iter().map(|encoder| encoder.method.body).chain([self.method.body]).collect()
    }

    /// For the method that data goes to, in any stage of the graph.
    pub fn executor<'a>(&self, graph: &'a Graph, hooks: &'a Hooks<'a>) -> Executor<'a> {
        Executor::new(graph, self.method.body, self.device, hooks)
    }

    pub fn run_reference(&self, arguments: Vec<Value>) -> Result<Value> {
        self.executor(&self.reference, &Hooks::default()).run(arguments)
    }

    pub fn check_calibration_data(&mut self) -> Result<()> {
        if let Some(feed) = &self.feeds.calibration {
            self.data_fault = data_checks::check(&self.reference, self.method.body, feed)?;
        }
        Ok(())
    }

    /// From now on it keeps what a candidate measures, and the original's results, for the next one.
    pub fn keep_measurements(&mut self) {
        self.cache = Cache::keeping();
        self.keep_original_results();
    }

    /// For another candidate. It shares the data, the memory budget and the measurements.
    pub fn share(&self) -> Result<Self> {
        Ok(Self {
            original: self.original.copy()?,
            name: self.name.clone(),
            path: self.path.clone(),
            method: self.method.clone(),
            encoder: self.encoder.clone(),
            reference: self.reference.clone(),
            feeds: self.feeds.clone(),
            data_fault: self.data_fault.clone(),
            evaluator: self.evaluator.clone(),
            progress: self.progress.clone(),
            scratch: self.scratch.clone(),
            memory: self.memory.clone(),
            cache: self.cache.clone(),
            original_results: self.original_results.clone(),
            needs: self.needs.clone(),
            ..*self
        })
    }
}

/// Everything later is judged against the imported graph, so it must equal the model.
fn require_faithful(model: &Model, graph: &Graph, method: &Method, feed: &Feed) -> Result<()> {
    // A file's integer kernels round differently from the graph that it embeds.
    if graph.has_state() || graph.is_random() || !model.module.embedded_graph.is_empty() {
        return Ok(());
    }
    let batch = feed.batch_of(0, 1);
    let hooks = Hooks::default();
    let mut comparison = Comparison::new(graph);
    // Traced code asks for TF32 itself, whatever libtorch's setting is.
    if model.device.is_cuda() {
        comparison.allow_tf32();
    }
    let expected =
        model.module.call(&method.signature.name, feed.call_on(batch, model.module.device)?)?;
    let found = Executor::new(graph, method.body, model.device, &hooks).run(feed.call(batch)?)?;
    match comparison.add(&expected, &found).and_then(|()| comparison.judge()) {
        Err(Error::Verification(cause)) => Err(Error::Model(format!(
            "{}: its imported graph differs from it: {cause}",
            model.name
        ))),
        other => other.map(drop),
    }
}
