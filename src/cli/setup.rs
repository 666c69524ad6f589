//! From flags to models, data and builders.

use super::flags::{
    CropSize, ImageSize, InputFlags, PlanFlags, ReadingFlags, RunFlags, TargetFlags, WorkFlags,
};
use super::terminal::Terminal;
use crate::auto::SizeTarget;
use crate::model::FORWARD;
use crate::{Config, DataOptions, Dataset, Error, Model, Result, Session, SessionBuilder};
use serde_json::{Value as Json, json};
use std::path::{Path, PathBuf};
use tch::IValue;

const DEFAULT_RECIPE: &str = "int8";

/// Passes a builder each value that a flag was given.
pub trait With: Sized {
    fn with<T>(
        self,
        values: impl IntoIterator<Item = T>,
        set: impl FnMut(Self, T) -> Self,
    ) -> Self {
        values.into_iter().fold(self, set)
    }
}

impl<T> With for T {}

impl WorkFlags {
    pub fn load(&self, path: &Path) -> Result<Model> {
        self.drop_method
            .iter()
            .try_fold(self.run.load(path)?, |model, name| model.without_method(name))
    }

    pub fn builder<'a>(
        &self,
        model: &'a Model,
        config: &Config,
        terminal: &Terminal,
    ) -> SessionBuilder<'a> {
        Session::builder(model, config)
            .seed(self.seed)
            .on_progress(terminal.progress())
            .with(self.batch_size, SessionBuilder::batch_size)
            .with(self.epochs, SessionBuilder::epochs)
            .with(self.scoring.metric.clone(), SessionBuilder::metric)
            .with(self.scoring.output.as_deref(), SessionBuilder::output)
            .with(self.max_drop, SessionBuilder::max_drop)
            .with(self.skip_padding.then_some(()), |builder, ()| builder.skip_padding())
            .with(self.memory, SessionBuilder::memory)
    }

    pub fn add_data<'a>(
        &self,
        builder: SessionBuilder<'a>,
        inputs: &InputFlags,
        val: Option<&PathBuf>,
    ) -> Result<SessionBuilder<'a>> {
        let open = |path: Option<&PathBuf>| path.map(|path| self.run.open(path)).transpose();
        Ok(inputs
            .add_to(builder, &self.run)?
            .with(open(val)?, SessionBuilder::validation)
            .with(open(self.train.as_ref())?, SessionBuilder::training_data))
    }

    /// The flags that a result depends on, other than files. A sweep's folder stores these keys.
    pub fn settings(&self) -> Json {
        let reading = &self.run.reading;
        let ReadingFlags { resize, crop, mean, std, max_length, text_column, .. } = reading;
        let label_column = match &reading.label_column[..] {
            [] => Json::Null,
            [only] => json!(only),
            several => json!(several),
        };
        json!({
            "--epochs": self.epochs, "--max-drop": self.max_drop, "--batch-size": self.batch_size, "--seed": self.seed,
            "--metric": self.scoring.metric.as_ref().map(|metric| metric.name()), "--output": self.scoring.output,
            "--method": self.run.method, "--drop-method": self.drop_method, "--arg": self.run.arg,
            "--any-size": self.run.any_size.then_some(true), "--skip-padding": self.skip_padding.then_some(true),
            "--resize": resize, "--crop": crop, "--mean": mean, "--std": std,
            "--max-length": max_length, "--text-column": text_column, "--label-column": label_column,
            "--target-column": reading.target_column, "--group-column": reading.group_column,
            "--letterbox": reading.letterbox.then_some(true), "--sample-rate": reading.sample_rate,
            "--mel-bins": reading.mel_bins, "--duration": reading.duration,
            "--state": (!self.run.state.is_empty()).then_some(&self.run.state),
            "--start-token": (!self.run.start_token.is_empty()).then_some(&self.run.start_token),
        })
    }
}

impl TargetFlags {
    pub fn add_to<'a>(&self, builder: SessionBuilder<'a>) -> SessionBuilder<'a> {
        builder
            .with(self.target_size, |builder, size| match size {
                SizeTarget::Bytes(bytes) => builder.target_bytes(bytes),
                SizeTarget::Ratio(ratio) => builder.target_size_ratio(ratio),
            })
            .with(self.target_speedup, SessionBuilder::target_speedup)
            .with(self.target_batch, SessionBuilder::target_batch)
            .with(&self.costs, SessionBuilder::costs)
    }

    /// Where the chosen config goes, if there is a search.
    pub fn config_path(&self, config: &Config, out: &Path) -> Result<Option<PathBuf>> {
        let searches = self.target_size.is_some()
            || self.target_speedup.is_some()
            || config.search().is_some();
        if !searches && self.save_config.is_some() {
            return Err(Error::Config(
                "--save-config is for a search: give a target, or --recipe auto".to_owned(),
            ));
        }
        Ok(searches
            .then(|| self.save_config.clone().unwrap_or_else(|| out.with_extension("config.json"))))
    }
}

impl PlanFlags {
    pub fn config(&self) -> Result<Config> {
        let recipe = || Config::recipe(self.recipe.as_deref().unwrap_or(DEFAULT_RECIPE));
        self.config.as_ref().map_or_else(recipe, Config::open)
    }
}

impl InputFlags {
    pub fn add_to<'a>(
        &self,
        builder: SessionBuilder<'a>,
        run: &RunFlags,
    ) -> Result<SessionBuilder<'a>> {
        let data = self.data.as_ref().map(|path| run.open(path)).transpose()?;
        Ok(builder
            .with(data, SessionBuilder::calibration)
            .with(self.example()?, SessionBuilder::example))
    }

    pub fn example(&self) -> Result<Option<Dataset>> {
        (!self.input.is_empty()).then(|| Dataset::example(&self.input)).transpose()
    }
}

impl RunFlags {
    pub fn open(&self, path: &Path) -> Result<Dataset> {
        Dataset::open_with(path, &self.reading.options())
    }

    /// The files that these flags name.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.reading.tokenizer.iter().chain(&self.reading.preprocessor).chain(&self.load_library)
    }

    pub fn load(&self, path: &Path) -> Result<Model> {
        self.threads.into_iter().for_each(tch::set_num_threads);
        self.load_library.iter().try_for_each(crate::load_library)?;
        let mut model = Model::load(path, self.device)?.with_start_tokens(&self.start_token);
        if self.method != FORWARD {
            model = model.with_method(&self.method)?;
        }
        let model = self.state.iter().try_fold(model, |model, spec| model.with_state(spec))?;
        let model = if self.any_size { model.with_any_size()? } else { model };
        self.arg
            .iter()
            .try_fold(model, |model, (name, value)| model.with_argument(name, ivalue(value)))
    }
}

impl ReadingFlags {
    fn options(&self) -> DataOptions {
        DataOptions::default()
            .with(&self.preprocessor, DataOptions::preprocessor)
            .with(self.resize, |options, size| match size {
                ImageSize::Side(side) => options.resize(side),
                ImageSize::Shape(height, width) => options.resize_to(height, width),
            })
            .with(self.crop, |options, crop| match crop {
                CropSize::Part(ImageSize::Side(side)) => options.crop(side),
                CropSize::Part(ImageSize::Shape(height, width)) => options.crop_to(height, width),
                CropSize::None => options.without_crop(),
            })
            .with(self.letterbox.then_some(()), |options, ()| options.letterbox())
            .with(self.mean.as_deref(), DataOptions::mean)
            .with(self.std.as_deref(), DataOptions::std)
            .with(self.sample_rate, DataOptions::sample_rate)
            .with(self.mel_bins, DataOptions::mel_bins)
            .with(self.duration, DataOptions::duration)
            .with(&self.tokenizer, DataOptions::tokenizer)
            .with(self.max_length, DataOptions::max_length)
            .with(self.text_column.iter().map(String::as_str), DataOptions::text_column)
            .label_columns(&self.label_column)
            .with(self.target_column.as_deref(), DataOptions::target_column)
            .with(self.group_column.as_deref(), DataOptions::group_column)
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
