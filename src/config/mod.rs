//! NNCF-style JSON to the algorithms' typed options.

mod input_info;
mod recipes;
mod repair;
mod search;
mod sections;
mod training;

pub(crate) use repair::RepairLimits;
pub(crate) use search::{SearchMethod, SearchOptions};
pub(crate) use training::{
    AccuracyAware, AccuracyMode, OptimizerMethod, OptimizerOptions, OptimizerParams,
    ParameterGroup, RateCurve, RateParams, TrainingOptions,
};

use crate::algorithms::{Algorithm, OneOrMany, Section, TargetDevice};
use crate::data::{InputSpec, read_text};
use crate::error::{Error, Result};
use crate::json::{parse_json, typed};
use crate::limits;
use input_info::InputInfo;
use serde::Serialize;
use serde_json::Value as Json;
use std::path::Path;
use std::str::FromStr;

const CHECKPOINT_KEYS: [&str; 5] =
    ["freeze_batch_norm", "target_device", "compression", "optimizer", "accuracy_aware_training"];
const ROOT_KEYS: [&str; 5] = ["input_info", "target_device", "compression", "repair", "search"];

/// Which algorithms to run, and how. `docs/config.md` lists the keys.
#[derive(Clone, Debug, Serialize)]
pub struct Config {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    input_info: Vec<InputInfo>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target_device: Option<TargetDevice>,
    #[serde(flatten)]
    training: TrainingOptions,
    compression: Vec<Section>,
    #[serde(skip_serializing_if = "Option::is_none")]
    repair: Option<RepairLimits>,
    #[serde(skip_serializing_if = "Option::is_none")]
    search: Option<SearchOptions>,
    #[serde(skip)]
    source: Json,
}

impl Config {
    /// A built-in config, such as `int8`.
    pub fn recipe(name: &str) -> Result<Self> {
        recipes::text(name)?.parse()
    }

    /// The names that [`Self::recipe`] takes.
    pub fn recipe_names() -> impl Iterator<Item = &'static str> {
        recipes::names()
    }

    /// Reads a JSON file, which may have comments and trailing commas.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = read_text(path, limits::CONFIG_BYTES)?;
        text.parse().map_err(|error| Error::Config(format!("{}: {error}", path.display())))
    }

    /// A recipe, or a file, whose path starts at `folder`.
    pub(crate) fn named(name: &str, folder: &Path) -> Result<Self> {
        let path = folder.join(name);
        let looks_like_a_file = path.is_file() || name.contains(['.', '/']);
        if looks_like_a_file && !Self::recipe_names().any(|known| known == name) {
            Self::open(path)
        } else {
            Self::recipe(name)
        }
    }

    /// The config with its defaults filled in. It reads back as the same config.
    pub fn to_json(&self) -> String {
        crate::summary::versioned_json(self)
    }

    /// In the order in which they run, whatever order the config lists them in.
    pub(crate) fn algorithms(&self) -> Vec<Box<dyn Algorithm>> {
        self.compression.iter().filter_map(|section| section.algorithm()).collect()
    }

    pub(crate) fn sections(&self) -> &[Section] {
        &self.compression
    }

    pub(crate) fn repair(&self) -> Option<RepairLimits> {
        self.repair
    }

    pub(crate) fn search(&self) -> Option<&SearchOptions> {
        self.search.as_ref()
    }

    pub(crate) fn training(&self) -> &TrainingOptions {
        &self.training
    }

    /// The keys that a checkpoint depends on, as they were written, since defaults may be added.
    pub(crate) fn as_written(&self) -> Json {
        CHECKPOINT_KEYS
            .iter()
            .filter_map(|key| Some((*key, self.source.get(*key)?.clone())))
            .collect()
    }

    pub(crate) fn input_specs(&self) -> Vec<InputSpec> {
        self.input_info.iter().map(InputInfo::spec).collect()
    }
}

impl FromStr for Config {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::from_json(parse_json(text)?)
    }
}

impl Config {
    pub(crate) fn root_keys() -> impl Iterator<Item = &'static str> {
        ROOT_KEYS.into_iter().chain(TrainingOptions::KEYS)
    }

    /// The JSON that it was read from.
    pub(crate) fn source(&self) -> &Json {
        &self.source
    }

    pub(crate) fn from_json(source: Json) -> Result<Self> {
        let Json::Object(mut root) = source.clone() else {
            return Err(Error::Config("a config must be a JSON object".to_owned()));
        };
        if let Some(version) = root.shift_remove("format_version").filter(|version| *version != 1) {
            return Err(Error::Config(format!(
                "format_version is {version}, and this tchpress reads 1"
            )));
        }

        let training: Json =
            TrainingOptions::KEYS.iter().filter_map(|key| root.shift_remove_entry(*key)).collect();
        let [input_info, target_device, compression, repair, search] =
            ROOT_KEYS.map(|key| root.shift_remove(key));
        root.keys().try_for_each(|key| refuse_slip(key, compression.is_some()))?;
        if !root.is_empty() {
            let keys: Vec<&str> = root.keys().map(String::as_str).collect();
            tracing::info!(
                "these config keys are for training scripts and have no effect: {}",
                keys.join(", ")
            );
        }
        let input_info =
            input_info.map(|json| typed::<OneOrMany<_>>(json, "input_info")).transpose()?;
        let target_device = target_device.map(|json| typed(json, "target_device")).transpose()?;
        let compression = sections::read(compression.unwrap_or_default(), target_device)?;
        let repair = RepairLimits::read(repair.unwrap_or_default())?;
        if repair.is_some() && !compression.iter().any(|section| section.stage.rounds()) {
            tracing::warn!("`repair` has no effect, as nothing is quantized or clustered");
        }
        let mut training: TrainingOptions = typed(training, "")?;
        let learns_masks = compression.iter().any(|section| section.learns_masks);
        training.complete(&source, learns_masks).map_err(Error::Config)?;
        Ok(Self {
            input_info: input_info.unwrap_or_default().0,
            target_device,
            training,
            compression,
            repair,
            search: SearchOptions::read(search.unwrap_or_default())?,
            source,
        })
    }
}

/// Other root keys are allowed, so a slip would otherwise pass unseen.
fn refuse_slip(key: &str, has_algorithms: bool) -> Result<()> {
    if key == "algorithm" && !has_algorithms {
        return Err(Error::Config(
            "`algorithm` is not a root key; algorithms go under `compression`".to_owned(),
        ));
    }
    let is_near = |known: &&str| {
        strsim::damerau_levenshtein(&key.to_lowercase(), known)
            <= if known.len() > 8 { 2 } else { 1 }
    };
    let meant = Config::root_keys().find(is_near);
    meant.map_or(Ok(()), |known| {
        Err(Error::Config(format!("`{key}` is not a root key; did you mean `{known}`?")))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[test]
    fn every_recipe_prints_as_a_config_that_reads_back_the_same() {
        for name in Config::recipe_names() {
            let printed = Config::recipe(name).unwrap().to_json();
            assert_eq!(printed.parse::<Config>().unwrap().to_json(), printed);
        }
    }

    #[rstest]
    #[case("{}", 0)]
    #[case(r#"{"compression": []}"#, 0)]
    #[case(
        "\u{feff}{ // a comment\r\n \"model\": \"x\", \"compression\": {\"algorithm\": \"quantization\",},}",
        1
    )]
    #[case(
        r#"{"compression": [{"algorithm": "quantization", "export_to_onnx_standard_ops": true}]}"#,
        1
    )]
    fn compression_is_an_object_a_list_or_absent(#[case] text: &str, #[case] count: usize) {
        assert_eq!(text.parse::<Config>().unwrap().algorithms().len(), count);
    }

    #[rstest]
    #[case("", "must be a JSON object")]
    #[case("{\n\"compression\": }", "line 2")]
    #[case(r#"{"compresion": {}}"#, "did you mean `compression`")]
    #[case(r#"{"algorithm": "quantization"}"#, "algorithms go under `compression`")]
    #[case(
        r#"{"optimizer": {"base_rl": 1}}"#,
        "optimizer.base_rl: unknown key `base_rl`; did you mean `base_lr`?"
    )]
    #[case(r#"{"optimizer": {"schedule_type": "multistep"}}"#, "`steps` and the schedule_type")]
    #[case(r#"{"compression": {"algorithm": "filter_pruning", "params": {"pruning_target": 0.1, "pruning_flops_target": 0.1}}}"#, "not both")]
    #[case(r#"{"compression": {"algorithm": "filter_pruning", "params": {"interlayer_ranking_type": "learnt"}}}"#, "or `learned_ranking`, not")]
    #[case(r#"{"compression": {"algorithm": "filter_pruning", "params": {"all_weights": true}, "scope_overrides": {"a": {"pruning_target": 0.1}}}}"#, "sets each cluster's level")]
    #[case(r#"{"compression": {"algorithm": "block_removal"}}"#, "or name the blocks")]
    #[case(r#"{"compression": {"algorithm": "low_rank", "params": {"rank": 8}, "scope_overrides": {"a": {"rank": 0}}}}"#, "scope_overrides.a: `rank` must")]
    #[case(r#"{"search": {"methods": ["block"]}}"#, "did you mean `blocks`?")]
    #[case(r#"{"search": {"methods": []}}"#, "at least one")]
    #[case(r#"{"compression": {"algorithm": "magnitude_sparsity", "params": {"sparsity_target": 80}}}"#, "from 0 to below 1")]
    #[case(
        r#"{"compression": {"algorithm": "magnitude_sparsity", "params": {"pattern": "4:2"}}}"#,
        "not a pattern"
    )]
    #[case(
        r#"{"compression": {"algorithm": "magnitude_sparsity", "params": {"begin_step": 5}}}"#,
        "needs an `end_step`"
    )]
    #[case(r#"{"compression": {"algorithm": "magnitude_sparsity", "params": {"schedule": "multistep"}}}"#, "one more level")]
    #[case(
        r#"{"compression": {"algorithm": "const_sparsity", "params": {"schedule": "baseline"}}}"#,
        "takes only scopes"
    )]
    #[case(
        r#"{"compression": {"algorithm": "low_rank"}}"#,
        "compression.params: give either `rank` or `rank_ratio`"
    )]
    #[case(
        r#"{"compression": {"algorithm": "low_rank", "params": {"rank_ratio": 25}}}"#,
        "at most 1"
    )]
    #[case(r#"{"compression": {"algorithm": "weight_clustering", "params": {"number_of_clusters": 1}}}"#, "from 2 to 256")]
    #[case(r#"{"repair": {"max_size": 4}}"#, "are shares, from 0 to 1")]
    #[case(r#"{"repair": {"max_flop": 0.1}}"#, "did you mean `max_flops`?")]
    #[case(r#"{"format_version": 2}"#, "this tchpress reads 1")]
    #[case(r#"{"target_device": "TPU"}"#, "target_device: unknown value `TPU`")]
    #[case(r#"{"input_info": {"sample_size": "big"}}"#, "input_info.sample_size")]
    #[case(r#"{"compression": {}}"#, "compression: `algorithm` is missing")]
    #[case(r#"{"compression": {"algorithm": "quantisation"}}"#, "did you mean `quantization`?")]
    #[case(
        r#"{"compression": [{"algorithm": "quantization"}, {"algorithm": "quantization"}]}"#,
        "listed twice"
    )]
    fn a_bad_config_is_explained(#[case] text: &str, #[case] cause: &str) {
        let error = text.parse::<Config>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }

    #[rstest]
    #[case(
        r#""weights": {"bit": 4}"#,
        "compression.weights.bit: unknown key `bit`; did you mean `bits`?"
    )]
    #[case(r#""weights": {"bits": 9}"#, "`bits` must be from 2 to 8")]
    #[case(r#""weights": {"signed": false}"#, "`signed` cannot be false")]
    #[case(r#""activations": {"bits": 4}"#, "target_device CPU does not allow 4-bit")]
    #[case(r#""ignored_scopes": "{re}(""#, "is not a valid regex")]
    #[case(r#""initializer": {"range": {"type": "minmax"}}"#, "did you mean `min_max`?")]
    #[case(r#""initializer": {"range": {"num_init_samples": 0}}"#, "must be at least 1")]
    #[case(
        r#""initializer": {"precision": {"type": "autoq", "compression_ratio": 2}}"#,
        "share of the float"
    )]
    #[case(r#""initializer": {"precision": {"compression_ratio": 2}}"#, "are for the type `hawq`")]
    fn a_bad_quantization_key_is_explained(#[case] key: &str, #[case] cause: &str) {
        let text = format!(
            r#"{{"target_device": "CPU", "compression": {{"algorithm": "quantization", {key}}}}}"#
        );
        let error = text.parse::<Config>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
