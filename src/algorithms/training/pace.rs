//! Where a schedule stands.

use super::{Course, Curve, Learning, Schedule, Variables};
use crate::error::Result;
use tch::Tensor;

/// An adaptive schedule rises by this much once the model is within the slack of its level.
const ADAPTIVE_RISE: f64 = 0.05;
const ADAPTIVE_SLACK: f64 = 0.03;

pub(crate) struct Pace {
    schedule: Schedule,
    /// A [`State`], as a variable so that checkpoints hold it.
    state: Tensor,
}

#[derive(Clone, Copy)]
struct State {
    level: f64,
    /// The step of the last update, or -1.
    updated_at: f64,
    /// For an adaptive schedule, the updates for which the model has kept up with this level.
    kept_up: f64,
    /// A level from outside that replaces the schedule, or -1.
    imposed: f64,
}

impl Pace {
    pub fn new(
        name: &str,
        schedule: Schedule,
        course: Course,
        variables: &mut Variables,
    ) -> Result<Self> {
        let target = schedule.levels.target;
        let last = course.epochs.map(|epochs| {
            schedule.level(epochs.saturating_mul(course.steps_per_epoch).saturating_sub(1))
        });
        if let Some(last) = last.filter(|last| *last != target && schedule.curve != Curve::Adaptive)
        {
            tracing::warn!(
                "the schedule of {name} will reach only {last:.3} of its target {target} in this run"
            );
        }
        let initial = Tensor::f_from_slice(&[0.0, -1.0, 0.0, -1.0])?;
        Ok(Self {
            schedule,
            state: variables.add(&format!("{name}/schedule"), &initial, Learning::None)?,
        })
    }

    /// The level, if masks are due to be chosen. `achieved` is the level that the model has found
    /// for itself, where it may lag.
    pub fn advance(
        &mut self,
        step: u64,
        achieved: impl FnOnce() -> Result<Option<f64>>,
    ) -> Result<Option<f64>> {
        let mut state = self.read()?;
        let update = self.schedule.last_update(step).map_or(-1.0, |update| update as f64);
        if state.imposed >= 0.0 {
            let is_new = state.level != state.imposed;
            is_new.then(|| self.write(State { level: state.imposed, ..state })).transpose()
        } else if update == state.updated_at {
            Ok(None)
        } else if self.schedule.curve == Curve::Adaptive
            && state.updated_at >= 0.0
            && update > state.updated_at
        {
            state.kept_up += f64::from(
                achieved()?.is_none_or(|achieved| achieved >= state.level - ADAPTIVE_SLACK),
            );
            if state.kept_up >= self.schedule.patience as f64 {
                (state.level, state.kept_up) =
                    ((state.level + ADAPTIVE_RISE).min(self.schedule.levels.target), 0.0);
            }
            self.write(State { updated_at: update, ..state }).map(Some)
        } else {
            self.write(State { level: self.schedule.level(step), updated_at: update, ..state })
                .map(Some)
        }
    }

    /// Takes effect at the next [`Self::advance`].
    pub fn impose(&mut self, level: f64) -> Result<()> {
        self.write(State { imposed: level, ..self.read()? }).map(drop)
    }

    pub fn level(&self) -> Result<f64> {
        Ok(self.read()?.level)
    }

    pub fn is_at_target(&self) -> Result<bool> {
        let state = self.read()?;
        Ok(state.imposed >= 0.0 || (state.level - self.schedule.levels.target).abs() < 1e-9)
    }

    pub fn is_frozen(&self) -> Result<bool> {
        let state = self.read()?;
        Ok(state.imposed < 0.0 && state.updated_at >= self.schedule.freeze as f64)
    }

    fn read(&self) -> Result<State> {
        let at = |index| self.state.f_double_value(&[index]);
        Ok(State { level: at(0)?, updated_at: at(1)?, kept_up: at(2)?, imposed: at(3)? })
    }

    /// Returns the level.
    fn write(&mut self, State { level, updated_at, kept_up, imposed }: State) -> Result<f64> {
        self.state.f_copy_(&Tensor::f_from_slice(&[level, updated_at, kept_up, imposed])?)?;
        Ok(level)
    }
}

#[cfg(test)]
mod tests {
    use super::super::{Levels, ScheduleKeys};
    use super::*;

    #[test]
    fn an_adaptive_level_rises_only_when_the_model_keeps_up() {
        let keys: ScheduleKeys =
            serde_json::from_str(r#"{"schedule": "adaptive", "patience": 2}"#).unwrap();
        let levels = Levels {
            initial: 0.5,
            target: 0.57,
            multistep: vec![],
            first_epoch: 0,
            duration: (None, 90),
            freeze_epoch: None,
        };
        let course = Course { steps_per_epoch: 1, epochs: None, adapts_levels: false };
        let mut pace = Pace::new(
            "x",
            keys.resolve(levels, course),
            course,
            &mut Variables::new(tch::Device::Cpu),
        )
        .unwrap();
        let achieved = [0.0, 0.1, 0.5, 0.48, 0.5, 0.55, 0.55];
        let found = (0..)
            .zip(achieved)
            .map(|(step, achieved)| pace.advance(step, || Ok(Some(achieved))).unwrap().unwrap());
        assert_eq!(found.collect::<Vec<_>>(), [0.5, 0.5, 0.5, 0.55, 0.55, 0.55, 0.57]);
    }
}
