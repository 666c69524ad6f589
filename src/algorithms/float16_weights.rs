//! Stores the weights that are still floats in 16 bits. It needs no data.

use super::registry::Registration;
use super::{Entry, Section, Stage};
use crate::error::Result;
use crate::graph::Graph;
use crate::weights::Encoding;
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

/// Of a weight's norm. That is 46 dB, about what `bfloat16` leaves.
const MOST_FLOAT16_ERROR: f64 = 0.005;

inventory::submit!(Registration { name: "float16_weights", read });

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {}

fn read(mut entry: Entry) -> Result<Section> {
    let options: Options = entry.options()?;
    let mut section = Section::new(&entry, Stage::Export, &options)?;
    section.halves_weights = true;
    Ok(section)
}

/// Vectors are too small to matter, and a fixed transform needs its precision.
pub(crate) fn halve_weights(graph: &mut Graph) -> Result<()> {
    let fixed = graph.fixed_transforms();
    for id in graph.weight_ids().filter(|id| !fixed.contains(id)).collect::<Vec<_>>() {
        let weight = graph.weight(id);
        let is_layers =
            graph.weight_readers(id).iter().any(|port| graph.layer(port.node).is_some());
        if let Encoding::Dense(values) = &weight.encoding
            && (weight.is_parameter || is_layers)
            && weight.encoding.is_f32()
            && !weight.pinned
            && values.dim() > 1
            && values.numel() > 0
        {
            graph.set_encoding(id, Encoding::Widened(in_16_bits(values)?))?;
        }
    }
    Ok(())
}

/// `float16`, unless the values are too large or too small for it.
fn in_16_bits(values: &Tensor) -> Result<Tensor> {
    let narrow = values.f_to_kind(Kind::Half)?;
    let error = narrow.f_sub(values)?.f_norm()?.f_double_value(&[])?;
    let fits = error <= MOST_FLOAT16_ERROR * values.f_norm()?.f_double_value(&[])?;
    Ok(if fits { narrow } else { values.f_to_kind(Kind::BFloat16)? })
}
