//! Gives the layers that do the most harm more precision, until the verdict on the file is good.

use super::restore::{FINE_BITS, Harm, Restoration};
use super::{Candidate, Restorer};
use crate::config::RepairLimits;
use crate::error::Result;
use crate::graph::{Graph, WeightId};
use crate::metrics::Quality;
use crate::plan::Restored;
use crate::search::{self, Choices, Step};
use crate::summary::{Evaluation, Repair, RepairedLayer};
use indexmap::IndexMap;

/// Each trial leaves at most this share of the estimated harm that the one before it left.
const HARM_LEFT_BY_A_TRIAL: f64 = 0.5;
const MOST_TRIALS: usize = 6;
/// A step that undoes less than this share of the harm is not worth its cost.
const LEAST_SHARE_OF_HARM: f64 = 1e-3;

pub(crate) struct Repaired {
    /// Ready to export.
    pub graph: Graph,
    pub evaluation: Evaluation,
    pub repair: Repair,
}

/// One more step of precision for one weight.
#[derive(Clone, Copy)]
struct Upgrade {
    restoration: Restoration,
    /// As shares of the whole harm, of the original's size, and of the FLOPs.
    harm: f64,
    size: f64,
    flops: f64,
}

/// For each weight the upgrades that are left, the next one last.
struct Upgrades {
    left: Vec<Vec<Upgrade>>,
    taken: Vec<Upgrade>,
    limits: RepairLimits,
    room: RepairLimits,
}

impl Candidate {
    /// `first` is the bad evaluation of its file. Nothing if no repair within the limits betters the
    /// verdict, as each costs speed or size.
    pub fn repair(&self, first: &Evaluation, limits: RepairLimits) -> Result<Option<Repaired>> {
        if limits.max_size == 0.0 && limits.max_flops == 0.0 {
            return Ok(None);
        }
        let precise = self.before_rounding()?;
        let restorer = Restorer { rounded: &self.stripped()?, precise: &precise };
        let harm = restorer.harm(&self.context(), self.prepared.feeds.example()?)?;
        let upgrades = self.upgrades(&restorer, &harm, limits);

        let trial = |count: usize| -> Result<Repaired> {
            let taken = &upgrades[..count];
            // A weight's later upgrade takes the place of its earlier one.
            let by_weight: IndexMap<WeightId, Restoration> = taken
                .iter()
                .map(|upgrade| (upgrade.restoration.weight, upgrade.restoration))
                .collect();
            let restorations: Vec<Restoration> = by_weight.into_values().collect();
            let mut graph = restorer.restore(&restorations, self.settings.target)?;
            let evaluation = self.export_and_score(&mut graph)?;
            let repair = describe(&restorer, &restorations, taken, first, limits);
            tracing::info!(
                "a trial repair, for {:.1}% of the size and {:.1}% of the FLOPs, is {}",
                100.0 * repair.size,
                100.0 * repair.flops,
                evaluation.level()
            );
            Ok(Repaired { graph, evaluation, repair })
        };

        let mut lengths = trial_lengths(&upgrades);
        let Some(most) = lengths.pop().map(trial).transpose()? else { return Ok(None) };
        match most.evaluation.level() {
            Quality::Good => {}
            Quality::Degraded if first.level() == Quality::Ruined => return Ok(Some(most)),
            _ => return Ok(None),
        }
        for count in lengths {
            let fewer = trial(count)?;
            if fewer.evaluation.level() == Quality::Good {
                return Ok(Some(fewer));
            }
        }
        Ok(Some(most))
    }

    /// Those that fit the limits, the ones that undo the most harm for their cost first.
    fn upgrades(
        &self,
        restorer: &Restorer,
        harm: &IndexMap<WeightId, Harm>,
        limits: RepairLimits,
    ) -> Vec<Upgrade> {
        let reference = &self.prepared.reference;
        let width = self.prepared.narrow_kind.map_or(4, |kind| kind.elt_size_in_bytes()) as f64;
        let elements =
            reference.weight_ids().map(|id| reference.weight(id).encoding.element_count());
        let all_bytes = width * elements.sum::<i64>() as f64;
        let all_flops = restorer.precise.flops(self.prepared.method.body).max(1) as f64;
        let all_harm: f64 = harm.values().map(|harm| harm.as_it_is).sum();

        let ladder = |(&weight, harm): (&WeightId, &Harm)| {
            let encoding = &restorer.rounded.weight(weight).encoding;
            // Clusters take about as much as 4 bits.
            let bits = encoding.as_quantized().map_or(4, |codes| codes.bits);
            let bytes_now = f64::from(bits) / 8.0;
            let widened = if bits < FINE_BITS { 1.0 } else { bytes_now };
            let mut now = (harm.as_it_is, bytes_now);
            let mut flops = restorer.integer_flops(weight) as f64 / all_flops;
            let mut steps = Vec::new();
            let levels = [
                (Restored::EightBitWeight, harm.with_eight_bit_weight, widened),
                (Restored::Float, Some(0.0), width),
            ];
            for (level, left, bytes) in levels {
                let gain = |left: &f64| (now.0 - left) / all_harm;
                let Some(left) = left.filter(|left| gain(left) >= LEAST_SHARE_OF_HARM) else {
                    continue;
                };
                steps.push(Upgrade {
                    restoration: Restoration { weight, level },
                    harm: gain(&left),
                    size: (bytes - now.1) * encoding.element_count() as f64 / all_bytes,
                    flops: std::mem::take(&mut flops),
                });
                now = (left, bytes);
            }
            steps.reverse();
            steps
        };
        let left = harm.iter().map(ladder).collect();
        let mut upgrades = Upgrades { left, taken: Vec::new(), limits, room: limits };
        search::allocate(&mut upgrades);
        upgrades.taken
    }
}

impl Choices for Upgrades {
    fn parts(&self) -> usize {
        self.left.len()
    }

    fn is_settled(&self) -> bool {
        false
    }

    fn next_step(&mut self, part: usize) -> Option<Step> {
        let Upgrade { harm, size, flops, .. } = *self.left[part].last()?;
        let share = |cost: f64, limit: f64| if cost > 0.0 { cost / limit } else { 0.0 };
        let amount = share(size, self.limits.max_size) + share(flops, self.limits.max_flops);
        (size <= self.room.max_size && flops <= self.room.max_flops)
            .then_some(Step { error: -harm, amount: amount.max(f64::EPSILON) })
    }

    fn take_step(&mut self, part: usize) {
        if let Some(upgrade) = self.left[part].pop() {
            self.room.max_size -= upgrade.size;
            self.room.max_flops -= upgrade.flops;
            self.taken.push(upgrade);
        }
    }
}

/// How many of the upgrades each trial takes. The last takes all. Trials this far apart are quick, and
/// do not stop at a result that just happens to pass on the few samples that are scored.
fn trial_lengths(upgrades: &[Upgrade]) -> Vec<usize> {
    let mut lengths = Vec::new();
    let mut left = 1.0;
    let mut goal = HARM_LEFT_BY_A_TRIAL;
    for (count, upgrade) in (1..upgrades.len()).zip(upgrades) {
        left -= upgrade.harm;
        if left <= goal && lengths.len() + 1 < MOST_TRIALS {
            lengths.push(count);
            goal = left * HARM_LEFT_BY_A_TRIAL;
        }
    }
    lengths.extend((!upgrades.is_empty()).then_some(upgrades.len()));
    lengths
}

fn describe(
    restorer: &Restorer,
    restorations: &[Restoration],
    upgrades: &[Upgrade],
    first: &Evaluation,
    limits: RepairLimits,
) -> Repair {
    let mut layers = Vec::new();
    for Restoration { weight, level } in restorations {
        let own = upgrades.iter().filter(|upgrade| upgrade.restoration.weight == *weight);
        let share_of_error = own.map(|upgrade| upgrade.harm).sum();
        let layer = |name| RepairedLayer { name, precision: *level, share_of_error };
        layers.extend(restorer.layer_names(&[*weight]).into_iter().map(layer));
    }
    layers.sort_by(|a, b| b.share_of_error.total_cmp(&a.share_of_error));
    let reasons =
        first.non_finite_output().map_or_else(|| first.judge().reasons, |fault| vec![fault]);
    Repair {
        first_level: first.level(),
        first_reasons: reasons,
        size: upgrades.iter().map(|upgrade| upgrade.size).sum(),
        flops: upgrades.iter().map(|upgrade| upgrade.flops).sum(),
        max_size: limits.max_size,
        max_flops: limits.max_flops,
        layers,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::Weight;
    use rstest::rstest;

    #[rstest]
    #[case(&[], &[])]
    #[case(&[0.1, 0.1], &[2])]
    #[case(&[0.9, 0.02, 0.04, 0.01], &[1, 3, 4])]
    #[case(&[0.6, 0.3, 0.06, 0.03, 0.006, 0.003, 0.0006, 0.0003], &[1, 2, 3, 4, 5, 8])]
    fn each_trial_halves_the_harm(#[case] harms: &[f64], #[case] expected: &[usize]) {
        let weight = Graph::default().add_weight(Weight::constant(String::new(), 0.0.into()));
        let restoration = Restoration { weight, level: Restored::Float };
        let upgrade = |harm: &f64| Upgrade { restoration, harm: *harm, size: 0.0, flops: 0.0 };
        assert_eq!(trial_lengths(&harms.iter().map(upgrade).collect::<Vec<_>>()), expected);
    }
}
