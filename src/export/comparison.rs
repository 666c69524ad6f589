//! How close two computations of a model must be. `docs/exports.md` derives the floors.

use crate::data::InputSpec;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::libtorch::Value;
use crate::metrics::Noise;
use indexmap::IndexMap;
use std::collections::HashSet;
use tch::Tensor;

/// One value in a hundred may fall the other way at a tie.
const DISCRETE_FLOOR_DB: f64 = 20.0;
const MAX_QUANTIZED_FLOOR_DB: f64 = 40.0;
/// How far the difference from the simulation may exceed the activations' own rounding noise.
const QUANTIZED_MARGIN_DB: f64 = 12.0;

/// The differences between two computations, output by output, summed over calls.
pub(crate) struct Comparison {
    outputs: IndexMap<String, (Noise, tch::Kind)>,
    /// The model selects values, as by a threshold, so rounding can change an output's size.
    may_vary: bool,
    varied: HashSet<String>,
    /// What the narrowest type that the model computes in leaves.
    least_floor: f64,
}

impl Comparison {
    pub fn new(graph: &Graph) -> Self {
        let may_vary = graph.nodes().into_iter().any(|id| graph.node(id).op.may_select());
        let outputs = graph.nodes().into_iter().flat_map(|id| &graph.node(id).outputs);
        let least_floor = outputs
            .filter_map(|output| exact_floor(output.example.as_ref()?.kind))
            .fold(f64::INFINITY, f64::min);
        Self { outputs: IndexMap::new(), may_vary, varied: HashSet::new(), least_floor }
    }

    pub fn add(&mut self, expected: &Value, found: &Value) -> Result<()> {
        let (expected, found) = (expected.tensors("output")?, found.tensors("output")?);
        let fits = |((name, a), (other, b)): (&(String, Tensor), &(String, Tensor))| {
            (name, a.dim(), a.f_kind().ok()) == (other, b.dim(), b.f_kind().ok())
                && (self.may_vary || a.size() == b.size())
        };
        if expected.len() != found.len() || !expected.iter().zip(&found).all(fits) {
            let (expected, found) = (outline(&expected)?, outline(&found)?);
            return Err(Error::Verification(format!("it returns {found} instead of {expected}")));
        }
        for ((name, expected), (_, found)) in expected.into_iter().zip(found) {
            if expected.size() != found.size() {
                self.varied.insert(name);
                continue;
            }
            let (noise, kind) =
                self.outputs.entry(name).or_insert((Noise::default(), expected.f_kind()?));
            match exact_floor(*kind) {
                Some(_) => noise.add(&expected, &found)?,
                // A class or an index is right or wrong, so the ratio is of all values to wrong ones.
                None => noise.add(
                    &expected.f_ones_like()?,
                    &expected.f_eq_tensor(&found.f_to_device(expected.device())?)?,
                )?,
            }
        }
        Ok(())
    }

    pub fn least_decibels(&self) -> f64 {
        self.outputs
            .values()
            .map(|(noise, _)| noise.decibels())
            .fold(Noise::default().decibels(), f64::min)
    }

    /// The ratio and the floor of the output that is nearest its floor, or an error if one is
    /// below. `rounding` holds the noise of the activation quantizers, if there are any.
    pub fn judge(&self, rounding: Option<&Self>) -> Result<(f64, f64)> {
        let mut worst = (Noise::default().decibels(), 0.0);
        let has_varied =
            |name| [Some(self), rounding].iter().flatten().any(|own| own.varied.contains(name));
        for (name, (noise, kind)) in self.outputs.iter().filter(|(name, _)| !has_varied(*name)) {
            let own_noise = rounding.and_then(|rounding| rounding.outputs.get(name));
            let floor =
                match (own_noise, exact_floor(*kind).map(|floor| floor.min(self.least_floor))) {
                    // One tipped rounding can change a class or an index by any amount.
                    (Some(_), None) => continue,
                    (Some((own, _)), Some(exact)) => (own.decibels() - QUANTIZED_MARGIN_DB)
                        .min(MAX_QUANTIZED_FLOOR_DB)
                        .min(exact),
                    (None, exact) => exact.unwrap_or(DISCRETE_FLOOR_DB),
                };
            let ratio = noise.decibels();
            if ratio < floor {
                return Err(Error::Verification(format!(
                    "`{name}` has {ratio:.1} dB of signal to noise, and needs {floor:.1}"
                )));
            }
            if ratio - floor <= worst.0 - worst.1 {
                worst = (ratio, floor);
            }
        }
        Ok(worst)
    }
}

fn outline(tensors: &[(String, Tensor)]) -> Result<String> {
    let describe = |(name, tensor): &(String, Tensor)| {
        Ok(InputSpec::new(Some(name.clone()), tensor.size(), tensor.f_kind()?).to_string())
    };
    Ok(tensors.iter().map(describe).collect::<Result<Vec<_>>>()?.join(", "))
}

/// What reordering arithmetic of this type leaves; nothing for a type that is not rounded.
fn exact_floor(kind: tch::Kind) -> Option<f64> {
    use tch::Kind::*;
    match kind {
        Float | Double | ComplexFloat | ComplexDouble => Some(80.0),
        Half | ComplexHalf => Some(40.0),
        BFloat16 => Some(22.0),
        _ => None,
    }
}
