//! A sum of a model's outputs with random signs. Its gradients, squared and averaged, measure how
//! much all of the outputs depend on a tensor, for one backward pass.

use crate::calibration::Context;
use crate::data::Feed;
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::libtorch::Value;
use crate::metrics::{
    ChannelProfile, OutputPart, are_logits_of_many_classes, choose_output, is_vocabulary,
};
use crate::runtime::{Executor, Hooks};
use std::collections::{HashMap, HashSet};
use tch::{Kind, Tensor};

/// Enough to tell a channel's scale from chance.
const SAMPLES_FOR_SCALES: usize = 16;
/// Samples whose classes are at least this uncertain count alike, or a few would decide everything.
const LEAST_UNCERTAINTY: f64 = 0.1;

pub(super) struct SignedSum<'a> {
    /// The only output that counts, if one was chosen.
    output: Option<&'a str>,
    /// How many random signs have been used.
    drawn: i64,
    /// By the output's name.
    scales: HashMap<String, OutputScale>,
    /// The outputs that only go back into the model, and so do not count.
    state: HashSet<String>,
    /// The outputs whose rows are logits, and count by their probabilities.
    classifiers: HashSet<String>,
}

struct OutputScale {
    deviation: f64,
    parts: Vec<OutputPart>,
}

impl<'a> SignedSum<'a> {
    /// Looks at the outputs for the first samples of `feed`, to find their scales.
    pub fn new(graph: &Graph, context: &'a Context<'a>, feed: &Feed) -> Result<Self> {
        let hooks = Hooks::default();
        let executor = Executor::new(graph, context.body, context.device, &hooks);
        let mut profiles: HashMap<String, ChannelProfile> = HashMap::new();
        let mut state = HashSet::new();
        let mut rows: HashMap<String, Vec<Tensor>> = HashMap::new();
        for batch in feed.batches(SAMPLES_FOR_SCALES) {
            let result =
                executor.run(feed.call(batch)?).map_err(|cause| feed.misfit(batch, &cause))?;
            for (name, output) in result.tensors("output")? {
                if feed.is_state(&name) {
                    state.insert(name);
                } else if output.f_is_floating_point()? && !is_vocabulary(&output) {
                    profiles.entry(name.clone()).or_default().add(&output, &output)?;
                    if context.weighs_classes && output.dim() == 2 {
                        rows.entry(name).or_default().push(output);
                    }
                }
            }
            if profiles.is_empty() {
                break;
            }
        }
        let scale = |(name, profile): (String, ChannelProfile)| {
            (name, OutputScale { deviation: profile.levels().deviation, parts: profile.parts() })
        };
        let scales = profiles.into_iter().map(scale).collect();
        let mut classifiers = HashSet::new();
        for (name, rows) in rows {
            // Rows of several lengths are no classes.
            let Ok(rows) = Tensor::f_cat(&rows, 0) else { continue };
            classifiers.extend(are_logits_of_many_classes(&rows)?.then_some(name));
        }
        Ok(Self {
            output: context.output,
            drawn: (context.seed % 1000) as i64,
            scales,
            state,
            classifiers,
        })
    }

    pub fn of(&mut self, result: &Value) -> Result<Tensor> {
        let mut terms = Vec::new();
        let outputs = match self.output {
            Some(name) => vec![choose_output(result, Some(name))?],
            None => result.tensors("output")?,
        };
        let outputs: Vec<_> = outputs
            .into_iter()
            .filter(|(name, t)| t.requires_grad() && !self.state.contains(name))
            .collect();
        let largest = outputs.iter().map(|(_, output)| output.numel()).max().unwrap_or(0);
        for (name, output) in outputs {
            if is_vocabulary(&output) {
                terms.push(self.likely_tokens(&output)?);
                continue;
            }
            if self.classifiers.contains(&name) {
                let weighted = likely_classes(&output, &output.f_detach()?, largest)?;
                terms.push(weighted.f_mul(&self.signs(&output)?)?.f_sum(Kind::Float)?);
                continue;
            }
            let finite = output.f_nan_to_num(0.0, 0.0, 0.0)?;
            let weights = self.weights(&name, &finite.f_detach()?, largest)?;
            terms.push(finite.f_mul(&self.signs(&output)?.f_mul(&weights)?)?.f_sum(Kind::Float)?);
        }
        if terms.is_empty() {
            return Err(Error::Model("no output is a smooth function of the layers".to_owned()));
        }
        Ok(Tensor::f_stack(&terms, 0)?.f_sum(Kind::Float)?)
    }

    /// The mean square of the difference between [`Self::of`] the two results, over all signs.
    pub fn distance(&self, result: &Value, reference: &Value) -> Result<f64> {
        let outputs = |result: &Value| match self.output {
            Some(name) => Ok(vec![choose_output(result, Some(name))?]),
            None => result.tensors("output"),
        };
        let found: HashMap<String, Tensor> = outputs(result)?.into_iter().collect();
        let mut wanted = outputs(reference)?;
        wanted.retain(|(name, output)| output.is_floating_point() && !self.state.contains(name));
        let largest = wanted.iter().map(|(_, output)| output.numel()).max().unwrap_or(0);
        let mut total = 0.0;
        for (name, wanted) in wanted {
            // An output whose size has changed, as the number of detections can, is all error.
            let Some(found) = found.get(&name).filter(|found| found.size() == wanted.size()) else {
                total += largest as f64;
                continue;
            };
            let errors = if is_vocabulary(&wanted) {
                let logs =
                    |scores: &Tensor| scores.f_log_softmax(-1, Kind::Float)?.f_clamp_min(-80);
                let wanted = logs(&wanted)?;
                // For a small change, twice the KL divergence is that mean square.
                wanted.f_sub(&logs(found)?)?.f_mul(&wanted.f_exp()?)?.f_mul_scalar(2)?
            } else if self.classifiers.contains(&name) {
                likely_classes(&found.f_sub(&wanted)?, &wanted, largest)?.f_square()?
            } else {
                let weights = self.weights(&name, &wanted.f_nan_to_num(0.0, 0.0, 0.0)?, largest)?;
                found.f_sub(&wanted)?.f_mul(&weights)?.f_square()?
            };
            let errors = errors.f_masked_fill(&wanted.f_isfinite()?.f_logical_not()?, 0)?;
            total += errors.f_sum(Kind::Double)?.f_double_value(&[])?;
        }
        Ok(total)
    }

    /// Each output and each part of one counts alike, whatever its unit and its number of elements:
    /// weighted, it varies as much as `elements` values with a deviation of 1.
    fn weights(&self, name: &str, output: &Tensor, elements: usize) -> Result<Tensor> {
        let weight = |deviation: f64, share_of_output: f64| {
            let count = share_of_output * output.numel().max(1) as f64;
            if deviation > 0.0 {
                ((elements as f64 / count).sqrt() / deviation) as f32
            } else {
                0.0
            }
        };
        let Some(OutputScale { deviation, parts }) = self.scales.get(name) else {
            // The first samples did not give this output.
            let size = output.f_square()?.f_mean(None)?.f_sqrt()?.f_double_value(&[])?;
            return Ok(Tensor::from(weight(size, 1.0)));
        };
        let width: usize = parts.iter().map(|part| part.channels.len()).sum();
        let axis = parts.first().map(|part| part.axis.rem_euclid(output.dim().max(1) as i64));
        let fits = |axis: &i64| output.size().get(*axis as usize) == Some(&(width as i64));
        let Some(axis) = axis.filter(fits) else {
            return Ok(Tensor::from(weight(*deviation, 1.0)));
        };
        let mut weights = vec![0.0; width];
        for OutputPart { channels, levels, .. } in parts {
            let share = channels.len() as f64 / width as f64;
            channels.iter().for_each(|at| weights[*at] = weight(levels.deviation, share));
        }
        let mut shape = vec![1; output.dim()];
        shape[axis as usize] = -1;
        Ok(Tensor::f_from_slice(&weights)?.f_to_device(output.device())?.f_reshape(shape)?)
    }

    /// Weighs each token by its probability, which measures the KL divergence instead.
    fn likely_tokens(&mut self, scores: &Tensor) -> Result<Tensor> {
        let logs = scores.f_log_softmax(-1, Kind::Float)?.f_clamp_min(-80)?;
        let weights = logs.f_detach()?.f_mul_scalar(0.5)?.f_exp_()?.f_mul_(&self.signs(scores)?)?;
        Ok(logs.f_mul(&weights)?.f_sum(Kind::Float)?)
    }

    /// A chirp's signs look random, and leave the caller's random state alone.
    fn signs(&mut self, like: &Tensor) -> Result<Tensor> {
        let start = self.drawn % (1 << 24);
        self.drawn = start + like.numel() as i64;
        let mut steps = Tensor::f_arange_start(start, self.drawn, (Kind::Double, like.device()))?;
        Ok(steps.f_square_()?.f_sin_()?.f_sign_()?.f_to_kind(like.f_kind()?)?.f_view_as(like)?)
    }
}

/// `values` less their mean under the softmax of `logits`, each weighted by the root of its probability.
/// For a change of the logits, their squares add up to twice the KL divergence. They are scaled to count
/// like an output of `elements` values with a deviation of 1.
fn likely_classes(values: &Tensor, logits: &Tensor, elements: usize) -> Result<Tensor> {
    let probabilities = logits.f_softmax(-1, Kind::Float)?.f_nan_to_num(0.0, 0.0, 0.0)?;
    let total = |terms: Tensor| terms.f_sum_dim_intlist(-1, true, None);
    let uncertainty = total(probabilities.f_square()?)?.f_neg()?.f_add_scalar(1)?;
    let scale = elements as f64 / logits.size()[0].max(1) as f64;
    let weights =
        probabilities.f_div(&uncertainty.f_clamp_min(LEAST_UNCERTAINTY)?)?.f_mul_scalar(scale)?;
    let values = values.f_nan_to_num(0.0, 0.0, 0.0)?;
    Ok(values.f_sub(&total(values.f_mul(&probabilities)?)?)?.f_mul(&weights.f_sqrt()?)?)
}
