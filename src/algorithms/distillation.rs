//! A loss that pulls the compressed model's outputs towards the float model's.

use super::registry::Registration;
use super::{Entry, Section, Stage};
use crate::error::{Error, Result};
use crate::libtorch::Value;
use serde::{Deserialize, Serialize};
use tch::{Kind, Reduction, Tensor};

pub(crate) const NAME: &str = "knowledge_distillation";

inventory::submit!(Registration { name: NAME, read });

fn read(mut entry: Entry) -> Result<Section> {
    let distillation: Distillation = entry.options()?;
    distillation.check().map_err(|cause| entry.fault(cause))?;
    let mut section = Section::new(&entry, Stage::Loss, &distillation)?;
    section.distillation = Some(distillation);
    Ok(section)
}

/// The `knowledge_distillation` section of a config.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Distillation {
    #[serde(rename = "type")]
    measure: Distance,
    scale: f64,
    temperature: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Distance {
    Mse,
    Softmax,
    /// Over the mean square of the float output, so that it suits any model.
    #[serde(skip)]
    RelativeMse,
}

impl Default for Distillation {
    fn default() -> Self {
        Self { measure: Distance::Mse, scale: 1.0, temperature: 1.0 }
    }
}

impl Distillation {
    pub const WITHOUT_LABELS: Self =
        Self { measure: Distance::RelativeMse, scale: 1.0, temperature: 1.0 };

    fn check(&self) -> Result<(), String> {
        if self.measure == Distance::Mse && self.temperature != 1.0 {
            return Err("`temperature` is for the type `softmax`".to_owned());
        }
        (self.scale > 0.0 && self.temperature > 0.0)
            .then_some(())
            .ok_or("`scale` and `temperature` must be above 0".to_owned())
    }

    /// Summed over the float outputs; for `softmax`, over those that have classes.
    pub fn loss(&self, student: &Value, teacher: &Value) -> Result<Tensor> {
        let mut terms = Vec::new();
        for ((_, found), (_, wanted)) in student.tensors("")?.into_iter().zip(teacher.tensors("")?)
        {
            if !found.f_is_floating_point()? || found.numel() == 0 || found.size() != wanted.size()
            {
                continue;
            }
            // A masked score is -inf in both models, and has nothing to teach.
            let filler = if self.measure == Distance::Softmax { -1e4 } else { 0.0 };
            let finite = |tensor: &Tensor| {
                tensor.f_masked_fill(&wanted.f_isinf()?, filler)?.f_to_kind(Kind::Float)
            };
            let found = finite(&found)?;
            let wanted = finite(&wanted)?;
            // Images have their classes on axis 1.
            let axis = if found.dim() > 3 { 1 } else { found.dim().saturating_sub(1) };
            match self.measure {
                Distance::Mse => terms.push(found.f_mse_loss(&wanted, Reduction::Mean)?),
                Distance::RelativeMse => {
                    let size = wanted.f_square()?.f_mean(None)?.f_clamp_min(1e-12)?;
                    terms.push(found.f_mse_loss(&wanted, Reduction::Mean)?.f_div(&size)?);
                }
                Distance::Softmax if found.dim() > 1 && found.size()[axis] > 1 => {
                    terms.push(self.divergence(&found, &wanted, axis as i64)?)
                }
                Distance::Softmax => {}
            }
        }
        if terms.is_empty() {
            let needs = if self.measure != Distance::Softmax {
                "a float output"
            } else {
                "an output of at least two class scores"
            };
            return Err(Error::Model(format!(
                "distillation needs {needs}, and the model has none"
            )));
        }
        // Outputs may lie on different devices. Single numbers can be added across those, but not stacked.
        let total = terms[1..]
            .iter()
            .try_fold(terms[0].f_to_kind(Kind::Float)?, |sum, term| sum.f_add(term))?;
        Ok(total.f_mul_scalar(self.scale)?)
    }

    /// The square of the temperature keeps the gradient's size.
    fn divergence(&self, found: &Tensor, wanted: &Tensor, axis: i64) -> Result<Tensor> {
        let logs = |scores: &Tensor| {
            scores.f_div_scalar(self.temperature)?.f_log_softmax(axis, Kind::Float)
        };
        let found = logs(found)?;
        let wanted = logs(wanted)?;
        let each =
            wanted.f_exp()?.f_mul(&wanted.f_sub(&found)?)?.f_sum_dim_intlist(axis, false, None)?;
        Ok(each.f_mean(None)?.f_mul_scalar(self.temperature.powi(2))?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rstest::rstest;

    #[rstest]
    #[case(r#"{"type": "mse", "scale": 3}"#, 3.0 * (2.0 * 3f64.ln()).powi(2) / 2.0)]
    #[case(r#"{"type": "softmax"}"#, 0.9 * 1.8f64.ln() + 0.1 * 0.2f64.ln())]
    #[case(r#"{"type": "softmax", "temperature": 2}"#, 4.0 * (0.75 * 1.5f64.ln() + 0.25 * 0.5f64.ln()))]
    fn known_losses(#[case] keys: &str, #[case] expected: f64) {
        let [student, teacher] = [0.0, 9f32.ln()]
            .map(|first| Value::from(&Tensor::from_slice(&[first, 0.0]).view([1, 2])));
        let loss =
            serde_json::from_str::<Distillation>(keys).unwrap().loss(&student, &teacher).unwrap();
        assert!((loss.double_value(&[]) - expected).abs() < 1e-5);
    }
}
