//! What each command does. Each returns the text for stdout.

use super::flags::Reading;
use super::flags::{Bench, Command, Compress, Eval, Inputs, Inspect, Plan, Run};
use super::{Result, Terminal, paths};
use serde_json::Value as Json;
use std::path::Path;
use std::path::PathBuf;
use tchpress::tch::IValue;
use tchpress::{Benchmark, Config, Dataset, Model, Session, SessionBuilder};
use tchpress::{DataOptions, EvaluationBuilder};

const DEFAULT_RECIPE: &str = "int8";

/// Passes a builder each value that a flag was given.
trait With: Sized {
    fn with<T>(
        self,
        values: impl IntoIterator<Item = T>,
        set: impl FnMut(Self, T) -> Self,
    ) -> Self {
        values.into_iter().fold(self, set)
    }
}

impl<T> With for T {}

pub fn run(command: Command, terminal: &Terminal) -> Result<String> {
    match command {
        Command::Compress(flags) => compress(&flags, terminal),
        Command::Inspect(flags) => inspect(&flags),
        Command::Eval(flags) => eval(&flags, terminal),
        Command::Bench(flags) => bench(&flags, terminal),
        Command::Config { source } => config(&source),
    }
}

fn compress(flags: &Compress, terminal: &Terminal) -> Result<String> {
    let inputs = [
        &flags.plan.config,
        &flags.plan.inputs.data,
        &flags.val,
        &flags.train,
        &flags.run.reading.tokenizer,
    ]
    .into_iter()
    .flatten();
    paths::check_outputs(
        [&flags.out].into_iter().chain(&flags.report),
        inputs.chain([&flags.model]).chain(&flags.run.load_library),
    )?;
    let (config, model) = (flags.plan.config()?, flags.run.load(&flags.model)?);
    let model =
        flags.drop_method.iter().try_fold(model, |model, name| model.without_method(name))?;
    let open =
        |path: &Option<PathBuf>| path.as_deref().map(|path| flags.run.open(path)).transpose();
    let builder = flags
        .plan
        .builder(&model, &config, &flags.run)?
        .seed(flags.seed)
        .on_progress(terminal.progress())
        .with(open(&flags.val)?, SessionBuilder::validation)
        .with(open(&flags.train)?, SessionBuilder::training_data)
        .with(flags.batch_size, SessionBuilder::batch_size)
        .with(flags.epochs, SessionBuilder::epochs)
        .with(&flags.checkpoint, SessionBuilder::checkpoint)
        .with(flags.scoring.metric.clone(), SessionBuilder::metric)
        .with(flags.scoring.output.as_deref(), SessionBuilder::output)
        .with(flags.max_drop, SessionBuilder::max_drop);
    let compressed = builder.build()?.finish()?;
    // The model goes last, so that a failed run never replaces an earlier one.
    flags.report.iter().try_for_each(|path| compressed.summary().save(path))?;
    compressed.save(&flags.out)?;
    let summary = compressed.summary();
    Ok(format!("{summary}\n\nWrote {}, with {}", flags.out.display(), summary.usage(&flags.out)))
}

fn inspect(flags: &Inspect) -> Result<String> {
    let (config, model) = (flags.plan.config()?, flags.run.load(&flags.model)?);
    let inspection = flags.plan.builder(&model, &config, &flags.run)?.inspect()?;
    Ok(if flags.json { inspection.to_json() } else { inspection.to_string() })
}

fn eval(flags: &Eval, terminal: &Terminal) -> Result<String> {
    let model = flags.run.load(&flags.model)?;
    let reference = flags.against.as_ref().map(|path| flags.run.load(path)).transpose()?;
    let builder = model
        .evaluate(flags.run.open(&flags.val)?)
        .on_progress(terminal.progress())
        .with(&reference, EvaluationBuilder::against)
        .with(flags.batch_size, EvaluationBuilder::batch_size)
        .with(flags.scoring.metric.clone(), EvaluationBuilder::metric)
        .with(flags.scoring.output.as_deref(), EvaluationBuilder::output);
    let evaluation = builder.run()?;
    Ok(if flags.json { evaluation.to_json() } else { evaluation.to_string() })
}

fn bench(flags: &Bench, terminal: &Terminal) -> Result<String> {
    let models: Vec<Model> =
        flags.models.iter().map(|path| flags.run.load(path)).collect::<Result<_>>()?;
    let mut builder = Benchmark::builder(&models).on_progress(terminal.progress());
    let mut sizes = flags.batch_size.clone();
    if let Some(example) = flags.inputs.example()? {
        sizes.extend(sizes.is_empty().then(|| example.sample_count()));
        builder = builder.data(example);
    }
    if let Some(path) = &flags.inputs.data {
        builder = builder.data(flags.run.open(path)?);
    }
    let benchmark =
        sizes.into_iter().fold(builder, |builder, size| builder.batch_size(size)).run()?;
    Ok(if flags.json { benchmark.to_json() } else { benchmark.to_string() })
}

fn config(source: &Path) -> Result<String> {
    let name = source.to_string_lossy();
    let looks_like_a_file = source.is_file() || name.contains(['.', '/']);
    let is_recipe = Config::recipe_names().any(|known| known == name) || !looks_like_a_file;
    Ok(if is_recipe { Config::recipe(&name) } else { Config::open(source) }?.to_json())
}

impl Plan {
    fn config(&self) -> tchpress::Result<Config> {
        let recipe = || Config::recipe(self.recipe.as_deref().unwrap_or(DEFAULT_RECIPE));
        self.config.as_ref().map_or_else(recipe, Config::open)
    }

    fn builder<'a>(
        &self,
        model: &'a Model,
        config: &Config,
        run: &Run,
    ) -> Result<SessionBuilder<'a>> {
        let builder = Session::builder(model, config).export(self.export);
        Ok(match (&self.inputs.data, self.inputs.example()?) {
            (Some(path), _) => builder.calibration(run.open(path)?),
            (None, Some(example)) => builder.example(example),
            (None, None) => builder,
        })
    }
}

impl Inputs {
    fn example(&self) -> tchpress::Result<Option<Dataset>> {
        (!self.input.is_empty()).then(|| Dataset::example(&self.input)).transpose()
    }
}

impl Run {
    fn open(&self, path: &Path) -> tchpress::Result<Dataset> {
        let Reading { resize, crop, mean, std, tokenizer, max_length, text_column, label_column } =
            &self.reading;
        let options = DataOptions::default()
            .with(*resize, DataOptions::resize)
            .with(*crop, DataOptions::crop)
            .with(mean.as_deref(), DataOptions::mean)
            .with(std.as_deref(), DataOptions::std)
            .with(tokenizer, DataOptions::tokenizer)
            .with(*max_length, DataOptions::max_length)
            .with(text_column.iter().map(String::as_str), DataOptions::text_column)
            .with(label_column.as_deref(), DataOptions::label_column);
        Dataset::open_with(path, &options)
    }

    fn load(&self, path: &Path) -> Result<Model> {
        self.threads.into_iter().for_each(tchpress::tch::set_num_threads);
        self.load_library.iter().try_for_each(tchpress::load_library)?;
        let model = Model::load(path, self.device)?.with_method(&self.method)?;
        Ok(self
            .arg
            .iter()
            .try_fold(model, |model, (name, value)| model.with_argument(name, ivalue(value)))?)
    }
}

fn ivalue(json: &Json) -> IValue {
    match json {
        Json::Null => IValue::None,
        Json::Bool(value) => IValue::Bool(*value),
        Json::Number(value) => {
            value.as_i64().map_or(IValue::Double(value.as_f64().unwrap_or(f64::NAN)), IValue::Int)
        }
        Json::String(text) => IValue::String(text.clone()),
        Json::Array(items) => IValue::GenericList(items.iter().map(ivalue).collect()),
        Json::Object(entries) => IValue::GenericDict(
            entries.iter().map(|(key, value)| (key.as_str().into(), ivalue(value))).collect(),
        ),
    }
}
