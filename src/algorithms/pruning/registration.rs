//! How a config's entry becomes this algorithm.

use super::{NAME, Options, Pruning};
use crate::algorithms::registry::Registration;
use crate::algorithms::{Entry, Section, Stage};
use crate::error::Result;

inventory::submit!(Registration { name: NAME, read });

const IDLE_KEYS: &[&str] = &[
    "compression_lr_multiplier",
    "params.prune_batch_norms",
    "params.legr_params",
    "params.save_ranking_coeffs_path",
    "params.load_ranking_coeffs_path",
];

fn read(mut entry: Entry) -> Result<Section> {
    match entry.take("params.interlayer_ranking_type") {
        Some(ranking) if ranking == "learned_ranking" => {
            tracing::info!(
                "{}: `learned_ranking` runs as a search by measured error, with `all_weights` and the importance `output_error`",
                entry.place
            );
            entry.json["params"]["all_weights"] = true.into();
            entry.json["params"]["filter_importance"] = "output_error".into();
        }
        Some(ranking) if ranking != "unweighted_ranking" => {
            return Err(entry.fault(format!(
                "`interlayer_ranking_type` is `unweighted_ranking` or `learned_ranking`, not {ranking}"
            )));
        }
        _ => {}
    }
    entry.drop_idle_keys(IDLE_KEYS);
    let timing = entry.schedule_keys()?;
    let mut options: Options = entry.options()?;
    options.complete(timing).map_err(|cause| entry.fault(cause))?;
    let mut section = Section::new(&entry, Stage::Prune, &options)?;
    section.has_level = true;
    Ok(section.running(move || Pruning::new(options.clone())))
}
