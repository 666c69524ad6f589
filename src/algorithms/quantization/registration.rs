//! How a config's entry becomes this algorithm.

use super::{NAME, Options, Quantization};
use crate::algorithms::registry::Registration;
use crate::algorithms::{Entry, Section, Stage};
use crate::error::Result;
use crate::json::typed;
use serde_json::Value as Json;

inventory::submit!(Registration { name: NAME, read });

const IDLE_KEYS: &[&str] = &[
    "export_to_onnx_standard_ops",
    "initializer.batchnorm_adaptation",
    "initializer.precision.iter_number",
    "initializer.precision.tolerance",
    "initializer.precision.traces_per_layer_path",
    "initializer.precision.dump_init_precision_data",
    "weights.logarithm_scale",
    "activations.logarithm_scale",
    "activations.unified_scale_ops",
    "params.batch_multiplier",
    "params.lr_poly_drop_start_epoch",
    "params.lr_poly_drop_duration_epochs",
    "params.disable_wd_start_epoch",
    "params.base_lr",
    "params.base_wd",
];

/// For NNCF's learning agent.
const AGENT_KEYS: &[&str] = &[
    "initializer.precision.warmup_iter_number",
    "initializer.precision.eval_subset_ratio",
    "initializer.precision.skip_constraint",
    "initializer.precision.performant_bw",
    "initializer.precision.finetune",
];

fn read(mut entry: Entry) -> Result<Section> {
    if entry.json.pointer("/initializer/precision/type").is_some_and(|method| method == "autoq") {
        tracing::info!(
            "{}: `autoq` runs as a search by measured error, with no reinforcement learning",
            entry.place
        );
        entry.drop_idle_keys(AGENT_KEYS);
    }
    if entry
        .take("initializer.precision.bitwidth_assignment_mode")
        .is_some_and(|mode| mode != "strict")
    {
        tracing::warn!(
            "{}: `bitwidth_assignment_mode` has no effect; adjacent quantizers always share a width",
            entry.place
        );
    }
    // In NNCF any key under `params` asks for stages, and each then starts after one epoch.
    let stages = entry.json.get_mut("params").and_then(Json::as_object_mut);
    if let Some(stages) = stages.filter(|stages| !stages.is_empty()) {
        for key in ["weights_quant_start_epoch", "activations_quant_start_epoch"] {
            stages.entry(key).or_insert(1.into());
        }
    }
    entry.drop_idle_keys(IDLE_KEYS);
    let flat = typed(flat_overrides(&mut entry), &format!("{}.scope_overrides", entry.place))?;
    let mut options: Options = entry.options()?;
    options.set_flat_overrides(flat);
    options.complete(entry.target_device).map_err(|cause| entry.fault(cause))?;
    let section = Section::new(&entry, Stage::Quantize, &options)?;
    Ok(section.running(move || Quantization::new(options.clone(), entry.target_device)))
}

/// Removes the scopes that stand right under `scope_overrides`. Every node's name has a slash,
/// so a misspelt `weights` is not taken for one.
fn flat_overrides(entry: &mut Entry) -> Json {
    let is_scope = |key: &str| key.starts_with("{re}") || key.contains('/');
    let mut flat = serde_json::Map::new();
    if let Some(Json::Object(all)) = entry.json.get_mut("scope_overrides") {
        (flat, *all) = std::mem::take(all).into_iter().partition(|(key, _)| is_scope(key));
    }
    flat.into()
}
