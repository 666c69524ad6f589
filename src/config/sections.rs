//! The entries of `compression`, one per algorithm.

use super::typed;
use crate::algorithms::Algorithm;
use crate::algorithms::pruning::{self, Pruning};
use crate::algorithms::quantization::{self, Quantization, TargetDevice};
use crate::error::{Error, Result, suggestion};
use serde::Serialize;
use serde_json::Value as Json;

/// In the order in which algorithms run.
const NAMES: [&str; 2] = [pruning::NAME, quantization::NAME];

/// Keys that NNCF accepts and that change nothing here.
const IDLE_QUANTIZATION_KEYS: &[&str] = &[
    "compression_lr_multiplier",
    "export_to_onnx_standard_ops",
    "params",
    "initializer.batchnorm_adaptation",
    "weights.logarithm_scale",
    "activations.logarithm_scale",
    "activations.unified_scale_ops",
];

const IDLE_PRUNING_KEYS: &[&str] = &[
    "compression_lr_multiplier",
    "pruning_init",
    "params.schedule",
    "params.num_init_steps",
    "params.pruning_steps",
    "params.prune_batch_norms",
    "params.interlayer_ranking_type",
    "params.legr_params",
    "params.save_ranking_coeffs_path",
    "params.load_ranking_coeffs_path",
];

#[derive(Clone, Debug, Serialize)]
#[serde(tag = "algorithm", rename_all = "snake_case")]
pub(super) enum Section {
    FilterPruning(pruning::Options),
    Quantization(Box<quantization::Options>),
}

impl Section {
    pub fn algorithm(&self, target: Option<TargetDevice>) -> Box<dyn Algorithm> {
        match self {
            Self::FilterPruning(options) => Box::new(Pruning::new(options.clone())),
            Self::Quantization(options) => Box::new(Quantization::new(*options.clone(), target)),
        }
    }
}

pub(super) fn read(compression: Json, target: Option<TargetDevice>) -> Result<Vec<Section>> {
    let entries: Vec<(String, Json)> = match compression {
        Json::Null => Vec::new(),
        Json::Array(entries) => {
            (0..).map(|index| format!("compression[{index}]")).zip(entries).collect()
        }
        entry => vec![("compression".to_owned(), entry)],
    };
    let mut sections: [Option<Section>; NAMES.len()] = Default::default();
    for (place, mut entry) in entries {
        let fail = |cause: String| Error::Config(format!("{place}: {cause}"));
        let Some(Json::String(name)) = take(&mut entry, "algorithm") else {
            return Err(fail("`algorithm` is missing".to_owned()));
        };
        let position = NAMES.iter().position(|known| *known == name).ok_or_else(|| {
            let (known, hint) = (NAMES.join(", "), suggestion(&name, NAMES));
            fail(format!("the algorithm `{name}` is not supported (these are: {known}){hint}"))
        })?;
        let section = match name.as_str() {
            pruning::NAME => read_pruning(entry, &place)?,
            _ => read_quantization(entry, &place, target)?,
        };
        if sections[position].replace(section).is_some() {
            return Err(fail(format!("`{name}` is listed twice")));
        }
    }
    Ok(sections.into_iter().flatten().collect())
}

fn read_pruning(mut entry: Json, place: &str) -> Result<Section> {
    let fail = |cause: String| Error::Config(format!("{place}: {cause}"));
    if let Some(ranking) =
        entry.pointer("/params/interlayer_ranking_type").filter(|r| *r != "unweighted_ranking")
    {
        return Err(fail(format!(
            "the ranking {ranking} is not supported; use `all_weights` with the importance `output_error`"
        )));
    }
    drop_idle_keys(&mut entry, place, IDLE_PRUNING_KEYS);
    let mut options: pruning::Options = typed(entry, place)?;
    options.complete().map_err(fail)?;
    Ok(Section::FilterPruning(options))
}

fn read_quantization(
    mut entry: Json,
    place: &str,
    target: Option<TargetDevice>,
) -> Result<Section> {
    refuse(&mut entry, place, "initializer.precision", "set widths in `scope_overrides`")?;
    drop_idle_keys(&mut entry, place, IDLE_QUANTIZATION_KEYS);
    let mut options: quantization::Options = typed(entry, place)?;
    options.complete(target).map_err(|cause| Error::Config(format!("{place}: {cause}")))?;
    Ok(Section::Quantization(Box::new(options)))
}

fn refuse(entry: &mut Json, place: &str, key: &str, advice: &str) -> Result<()> {
    take(entry, key)
        .map_or(Ok(()), |_| Err(Error::Config(format!("{place}.{key} is not supported; {advice}"))))
}

fn drop_idle_keys(entry: &mut Json, place: &str, keys: &[&str]) {
    for key in keys.iter().filter(|key| take(entry, key).is_some()) {
        tracing::warn!("{place}.{key} has no effect");
    }
}

/// Removes the value at a dotted key.
fn take(json: &mut Json, key: &str) -> Option<Json> {
    match key.split_once('.') {
        Some((outer, rest)) => take(json.get_mut(outer)?, rest),
        None => json.as_object_mut()?.shift_remove(key),
    }
}
