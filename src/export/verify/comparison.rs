//! How close two computations of a model must be. `docs/exports.md` derives the floors.

use crate::data::InputSpec;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::libtorch::Value;
use crate::metrics::Noise;
use indexmap::IndexMap;
use std::ops::RangeInclusive;
use tch::Tensor;

/// One value in a hundred may fall the other way at a tie.
const DISCRETE_FLOOR_DB: f64 = 20.0;
const FLOAT_FLOOR_DB: f64 = 80.0;
const EXACT_DB: f64 = 120.0;
const HALF_FLOOR_DB: f64 = 40.0;
/// A floor that is measured from tipped roundings lies in this range. An output of zeros has 0 dB.
const TIPPED_FLOORS_DB: RangeInclusive<f64> = 3.0..=40.0;
/// Allows for measuring both a difference and its floor on a few samples.
const TIPPED_MARGIN_DB: f64 = 15.0;

/// A signal-to-noise ratio, and the least that passes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Closeness {
    pub snr_db: f64,
    pub floor_db: f64,
}

impl Closeness {
    pub(super) fn require(subject: &str, noise: Noise, floor_db: f64) -> Result<Self> {
        let snr_db = noise.decibels();
        if snr_db < floor_db {
            return Err(Error::Verification(format!(
                "`{subject}` has {snr_db:.1} dB of signal to noise, and needs {floor_db:.1}"
            )));
        }
        Ok(Self { snr_db, floor_db })
    }

    /// The one that is nearest its floor, or the first failure.
    pub(super) fn worst(all: impl IntoIterator<Item = Result<Self>>) -> Result<Self> {
        let margin = |closeness: &Self| closeness.snr_db - closeness.floor_db;
        let all = all.into_iter().collect::<Result<Vec<_>>>()?;
        let exact = Self { snr_db: Noise::default().decibels(), floor_db: FLOAT_FLOOR_DB };
        Ok(all.into_iter().min_by(|a, b| margin(a).total_cmp(&margin(b))).unwrap_or(exact))
    }
}

/// The differences between two computations, output by output, summed over calls.
pub(crate) struct Comparison {
    outputs: IndexMap<String, (Noise, tch::Kind)>,
    /// The model selects values, as by a threshold, so rounding can change an output's size.
    may_vary: bool,
    sizes_varied: bool,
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
        Self { outputs: IndexMap::new(), may_vary, sizes_varied: false, least_floor }
    }

    /// For two computations that made the same choices, and so must give the same sizes.
    pub fn of_equal_sizes(graph: &Graph) -> Self {
        Self { may_vary: false, ..Self::new(graph) }
    }

    /// TF32 keeps as many bits as `float16`.
    pub fn allow_tf32(&mut self) {
        self.least_floor = self.least_floor.min(HALF_FLOOR_DB);
    }

    pub(super) fn sizes_varied(&self) -> bool {
        self.sizes_varied
    }

    pub(super) fn least_floor(&self) -> f64 {
        self.least_floor
    }

    pub fn add(&mut self, expected: &Value, found: &Value) -> Result<()> {
        let expected = expected.tensors("output")?;
        let found = found.tensors("output")?;
        let fits = |((name, a), (other, b)): (&(String, Tensor), &(String, Tensor))| {
            (name, a.dim(), a.f_kind().ok()) == (other, b.dim(), b.f_kind().ok())
                && (self.may_vary || a.size() == b.size())
        };
        if expected.len() != found.len() || !expected.iter().zip(&found).all(fits) {
            let expected = outline(&expected)?;
            let found = outline(&found)?;
            return Err(Error::Verification(format!("it returns {found} instead of {expected}")));
        }
        for ((name, expected), (_, found)) in expected.into_iter().zip(found) {
            if !is_finite_where_expected(&expected, &found)? {
                return Err(Error::Verification(format!(
                    "`{name}` has NaN or infinity where it should be finite"
                )));
            }
            if expected.size() != found.size() {
                self.sizes_varied = true;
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

    /// Whether the two differ by no more than the order of `float32`'s sums can explain.
    pub fn is_exact(&self) -> bool {
        self.least_decibels() >= EXACT_DB
    }

    /// For computations that round alike: the output that is nearest its floor, or an error if one
    /// is below.
    pub fn judge(&self) -> Result<Closeness> {
        Closeness::worst(self.outputs.iter().map(|(name, (noise, kind))| {
            let floor = self.float_floor(*kind).unwrap_or(DISCRETE_FLOOR_DB);
            Closeness::require(name, *noise, floor)
        }))
    }

    /// Whether no floor that [`Self::judge_tipped`] could measure would fail an output.
    pub(super) fn passes_any_tipping(&self) -> bool {
        self.outputs.values().all(|(noise, kind)| {
            exact_floor(*kind).is_none() || noise.decibels() >= *TIPPED_FLOORS_DB.end()
        })
    }

    /// For computations whose roundings may tip. `tipping` holds how far that moves each output.
    /// Where it can move one by any amount, as it can an index, this comparison tells nothing.
    pub(super) fn judge_tipped(&self, tipping: &Self) -> Result<()> {
        for (name, (noise, kind)) in &self.outputs {
            let (Some(exact), Some((tipped, _))) =
                (self.float_floor(*kind), tipping.outputs.get(name))
            else {
                continue;
            };
            let floor = (tipped.decibels() - TIPPED_MARGIN_DB).min(*TIPPED_FLOORS_DB.end());
            if TIPPED_FLOORS_DB.contains(&floor) {
                Closeness::require(name, *noise, floor.min(exact))?;
            }
        }
        Ok(())
    }

    fn float_floor(&self, kind: tch::Kind) -> Option<f64> {
        exact_floor(kind).map(|floor| floor.min(self.least_floor))
    }
}

fn is_finite_where_expected(expected: &Tensor, found: &Tensor) -> Result<bool> {
    let all = |mask: &Tensor| Ok::<_, Error>(mask.f_all()?.f_int64_value(&[])? != 0);
    let is_finite = found.f_isfinite()?;
    if all(&is_finite)? {
        return Ok(true);
    }
    let is_excused = expected.f_isfinite()?.f_logical_not()?.f_to_device(found.device())?;
    // Elements of outputs that differ in size cannot be paired.
    let is_excused =
        if expected.size() == found.size() { is_excused } else { is_excused.f_any()? };
    all(&is_finite.f_logical_or(&is_excused)?)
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
        Float | Double | ComplexFloat | ComplexDouble => Some(FLOAT_FLOOR_DB),
        Half | ComplexHalf => Some(HALF_FLOOR_DB),
        BFloat16 => Some(22.0),
        _ => None,
    }
}
