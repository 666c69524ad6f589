//! Writes a choice as a config, so that every trial is an ordinary run that a user can repeat.

use super::menu::{Action, Choice, Menu};
use crate::algorithms::offers::{Quantizer, Reduction, Rounding};
use crate::config::{Config, SearchMethod};
use crate::error::Result;
use crate::plan::Restored;
use crate::summary::Repair;
use serde_json::{Map, Value as Json, json};
use tracing::subscriber::{NoSubscriber, with_default};

const QUANTIZATION: &str = "quantization";
const WEIGHT_QUANTIZATION: &str = "weight_quantization";
const SCOPES: [&str; 2] = ["ignored_scopes", "target_scopes"];

/// The algorithms whose amounts a search sets.
fn algorithm(method: SearchMethod) -> Option<&'static str> {
    match method {
        SearchMethod::Blocks => Some("block_removal"),
        SearchMethod::Rank => Some("low_rank"),
        SearchMethod::Channels => Some("filter_pruning"),
        SearchMethod::Sparsity => Some("magnitude_sparsity"),
        SearchMethod::Clusters => Some("weight_clustering"),
        SearchMethod::Bits => None,
    }
}

/// The `params` that a search starts from. A user's own entry can change those that are not amounts.
fn default_params(method: SearchMethod) -> Json {
    match method {
        SearchMethod::Blocks => json!({"refit": true, "num_init_samples": 512}),
        SearchMethod::Channels => json!({
            "filter_importance": "output_error", "prune_first_conv": true, "prune_downsample_convs": true,
            "prune_attention_heads": true, "prune_through_norms": false, "refit": true, "num_init_samples": 512,
        }),
        _ => json!({}),
    }
}

pub(super) struct Configs {
    /// The user's keys, but for `compression` and `search`.
    root: Map<String, Json>,
    /// The entries that every trial has.
    fixed: Vec<Json>,
    /// The user's entries for the algorithms that the search sets.
    replaced: Vec<Json>,
}

impl Configs {
    pub fn new(config: &Config, methods: &[SearchMethod]) -> Self {
        let mut root = config.source().as_object().cloned().unwrap_or_default();
        root.shift_remove("search");
        let entries = match root.shift_remove("compression") {
            Some(Json::Array(entries)) => entries,
            other => other.into_iter().filter(Json::is_object).collect(),
        };
        let is_set = |entry: &Json| {
            methods
                .iter()
                .filter_map(|method| algorithm(*method))
                .any(|name| entry["algorithm"] == name)
        };
        let (replaced, mut fixed): (Vec<Json>, Vec<Json>) = entries.into_iter().partition(is_set);
        for entry in &replaced {
            tracing::info!(
                "the search chooses how much {} does, and keeps to its scopes",
                entry["algorithm"]
            );
        }
        // Its keys may stand under `params` too.
        for entry in fixed.iter_mut().filter(|entry| entry["algorithm"] == WEIGHT_QUANTIZATION) {
            if let Some(Json::Object(params)) =
                entry.as_object_mut().and_then(|keys| keys.shift_remove("params"))
            {
                params.into_iter().for_each(|(key, value)| entry[key] = value);
            }
        }
        Self { root, fixed, replaced }
    }

    /// The config that the search starts from.
    pub fn start(&self) -> Result<Config> {
        read(self.root.clone(), self.fixed.clone())
    }

    pub fn quantizer(&self) -> Quantizer {
        let named = |name: &str| self.fixed.iter().find(|entry| entry["algorithm"] == name);
        match named(WEIGHT_QUANTIZATION).and_then(Json::as_object).cloned() {
            Some(mut keys) => {
                keys.shift_remove("algorithm");
                Quantizer::WeightsOnly(keys.into())
            }
            None if named(QUANTIZATION).is_some() => Quantizer::Kernels,
            None => Quantizer::None,
        }
    }

    /// Not if the config's device or its own initializer says which widths there are.
    pub fn may_set_bits(&self) -> bool {
        let is_limited = self.root.get("target_device").is_some_and(|device| device != "TRIAL");
        match self.quantizer() {
            Quantizer::None => false,
            Quantizer::WeightsOnly(_) => true,
            Quantizer::Kernels => {
                !is_limited
                    && self
                        .fixed
                        .iter()
                        .all(|entry| entry.pointer("/initializer/precision").is_none())
            }
        }
    }

    /// The scopes and the `params` that say what `method` may do, and how.
    pub fn keys(&self, method: SearchMethod) -> Json {
        let mut keys = json!({"params": default_params(method)});
        let Some(given) =
            self.replaced.iter().find(|entry| entry["algorithm"].as_str() == algorithm(method))
        else {
            return keys;
        };
        for (key, value) in keys["params"].as_object_mut().into_iter().flatten() {
            given["params"].get(key).into_iter().for_each(|given| *value = given.clone());
        }
        SCOPES
            .into_iter()
            .filter_map(|key| Some((key, given.get(key)?)))
            .for_each(|(key, scopes)| keys[key] = scopes.clone());
        keys
    }

    /// From now on, configs give these layers the precision that the start was repaired with, and are
    /// not repaired again, which would undo their savings. `widths` are the start's bits, by layer.
    pub fn settle(&mut self, repair: Option<&Repair>, widths: &[(String, u32)]) {
        if self
            .root
            .get("repair")
            .is_some_and(|limits| !matches!(limits, Json::Null | Json::Bool(false)))
        {
            self.root["repair"] = json!({"max_size": 0, "max_flops": 0});
        }
        for entry in &mut self.fixed {
            let has_kernels = entry["algorithm"] == QUANTIZATION;
            let is_weights_only = entry["algorithm"] == WEIGHT_QUANTIZATION;
            for layer in repair.iter().flat_map(|repair| &repair.layers) {
                match layer.precision {
                    Restored::Float if has_kernels || is_weights_only => {
                        add_scope(&mut entry["ignored_scopes"], &layer.name)
                    }
                    Restored::EightBitWeight if has_kernels => {
                        add_scope(&mut entry["activations"]["ignored_scopes"], &layer.name)
                    }
                    _ => {}
                }
            }
            if is_weights_only && entry["bits"].as_u64().is_some_and(|bits| bits <= 4) {
                entry["sensitive_share"] = 0.into();
                for (name, _) in widths.iter().filter(|(_, bits)| *bits == 8) {
                    entry["scope_overrides"][name] = json!({"bits": 8});
                }
            }
        }
    }

    pub fn of_choice(&self, menu: &Menu, choice: &Choice) -> Result<Config> {
        let mut entries = self.fixed.clone();
        for (part, option) in menu.chosen(choice) {
            let Some(&layer) = menu.treated_layers(part, option, choice).first() else { continue };
            let name = menu.layers[layer].name.as_str();
            let settings = match &option.action {
                Action::RemoveBlock => Json::Null,
                Action::Narrow { level, .. } => json!({"pruning_target": level}),
                Action::Reduce(Reduction::Rank(rank)) => json!({"rank": rank}),
                Action::Reduce(Reduction::Sparsity(level)) => json!({"sparsity_target": level}),
                Action::Round(offer) => match offer.rounding {
                    Rounding::Clusters(count) => json!({"number_of_clusters": count}),
                    Rounding::Bits(bits) => {
                        entries.iter_mut().for_each(|entry| set_bits(entry, name, bits));
                        continue;
                    }
                },
            };
            let method = option.action.method();
            let known =
                entries.iter().position(|entry| entry["algorithm"].as_str() == algorithm(method));
            let at = known.unwrap_or_else(|| {
                entries.push(self.new_entry(method));
                entries.len() - 1
            });
            // Every cluster that no override names keeps all of its channels.
            if method != SearchMethod::Channels {
                add_scope(&mut entries[at]["target_scopes"], name);
            }
            if !settings.is_null() {
                entries[at]["scope_overrides"][name] = settings;
            }
        }
        read(self.root.clone(), entries)
    }

    /// The start with half of every cluster's channels, to time.
    pub fn halved(&self) -> Result<Config> {
        let mut pruning = self.new_entry(SearchMethod::Channels);
        pruning["params"]["pruning_target"] = 0.5.into();
        let others = self.fixed.iter().filter(|entry| entry["algorithm"] != pruning["algorithm"]);
        read(self.root.clone(), others.cloned().chain([pruning.clone()]).collect())
    }

    fn new_entry(&self, method: SearchMethod) -> Json {
        let mut entry = json!({"algorithm": algorithm(method)});
        let keys = self.keys(method);
        entry["params"] = keys["params"].clone();
        match method {
            SearchMethod::Channels => {
                SCOPES
                    .into_iter()
                    .filter_map(|key| Some((key, keys.get(key)?)))
                    .for_each(|(key, scopes)| entry[key] = scopes.clone());
                entry["params"]["pruning_target"] = 0.into();
                entry["params"]["schedule"] = "baseline".into();
            }
            SearchMethod::Rank => entry["params"]["rank_ratio"] = 1.into(),
            SearchMethod::Clusters => entry["params"]["cluster_per_channel"] = true.into(),
            _ => {}
        }
        entry
    }
}

/// A config with the same layers and kernels that takes little fitting, for timing alone.
pub(super) fn draft(config: &Config) -> Result<Config> {
    let mut root = config.source().as_object().cloned().unwrap_or_default();
    let mut entries = root
        .shift_remove("compression")
        .and_then(|all| all.as_array().cloned())
        .unwrap_or_default();
    entries.retain(|entry| {
        [SearchMethod::Sparsity, SearchMethod::Clusters]
            .map(algorithm)
            .iter()
            .all(|name| entry["algorithm"].as_str() != *name)
    });
    for entry in &mut entries {
        let name = entry["algorithm"].as_str().map(str::to_owned);
        let is = |method| name.as_deref() == algorithm(method);
        if is(SearchMethod::Channels) {
            entry["params"]["filter_importance"] = "L2".into();
        }
        if is(SearchMethod::Channels) || is(SearchMethod::Blocks) {
            entry["params"]["refit"] = false.into();
        }
        if matches!(name.as_deref(), Some(QUANTIZATION | WEIGHT_QUANTIZATION)) {
            entry["weight_rounding"] = "nearest".into();
        }
    }
    read(root, entries)
}

fn read(mut root: Map<String, Json>, entries: Vec<Json>) -> Result<Config> {
    root.insert("compression".to_owned(), entries.into());
    // The user's own config has had its notices.
    with_default(NoSubscriber::new(), || Config::from_json(root.into()))
}

fn set_bits(entry: &mut Json, name: &str, bits: u32) {
    if entry["algorithm"] == QUANTIZATION {
        entry["scope_overrides"]["weights"][name]["bits"] = bits.into();
    } else if entry["algorithm"] == WEIGHT_QUANTIZATION {
        entry["scope_overrides"][name] = json!({"bits": bits});
        if entry["weight_rounding"].is_null() {
            entry["weight_rounding"] = "gptq".into();
        }
    }
}

/// `scopes` is absent, one scope or a list.
fn add_scope(scopes: &mut Json, name: &str) {
    let mut all = match scopes.take() {
        Json::Array(all) => all,
        Json::Null => Vec::new(),
        one => vec![one],
    };
    all.push(name.into());
    *scopes = all.into();
}
