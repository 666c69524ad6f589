//! Holds the exported file to an accuracy budget.

use super::restore::Restoration;
use super::{Candidate, Restorer};
use crate::error::{Error, Result};
use crate::graph::Graph;
use crate::plan::Restored;
use crate::search::fewest_steps;
use crate::summary::{Budget, Evaluation};

pub(crate) struct Trial {
    /// Ready to export.
    pub graph: Graph,
    pub evaluation: Evaluation,
    pub budget: Budget,
}

impl Candidate {
    /// Restores the shortest run of the most sensitive layers with which the file meets the budget.
    pub fn meet_budget(&self, rounded: &Graph, max_drop: f64) -> Result<Trial> {
        let is_met = |trial: &Trial| trial.budget.drop <= max_drop + 1e-9;
        let first = self.trial(rounded.clone(), Vec::new(), max_drop)?;
        if is_met(&first) {
            return Ok(first);
        }

        let precise = self.before_rounding()?;
        let restorer = Restorer { rounded, precise: &precise };
        let ranking = restorer.rank(&self.context(), self.prepared.feeds.example()?)?;
        let attempt = |count: usize| {
            let weights = &ranking[..count];
            let to_float = |&weight| Restoration { weight, level: Restored::Float };
            let restorations: Vec<Restoration> = weights.iter().map(to_float).collect();
            let graph = restorer.restore(&restorations, self.settings.target)?;
            self.trial(graph, restorer.layer_names(weights), max_drop)
        };
        let (count, best) = fewest_steps(ranking.len(), attempt, is_met)?.unwrap_or((0, first));

        let name = best.evaluation.metric().unwrap_or_default();
        if !is_met(&best) {
            return Err(Error::Budget(format!(
                "{name} drops by {:.2} points even with no layer rounded, and {max_drop} are allowed",
                best.budget.drop
            )));
        }
        let mut weights = precise.weight_ids().map(|id| precise.weight(id));
        let is_reduced = precise.parameter_count() < self.prepared.reference.parameter_count()
            || weights.any(|weight| weight.zeros.holds() || weight.encoding.stored_by().is_some());
        if count == ranking.len() && !is_reduced {
            return Err(Error::Budget(format!(
                "{name} stays within {max_drop} points only if no layer is compressed"
            )));
        }
        Ok(best)
    }

    fn trial(&self, mut graph: Graph, restored: Vec<String>, max_drop: f64) -> Result<Trial> {
        let evaluation = self.export_and_score(&mut graph)?;
        let drop = evaluation.points_lost()?;
        tracing::info!(
            "with {} layers restored, {} drops by {drop:.2} points",
            restored.len(),
            evaluation.metric().unwrap_or_default()
        );
        Ok(Trial { graph, evaluation, budget: Budget { max_drop, drop, restored } })
    }
}
